"""With no option set, training does what was meant, or stops."""

import json
from pathlib import Path

import pytest
import torch
from datasets import Dataset, IterableDataset
from transformers import AutoModelForSequenceClassification

from tests.support.tiny_checkpoints import EOS, assistant, checkpoint, load, user
from tests.support.trainers import build, texts
from trl.data_files import load_data_file
from trl.label_check import LabelCheckError


TEXT = "".join(f"{number} " for number in range(500))
PAIRS = [{"prompt": "Why?", "chosen": " So.", "rejected": " No."}] * 4


def trained_tokens(trainer):
    return [token for row in trainer.train_dataset for token in row["labels"][1:] if token != -100]


@pytest.mark.parametrize("name", ["sft", "dpo", "reward", "kto"])
def test_nothing_is_cut(name):
    answers = {"sft": {"completion": TEXT}, "kto": {"completion": TEXT, "label": True}}
    row = {"prompt": "Count"} | answers.get(name, {"chosen": f"{TEXT}a", "rejected": f"{TEXT}b"})
    trainer = build(name, [row] * 2, checkpoint(max_position_embeddings=4096), per_device_train_batch_size=2)
    batch = trainer.data_collator(list(trainer.train_dataset))
    assert TEXT in trainer.processing_class.decode(batch["input_ids"][0]) and len(TEXT) > 1024


@pytest.mark.parametrize("stream", [False, True])
def test_plain_text_is_split_at_the_models_positions(stream):
    dataset = Dataset.from_list([{"text": TEXT}])
    model = checkpoint("gpt2", n_positions=128)
    trainer = build("sft", dataset.to_iterable_dataset() if stream else dataset, model, max_steps=1)
    assert max(len(row["input_ids"]) for row in trainer.train_dataset) == 128
    assert trainer.processing_class.decode(trained_tokens(trainer)) == TEXT + EOS
    assert trainer.train().global_step == 1


def test_a_document_is_split_at_max_length(tmp_path):
    (tmp_path / "book.md").write_text(TEXT.strip())
    trainer = build("sft", load_data_file(tmp_path / "book.md"), max_length=100)
    assert max(len(row["input_ids"]) for row in trainer.train_dataset) == 100
    assert trainer.processing_class.decode(trained_tokens(trainer)) == TEXT.strip() + EOS


@pytest.mark.parametrize("longest, size", [(90, 1024), (1500, 1502)])
def test_a_packed_row_holds_1024_tokens_or_the_longest_row(longest, size):
    rows = [{"text": "a" * longest}, *[{"text": "b" * 6}] * 400]
    trainer = build("sft", rows, checkpoint(max_position_embeddings=4096), packing=True)
    lengths = [len(row["input_ids"]) for row in trainer.train_dataset]
    assert size - 8 < max(lengths) <= size and sum(lengths) == longest + 2 + 400 * 8


def test_packing_that_parts_an_answer_from_its_prompt_stops():
    rows = [{"messages": user("Why?") + assistant("So.")}] * 4
    with pytest.raises(LabelCheckError, match="answer_split"):
        build("sft", rows, packing=True, packing_strategy="wrapped", max_length=16).train()


def test_text_that_is_rendered_gets_no_second_bos_or_eos():
    assert texts(build("sft", [{"text": f"<s>Oak.{EOS}"}]))[0][0] == f"<s>Oak.{EOS}"


@pytest.mark.parametrize("side", [1, -1])
def test_padding_that_the_mask_marks_is_not_trained(side):
    ids, mask = zip(*[*[(0, 0)] * 2 * (side < 0), (1, 1), (20, 1), (3, 1), *[(0, 0)] * 2 * (side > 0)], strict=True)
    trainer = build("sft", [{"input_ids": list(ids), "attention_mask": list(mask)}], max_steps=1)
    assert trained_tokens(trainer) == [20, 3] and trainer.train().global_step == 1


def test_a_model_in_bf16_whose_updates_would_round_away_stops():
    with pytest.raises(LabelCheckError, match="updates_rounded_away.*dtype=torch.float32"):
        build("dpo", PAIRS, load()[0].bfloat16()).train()
    assert build("dpo", PAIRS, load()[0].bfloat16(), learning_rate=1e-3, max_steps=1).train().global_step == 1
    assert build("dpo", PAIRS, model_init_kwargs={"dtype": "bfloat16"}, max_steps=1).train().global_step == 1


def stream_with(bad):
    def rows():
        for at in range(400):
            yield {"messages": user(f"{at} {EOS * (at in bad)}?") + assistant("So.")}

    return IterableDataset.from_generator(rows)


