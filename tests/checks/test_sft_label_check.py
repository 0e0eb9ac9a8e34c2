import copy
import random
import re
import sys
from importlib.resources import files

import pytest
import tokenizers
import torch
import transformers
from datasets import Dataset

from tests.support.tiny_checkpoints import EOS, assistant, checkpoint, image, load, run_two_processes, user
from tests.support.trainers import build, texts
from trl.label_check import LabelCheckError


PLAIN = [{"prompt": f"Question {'x' * index}?", "completion": " Yes" + "!" * index} for index in range(6)]
CHAT = [{"prompt": user(row["prompt"]), "completion": assistant(row["completion"])} for row in PLAIN]
MESSAGES = [{"messages": row["prompt"] + row["completion"] + user("Sure?") + assistant("Yes.")} for row in CHAT]
TOKENS = {"input_ids": [1, 20, 21, 22, 3], "labels": [-100, -100, 21, 22, 3]}
SKIP = {"dataset_kwargs": {"skip_prepare_dataset": True}}


def trainer_for(rows, model_type="llama", tokenizer=None, **kwargs):
    dataset = Dataset.from_list(rows) if isinstance(rows, list) else rows
    model = checkpoint(model_type, **({"vocab_size": 1024} if tokenizer and len(tokenizer) > 300 else {}))
    options = {"max_steps": 2, "per_device_train_batch_size": 4, "processing_class": tokenizer}
    return build("sft", dataset, model, **options | kwargs)


def found(trainer, dataset=None):
    return {finding.code: finding.rows for finding in trainer.check_labels(dataset).findings}


