"""A margin is a number however it was typed, 0 where there is none, and named where it is not read."""

import datasets
import pytest
import torch
from datasets import Dataset

from tests.support.tiny_checkpoints import EOS, chat_prompt, logged
from tests.support.trainers import build
from trl.data_files import DataFileError, load_data_file
from trl.fork.data.layouts.reader import Reader
from trl.fork.data.sources.mixture import mix
from trl.fork.data.sources.sources import Entry, Loading
from trl.fork.data.task import Task


PAIRS = [("A fruit?", "Pear.", "Stone."), ("A tree?", "Oak.", "Fern."), ("A fish?", "Cod.", "Owl.")]
ROWS = [dict(zip(("question", "chosen", "rejected"), pair, strict=True)) for pair in PAIRS]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    lines = [";".join([*pair, margin]) for pair, margin in zip(PAIRS, ["3", "0,5", ""], strict=True)]
    (tmp_path / "all.csv").write_text("\n".join(["question;chosen;rejected;Margin", *lines]))
    (tmp_path / "two.csv").write_text("\n".join(["question;chosen;rejected;margin", *lines[:2]]))
    (tmp_path / "one.csv").write_text("\n".join(["question,chosen,rejected", ",".join(PAIRS[2])]))


def in_memory(column):
    return Dataset.from_list([row | {column: margin} for row, margin in zip(ROWS, [3, 0.5, None], strict=True)])


SOURCES = {
    "file": lambda: (load_data_file("all.csv", "reward"), {}),
    "stream": lambda: (load_data_file("all.csv", "reward", streaming=True), {}),
    "mixture": lambda: (mix([Entry("one.csv"), Entry("two.csv")], Loading(Reader(Task.REWARD))).train, {}),
    "dataset": lambda: (in_memory("Margin"), {}),
    "mapped": lambda: (in_memory("gap"), {"dataset_columns": {"margin": "gap"}}),
}


@pytest.mark.parametrize("source", SOURCES)
def test_the_loss_has_the_margins(source):
    rows, options = SOURCES[source]()
    trainer = build("reward", rows, max_steps=1, per_device_train_batch_size=3, **options)

    def score(question, answer):
        ids = trainer.processing_class(
            f"{chat_prompt(question)}{answer}{EOS}\n", add_special_tokens=False, return_tensors="pt"
        )
        return trainer.model(**ids.to(trainer.model.device)).logits.item()

    gaps = torch.tensor([score(question, good) - score(question, bad) for question, good, bad in PAIRS])
    expected = -torch.nn.functional.logsigmoid(gaps - torch.tensor([3, 0.5, 0])).mean()
    trainer.train()
    assert logged(trainer, "loss")[0] == pytest.approx(expected.item(), abs=1e-3)


def test_what_is_no_number_is_named(tmp_path):
    (tmp_path / "bad.csv").write_text((tmp_path / "all.csv").read_text().replace("0,5", "high"))
    with pytest.raises(DataFileError, match="line 3: its `margin` is 'high'"):
        load_data_file("bad.csv", "reward")
    with pytest.raises(ValueError, match="Row 0 .*`ref_chosen_logps` is ''"):
        build("dpo", [ROWS[0] | {"ref_chosen_logps": None}])


def test_dpo_says_that_it_reads_no_margin(caplog):
    build("dpo", load_data_file("all.csv", "dpo"))
    assert "`margin` is not read" in caplog.text
