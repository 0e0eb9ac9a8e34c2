"""Continued pre-training: a file is a document, and what is lost of it is said."""

import datasets
import pytest

from tests.support.tiny_checkpoints import EOS, assistant, checkpoint, user
from tests.support.trainers import build, texts
from trl.data_files import DataFileError, load_data_file
from trl.fork.commands.file_arguments import load_splits
from trl.scripts import sft


TEXT = "The mill stood by\nthe river.\n\nIts wheel turned.\n"


@pytest.fixture(autouse=True)
def documents(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/a.txt").write_text(TEXT, encoding="utf-16", newline="\r\n")
    (tmp_path / "docs/b.txt").write_text(" \n")
    (tmp_path / "docs/c.md").write_text("# Tïtle", encoding="utf-8-sig")


def rows(name):
    options, args, _, mixture = sft.make_parser().parse_args_and_config(["--dataset_name", name, "--bf16", "false"])
    return load_splits(options, args, mixture, "sft")[0]


def test_each_file_is_one_row(caplog):
    assert [trained for _, trained in texts(build("sft", rows("docs/*")))] == [f"<s>{TEXT}{EOS}", f"<s># Tïtle{EOS}"]
    assert "b.txt: this document is empty" in caplog.text
    with pytest.raises(DataFileError, match="is empty"):
        load_data_file("docs/b.txt")


def test_a_folder_is_read_as_its_documents(tmp_path):
    (tmp_path / "lines").mkdir()
    (tmp_path / "lines/train.txt").write_text(TEXT)
    assert list(rows("lines")["text"]) == list(rows("lines/*.txt")["text"]) == [TEXT]


def test_the_share_that_is_cut_off_and_the_remedy(caplog):
    documents = [{"text": "a" * 98}, {"text": "b" * 18}]  # with BOS and EOS, 120 tokens
    trainer = build("sft", documents, max_length=20, max_steps=1)
    trainer.train()
    assert "`max_length` cuts off 66.7%" in str(trainer.check_labels()) and "truncated in 1 row (0)" in caplog.text
    report = build("sft", documents, max_length=20, packing=True, packing_strategy="bfd_split").check_labels()
    assert not report.findings and report.tokens == 120


def test_a_conversation_that_packing_splits():
    chats = [{"messages": user("Why?") + assistant(answer)} for answer in ("So.", "So. " * 20)]
    report = build("sft", chats, max_length=40, packing=True, packing_strategy="bfd_split").check_labels()
    assert [(finding.code, finding.rows) for finding in report.findings] == [("answer_split", [1])]


@pytest.mark.parametrize("name", ["sft", "dpo"])
def test_a_row_past_the_models_positions(name):
    answers = [
        {"completion": text} if name == "sft" else {"chosen": "a", "rejected": text} for text in ("b", "b" * 140)
    ]
    data, model = [{"prompt": "Hi"} | answer for answer in answers], checkpoint("gpt2", n_positions=128)
    with pytest.raises(ValueError, match=r"too_long in 1 row \(1\).*144 tokens for 128 positions"):
        build(name, data, model).train()
    assert build(name, data, model, max_length=128, max_steps=1).train().global_step == 1
