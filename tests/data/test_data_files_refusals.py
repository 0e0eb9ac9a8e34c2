"""What the loader and the scripts' arguments refuse, or read with a warning."""

import gzip

import openpyxl
import pytest

from tests.support.exports import ROWS, lines, save_sheet
from tests.support.tiny_checkpoints import assistant, user
from trl.data_files import DataFileError, load_data_file
from trl.fork.commands.file_arguments import load_splits
from trl.scripts import sft


HEADER = ["prompt", "completion"]
CHAT = {"messages": user("Tree?") + assistant("Oak.")}
ERRORS = {
    "line 2: the key 'prompt' appears twice": [ROWS[0], ROWS[1] | {"Prompt": "Why?"}],
    "line 2: this row has prompt, completion, but the file has text": [{"text": "Oak."}, ROWS[0] | {"text": "A."}],
    "line 2: expected an object": [ROWS[0], "Oak."],
    "line 2: `messages` must be a list of messages such as": [CHAT, {"messages": ["Tree?"]}],
    "line 2: .*text": [CHAT, {"messages": user(["Tree?"])}],
    "line 2: `input_ids` must be a list of token ids": [{"input_ids": [1, 2]}, {"input_ids": [1, 2.5]}],
}


@pytest.mark.parametrize("message", ERRORS)
def test_a_malformed_row(message, write):
    with pytest.raises(DataFileError, match=message):
        load_data_file(write("a.jsonl", lines(ERRORS[message])))


def test_a_row_just_past_the_limit(write):
    with pytest.raises(DataFileError, match="line 1: this row is over the limit"):
        load_data_file(write("a.jsonl", lines([{"text": "a" * 16_000_000}])))


def test_a_file_that_is_missing_or_cut_short(write, tmp_path):
    with pytest.raises(DataFileError, match="there is no such file"):
        load_data_file(tmp_path / "a.jsonl")
    with pytest.raises(DataFileError, match="the file cannot be read"):
        load_data_file(write("a.jsonl.gz", gzip.compress(lines(ROWS).encode())[:-10]))


@pytest.mark.parametrize(
    "encoding, message", [("utf-9", "is not an encoding"), ("ascii", "line 3: this is not valid")]
)
def test_a_wrong_encoding(encoding, message, write):
    with pytest.raises(DataFileError, match=message):
        load_data_file(write("a.csv", "prompt,completion\nTree?,Oak.\nShop?,Café\n"), encoding=encoding)


@pytest.mark.parametrize(
    "name, content, note",
    [
        ("a.jsonl", lines([{"text": '[{"role": "user", "content": "Hi"}]'}]), "`text` looks like messages"),
        ("a.csv", "prompt,,completion\nTree?,7,Oak.\n", "left out a column that has no name"),
        ("a.tsv", 'text\n"Oak\nand moss"\n', "read as one cell"),
    ],
)
def test_what_was_guessed_is_said(name, content, note, write, caplog):
    assert len(load_data_file(write(name, content))) == 1
    assert note in caplog.text


@pytest.mark.parametrize("cell, message", [("#DIV/0!", "shows the error #DIV/0!"), ("=1+1", "formula")])
def test_a_cell_with_no_value_is_a_bad_row(write, cell, message):
    with pytest.raises(DataFileError, match=f"row 3: .*{message}"):
        load_data_file(save_sheet(write("a.xlsx", ""), [HEADER, ["Half?", 0.5], ["Sum?", cell]]))


def test_a_short_row_of_a_table_is_a_bad_row(write):
    with pytest.raises(DataFileError, match="line 3: this row has 2 of 3 cells"):
        load_data_file(write("a.csv", "prompt,completion,id\na,b,1\nc,d"))


def test_merged_cells_are_read_and_a_second_sheet_is_not_passed_over(write):
    path = save_sheet(write("a.xlsx", ""), [HEADER, ["Tree?", "Oak"], [None, "Elm"]])
    book = openpyxl.load_workbook(path)
    book.active.merge_cells("A2:A3")
    book.save(path)
    assert [list(row.values()) for row in load_data_file(path)] == [["Tree?", "Oak"], ["Tree?", "Elm"]]
    sheet = book.create_sheet("More")
    sheet.append(HEADER), sheet.append(["Fish?", "Cod"])
    book.save(path)
    with pytest.raises(DataFileError, match="'More'.* all hold rows"):
        load_data_file(path)


def test_an_answer_that_is_an_object_is_its_json(write):
    path = write("a.jsonl", lines([ROWS[0], ROWS[1] | {"completion": {"a": "b"}}]))
    assert load_data_file(path)[1]["completion"] == '{"a": "b"}'


@pytest.mark.parametrize(
    "rows, message",
    [
        ([], "the workbook is empty"),
        ([["a", "b"]], "found the columns"),
        ([HEADER, ["a"] * 1001], "row 2: it is over"),
    ],
)
def test_a_workbook_that_cannot_be_used(rows, message, write):
    with pytest.raises(DataFileError, match=message):
        load_data_file(save_sheet(write("a.xlsx", ""), rows))


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--dataset_name a.jsonl --test_split_size 5", "cannot be held out of 2 rows"),
        ("--dataset_name a.jsonl --test_split_size 1 --dataset_eval_file a.jsonl", "not both"),
        ("--dataset_name a.jsonl --test_split_size 1 --dataset_test_split train", "must differ"),
        ("--dataset_name a.jsonl --eval_strategy epoch", "nothing to evaluate on"),
        ("--dataset_name ../data --dataset_train_split other", "no split 'other'"),
        ("", "There is no dataset"),
    ],
)
def test_flags_that_do_not_go_together(flags, message, write, tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    write("data/a.jsonl", lines(ROWS))
    monkeypatch.chdir(tmp_path / "data")
    script, args, _, mixture = sft.make_parser().parse_args_and_config([*flags.split(), "--use_cpu"])
    with pytest.raises((SystemExit, ValueError), match=message):
        load_splits(script, args, mixture, "sft")