def templated(name):
    tokenizer = load()[1]
    tokenizer.chat_template = (files("trl") / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")
    return tokenizer


@pytest.mark.parametrize(
    "rows, options",
    [
        (PLAIN, {}),
        (PLAIN, {"completion_only_loss": False}),
        (PLAIN, {"padding_free": True, "pad_to_multiple_of": 16}),
        (CHAT, {"shuffle_dataset": True, "pad_to_multiple_of": 16}),
        (CHAT, {"packing": True, "max_length": 128}),
        (PLAIN, {"packing": True, "max_length": 16, "packing_strategy": "bfd_split"}),
        (PLAIN, {"packing": True, "max_length": 16, "packing_strategy": "wrapped"}),
        (MESSAGES, {}),
        (MESSAGES, {"assistant_only_loss": True}),
        ([{"text": "Some text."}, {"text": "More."}], {}),
        ([TOKENS] * 2, SKIP),
        ([{"input_ids": ids} for ids in ([20, 3, 21, 22], [23, 24, 3, 25], [26, 27, 28, 29])], {}),
    ],
)
def test_clean_data_has_no_findings_and_the_loaders_count(rows, options):
    trainer = trainer_for(rows, **options)
    report = trainer.check_labels()
    assert [finding.code for finding in report.findings] == ["answer_split"] * ("packing_strategy" in options)
    assert report.rows == len(rows) and not report.partial
    assert report.trained_tokens == sum(
        (batch["labels"][:, 1:] != -100).sum() for batch in trainer.get_train_dataloader()
    )


@pytest.mark.parametrize(
    "good, bad, code",
    [
        (TOKENS, {"input_ids": [1, 20, 21], "labels": [-100, 20, 21]}, "eos_not_trained"),
        (TOKENS, TOKENS | {"labels": [-100, -100, 21, 22, -100]}, "eos_not_trained"),
        (TOKENS, TOKENS | {"labels": [-100] * 5}, "no_trained_tokens"),
        (TOKENS, TOKENS | {"labels": [-100, 21, 22, 3, -100]}, "labels_misaligned"),
        (TOKENS, TOKENS | {"labels": [21, 22, 3]}, "labels_misaligned"),
        (TOKENS, {"input_ids": [1, 20, 999, 3], "labels": [-100, 20, 999, 3]}, "label_out_of_range"),
        (TOKENS, TOKENS | {"labels": [-1, -1, 21, 22, 3]}, "label_out_of_range"),
        (TOKENS, {"input_ids": [1, 20, 3, 0, 0], "labels": [-100, 20, 3, 0, 0]}, "padding_trained"),
        (TOKENS, TOKENS | {"labels": [-100] * 4 + [3]}, "empty_completion"),
        (
            TOKENS | {"completion_mask": [0, 0, 1, 1, 1]},
            TOKENS | {"completion_mask": [0, 0, 0, 1, 1]},
            "prompt_trained",
        ),
        (PLAIN[0], {"prompt": "<s><s>Hi", "completion": "!"}, "duplicate_special_token"),
        (CHAT[0], CHAT[0] | {"completion": assistant(f"Yes{EOS}")}, "duplicate_special_token"),
        (PLAIN[0], {"prompt": "Hi", "completion": " "}, "empty_completion"),
        (MESSAGES[0], {"messages": user("Hi") + assistant("")}, "empty_completion"),
        (MESSAGES[0], {"messages": user(None) + assistant("Hi")}, "content_lost"),
    ],
)
def test_a_planted_fault_is_found_alone_in_its_row(good, bad, code):
    (finding,) = trainer_for([good] * 5 + [bad, good], shuffle_dataset=True).check_labels().findings
    assert (finding.code, finding.rows, finding.count) == (code, [5], 1)
    assert "Row 5 of the train dataset:" in finding.message and (finding.excerpt or code == "empty_completion")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("stream", [False, True])
def test_rows_are_the_users_through_dropping_and_shuffling(seed, stream):
    rng = random.Random(seed)
    sizes = [(rng.randrange(1, 30), rng.randrange(1, 10)) for _ in range(300)]
    dataset = Dataset.from_list([{"prompt": "p" * prompt, "completion": "c" * answer} for prompt, answer in sizes])
    trainer = trainer_for(
        dataset.to_iterable_dataset() if stream else dataset, max_length=20, shuffle_dataset=True, seed=seed
    )
    assert found(trainer) == {
        "rows_dropped": [row for row, (prompt, _) in enumerate(sizes) if prompt + 1 >= 20],
        "truncated": [row for row, (prompt, answer) in enumerate(sizes) if prompt + 1 < 20 < prompt + answer + 2],
    }
    assert trainer.check_labels().lengths["max"] == max(map(sum, sizes)) + 2


def test_packing_names_the_rows_before_packing():
    trainer = trainer_for(
        [*PLAIN, {"prompt": "Hi", "completion": "c" * 99}], packing=True, max_length=64, shuffle_dataset=True
    )
    assert found(trainer) == {"truncated": [6]} and "before packing" in str(trainer.check_labels())


def test_a_row_that_is_cut_is_not_also_said_to_lack_its_stop_token():
    length = len(trainer_for(CHAT[:1]).train_dataset[0]["input_ids"])
    assert found(trainer_for(CHAT[:1], max_length=length - 2)) == {"truncated": [0]}


def test_losing_every_row_is_an_error():
    with pytest.raises(ValueError, match="No row of the train dataset is left.*max_length=4"):
        trainer_for(PLAIN, max_length=4)


def test_a_collator_that_masks_eos_with_the_padding():
    tokenizer = load()[1]
    tokenizer.pad_token = EOS
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    rows = [{"prompt": "ab", "completion": "cd"}, {"prompt": "a", "completion": "bcd"}]
    trainer = trainer_for(rows, tokenizer=tokenizer, data_collator=collator)
    assert found(trainer) == {"eos_not_trained": [0, 1], "prompt_trained": [0, 1]}


def test_a_sorting_collator_that_labels_its_padding():
    def collator(rows):
        batch = load()[1].pad([{"input_ids": row["input_ids"]} for row in rows[::-1]], return_tensors="pt")
        return {**batch, "labels": batch["input_ids"]}

    trainer = trainer_for([{"text": "a"}, {"text": "longer"}], data_collator=collator)
    assert found(trainer) == {"padding_trained": [0]}


def test_the_end_of_turn_must_stop_generation():
    rows, model = [{"input_ids": [1, 20, 2]}], load()[0]
    assert found(trainer_for(rows)) == {"eos_not_trained": [0]}
    model.generation_config.eos_token_id = [3, 2]
    assert found(build("sft", rows, model)) == {}


def test_a_mask_that_is_asked_for_or_given_must_be_applied():
    assert found(trainer_for([{"text": "Oak."}], completion_only_loss=True)) == {"prompt_trained": [0]}
    masked = [{"input_ids": TOKENS["input_ids"], "completion_mask": [0, 0, 1, 1, 1]}]
    assert found(trainer_for(masked)) == {"prompt_trained": [0]}
    assert found(trainer_for(masked, completion_only_loss=True)) == {}
    assert found(trainer_for(masked, completion_only_loss=False)) == {}


def test_roles_that_the_template_skips():
    turns = [{"from": "customer", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
    assert found(trainer_for([{"conversations": turns}], tokenizer=templated("qwen2_5"))) == {"content_lost": [0]}


def test_an_ignored_formatting_func():
    kwargs = {"formatting_func": lambda row: "Formatted."}
    assert found(trainer_for([TOKENS], **kwargs)) == {"content_lost": []}
    assert texts(trainer_for(MESSAGES[:1], **kwargs))[0][0] == f"<s>Formatted.{EOS}"
    assert found(trainer_for([{"question": "Hi"}], **kwargs)) == {}


@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3", "llama3_1", "gemma3", "phi3", "gptoss", "mistral", "cohere", "smollm2"]
)
def test_shipped_templates_raise_no_false_alarm(name):
    tokenizer = templated(name)
    marks = re.findall(r"<\|\w+\|>|<(?:start|end)_of_turn>", tokenizer.chat_template)
    tokenizer.add_tokens([*marks, *(f"<extra{index}>" for index in range(50))], special_tokens=True)
    rows = [
        {"messages": user(" Hi ") + assistant("<think>\nHm.\n</think>\n\nYes") + user("Sure?") + assistant("Yes.")}
    ]
    assert found(trainer_for(rows, tokenizer=tokenizer)) == {}
    assert found(trainer_for(CHAT, tokenizer=tokenizer)) == {}


def test_images():
    rows = [{"messages": user("?") + assistant("A cat."), "images": [image(112, 112)]}] * 5
    trainer = trainer_for(rows, "qwen2_vl", check_labels_max_rows=3, pad_to_multiple_of=None)
    assert found(trainer) == {}
    default = trainer.data_collator
    trainer.data_collator = lambda rows: (batch := default(rows)) | {"labels": batch["input_ids"]}
    report = trainer.check_labels()
    assert [(finding.code, finding.rows) for finding in report.findings] == [("media_tokens_trained", [0, 2, 4])]
    assert "<|image_pad|> ×16" in str(report) and "3 of the 5 rows" in str(report) and report.partial
    rows = [CHAT[0] | {"images": [image()]}]
    assert found(trainer_for(rows, "qwen2_vl")) == {}
    assert found(trainer_for(rows, "qwen2_vl", max_length=36)) == {"truncated": [0]}


@pytest.mark.parametrize("limit, partial", [(4, True), (6, False)])
def test_a_stream_states_its_bound(limit, partial):
    report = trainer_for(Dataset.from_list(PLAIN).to_iterable_dataset(), check_labels_max_rows=limit).check_labels()
    assert (report.rows, report.partial, "Partial scan" in str(report)) == (limit, partial, partial)


def test_other_datasets_and_later_edits():
    empty = Dataset.from_list([{"prompt": "Ho", "completion": " ho"}, {"prompt": "Hi", "completion": ""}])
    trainer = trainer_for(PLAIN, eval_dataset={"dev": empty})
    for dataset in ("dev", empty, empty.select([0, 1]), trainer.eval_dataset["dev"]):
        assert found(trainer, dataset) == {"empty_completion": [1]}
    trainer.train_dataset = trainer.train_dataset.map(lambda row: {"labels": [*row["labels"][:-1], -100]})
    assert found(trainer) == {"eos_not_trained": list(range(6))}


def test_the_report_shows_text_as_text(capsys, monkeypatch):
    trainer = trainer_for([{"prompt": "[red]\x1b[2J\n你好", "completion": "😀"}], check_dataset_labels=True)
    trainer.train()
    output = capsys.readouterr().out
    assert f"  ignored | <s>[red]\\x1b[2J\\n\n  ignored | 你好\n  trained | 😀{EOS}\n" in output
    assert re.search(r' 3 +3  "<\|im_end\|>"', output) and re.search(r' 1 +-100  "<s>"', output)
    assert "\x1b" not in output and "\ufffd" not in output and "No findings" in output
    assert "\x1b[32m  trained | 😀" in trainer.check_labels().render(color=True)


def test_errors_stop_training_unless_accepted():
    rows, options = [{"input_ids": [1, 20, 21], "labels": [-100, -100, 21]}], {"check_dataset_labels": True}
    trainer = trainer_for(rows, **options)
    with pytest.raises(LabelCheckError, match=r"eos_not_trained in 1 row \(0\)"):
        trainer.train()
    assert trainer.state.global_step == 0
    assert trainer_for(rows, accept_label_findings=["eos_not_trained"], **options).train().global_step == 2
    assert trainer_for(PLAIN, max_length=16, **options).train().global_step == 2  # only warnings
    with pytest.raises(ValueError, match="eos_not_trained"):
        trainer_for(rows, accept_label_findings=["eos"])


def test_the_check_changes_nothing():
    class Collator:
        """Random, stateful, and careless with its rows."""

        def __init__(self):
            self.rng = random.Random(0)

        def __call__(self, rows):
            for row in rows:
                row["input_ids"][1] += self.rng.randrange(5) + random.randrange(5) + int(torch.randint(5, ()))
            ids = torch.tensor([row["input_ids"] for row in rows])
            return {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)}

    weights = []
    for check in (False, True):
        kwargs = {"data_collator": Collator(), "check_dataset_labels": check}
        trainer = trainer_for(copy.deepcopy([TOKENS | {"labels": TOKENS["input_ids"]}] * 6), **kwargs)
        trainer.train()
        weights.append(trainer.model.lm_head.weight)
    assert torch.equal(*weights)


def test_two_processes_print_once_and_both_stop():
    output = run_two_processes(__file__)
    assert output.count("First sample:") == 1 and output.count("<stopped>") == 2


if __name__ == "__main__":
    checkpoint()
    with pytest.raises(LabelCheckError):
        trainer_for([{"input_ids": [1, 20, 21], "labels": [-100, -100, 21]}], check_dataset_labels=True).train()
    sys.stdout.write("<stopped>")


@pytest.mark.parametrize(
    "code, spoil",
    [("labels_misaligned", lambda labels: labels[:, 1:]), ("no_trained_tokens", lambda labels: labels * 0 - 100)],
)
def test_a_collator_that_spoils_the_labels(code, spoil):
    def collate(rows):
        ids = torch.tensor([row["input_ids"] for row in rows])
        return {"input_ids": ids, "labels": spoil(ids)}

    assert found(trainer_for([TOKENS], data_collator=collate)) == {code: [0]}


def test_text_that_a_collator_loses():
    tokenizer = load()[1]

    def collate(rows):
        texts = [row["prompt"] + row["completion"].replace("Oak", "") + EOS for row in rows]
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}

    rows = [{"prompt": "Tree?", "completion": completion} for completion in (" Elm.", " An Oak tree.")]
    options = SKIP | {"remove_unused_columns": False, "completion_only_loss": False}
    assert found(trainer_for(rows, data_collator=collate, **options)) == {"content_lost": [1]}


