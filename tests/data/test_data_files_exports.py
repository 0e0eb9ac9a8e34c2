"""Files as other programs export them, several at once, and files past a limit."""

import datetime
import decimal
import json
import os
import random
import tracemalloc

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.exports import ROWS, lines, save_sheet
from tests.support.reading import read
from tests.support.tiny_checkpoints import arguments, assistant, checkpoint, user
from tests.support.tiny_families import merging_tokenizer, template
from trl import SFTConfig, SFTTrainer
from trl.data_files import DataFileError, load_data_file
from trl.fork.commands.file_arguments import load_files
from trl.scripts import dpo, sft


CHAT = {"prompt": [{"content": "It's?", "role": "user"}], "completion": [{"content": "Oak.", "role": "assistant"}]}


SENTENCES = {
    "cp1252": "Où est le café? Il est déjà fermé, et l'élève a préféré rester à la bibliothèque.",
    "cp1250": "Zażółć gęślą jaźń. Wczoraj poszliśmy z przyjaciółmi na długą wycieczkę w góry.",
    "cp1251": "Привет, как дела? Вчера мы долго гуляли по городу и смотрели на реку.",
    "koi8-r": "Привет, как дела? Вчера мы долго гуляли по городу и смотрели на реку.",
    "cp1253": "Καλημέρα, πώς είστε; Χθες περπατήσαμε πολλή ώρα στην πόλη και είδαμε τη θάλασσα.",
    "cp1254": "Günaydın, nasılsınız? Dün şehirde uzun süre yürüdük ve ağaçların altında çay içtik.",
    "cp949": "안녕하세요, 잘 지내셨어요? 어제 우리는 도시를 오래 걸었고 강을 보았습니다.",
    "big5": "你好，最近過得怎麼樣？昨天我們在城裡走了很久，還看了河邊的風景。",
    "gbk": "你好，最近过得怎么样？昨天我们在城里走了很久，还看了河边的风景。",
}


@pytest.mark.parametrize("encoding", SENTENCES)
def test_a_guessed_encoding_is_right_and_shows_a_line(write, caplog, encoding):
    text = SENTENCES[encoding]
    content = "text\n" + f'"{text}"\n' * 5
    assert list(load_data_file(write("a.csv", content.encode(encoding)))["text"]) == [text] * 5
    assert "guessed the encoding" in caplog.text and text[:10] in caplog.text


def test_a_file_whose_name_is_of_another_locale(write):
    assert list(load_data_file(write(os.fsdecode(b"caf\xe9.csv"), "text\nOak\n"))) == [{"text": "Oak"}]


def test_utf_8_whose_first_accent_comes_after_megabytes(write, caplog):
    content = "text\n" + ("plain " * 200 + "\n") * 3000 + "café\n"
    assert load_data_file(write("a.csv", content))[-1] == {"text": "café"} and not caplog.text


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_conversations_in_cells(write, spell):
    content = pd.DataFrame([{key: spell(value) for key, value in CHAT.items()}]).to_csv(index=False)
    assert list(load_data_file(write("a.csv", content))) == [CHAT]


def test_numpys_spelling_is_refused(write):
    with pytest.raises(DataFileError, match="line 2: `prompt` must hold JSON"):
        load_data_file(
            write(
                "a.csv",
                "prompt,completion\n\"[{'content': 'a', 'role': 'user'}\n {'content': 'b', 'role': 'user'}]\",c\n",
            )
        )


@pytest.mark.parametrize("streaming", [False, True])
def test_numbers_in_tool_calls_train_as_typed(write, streaming):
    values = {"level": 0.3, "seconds": 0.7, "exact": 0.12345678901234566, "id": 10**30, "none": None}
    call = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"type": "function", "function": {"name": "dim", "arguments": values}}],
    }
    dataset = load_data_file(write("a.jsonl", lines([{"messages": [*user("?"), call]}])), streaming=streaming)
    tokenizer = merging_tokenizer(template("qwen2_5"))
    trainer = SFTTrainer(
        checkpoint(vocab_size=512), SFTConfig(**arguments(max_steps=1)), None, dataset, processing_class=tokenizer
    )
    assert f'"arguments": {json.dumps(values)}' in tokenizer.decode(next(iter(trainer.train_dataset))["input_ids"])


