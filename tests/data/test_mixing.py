"""Each row of a mixture trains as it does from its own source."""

import json
from collections import Counter

import datasets
import pytest
import torch
from datasets import Dataset

from tests.support.tiny_checkpoints import assistant, checkpoint, image, user
from tests.support.trainers import build
from trl.data_files import DataFileError
from trl.fork.data.layouts.reader import Reader
from trl.fork.data.sources.draw import Draw
from trl.fork.data.sources.mixture import mix
from trl.fork.data.sources.sources import Entry, Loading
from trl.fork.data.task import Task


def numbered(row, count=2):
    return [json.loads(json.dumps(row).replace("#", str(number))) for number in range(count)]


CALL = {"from": "function_call", "value": '{"name": "add", "arguments": {"x": 0.3}}'}
SOURCES = {
    "sft": [
        {"instruction": "Add #", "input": "to 1", "output": "Done", "id": 7},
        {"conversations": [{"from": "human", "value": "Hi #"}, CALL], "tools": '[{"name": "add"}]', "id": "x"},
        {"prompt": "#", "completion": "42"},
        {"text": "Running text #."},
        {"messages": user("Hey #") + assistant("Ho")},
    ],
    "dpo": [
        {"prompt": "Tree #?", "chosen": " Oak", "rejected": " Cod"},
        {"chosen": user("Fish #?") + assistant("Cod"), "rejected": user("Fish #?") + assistant("Oak")},
        {"system": "Be brief.", "question": "Bird #?", "chosen": "Owl", "rejected": "Elm"},
    ],
    "grpo": [{"question": "Tree #?", "answer": "Oak"}, {"prompt": user("Sum #?"), "answer": 4}],
}
SOURCES["reward"] = SOURCES["dpo"]
SOURCES["kto"] = [*SOURCES["dpo"], {"instruction": "Stone #?", "output": "Flint", "kto_tag": False}]


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")

    def write(name, rows, **options):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return Entry(str(tmp_path / name), **options)

    return write


def mixed(task, entries, test_size=None, seed=42, **options):
    return mix(entries, Loading(Reader(Task(task)), draw=Draw(seed, test_size=test_size), **options))


def sequences(task, rows, **options):
    trainer = build(task, rows, max_steps=1, **{"per_device_train_batch_size": 2} | options)
    batches = [trainer.data_collator([row]) for row in trainer.train_dataset]
    names = ["input_ids", "labels", "completion_mask", "label", "pixel_values"]
    return Counter(
        str([torch.as_tensor(batch[name]).tolist() for name in names if name in batch]) for batch in batches
    )


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("task", ["sft", "dpo", "reward", "kto"])
def test_each_row_trains_as_it_does_alone(write, task, streaming):
    sources = [numbered(row) for row in SOURCES[task]]
    entries = [write(f"{number}.jsonl", rows) for number, rows in enumerate(sources)]
    alone = sum((sequences(task, rows) for rows in sources), Counter())
    train = mixed(task, entries, streaming=streaming).train
    assert sequences(task, train) == alone
    options = {"accept_label_findings": ["content_lost"]}  # the tiny template writes no calls
    assert build(task, train, max_steps=1, per_device_train_batch_size=2, **options).train().global_step == 1


def test_only_the_assistants_turns_beside_plain_text(write):
    text, chat = numbered(SOURCES["sft"][3]), numbered(SOURCES["sft"][4])
    train = mixed("sft", [write("a.jsonl", text), write("b.jsonl", chat)]).train
    expected = sequences("sft", text) + sequences("sft", chat, assistant_only_loss=True)
    assert sequences("sft", train, assistant_only_loss=True) == expected


def test_images_in_a_dataset_and_in_files_beside_text(write, tmp_path):
    image(seed=1).save(tmp_path / "a.png")
    chat = {"messages": user("What?") + assistant("Noise")}
    (tmp_path / "hub").mkdir()
    Dataset.from_list([chat | {"images": [image(seed=2)]}]).to_parquet(tmp_path / "hub/train.parquet")
    entries = [write("a.jsonl", [chat | {"images": ["a.png"]}]), Entry(str(tmp_path / "hub"))]
    entries.append(write("b.jsonl", [{"question": "Why?", "answer": "So"}]))
    model = checkpoint("qwen2_vl")
    alone = [[chat | {"images": [image(seed=seed)]}] for seed in (1, 2)]
    alone = [Dataset.from_list(rows) for rows in (*alone, [{"question": "Why?", "answer": "So", "images": []}])]
    expected = sum((sequences("sft", rows, model=model) for rows in alone), Counter())
    assert sequences("sft", mixed("sft", entries).train, model=model) == expected


