import csv
import gzip
import json
import random

import datasets
import pytest

from tests.support.data_files import JSONL, ROWS, table
from tests.support.reading import read
from tests.support.tiny_checkpoints import assistant, image, user
from trl.data_files import DataFileError, load_data_file
from trl.fork.data.files.loader import is_data_file


pytestmark = pytest.mark.quick


FORMS = {
    "plain.csv": (table(), None),
    "bom.csv": (table().encode("utf-8-sig"), None),
    "old-mac.csv": (table(lineterminator="\r"), None),
    "semicolons.CSV": (table(delimiter=";", quoting=csv.QUOTE_ALL), None),
    "pipes.csv": ("sep=|\n" + table(delimiter="|"), None),
    "excel-unicode.tsv": (table(delimiter="\t").encode("utf-16"), None),
    "no-bom.csv": (table().encode("utf-16-le"), ""),
    "windows.csv": (table().encode("cp1252"), "cp1252"),
    "header.csv": (table().replace("prompt,completion", " PROMPT , Completion"), None),
    "blank.csv": (table(lineterminator=",,\n\n,,,\n"), None),
    "title.csv": ("Quiz, 2nd round\n,\n" + table(delimiter=";"), "title"),
    "joined.csv": (table(ROWS[:1]) + "\ufeff" + table(ROWS[1:]), "repeat the header"),
    "spaced.csv": (table(delimiter="|", quoting=csv.QUOTE_ALL).replace("|", ", "), "space after"),
    "zipped.csv.gz": (gzip.compress(table().encode()), None),
    "lines.jsonl": ("\ufeff" + JSONL.replace("\n", "\r\n\r\n").replace('"prompt"', '"Prompt "'), None),
    "lines.json": (JSONL.replace("\n", ",\n"), None),
    "pasted.jsonl": (f"```jsonl\n{JSONL}```\n", None),
    "pasted.csv": (f"```csv\n{table()}```\n", "title"),
    "array.jsonl": (json.dumps(ROWS, indent=2), None),
    "wrapped.json": (json.dumps({"version": 1, "data": ROWS}), "'data'"),
}


@pytest.mark.parametrize("name", FORMS)
def test_saved_forms_give_the_clean_rows(write, caplog, name):
    content, note = FORMS[name]
    assert list(load_data_file(write(name, content))) == ROWS
    assert note in caplog.text if note else name not in caplog.text
    assert list(load_data_file(write(name, content), streaming=True)) == ROWS


def test_numbers_stay_as_typed(write):
    typed = ["42", "1.50", "1e3", "-0", "true", "123456789012345678901234567890"]
    path = write("a.jsonl", "".join(f'{{"prompt": "?", "completion": {value}, "score": 2}}\n' for value in typed))
    assert list(load_data_file(path)) == [{"prompt": "?", "completion": value, "score": 2} for value in typed]


@pytest.mark.parametrize("seed", range(8))
def test_any_text_comes_back_unchanged(write, seed):
    rng = random.Random(seed)
    pieces = [*",;|\t\"' \\/{}[]\n\r\0\x1b\u2028\x85\ufeffé你😀", "\r\n", "None", "NaN", "1.0", "prompt", "x" * 70_000]

    def text():
        parts = [*rng.choices(pieces, k=rng.randrange(6)), rng.choice("a0é😀")]
        return "".join(rng.sample(parts, len(parts)))

    rows = [{"prompt": text(), "completion": text()} for _ in range(15)]
    files = {
        "a.csv": table(rows, delimiter=rng.choice(",;|")),
        "a.tsv": table(rows, delimiter="\t"),
        "a.jsonl": "\n".join(json.dumps(row, ensure_ascii=seed % 2) for row in rows),
        "a.json": json.dumps(rows, ensure_ascii=seed % 2),
    }
    for name, content in files.items():
        assert list(load_data_file(write(name, content))) == rows, name


def test_unquoted_tsv_keeps_its_quotes(write):
    assert list(load_data_file(write("a.tsv", 'prompt\tcompletion\n"Hi" he said\t5" long\n'))) == [
        {"prompt": '"Hi" he said', "completion": '5" long'}
    ]


def test_quotes_that_may_be_text_are_pointed_out(write, caplog):
    assert load_data_file(write("a.tsv", 'prompt\tcompletion\n"Hi"\tthere\n'))[0]["prompt"] == "Hi"
    assert "line 2 has a cell in quotes" in caplog.text


def test_roles_are_spelt_as_templates_expect(write):
    turns = [{"role": role, "content": "a"} for role in (" USER", "gpt", "narrator")]
    (row,) = read(load_data_file(write("a.jsonl", json.dumps({"messages": turns}))), "sft")
    assert [turn["role"] for turn in row["messages"]] == ["user", "assistant", "narrator"]


