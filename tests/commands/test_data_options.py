"""The options that choose and complete a command's rows."""

import json
from collections import Counter

import datasets
import pytest

from tests.support.tiny_checkpoints import EOS, assistant, chat_prompt, checkpoint, user
from tests.support.trainers import build, texts
from trl import SFTTrainer
from trl.fork.commands.file_arguments import load_splits
from trl.scripts import grpo, sft


MAPPING = {"question": "text", "answer": "topic"}
SIZES = {"late": 30, "charge": 12, "empty": 8}  # the file is sorted by these


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    lines = [f"Query {number} of {topic},{topic}" for topic, size in SIZES.items() for number in range(size)]
    (tmp_path / "hub").mkdir()
    for name in ("a.csv", "hub/train.csv", "hub/test.csv"):
        (tmp_path / name).write_text("\n".join(["text,topic", *lines]))


def parsed(flags, *more, name="a.csv", script=sft, columns=MAPPING):
    words = [*flags.split(), *more, "--dataset_name", name, "--dataset_columns", json.dumps(columns)]
    options, args, _, mixture = script.make_parser().parse_args_and_config([*words, "--use_cpu", "--bf16", "false"])
    return args, load_splits(options, args, mixture, script.__name__.rpartition(".")[2])


def splits(*flags, **options):
    return parsed(*flags, **options)[1]


def said(dataset, column):
    return [turns[-1]["content"] for turns in dataset[column]]


def seen(args, dataset):
    return [text for text, _ in texts(SFTTrainer(checkpoint(), args, train_dataset=dataset, eval_dataset=dataset))]


@pytest.mark.parametrize("name", ["a.csv", "hub"])
def test_each_value_gets_an_equal_share(name):
    train, test = splits("--max_rows 18 --stratify_by Topic --test_split_size 6", name=name)
    assert Counter(said(train, "completion")) == dict.fromkeys(SIZES, 4) and Counter(
        said(test, "completion")
    ) == dict.fromkeys(SIZES, 2)
    assert not set(said(train, "prompt")) & set(said(test, "prompt"))


def test_a_value_with_too_few_rows_is_named(caplog):
    assert Counter(said(splits("--max_rows 30 --stratify_by topic")[0], "completion")) == {
        "late": 11,
        "charge": 11,
        "empty": 8,
    }
    assert "'empty' gives 8" in caplog.text


@pytest.mark.parametrize("more", ["", "--stratify_by topic"])
def test_a_sample_is_seeded_and_a_later_stage_can_skip_it(more):
    def queries(flags):
        return set(said(splits(f"{flags} {more}")[0], "prompt"))

    first = queries("--max_rows 12")
    assert first == queries("--max_rows 12") != queries("--max_rows 12 --data_seed 1")
    assert queries("--skip_rows 12") == queries("--max_rows 99") - first and len(first) == 12
    assert not queries("--skip_rows 12 --max_rows 30") & first


@pytest.mark.parametrize("source", ["Be brief.", "system.txt"])
@pytest.mark.parametrize("flags, name", [("", "a.csv"), ("--dataset_streaming", "a.csv"), ("", "hub")])
def test_a_system_prompt(tmp_path, source, flags, name):
    (tmp_path / "system.txt").write_text("Be brief.\n", encoding="utf-8-sig")
    flags += " --eval_strategy steps --max_steps 1" + " --dataset_eval_file a.csv" * (name == "a.csv")
    args, parts = parsed(flags, "--system_prompt", source, name=name)
    for dataset in parts:
        assert "Be brief." not in str(next(iter(dataset)))
        assert seen(args, dataset)[0].startswith(
            f"<|im_start|>system\nBe brief.{EOS}\n{chat_prompt('Query 0 of late')}"
        )


def test_a_rows_own_system_prompt_wins(tmp_path):
    rows = [{"prompt": "Why?", "completion": "So.", "system": system} for system in ("Own.", "")]
    (tmp_path / "b.jsonl").write_text("\n".join(map(json.dumps, rows)))
    args, (train, _) = parsed("--system_prompt Given.", name="b.jsonl", columns={})
    expected = [
        f"<|im_start|>system\n{system}<|im_end|>\n{chat_prompt('Why?')}So.<|im_end|>\n"
        for system in ("Own.", "Given.")
    ]
    assert seen(args, train) == expected


@pytest.mark.parametrize(
    "flags, columns, message",
    [
        ("", {"completion": "topic"}, 'maps `topic` to `completion`.*{"question": "text", "answer": "topic"}'),
        ("--system_prompt Hi", {}, "no place for --system_prompt"),
        ("--system_prompt gone.txt", MAPPING, "looks like a file"),
        ("--stratify_by topic", MAPPING, "Add --max_rows"),
        ("--stratify_by kind --max_rows 3", MAPPING, "names `kind`, but the columns"),
        ("--max_rows 0", MAPPING, "from 1 up"),
        ("--skip_rows 50", MAPPING, "leaves none of the 50 rows"),
    ],
)
def test_refusals(flags, columns, message):
    with pytest.raises(SystemExit, match=message):
        splits(flags, columns=columns)


@pytest.mark.parametrize(
    "name, row, columns",
    [
        ("sft", {"messages": user("Why?") + assistant("So."), "x": "Hi"}, {"instruction": "x"}),
        ("sft", {"input_ids": [1, 2], "x": "Hi", "y": "Ho"}, {"prompt": "x", "completion": "y"}),
        ("dpo", {"prompt": "Why?", "chosen": "So.", "rejected": "No.", "x": "[]"}, {"tools": "x"}),
    ],
)
def test_a_mapped_column_is_read_or_refused(name, row, columns):
    with pytest.raises(ValueError, match="maps `x` to"):
        build(name, [row], dataset_columns=columns)


def test_a_reward_functions_argument_is_named_and_can_be_mapped(tmp_path):
    (tmp_path / "mine.py").write_text("def right(completions, solution, **_):\n    return [1.0] * len(solution)\n")
    with pytest.raises(SystemExit, match='`right` needs `solution`.*{"solution": "your_column"}'):
        splits("--reward_funcs mine.py:right", script=grpo)
    columns = {"question": "text", "solution": "topic"}
    train, _ = splits("--reward_funcs mine.py:right", script=grpo, columns=columns)
    seen = []
    reward = lambda solution, **_: seen.extend(solution) or [0.0] * len(solution)  # noqa: E731
    build("grpo", train.take(2), reward_funcs=reward, dataset_columns=columns, max_steps=1).train()
    assert seen == ["late"] * 4
    with pytest.raises(SystemExit, match="'promt'.* are not among ours"):
        splits("", script=grpo, columns={"promt": "text"})