def test_reward_functions_get_each_sources_columns(write):
    seen = set()

    def reward(prompts, answer, **kwargs):
        seen.update((prompt[0]["content"], value) for prompt, value in zip(prompts, answer, strict=True))
        return [0.0] * len(prompts)

    entries = [write(f"{number}.jsonl", numbered(row, 1)) for number, row in enumerate(SOURCES["grpo"])]
    build("grpo", mixed("grpo", entries).train, reward_funcs=reward, max_steps=1).train()
    assert seen == {("Tree 0?", "Oak"), ("Sum 0?", 4)}


def test_a_pattern_with_several_layouts(write, tmp_path):
    for number, row in enumerate([SOURCES["sft"][0], SOURCES["sft"][3], SOURCES["sft"][0]]):
        write(f"part{number}.jsonl", numbered(row))
    table = mixed("sft", [Entry(str(tmp_path / "*.jsonl"))]).table
    assert [(line.split()[0], line.split()[-2]) for line in table.splitlines()[1:]] == [("part0", "4"), ("part1", "2")]


def test_streams_take_turns(write):
    entries = [write(f"{name}.jsonl", numbered({"text": name + "#"}, size)) for name, size in [("a", 4), ("b", 2)]]
    assert [row["text"] for row in mixed("sft", entries, streaming=True).train] == "a0 b0 a1 b1 a2 a3".split()


def test_a_sample_is_seeded_and_the_table_counts_it(write):
    entries = [write("a.jsonl", numbered({"text": "a#"}, 3000), max_rows=5), write("b.jsonl", numbered({"t": "b#"}))]
    entries[1].dataset_columns = {"text": "t"}
    first, again, other = (mixed("sft", entries, seed=seed) for seed in (0, 0, 1))
    assert first.train[:] == again.train[:] != other.train[:]
    assert [line.split()[2:] for line in first.table.splitlines()[1:]] == [
        ["3,000", "0", "5", "0"],
        ["2", "0", "2", "0"],
    ]


def test_fractions_are_stocks_and_show_in_the_table(write):
    entries = [
        write(f"{name}.jsonl", numbered({"text": name + "#"}, size), fraction=0.5)
        for name, size in [("a", 30), ("b", 2)]
    ]
    mixture = mixed("sft", entries)
    assert mixture.train["text"][:] == "a0 a1 b0 b1".split()
    assert mixture.table.splitlines()[1].split() == ["a", "text", "30", "0", "2", "0"]


def test_a_prompt_that_two_sources_have_stays_on_one_side(write):
    entries = [write("a.jsonl", numbered({"question": "Q#", "answer": "A"}, 20))]
    entries.append(write("b.jsonl", numbered({"query": "Q#", "response": "B"}, 20)[::-1]))
    mixture = mixed("sft", entries, 0.2)
    held = [{str(row["prompt"]) for row in rows} for rows in mixture.held_out.values()]
    assert held[0] == held[1] and len(held[0]) == 4
    assert len(mixture.train) == 32 and not held[0] & {str(row["prompt"]) for row in mixture.train}


def test_the_held_out_loss_weights_each_source_by_its_rows(write):
    entries = [write("a.jsonl", numbered(SOURCES["sft"][0], 30)), write("b.jsonl", numbered(SOURCES["sft"][3], 10))]
    mixture = mixed("sft", entries, 0.1)
    metrics = build("sft", mixture.train, eval_dataset=mixture.held_out).evaluate()
    assert metrics["eval_loss"] == pytest.approx((3 * metrics["eval_a_loss"] + metrics["eval_b_loss"]) / 4)


def test_one_error_has_the_bad_rows_of_every_file(write):
    entries = [write(f"{name}.jsonl", [*numbered({"text": "#"}, 5), {"text": ""}]) for name in "ab"]
    with pytest.raises(DataFileError, match="(?s)a.jsonl, line 6.*b.jsonl, line 6"):
        mixed("sft", entries)


@pytest.mark.parametrize(
    "task, rows, message",
    [
        ("sft", [{"input_ids": [1, 2]}, {"text": "a"}], "holds tokens"),
        ("grpo", [{"prompt": "a"}, {"query": "b"}], "plain text"),
    ],
)
def test_sources_that_do_not_go_together(write, task, rows, message):
    with pytest.raises(ValueError, match=message):
        mixed(task, [write(f"{number}.jsonl", [row]) for number, row in enumerate(rows)])
