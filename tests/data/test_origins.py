"""A row is read once, and is named by where it came from."""

import json
from pathlib import Path

import datasets
import pytest
from datasets import Dataset

from tests.support.tiny_checkpoints import EOS, chat_prompt, checkpoint, image
from tests.support.trainers import build, texts
from trl import SFTTrainer
from trl.fork.commands.file_arguments import load_splits
from trl.fork.data.layouts import converter
from trl.label_check import LabelCheckError
from trl.scripts import sft


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)


def trainer_for(name, *flags, model_type="llama"):
    words = ["--dataset_name", name, *"--use_cpu --max_steps 1 --report_to none --save_strategy no".split(), *flags]
    options, args, _, mixture = sft.make_parser().parse_args_and_config(words)
    train, test = load_splits(options, args, mixture, "sft")
    return SFTTrainer(checkpoint(model_type), args, train_dataset=train, eval_dataset=test)


def table(count=40, odd=None):
    Path("a.csv").write_text(
        "\n".join(["question,answer", *(f"{at}?,So{EOS * (at == odd)} it is." for at in range(count))])
    )
    return "a.csv"


@pytest.mark.parametrize("flags", ["", "--test_split_size 0.3", "--max_rows 39 --shuffle_dataset"])
def test_a_files_line_is_named_after_any_draw(flags):
    with pytest.raises(LabelCheckError, match=r"marker_in_text in 1 row \(a.csv, line 35\)"):
        trainer_for(table(odd=33), *flags.split()).train()


def test_every_row_is_checked():
    rows = [{"input_ids": [1, 20, 21, 3], "labels": [1, 20, 21, 3]} for _ in range(5000)]
    for at in (17, 1234, 3001, 4999):
        rows[at]["labels"] = [20, 21, 3, -100]
    with pytest.raises(LabelCheckError, match=r"labels_misaligned in 4 rows \(17, 1234, 3001, 4999\)"):
        build("sft", Dataset.from_list(rows), shuffle_dataset=True).train()
    assert len(build("sft", Dataset.from_list(rows), skip_bad_rows=True).train_dataset) == 4996


def test_each_row_is_converted_once(monkeypatch):
    calls, convert = [], converter.convert
    monkeypatch.setattr(converter, "convert", lambda *given: calls.append(1) or convert(*given))
    trainer_for(table(), "--test_split_size", "8").train()
    assert len(calls) == 40


def test_templates_make_a_row_of_its_cells():
    Path("a.jsonl").write_text(json.dumps({"Text": {"de": "Baum", "en": "tree"}, "n": 7}))
    trainer = trainer_for(
        "a.jsonl", "--prompt_template", "{n}: {text.de} {as typed}", "--answer_template", "{text.en}"
    )
    assert texts(trainer) == [(f"{chat_prompt('7: Baum {as typed}')}tree{EOS}\n", f"tree{EOS}\n")]
    with pytest.raises(SystemExit, match=r"Did you mean \{text.de\}"):
        trainer_for("a.jsonl", "--prompt_template", "{text.dee}", "--answer_template", "{n}")


def test_a_folder_for_each_class_of_image():
    for name in ("cat", "dog"):
        Path("pets", name).mkdir(parents=True)
        image(seed=len(name)).save(f"pets/{name}/1.png")
    trainer = trainer_for("pets", "--prompt_template", "Which?", "--answer_template", "{label}", model_type="qwen2_vl")
    assert [trained for _, trained in texts(trainer)] == [f"cat{EOS}\n", f"dog{EOS}\n"]


def test_images_may_be_elsewhere():
    Path("photos").mkdir()
    image().save("photos/1.png")
    Path("a.jsonl").write_text(json.dumps({"question": "Which?", "answer": "Cat", "image": "1.png"}))
    with pytest.raises(SystemExit, match="1.png"):
        trainer_for("a.jsonl", model_type="qwen2_vl")
    assert trainer_for("a.jsonl", "--image_root", "photos", model_type="qwen2_vl").train().global_step == 1
