import json
import re
import signal
import subprocess
import sys

import datasets
import pytest
from datasets import Dataset

from tests.support.service_layouts import CASES, by_the_template, qwen
from tests.support.tiny_checkpoints import assistant, user
from tests.support.trainers import build, texts
from trl.data_files import DataFileError, load_data_file


GOOD = [json.dumps({"prompt": f"q{number}", "completion": f"a{number}"}) for number in range(3000)]
BAD = {
    1: '{"prompt": "q"}',
    7: '{"prompt": "cut',
    1500: '{"prompt": "q", "completion": " "}',
    2999: "oops",
    3000: '{"prompt": "x"}',
}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def write(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


@pytest.fixture
def faulty(tmp_path):
    return write(tmp_path / "a.jsonl", [BAD.get(line, text) for line, text in enumerate(GOOD, 1)])


def test_one_error_has_every_bad_row_by_cause(faulty):
    with pytest.raises(DataFileError) as caught:
        load_data_file(faulty)
    missing, invalid, empty, summary = str(caught.value).splitlines()
    assert re.search("line 1: `completion` is missing.* Likewise 3000", missing)
    assert re.search("line 7: this is not valid JSON.* Likewise 2999", invalid)
    assert "line 1500: `completion` is empty" in empty
    assert re.search("5 of the 3,000 rows.*--skip_bad_rows", summary)


@pytest.mark.parametrize("streaming", [False, True])
def test_skipping_keeps_all_the_others(faulty, streaming):
    skipped = []
    rows = list(load_data_file(faulty, streaming=streaming, skipped=skipped))
    assert rows == [json.loads(text) for line, text in enumerate(GOOD, 1) if line not in BAD]
    assert [(row["file"], row["line"]) for row in skipped] == [(str(faulty), line) for line in BAD]


def test_rows_that_only_the_reader_would_refuse(tmp_path):
    lines = ["prompt,completion,label", "a,b,TRUE", "c,d,maybe", "e,f,0", "g,h,No", "i,j,k,l", *["m,n,1"] * 4]
    skipped = []
    rows = load_data_file(write(tmp_path / "a.csv", lines), "kto", skipped=skipped)
    assert [row["line"] for row in skipped] == [3, 6]
    trainer = build("kto", rows, per_device_train_batch_size=2)
    assert sorted(trainer.train_dataset["label"]) == [False] * 2 + [True] * 5


def test_too_many_bad_rows_are_a_wrong_layout(tmp_path):
    with pytest.raises(DataFileError, match="Over 25% cannot be skipped"):
        load_data_file(write(tmp_path / "a.jsonl", GOOD[:5] + ['{"prompt": "q"}'] * 2), skipped=[])


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_a_transform_reads_any_layout(tmp_path, name):
    rows = [
        {"de": word, "en": word.upper(), "n": str(len(word))} for word in ["Baum", "x", "Haus", "Tor", "Ei", "Uhr"]
    ]
    lines = (
        ["Vocabulary", "de;en;n", *(";".join(row.values()) for row in rows)]
        if name == "a.csv"
        else map(json.dumps, rows)
    )
    path, skipped = write(tmp_path / name, lines), []
    with pytest.raises(DataFileError, match="--dataset_transform"):
        load_data_file(path)

    def transform(row):
        return None if row["n"] == "1" else {"prompt": row["de"], "completion": row["en"][2]}

    assert load_data_file(path, transform=transform, skipped=skipped)["completion"][:] == list("UURR")
    assert "IndexError" in skipped[0]["cause"]
    assert len(load_data_file(path, transform=lambda row: {"text": row["de"]})) == 6


@pytest.mark.parametrize("name", CASES)
def test_a_services_layout_from_a_file(tmp_path, name):
    row, meant = CASES[name]
    rows = load_data_file(write(tmp_path / "a.jsonl", [json.dumps(row)]))
    assert texts(build("sft", rows, processing_class=qwen(), max_length=None))[0][0] == by_the_template(meant)


def test_calls_given_as_text_need_no_content(tmp_path):
    turns = [*user("Light it."), {"role": "assistant", "content": None, "function_calls": "lamp()"}, *assistant("Ok")]
    assert load_data_file(write(tmp_path / "a.jsonl", [json.dumps({"messages": turns})]))[0]["messages"] == turns


@pytest.mark.parametrize("name", ["a.parquet", "a.json"])
def test_the_limit_on_a_row_holds_in_every_format(tmp_path, name):
    rows = [{"text": "a"}, {"text": "a" * 16_000_001}]
    if name == "a.parquet":
        Dataset.from_list(rows).to_parquet(tmp_path / name)
    else:
        write(tmp_path / name, [json.dumps({"data": rows})])
    with pytest.raises(DataFileError, match="2: this row is over the limit"):
        load_data_file(tmp_path / name)


def test_a_killed_load_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    program = (
        "import os, sys; from trl.data_files import load_data_file; "
        "load_data_file(sys.argv[1], transform=lambda row: os.kill(os.getpid(), 9) if row['prompt'] == 'q2500' else row)"
    )
    result = subprocess.run([sys.executable, "-c", program, write(tmp_path / "a.jsonl", GOOD)])
    assert result.returncode == -signal.SIGKILL
    assert list((tmp_path / "cache/trl_data_files").iterdir()) == []