def test_parquet_classes_decimals_and_maps(write, tmp_path):
    features = datasets.Features(
        {"prompt": datasets.Value("string"), "completion": datasets.ClassLabel(names=["no", "yes"])}
    )
    table = datasets.Dataset.from_dict({"prompt": ["a", "b"], "completion": [1, 0]}, features).data.table
    table = table.append_column("price", pa.array([decimal.Decimal("1.50"), decimal.Decimal("123.25")]))
    table = table.append_column("tags", pa.array([[("a", 1)], [("b", 2)]], pa.map_(pa.string(), pa.int64())))
    pq.write_table(table, tmp_path / "a.parquet")
    assert load_data_file(tmp_path / "a.parquet")[:] == {
        "prompt": ["a", "b"],
        "completion": ["yes", "no"],
        "price": ["1.50", "123.25"],
        "tags": [{"a": 1}, {"b": 2}],
    }


@pytest.mark.parametrize(
    "name, content, rows, note",
    [
        ("a.tsv", 'prompt\tcompletion\na\t"b\nc\td"\n', [["a", '"b'], ["c", 'd"']], "kept as text"),
        ("a.csv", 'id,text\n1,hi\n2,"Menu\nMessages\nExit"\n', [["1", "hi"], ["2", "Menu\nMessages\nExit"]], ""),
        ("a.csv", "question,answer\nWhat is it?,Text\n", [["What is it?", "Text"]], ""),
        (
            "a.csv",
            "Instruction;Input;Output\nAdd.;007;1.50\n;Hi;Yo\n",
            [["Add.", "007", "1.50"], ["", "Hi", "Yo"]],
            "",
        ),
        ("a.jsonl", '{"text": "a", "note": {"cut": "\\ud83d"}}', [["a", {"cut": "\ufffd"}]], ""),
        ("a.json", pd.DataFrame(ROWS).to_json(), [list(row.values()) for row in ROWS], "column by column"),
    ],
)
def test_exports(write, caplog, name, content, rows, note):
    assert [list(row.values()) for row in load_data_file(write(name, content))] == rows
    assert note in caplog.text if note else not caplog.text


@pytest.mark.parametrize(
    "task, row, columns",
    [
        ("dpo", {"system": "Be short.", "question": "?", "chosen": "a", "rejected": "b"}, None),
        (
            "dpo",
            {
                "conversations": [{"from": "user", "value": "?"}],
                "chosen": {"from": "gpt", "value": "a"},
                "rejected": {"from": "gpt", "value": "b"},
            },
            None,
        ),
        (
            "reward",
            {
                "input": {"messages": user("?")},
                "preferred_output": assistant("a"),
                "non_preferred_output": assistant("b"),
            },
            None,
        ),
        ("dpo", {"Frage": "?", "gut": "a", "rejected": "b"}, {"prompt": "Frage", "chosen": "gut"}),
        ("kto", {"messages": user("?") + assistant("a"), "label": -1}, None),
        ("sft", {"instruction": "?", "output": "a", "history": [["b", "c"]]}, None),
        (
            "sft",
            {
                "conversations": [
                    {"from": "human", "value": "?"},
                    {"from": "function_call", "value": '{"name": "f"}'},
                ],
                "tools": '[{"name": "f"}]',
            },
            None,
        ),
        ("ppo", {"problem": "?", "answer": "4"}, None),
    ],
)
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_a_layout_reads_from_a_file_as_from_a_dataset(write, name, task, row, columns):
    cells = {key: value if isinstance(value, str) else json.dumps(value) for key, value in row.items()}
    content = lines([row]) if name == "a.jsonl" else pd.DataFrame([cells]).to_csv(index=False)
    from_file = load_data_file(write(name, content), task, columns=columns)
    assert list(read(from_file, task, columns)) == list(read(datasets.Dataset.from_list([row]), task, columns))


