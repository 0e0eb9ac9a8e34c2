import json
import re
import signal
import subprocess
import sys

import datasets
import pytest
from datasets import Dataset

from tests.support.service_layouts import CASES, by_the_template, qwen
from tests.support.tiny_checkpoints import assistant, checkpoint, user
from tests.support.trainers import build, texts
from trl.data_files import DataFileError, load_data_file
from trl.fork.commands.file_arguments import load_splits
from trl.scripts import kto, sft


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


def loaded(path, *flags, script=sft):
    """The train rows as a command gets them, and the records of those that it skips."""
    flags = ["--dataset_name", str(path), "--output_dir", str(path.parent / "out"), "--use_cpu", *flags]
    options, args, _, mixture = script.make_parser().parse_args_and_config(flags)
    rows = list(load_splits(options, args, mixture, script.__name__.rpartition(".")[2])[0])
    log = path.parent / "out/skipped_rows.jsonl"
    return rows, list(map(json.loads, log.read_text().splitlines())) if log.exists() else []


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
    rows, skipped = loaded(faulty, "--skip_bad_rows", "--dataset_streaming", str(streaming))
    assert [row["prompt"] for row in rows] == [f"q{line - 1}" for line in range(1, 3001) if line not in BAD]
    assert [(row["file"], row["line"]) for row in skipped] == [(str(faulty), line) for line in BAD]


def test_rows_that_only_the_reader_would_refuse(tmp_path):
    lines = ["prompt,completion,label", "a,b,TRUE", "c,d,maybe", "e,f,0", "g,h,No", "i,j,k,l", *["m,n,1"] * 4]
    rows, skipped = loaded(write(tmp_path / "a.csv", lines), "--skip_bad_rows", script=kto)
    assert sorted(row["line"] for row in skipped) == [3, 6]
    assert [row["label"] for row in rows] == [True, False, False, True, True, True, True]


def test_too_many_bad_rows_are_a_wrong_layout(tmp_path):
    with pytest.raises(SystemExit, match="Over 25% cannot be skipped"):
        loaded(write(tmp_path / "a.jsonl", GOOD[:5] + ['{"prompt": "q"}'] * 2), "--skip_bad_rows")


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
    path = write(tmp_path / name, lines)
    with pytest.raises(DataFileError, match="--dataset_transform"):
        load_data_file(path)

    code = tmp_path / "mine.py"
    code.write_text(
        'def f(row):\n    return None if row["n"] == "1" else {"prompt": row["de"], "completion": row["en"][2]}'
    )
    rows, skipped = loaded(path, "--dataset_transform", f"{code}:f", "--skip_bad_rows")
    assert [row["completion"] for row in rows] == list("UURR") and "IndexError" in skipped[0]["cause"]
    code = tmp_path / "other.py"
    code.write_text('def f(row):\n    return {"text": row["de"]}')
    assert len(loaded(path, "--dataset_transform", f"{code}:f")[0]) == 6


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
    code = tmp_path / "mine.py"
    code.write_text("import os\ndef f(row):\n    return os.kill(os.getpid(), 9) if row['prompt'] == 'q2500' else row")
    flags = ["--dataset_name", write(tmp_path / "a.jsonl", GOOD), "--dataset_transform", f"{code}:f", "--use_cpu"]
    flags += ["--model_name_or_path", checkpoint(), "--output_dir", tmp_path / "out"]
    result = subprocess.run([sys.executable, "-m", "trl.scripts.sft", *flags])
    assert result.returncode == -signal.SIGKILL
    assert list((tmp_path / "cache/trl_data_files").iterdir()) == []