def test_a_collator_that_fails_is_reported_with_the_row():
    def collate(rows):
        ids = torch.tensor([row["input_ids"] for row in rows])
        assert 77 not in ids, "unlucky"
        return {"input_ids": ids, "labels": ids}

    trainer = trainer_for([TOKENS, TOKENS | {"input_ids": [1, 77, 21, 22, 3]}], data_collator=collate)
    with pytest.raises(ValueError, match="Row 1 of the train dataset: the data collator fails on it: unlucky"):
        trainer.check_labels()


def test_text_that_becomes_the_unknown_token():
    tokenizer = load()[1]
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.Replace("\N{DECIDUOUS TREE}", "~")
    tokenizer.unk_token = "~"
    rows = [{"prompt": "Tree?", "completion": completion} for completion in (" Elm.", " Elm \N{DECIDUOUS TREE}")]
    (finding,) = trainer_for(rows, tokenizer=tokenizer).check_labels().findings
    assert (finding.code, finding.rows) == ("content_lost", [1]) and "has no token for" in finding.message


def test_asking_for_what_cannot_be_checked():
    with pytest.raises(ValueError, match="must be at least 1"):
        trainer_for(PLAIN, check_labels_max_rows=0)
    trainer = trainer_for(PLAIN)
    with pytest.raises(ValueError, match="no dataset named 'eval'"):
        trainer.check_labels("eval")
    with pytest.raises(ValueError, match="one dataset at a time"):
        trainer.check_labels({"a": trainer.train_dataset})
