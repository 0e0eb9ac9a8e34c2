"""The check by conservation, for pairs too, and its default form, which stops at an error."""

import re
import threading
from pathlib import Path

import pytest
import torch
import transformers
from datasets import Dataset

import trl
from tests.support.tiny_checkpoints import EOS, arguments, assistant, checkpoint, image, load, user
from tests.support.tiny_families import family_checkpoint, merging_tokenizer, template
from tests.support.trainers import build
from trl.label_check import LabelCheckError


pytestmark = pytest.mark.quick


CALL = {"type": "function", "function": {"name": "dim", "arguments": {"room": "hall"}}}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "dim",
            "description": "Dim",
            "parameters": {"type": "object", "properties": {"room": {"type": "string", "description": "Room"}}},
        },
    }
]
SINGLE = {"prompt": user("Tree?"), "completion": assistant("Oak.")}
PAIR = {"prompt": user("Tree?"), "chosen": assistant("Oak."), "rejected": assistant("Moss.")}
ROWS = {"SFT": SINGLE, "DPO": PAIR, "Reward": PAIR}


def trainer_for(name, rows, tokenizer=None, collator=None, model_type="llama", **kwargs):
    model = checkpoint(model_type, **({"vocab_size": 512} if tokenizer else {}))
    options = {"max_steps": 2, "per_device_train_batch_size": 2, "processing_class": tokenizer}
    return build(name, rows, model, data_collator=collator, **options | kwargs)


def found(trainer):
    return {finding.code: finding.rows for finding in trainer.check_labels().findings}


def warnings_of(caplog):
    return [record.message for record in caplog.records if record.name.startswith("trl.rows")]


def answering(**turn):
    return [{"role": "assistant", "content": "Oak."} | turn]


@pytest.mark.parametrize(
    "name, change, code",
    [
        ("qwen2_5", {"completion": answering(reasoning_content="Let me see.")}, "content_lost"),
        ("qwen3", {"completion": answering(reasoning_content="Let me see.")}, None),
        ("qwen3", {"completion": assistant("<think>a</think>Lost here.</think>Oak.")}, "content_lost"),
        ("qwen3", {"prompt": user("Hi") + answering(reasoning_content="Hm") + user("?")}, "reasoning_dropped"),
        ("smollm2", {"completion": answering(tool_calls=[CALL])}, "content_lost"),
        ("smollm2", {"tools": TOOLS}, "content_lost"),
        ("llama3_1", {"completion": answering(tool_calls=[CALL])}, "content_lost"),  # the text beside the call
        ("qwen2_5", {"completion": answering(tool_calls=[CALL]), "tools": TOOLS}, None),
        ("qwen2_5", {"completion": answering(content="", id="7")}, "empty_completion"),
        ("qwen2_5", {"audios": ["a.wav"]}, "content_lost"),
        ("qwen2_5", {"prompt": user("<image>Tree?"), "image_path": "a.png"}, "content_lost"),
        ("qwen2_5", {"image_path": "a.png"}, None),
        ("qwen2_5", {"context": "A page about oaks."}, "column_ignored"),
        ("qwen2_5", {"question": "Tree?"}, None),
    ],
)
@pytest.mark.parametrize("trainer", ROWS)
def test_what_a_row_says_is_found_or_named(trainer, name, change, code):
    change = {"chosen" if key == "completion" and trainer != "SFT" else key: value for key, value in change.items()}
    rows = [ROWS[trainer] | dict.fromkeys(change.keys() - ROWS[trainer].keys()), ROWS[trainer] | change]
    tokenizer = merging_tokenizer(template(name), "<|eot_id|>" if name == "llama3_1" else "<|im_end|>")
    assert found(trainer_for(trainer, rows, tokenizer)) == ({code: [1]} if code else {})


def test_a_collator_that_drops_the_pixels():
    trainer = trainer_for("SFT", [SINGLE | {"image": image()}], model_type="qwen2_vl")
    default = trainer.data_collator
    trainer.data_collator = lambda rows: {key: default(rows)[key] for key in ("input_ids", "attention_mask", "labels")}
    assert found(trainer) == {"content_lost": [0]}


