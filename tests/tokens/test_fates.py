"""What becomes of a long row."""

import numpy as np
import pytest
from datasets import Dataset

from tests.support.tiny_checkpoints import assistant, checkpoint, load, user
from tests.support.tiny_families import merging_tokenizer, template
from tests.support.trainers import build
from trl.data_files import load_data_file
from trl.fork.data.example import Example
from trl.fork.tokens import render
from trl.label_check import LabelCheckError


TEXT = " ".join(f"word{number}" for number in range(300))


def random_rows(count=300):
    """Each row trains a few tokens, or none, anywhere. Its `number` says which it is."""
    rng, rows = np.random.default_rng(0), []
    for number in range(count):
        ids = rng.integers(5, 200, rng.integers(1, 20))
        labels = np.where(rng.random(len(ids)) < 0.15, ids, -100)
        rows.append({"input_ids": ids.tolist(), "labels": labels.tolist(), "number": number})
    return rows


@pytest.mark.filterwarnings("ignore:.*keep_end")
@pytest.mark.parametrize("form", ["table", "shuffled", "stream"])
@pytest.mark.parametrize(("mode", "kept"), [("keep_start", slice(6)), ("keep_end", slice(-6, None))])
def test_a_row_is_cut_or_dropped_beside_its_other_columns(form, mode, kept):
    table = Dataset.from_list([row for row in random_rows() if max(row["labels"]) > 0])
    table = table.shuffle(seed=0) if form == "shuffled" else table
    dataset = table.to_iterable_dataset() if form == "stream" else table
    trainer = build("sft", dataset, max_length=6, truncation_mode=mode, max_steps=1, check_dataset_labels=False)
    cut = [row | {name: row[name][kept] for name in ("input_ids", "labels")} for row in table]
    expected = [row for row in cut if max(row["labels"]) > 0]
    assert 0 < len(expected) < len(table) and list(trainer.train_dataset) == expected


@pytest.mark.parametrize("name", ["sft", "dpo", "kto", "reward"])
def test_by_default_nothing_is_cut(name):
    answers = {"chosen": " a", "rejected": " b"} if name in ("dpo", "reward") else {"completion": " a", "label": True}
    model = checkpoint(max_position_embeddings=4096)
    trainer = build(name, [{"prompt": TEXT} | answers] * 2, model, per_device_train_batch_size=2)
    batch = next(iter(trainer.get_train_dataloader()))
    assert batch["attention_mask"].sum(1).min() == len(load()[1].encode(f"{TEXT} a")) + 1 > 2000


def trained_once(rows):
    return [token for row in rows for token in row["input_ids"][1:]]


@pytest.mark.parametrize("streams", [False, True])
def test_past_the_models_positions_text_is_split(streams):
    dataset = Dataset.from_list([{"text": TEXT}, {"text": "Short."}])
    model, tokenizer = checkpoint(max_position_embeddings=500), load()[1]
    rows = list(build("sft", dataset.to_iterable_dataset() if streams else dataset, model, max_steps=1).train_dataset)
    assert [len(row["input_ids"]) for row in rows[:4]] == [500] * 4
    assert tokenizer.decode(trained_once(rows)) == f"{TEXT}{tokenizer.eos_token}Short.{tokenizer.eos_token}"


def test_past_the_models_positions_a_conversation_is_a_bad_row():
    rows = [{"messages": user("Why?") + assistant(text)} for text in ("So.", "Thus.", "Well.", TEXT)]
    model = checkpoint(max_position_embeddings=500)
    with pytest.raises(LabelCheckError, match="Row 3 of the train dataset: it has .* for 500 positions"):
        build("sft", rows, model).train()
    assert len(build("sft", rows, model, skip_bad_rows=True).train_dataset) == 3


def test_a_document_is_split_at_max_length(write):
    rows = list(build("sft", load_data_file(write("notes.md", TEXT)), max_length=100).train_dataset)
    assert max(len(row["input_ids"]) for row in rows) == 100
    assert load()[1].decode(trained_once(rows), skip_special_tokens=True) == TEXT


@pytest.mark.parametrize("longest", [10, 300])
def test_packed_rows_hold_1024_tokens_or_the_longest_row(longest):
    rows = [{"prompt": "Why?", "completion": " so" * 30}] * 40 + [{"prompt": "Why?", "completion": " word" * longest}]
    trainer = build("sft", rows, checkpoint(max_position_embeddings=4096), packing=True)
    lengths = [len(load()[1].encode(row["prompt"] + row["completion"])) + 1 for row in rows]
    assert sorted(length for row in trainer.train_dataset for length in row["seq_lengths"]) == sorted(lengths)
    assert 0.9 < max(len(row["input_ids"]) for row in trainer.train_dataset) / max(1024, *lengths) <= 1


def test_padding_that_the_mask_marks_is_not_trained():
    tokenizer = load()[1]
    texts = [f"{text}{tokenizer.eos_token}" for text in ("An oak.", "A fern, I think.")]
    trainer = build("sft", Dataset.from_dict(dict(tokenizer(texts, padding=True))))
    assert trainer.train_dataset["labels"][:] == tokenizer(texts)["input_ids"]


def test_a_long_text_has_the_same_tokens_in_windows(monkeypatch):
    renderer = render.Renderer(merging_tokenizer(template("qwen2_5")))
    example = Example("", [TEXT.replace("7 ", "\n\n  ")])
    expected = renderer(example).sequences[0].ids
    monkeypatch.setattr(render, "_WINDOW", 300), monkeypatch.setattr(render, "_CONTEXT", 40)
    assert renderer(example).sequences[0].ids == expected