def test_later_keys_and_mixed_values_are_kept(write):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"x": 0.1234567890123}}}]}
    rows = [{"messages": user("7") + assistant("a"), "id": "42"}] * 1500
    rows += [{"messages": [*user("b"), call], "id": 42, "chat_template_kwargs": {"style": "dry"}}]
    dataset = load_data_file(write("a.jsonl", "\n".join(map(json.dumps, rows))))
    assert dataset[0] == rows[0] | {"chat_template_kwargs": {}} and dataset[-1] == rows[-1]


def test_media_paths_start_at_the_files_folder(write, tmp_path):
    (tmp_path / "pics").mkdir()
    image().save(tmp_path / "pics/a.png")
    path = str(tmp_path / "pics/a.png")
    assert load_data_file(write("a.csv", "prompt,completion,Images\n?,cat,pics\\a.png\n?,no,\n"))[:]["images"] == [
        [path],
        None,
    ]
    row = {"messages": user([{"type": "image_url", "image_url": {"url": "pics/a.png"}}]) + assistant("cat")}
    assert (
        load_data_file(write("a.jsonl", json.dumps(row)))[0]["messages"][0]["content"][0]["image_url"]["url"] == path
    )


def test_parquet(write, tmp_path):
    datasets.Dataset.from_dict({"Prompt": ["?"], "completion": [42], "image": [image()]}).to_parquet(
        tmp_path / "a.parquet"
    )
    (row,) = load_data_file(tmp_path / "a.parquet")
    assert (row["prompt"], row["completion"], row["image"]["bytes"][:4]) == ("?", "42", b"\x89PNG")


def test_an_edited_file_is_read_again(write):
    assert [load_data_file(write("a.csv", f"text\n{word}\n"))[0]["text"] for word in "ab"] == ["a", "b"]


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.jsonl", JSONL + '\n{"prompt": "cut\n' + JSONL, "line 5: this is not valid JSON"),
        ("a.jsonl", JSONL + '{"prompt": "a"}', "line 4: `completion` is missing"),
        ("a.jsonl", JSONL + '{"prompt": "a", "completion": NaN}', "line 4: `completion` is missing"),
        ("a.jsonl", JSONL + '{"prompt": "a", "prompt": "b"}', "line 4: the key 'prompt' appears twice"),
        ("a.jsonl", JSONL + '{"prompt": "a", "completion": "\\ud83d"}', "line 4: .*half of an escaped"),
        ("a.jsonl", JSONL + json.dumps({"prompt": user("a"), "completion": "b"}), "line 4: `prompt` is text in some"),
        ("a.jsonl", '{"messages": [{"role": "user"}]}', "line 1: the 'user' message .* no `content`"),
        ("a.jsonl", '{"question": "a"}', r"line 1: found the columns \['question'\], but expected"),
        ("a.json", json.dumps(ROWS)[:-1], "never closed"),
        ("a.jsonl", "\n", "empty"),
        ("a.csv", "", "empty"),
        ("a.csv", "prompt,completion\n", "empty"),
        ("a.csv", "frage;antwort\na;Text\n", r"line 1: found the columns \['frage', 'antwort'\]"),
        ("a.csv", 'prompt,completion\n"two\nlines",b\nc, \n', "line 4: `completion` is empty"),
        ("a.csv", "prompt,completion\nHello, you,b\n", "line 2: this row has 3 cells"),
        ("a.csv", 'prompt,completion\na,"open\nb,c\n', "line 2: a quote"),
        ("a.csv", "prompt,completion,Prompt\na,b,c\n", "two columns are named 'prompt'"),
        ("a.csv", "prompt,completion,image\na,b,gone.png\n", "line 2: there is no file .*gone.png"),
        ("a.csv", "text\nné\n".encode() + b"a\n" * 2**20 + b"n\xe9\n", "line 1048579: this is not valid utf-8"),
        ("a.csv", b"PK\x03\x04", "workbook"),
        ("a.xlsx", b"PK\x03\x04", "not a readable workbook"),
        ("a.ods", b"PK\x03\x04", "expected a .jsonl"),
        ("a.parquet", b"nonsense", "not a readable Parquet"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_bad_files_say_where_and_why(write, name, content, message):
    with pytest.raises(DataFileError, match=f"{name}.*{message}"):
        load_data_file(write(name, content), streaming=True)


def test_hub_ids_and_folders_are_not_files(tmp_path):
    assert [is_data_file(name) for name in ("org/name", "org/name.json", str(tmp_path), "typo.csv")] == [False] * 3 + [
        True
    ]
