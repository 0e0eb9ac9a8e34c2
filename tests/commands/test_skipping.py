"""Rows that the template, the processor or a weight refuses are listed together, or skipped and recorded."""

import json
from pathlib import Path

import datasets
import pytest

import trl
from tests.support.tiny_checkpoints import assistant, checkpoint, image, load, user
from tests.support.trainers import parity
from trl.fork.commands.file_arguments import load_splits
from trl.scripts import dpo, grpo, sft


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)


def trainer_for(name, rows, flags="", model_type="llama", source="data/train.jsonl"):
    """As the command builds it, with a template that refuses the word "bad"."""
    Path("data").mkdir(exist_ok=True)
    Path("data/train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    words = f"--dataset_name {source} --output_dir out --use_cpu --bf16 false {flags}".split()
    words += "--max_steps 3 --per_device_train_batch_size 4 --report_to none --save_strategy no".split()
    words += "--num_generations 2 --max_completion_length 2".split() if name == "grpo" else []
    options, args, _, mixture = {"sft": sft, "dpo": dpo, "grpo": grpo}[name].make_parser().parse_args_and_config(words)
    dataset, _ = load_splits(options, args, mixture, name)
    processor = load(model_type)[1]
    refusal = "{% if 'bad' in messages | string %}{{ raise_exception('no such word') }}{% endif %}"
    processor.chat_template = refusal + processor.chat_template
    more = {"reward_funcs": parity} if name == "grpo" else {}
    trainer = getattr(trl, f"{name.upper()}Trainer")
    return trainer(checkpoint(model_type), args=args, train_dataset=dataset, processing_class=processor, **more)


def skipped():
    return list(map(json.loads, Path("out/skipped_rows.jsonl").read_text().splitlines()))


def rows_for(name, bad=(5, 9)):
    answers = {
        "sft": {"completion": assistant("So.")},
        "dpo": {"chosen": assistant("So."), "rejected": assistant("No.")},
    }
    return [{"prompt": user("bad" if at in bad else f"{at}?")} | answers.get(name, {}) for at in range(12)]


@pytest.mark.parametrize("name", ["sft", "dpo", "grpo"])
def test_rows_that_the_template_refuses(name):
    with pytest.raises(ValueError, match=r"(?s)train.jsonl, line 6: .*no such word.* Likewise 10.*--skip_bad_rows"):
        trainer_for(name, rows_for(name))
    assert len(trainer_for(name, rows_for(name), "--skip_bad_rows").train_dataset) == 10
    assert [(line["file"], line["line"]) for line in skipped()] == [("data/train.jsonl", 6), ("data/train.jsonl", 10)]
    with pytest.raises(ValueError, match="line 2: "):
        trainer_for(name, rows_for(name, range(1, 6)), "--skip_bad_rows")


@pytest.mark.parametrize("name", ["sft", "grpo"])
def test_in_the_middle_of_a_stream(name):
    trainer = trainer_for(name, rows_for(name), "--skip_bad_rows --dataset_streaming")
    assert trainer.train().global_step == 3
    assert len(list(trainer.train_dataset)) == 10 and sorted(line["line"] for line in skipped()) == [6, 10]


def test_a_truncated_image(tmp_path):
    for name in ("whole", "cut"):
        image().save(tmp_path / f"{name}.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "cut.png").read_bytes()[:-900])
    rows = [
        row | {"images": [f"../{'cut' if at == 7 else 'whole'}.png"]} for at, row in enumerate(rows_for("sft", ()))
    ]
    trainer = trainer_for("sft", rows, "--skip_bad_rows", "qwen2_vl")
    trainer.train()
    assert [(line["line"], "cut.png" in line["cause"]) for line in skipped()] == [(8, True)]


@pytest.mark.parametrize(
    "source, flags, places",
    [("data/train.jsonl", "", [3, 8]), ("data", "", [3, 8]), ("data", "--dataset_streaming", [3, 8])],
)
def test_rows_with_a_weight(source, flags, places):
    rows = [{"text": f"Row {at}", "weight": 0.5 if at in (2, 7) else 1.0} for at in range(12)]
    if not flags:
        with pytest.raises((SystemExit, ValueError), match=f"`weight: 0.5`.* Likewise .*{places[1]}"):
            trainer_for("sft", rows, source=source)
    assert len(list(trainer_for("sft", rows, f"--skip_bad_rows {flags}", source=source).train_dataset)) == 10
    assert [line["line"] for line in skipped()] == places
