"""Samples, skips and splits are slices of one order, which follows from the seed and from what a row holds."""

import json
import random
import shutil
from collections import Counter
from pathlib import Path

import datasets
import pytest

from tests.support.tiny_checkpoints import checkpoint, image
from trl.cli import main
from trl.fork.commands.file_arguments import load_splits
from trl.scripts import dpo, grpo, kto, reward, sft


SEEDS = pytest.mark.parametrize("seed", range(3))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)


def questions(seed, count=200, prompts=None):
    rng = random.Random(seed)
    words = [f"Why {rng.random()}?" for _ in range(prompts or count)]
    return [{"id": at, "question": words[at % len(words)], "answer": f"So {at}."} for at in range(count)]


def write(rows, name="rows.jsonl"):
    Path(name).write_text("\n".join(map(json.dumps, rows)))
    return name


def ids(rows, flags, script=sft, name=None):
    """Those of the rows that are trained on, and of those that are held out."""
    words = ["--dataset_name", name or write(rows), "--use_cpu", "--output_dir", "out", *flags.split()]
    options, args, _, mixture = script.make_parser().parse_args_and_config(words)
    parts = load_splits(options, args, mixture, script.__name__.rpartition(".")[2])
    return [sorted(row["id"] for row in part or ()) for part in parts]


@pytest.fixture
def hub(monkeypatch):
    """Serves `rows.jsonl` under a name of the Hub."""
    load = datasets.load_dataset
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda _, streaming, **options: load("json", data_files="rows.jsonl", split="train", streaming=streaming),
    )
    return "someone/rows"


@SEEDS
def test_a_file_a_stream_of_it_and_a_dataset_agree(seed, hub):
    rows, flags = questions(seed), f"--seed {seed} --skip_rows 7 --max_rows 20 --test_split_size 8"
    train, test = ids(rows, flags)
    assert (len(train), len(test), len({*train, *test})) == (12, 8, 20)
    assert ids(rows, f"{flags} --dataset_streaming") == ids(rows, flags, name=hub) == [train, test]
    assert ids(rows, f"{flags} --data_seed 99") != [train, test]


@SEEDS
@pytest.mark.parametrize("size", [8, 0.3])
def test_a_stream_that_cannot_be_ordered_trains_on_no_prompt_that_it_holds_out(seed, size, hub):
    rows = questions(seed, prompts=30)
    write(rows)
    train, test = ids(rows, f"--dataset_streaming --skip_rows 5 --max_rows 60 --test_split_size {size}", name=hub)
    assert train and test and {*train, *test} <= set(range(5, 65))
    assert not {at % 30 for at in train} & {at % 30 for at in test}


@SEEDS
def test_an_edit_of_the_file_moves_no_more_rows_than_it_has(seed):
    rng, rows = random.Random(seed), questions(seed)
    train, test = ids(rows, "--test_split_size 20")
    assert ids(rng.sample(rows, len(rows)), "--test_split_size 20") == [train, test]
    assert ids([row | {"answer": "Other."} for row in rows], "--test_split_size 20") == [train, test]
    for gone in (rng.choice(train), rng.choice(test)):
        _, after = ids([row for row in rows if row["id"] != gone], "--test_split_size 20")
        assert len(set(after) & set(train)) == (gone in test)


@SEEDS
@pytest.mark.parametrize("more", ["", "--stratify_by answer"])
def test_slices_do_not_meet(seed, more):
    rows = [row | {"answer": "abc"[row["id"] % 3]} for row in questions(seed)]
    slices = [ids(rows, f"{skip} --max_rows 50 {more}")[0] for skip in ("", "--skip_rows 50", "--skip_rows 100")]
    assert sorted(sum(slices, [])) == ids(rows, f"--max_rows 150 {more}")[0] and len(set(sum(slices, []))) == 150


def test_strata_ignore_case_and_spaces():
    topics = ["card", " CARD", "Card ", "loan"]
    rows = [row | {"topic": topics[row["id"] % 4]} for row in questions(0)]
    train, test = ids(rows, "--stratify_by topic --max_rows 40 --test_split_size 10")
    assert [Counter(at % 4 == 3 for at in part) for part in (train, test)] == [{0: 15, 1: 15}, {0: 5, 1: 5}]


@SEEDS
def test_every_command_holds_out_the_same_prompts_whatever_it_finds_bad(seed):
    rows, flags = questions(seed, 60), "--test_split_size 15 --skip_bad_rows"
    _, held = ids(rows, flags)
    some_blank = [row | {"answer": ""} if row["id"] % 7 == 0 else row for row in rows]
    pairs = [{"id": row["id"], "question": row["question"], "chosen": "Yes", "rejected": "No"} for row in rows]
    assert ids(some_blank, flags)[1] == [at for at in held if at % 7]
    assert ids(some_blank, flags, grpo)[1] == ids(pairs, flags, dpo)[1] == ids(pairs, flags, reward)[1] == held
    assert ids([row | {"label": True} for row in rows], flags, kto)[1] == held

    words = ["--model_name_or_path", checkpoint(), "--dataset_name", write(some_blank), *flags.split()]
    words += ["--generation_kwargs", '{"max_new_tokens": 1}']
    assert main(["evaluate", *words, "--output_dir", "scores"]) == 0
    assert main(["generate", *words, "--output_file", "more.jsonl"]) == 0
    scored, asked = (
        map(json.loads, Path(name).read_text().splitlines()) for name in ("scores/rows.jsonl", "more.jsonl")
    )
    assert [row["id"] for row in scored] == [at for at in held if at % 7]
    assert [row["id"] for row in asked] == [at for at in range(60) if at not in held]


@SEEDS
def test_the_questions_of_an_image_stay_together(seed):
    for number in range(20):
        image(seed=number).save(f"{number}.png")
    rows = [row | {"image": f"{row['id'] % 20}.png"} for row in questions(seed, 40)]
    train, test = ids(rows, f"--test_split_size 10 --seed {seed}")
    assert len(test) == 10 and not {at % 20 for at in train} & {at % 20 for at in test}


def test_a_folder_of_images_has_the_same_split_wherever_it_is():
    for number in range(20):
        Path(f"here/{number % 2}").mkdir(parents=True, exist_ok=True)
        image(seed=number).save(f"here/{number % 2}/{number}.png")
    shutil.copytree("here", "else/where")
    splits = []
    for name in ("here", "else/where"):
        words = ["--dataset_name", name, "--prompt_template", "What?", "--answer_template", "{label}", "--use_cpu"]
        options, args, _, mixture = sft.make_parser().parse_args_and_config([*words, "--test_split_size", "10"])
        splits.append({Path(row["image"]).name for row in load_splits(options, args, mixture, "sft")[1]})
    assert len(splits[0]) == 10 and splits[0] == splits[1]


def test_a_model_of_an_earlier_draw_is_not_scored_without_a_word(caplog):
    words = ["--dataset_name", write(questions(0, 12)), "--test_split_size", "4"]
    flags = "--max_steps 1 --use_cpu --report_to none --output_dir new".split()
    sft.main(*sft.make_parser().parse_args_and_config([*words, *flags, "--model_name_or_path", checkpoint()]))
    words += ["--generation_kwargs", '{"max_new_tokens": 1}', "--output_dir", "scores", "--overwrite"]
    assert main(["evaluate", *words, "--model_name_or_path", "new"]) == 0 and "drew other rows" not in caplog.text
    mark = Path("new/last_run.json")
    mark.write_text(json.dumps(json.loads(mark.read_text()) | {"version": 1}))
    assert main(["evaluate", *words, "--model_name_or_path", "new"]) == 0 and "drew other rows" in caplog.text