def test_a_workbooks_cells_are_their_plain_values(write, tmp_path):
    day = datetime.datetime(2024, 1, 2, 15, 4)
    cells = [(5, '0 "%"', "5"), (1.5, "0.00", "1.5"), (42, "General", "42"), (0.1 + 0.2, "General", "0.3")]
    cells += [(True, "General", "TRUE"), (day, 'hh:mm "Uhr"', "2024-01-02 15:04:00"), ("007", "@", "007")]
    rows = [["Prompt", "Completion"], *(["?", value] for value, _, _ in cells)]
    path = save_sheet(tmp_path / "a.xlsx", rows, [code for _, code, _ in cells])
    assert list(load_data_file(path)["completion"]) == [shown for _, _, shown in cells]
    with pytest.raises(DataFileError, match="row 4: `completion` is empty"):
        load_data_file(save_sheet(tmp_path / "b.xlsx", [["Quiz"], [], ["prompt", "completion"], ["?"]]))


@pytest.mark.parametrize("streaming", [False, True])
def test_a_pattern_is_read_in_sorted_order(write, tmp_path, streaming):
    write("b.jsonl", lines([ROWS[1] | {"id": 1}]))
    write("a.jsonl", lines(ROWS[:1]))
    assert list(load_data_file(tmp_path / "*.jsonl", streaming=streaming)) == [
        ROWS[0] | {"id": None},
        ROWS[1] | {"id": 1},
    ]
    write("c.jsonl", '{"prompt": "a"}')
    with pytest.raises(DataFileError, match="c.jsonl, line 1: `completion` is missing"):
        load_data_file(tmp_path / "*.jsonl")


def parse(script, *args):
    return script.make_parser().parse_args_and_config(["--use_cpu", "--report_to", "none", *args])


def test_a_folder_is_read_as_its_files_are(write, tmp_path):
    (tmp_path / "rows").mkdir()
    write("rows/a.csv", "text\n007\n")
    script_args, args, _, mixture = parse(sft, "--dataset_name", str(tmp_path / "rows"))
    assert list(load_files(script_args, args, "sft", mixture)["train"]["text"]) == ["007"]


@pytest.mark.parametrize("streaming", ["false", "true"])
def test_a_held_out_share_keeps_each_prompt_on_one_side(write, streaming):
    rows = [{"question": f"{index % 20}?", "chosen": str(index), "rejected": "no"} for index in range(60)]

    def split(seed):
        options = ["--dataset_name", write("a.jsonl", lines(rows)), "--dataset_streaming", streaming, "--seed", seed]
        script_args, args, _, mixture = parse(dpo, *options, "--test_split_size", "0.25")
        assert args.eval_strategy == "epoch"
        return [list(dataset) for dataset in load_files(script_args, args, "dpo", mixture).values()]

    train, test = split("1")
    assert len(test) == 15 and sorted(int(row["chosen"][0]["content"]) for row in train + test) == list(range(60))
    assert not {str(row["prompt"]) for row in train} & {str(row["prompt"]) for row in test}
    assert split("1") == [train, test] != split("2")


@pytest.mark.parametrize(
    "options, steps",
    [
        (["--eval_steps", "2"], [2, 4]),
        (["--eval_steps", "2", "--load_best_model_at_end"], [2, 4]),
        (["--load_best_model_at_end"], [1, 2, 3, 4]),
    ],
)
def test_an_eval_file_turns_evaluation_on(write, tmp_path, options, steps):
    path = write("a.jsonl", lines(ROWS))
    common = [
        "--model_name_or_path",
        checkpoint(),
        "--output_dir",
        str(tmp_path),
        "--max_steps",
        "4",
        "--bf16",
        "false",
    ]
    sft.main(*parse(sft, *common, "--dataset_name", path, "--dataset_eval_file", path, *options))
    state = json.loads((tmp_path / "checkpoint-4/trainer_state.json").read_text())
    assert [entry["step"] for entry in state["log_history"] if "eval_loss" in entry] == steps
    assert (state["best_model_checkpoint"] is not None) == ("--load_best_model_at_end" in options)


