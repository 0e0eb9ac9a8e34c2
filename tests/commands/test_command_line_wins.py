"""What is typed takes the place of what a config says."""

import json
from pathlib import Path

import pytest

from tests.support.tiny_checkpoints import checkpoint
from trl.cli import main
from trl.fork.commands.file_arguments import load_splits
from trl.scripts import sft


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("train", "dev", "test"):
        rows = [{"question": f"{name} {at}?", "answer": "So.", "file": name} for at in range(6)]
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))


def configured(config):
    Path("run.yaml").write_text(json.dumps(config))
    return ["--config", "run.yaml", "--model_name_or_path", checkpoint(), "--output_dir", "out"]


@pytest.mark.parametrize(
    "config",
    [
        {"dataset_name": "train.jsonl", "dataset_eval_file": "dev.jsonl"},
        {"dataset_name": "train.jsonl", "test_split_size": 2, "max_rows": 4},
        {"datasets": [{"path": "train.jsonl"}, {"path": "dev.jsonl"}], "test_split_size": 2},
        {"dataset_eval_file": "dev.jsonl"},
    ],
)
def test_all_of_the_file_that_is_named_is_scored(config):
    flags = ["--dataset_name", "test.jsonl", "--generation_kwargs", '{"max_new_tokens": 1}']
    assert main(["evaluate", *configured(config), *flags]) == 0
    assert [json.loads(line)["file"] for line in Path("out/rows.jsonl").read_text().splitlines()] == ["test"] * 6


def test_a_split_of_an_unnamed_dataset_is_refused():
    with pytest.raises(SystemExit, match="repeat --test_split_size"):
        main(["evaluate", *configured({"test_split_size": 2}), "--dataset_name", "test.jsonl"])


def splits(config, *flags):
    options, args, _, mixture = sft.make_parser().parse_args_and_config([*configured(config), "--use_cpu", *flags])
    return [part and list(part["file"]) for part in load_splits(options, args, mixture, "sft")]


def test_a_name_takes_the_place_of_a_mixture():
    assert splits({"datasets": [{"path": "dev.jsonl"}]}, "--dataset_name", "train.jsonl") == [["train"] * 6, None]


def test_evaluation_can_be_turned_off_beside_a_split():
    config = {"dataset_name": "train.jsonl", "test_split_size": 2}
    assert splits(config, "--eval_strategy", "no") == [["train"] * 4, None]
    assert splits(config, "--dataset_eval_file", "dev.jsonl") == [["train"] * 6, ["dev"] * 6]