def test_after_the_first_step_a_bad_row_is_skipped_and_recorded():
    trainer = build("sft", stream_with({9}), max_steps=4, per_device_train_batch_size=4)
    assert trainer.train().global_step == 4
    lines = Path(trainer.args.output_dir, "skipped_rows.jsonl").read_text().splitlines()
    assert [json.loads(line)["row"] for line in lines] == [9]
    with pytest.raises(LabelCheckError, match="marker_in_text"):
        build("sft", stream_with({2}), max_steps=4, per_device_train_batch_size=4).train()


def test_past_the_share_of_bad_rows_the_run_saves_and_stops():
    trainer = build(
        "sft", stream_with(range(20, 400)), max_steps=50, per_device_train_batch_size=4, save_strategy="steps"
    )
    with pytest.raises(ValueError, match="Over 25% cannot be skipped"):
        trainer.train()
    assert trainer.state.global_step >= 3
    assert Path(trainer.args.output_dir, f"checkpoint-{trainer.state.global_step}").is_dir()


def test_where_a_step_cannot_be_run_again_the_longest_row_is_tried_first():
    rows = [{"text": "a" * length} for length in (1100, 1100, 1100, 1900, 1100, 1100)]
    options = {"packing": True, "per_device_train_batch_size": 1, "train_sampling_strategy": "sequential"}
    trainer, seen = build("sft", rows, checkpoint(max_position_embeddings=4096), max_steps=2, **options), []
    trainer.model.get_input_embeddings().register_forward_hook(
        lambda _, inputs, output: seen.append((trainer.state.global_step, inputs[0].numel()))
    )
    trainer.train()
    assert [step for step, _ in seen] == [0, 0, 1] and seen[0][1] >= 1902


@pytest.mark.parametrize("options, stops", [({}, True), ({"stop_token": False}, False)])
def test_ppo_stops_a_conversations_answer_at_eos(options, stops):
    trainer = build("ppo", [{"prompt": user("Why?")}] * 4, **options)
    assert trainer.stop_token_id == (trainer.processing_class.eos_token_id if stops else None)


def test_ppo_takes_a_pad_token_that_no_model_has():
    model, tokenizer = load()
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    rows = [{"input_ids": [1, *range(20, 20 + length)]} for length in range(1, 5)]
    reward_model = AutoModelForSequenceClassification.from_pretrained(checkpoint(), num_labels=1)
    trainer = build("ppo", rows, model, processing_class=tokenizer, reward_model=reward_model, max_steps=1)
    trainer.train()
    assert trainer.state.global_step == 1 and all(torch.isfinite(weight).all() for weight in model.parameters())


def test_scaled_rotary_positions_count():
    scaling = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}
    rows = [{"prompt": "Count", "completion": "a" * length} for length in (100, 130)]
    model, tokenizer = load(max_position_embeddings=32)
    model.config.rope_parameters = scaling
    trainer = build("sft", rows, model, processing_class=tokenizer)
    assert [(finding.code, finding.rows) for finding in trainer.check_labels().errors] == [("too_long", [1])]


@pytest.mark.parametrize(
    "name, row, stops",
    [
        ("sft", {"input_ids": [1, 20, 21]}, False),
        ("sft", {"input_ids": [1, 20, 21], "labels": [-100, -100, 21]}, True),
        ("dpo", {"prompt_ids": [1, 20], "chosen_ids": [21], "rejected_ids": [22]}, False),
    ],
)
def test_tokens_with_no_stop_token_may_be_a_choice_unless_they_are_an_answer(name, row, stops):
    (finding,) = build(name, [row]).check_labels().findings
    assert (finding.code, finding.is_fatal) == ("eos_not_trained", stops)


@pytest.mark.parametrize(
    "row, code",
    [
        ({"question": "Tree?", "answer": "A", "choices": ["Oak", "Cod"]}, "column_ignored"),
        ({"prompt": "Tree?", "completion": " Cod", "label": False}, "undesirable_trained"),
        ({"messages": user("Tree?")}, "no_answer"),
        ({"role": "user", "text": "Tree?", "parent_id": None}, "flat_messages"),
    ],
)
def test_a_row_that_means_something_else_stops_the_run(row, code):
    with pytest.raises(LabelCheckError, match=f"(?s){code}.*accept_label_findings"):
        build("sft", [row]).train()
    assert build("sft", [row], accept_label_findings=[code], max_steps=1).train().global_step == 1