PAST_A_LIMIT = {
    "line.jsonl": (lambda: '{"text": "a"}\n{"text": "' + "x" * 100_000_000 + '"}', "line 2: .*16,000,000 characters"),
    "line.csv": (lambda: "text\na\n" + "x" * 100_000_000, "line 3: .*16,000,000 characters"),
    "quote.csv": (lambda: 'text\n"a\n' + ("x" * 999 + "\n") * 100_000, "line 2: .*16,000,000 characters"),
    "deep.jsonl": (lambda: '{"text": "a"}\n{"text": "a", "x": ' + "[" * 101 + "]" * 101 + "}", "line 2: .*100 levels"),
    "deeper.jsonl": (lambda: '{"text": "a", "x": ' + "[" * 100_000, "line 1: .*100 levels"),
    "keys.jsonl": (
        lambda: lines({"text": "a", f"key{index}": 1} for index in range(3000)),
        "line 1000: .*1,000 columns",
    ),
    "wide.csv": (lambda: "text" + ",x" * 5000 + "\na\n", "line 1: .*limit of 1,000"),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_a_file_past_a_limit_is_refused_in_bounded_memory(write, name):
    content, message = PAST_A_LIMIT[name]
    path = write(name, content())
    tracemalloc.start()
    try:
        with pytest.raises(DataFileError, match=message):
            load_data_file(path)
        assert tracemalloc.get_traced_memory()[1] < 128 * 2**20
    finally:
        tracemalloc.stop()


def test_nesting_below_the_limit_comes_back(write):
    row = {"text": "a", "x": json.loads("[" * 70 + "1" + "]" * 70)}
    assert list(load_data_file(write("a.jsonl", lines([row])))) == [row]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.tsv", "a.parquet", "a.xlsx"])
def test_conversations_come_back_from_every_format(write, tmp_path, name, seed):
    rng = random.Random(seed)

    def text():
        return "".join(rng.choices([*",;|\t\"' \\{}[]\né你😀", "007", "None", "role"], k=rng.randrange(5))) + "a"

    rows = [{"prompt": user(text()), "completion": assistant(text()), "note": text()} for _ in range(10)]
    frame, path = pd.DataFrame(rows), tmp_path / name
    cells = frame.map(lambda value: value if isinstance(value, str) else json.dumps(value, ensure_ascii=seed % 2))
    save = {
        ".jsonl": lambda: frame.to_json(path, orient="records", lines=True),
        ".json": lambda: frame.to_json(path, orient=["records", "columns"][seed % 2], indent=seed),
        ".csv": lambda: cells.to_csv(path, index=False, sep=",;"[seed % 2]),
        ".tsv": lambda: cells.to_csv(path, index=False, sep="\t"),
        ".parquet": lambda: frame.to_parquet(path),
        ".xlsx": lambda: cells.to_excel(path, index=False),
    }
    save[path.suffix]()
    assert list(load_data_file(path)) == rows


@pytest.mark.parametrize("last, answer, fate", [("b, y, 8", "007", "dropped"), ("b,y,8", " 007", "kept")])
def test_spaces_after_the_separator_beside_a_quoted_cell(tmp_path, caplog, last, answer, fate):
    path = tmp_path / "spaced.csv"
    path.write_text(f'instruction, input, output\na,"x, z", 007\n{last}\n')
    assert load_data_file(path)[0]["output"] == answer and f"spaces were {fate}" in caplog.text


def test_spaces_after_the_separator_are_kept_unless_every_row_has_them(tmp_path, caplog):
    (tmp_path / "some.csv").write_text("prompt, completion\na, b\nc,d\n")
    assert [row["completion"] for row in load_data_file(tmp_path / "some.csv")] == [" b", "d"]
    assert "spaces were kept" in caplog.text