@pytest.mark.parametrize(
    "name, change, code",
    [
        ("DPO", {"chosen": assistant("Oak." * 20)}, "truncated"),
        ("DPO", {"prompt": user("?" * 80)}, "rows_dropped"),
        ("Reward", {"chosen": assistant("Oak." * 20)}, "rows_dropped"),
        *((name, {"prompt": user(" ")}, "empty_prompt") for name in ("DPO", "Reward")),
        *((name, {"rejected": assistant("Oak.")}, "identical_answers") for name in ("DPO", "Reward")),
        *((name, {"rejected": assistant(f"Moss.{EOS}")}, "duplicate_special_token") for name in ("DPO", "Reward")),
    ],
)
def test_a_planted_fault_in_a_pair(name, change, code):
    assert found(trainer_for(name, [PAIR, PAIR | change, PAIR], max_length=50)) == {code: [1]}


def test_a_report_shows_both_answers_as_they_are_scored():
    trainer = trainer_for("DPO", [PAIR] * 3)
    report = trainer.check_labels()
    assert report.trained_tokens == sum(batch["completion_mask"].sum() for batch in trainer.get_train_dataloader())
    lines = re.findall("First sample.*|trained .*|ignored . Tree.*", str(report))
    prompt = f"ignored | Tree?{EOS}\\n"
    assert lines[:6] == [
        "First sample, chosen:",
        prompt,
        f"trained | Oak.{EOS}\\n",
        "First sample, rejected:",
        prompt,
        f"trained | Moss.{EOS}\\n",
    ]


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.parametrize("stream", [False, True])
def test_the_three_settings(name, stream, caplog, capsys):
    def run(rows, **kwargs):
        caplog.clear()
        dataset = Dataset.from_list(rows)
        trainer_for(name, dataset.to_iterable_dataset() if stream else dataset, **kwargs).train()
        return warnings_of(caplog)

    rows = [ROWS[name] | {"audios": audios} for audios in ([], ["a.wav"], ["b.wav"])]
    with pytest.raises(LabelCheckError, match="(?s)content_lost in .*Row 1 .*`data_collator`.*accept_label_findings"):
        run(rows, per_device_train_batch_size=3)
    assert run(rows[:1] * 3) == run(rows, check_dataset_labels=False) == []
    assert run(rows, accept_label_findings=["content_lost"]) == []
    assert "Labels of" not in capsys.readouterr().out
    with pytest.raises(LabelCheckError, match="content_lost in 2 rows"):
        run(rows, check_dataset_labels=True)


def test_the_users_collator_is_checked_on_its_real_batches():
    tokenizer = load()[1]
    tokenizer.pad_token = EOS
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    with pytest.raises(LabelCheckError, match="eos_not_trained in .* Row [01] .*pad token"):
        trainer_for("SFT", [{"text": "ab"}, {"text": "cd"}], tokenizer, collator).train()


def test_a_stateful_collator_is_not_disturbed():
    def seen_in_training(**kwargs):
        rows, seen, lock = ({"input_ids": [1, 20 + index, 3]} for index in range(99)), [], threading.Lock()

        def collator(rows):
            with lock:
                seen.append([row["input_ids"][1] for row in rows])
            ids = torch.tensor([row["input_ids"] for row in rows])
            return {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)}

        trainer = trainer_for("SFT", list(rows), collator=collator, **kwargs)
        trainer.train()
        return seen, trainer.model.lm_head.weight.tolist()

    assert seen_in_training() == seen_in_training(check_dataset_labels=False)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "llava_next", "smolvlm"])
def test_a_clean_conversation_with_images_in_two_turns_has_no_finding(family):
    messages = user("<image>What is it?") + assistant("A cat.") + user("<image>And this?") + assistant("A dog.")
    dataset = Dataset.from_list([{"messages": messages, "images": [image(), image(seed=1)]}])
    args = trl.SFTConfig(**arguments(max_length=None))
    assert found(trl.SFTTrainer(family_checkpoint(family), args, train_dataset=dataset)) == {}


@pytest.mark.parametrize("name", ROWS)
def test_the_check_of_clean_rows_raises_no_python_warning(name, recwarn):
    assert found(trainer_for(name, [ROWS[name]])) == {}
    assert [str(warning.message) for warning in recwarn if Path(warning.filename).parent.name == "label_check"] == []
