"""A row of any known layout trains on the tokens and labels of the same row written in trl's format."""

import json

import pytest
import torch
from datasets import Dataset, IterableDataset

from tests.support.reading import read
from tests.support.tiny_checkpoints import arguments, assistant, checkpoint, load, user
from tests.support.trainers import build
from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer, RewardConfig, RewardTrainer, SFTConfig, SFTTrainer


pytestmark = pytest.mark.quick


TRAINERS = {
    "sft": (SFTConfig, SFTTrainer),
    "dpo": (DPOConfig, DPOTrainer),
    "reward": (RewardConfig, RewardTrainer),
    "kto": (KTOConfig, KTOTrainer),
}
Q, YES, NO = "Name a tree.", "Oak.", "Moss."
SYSTEM = [{"role": "system", "content": "Be short."}]
SINGLE = {"prompt": user(Q), "completion": assistant(YES)}
PAIR = {"prompt": user(Q), "chosen": assistant(YES), "rejected": assistant(NO)}
EARLIER = user("Hi") + assistant("Hello")
SCHEMA = {"name": "dim", "parameters": {"type": "object", "properties": {"level": {"type": "number"}}}}
TOOLS = json.dumps([{"type": "function", "function": SCHEMA}])
CALL = {"name": "dim", "arguments": {"level": 0.3}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]}
TOOL_CHAT = {"messages": [*user(Q), CALLING, {"role": "tool", "content": "ok"}, *assistant(YES)], "tools": TOOLS}


def share(*turns):
    return [{"from": role, "value": value} for role, value in turns]


def said(role, content, **more):
    return {"role": role, "content": content, **more}


CASES = {
    "Alpaca": (
        "sft",
        {"instruction": "Name", "input": "a tree.", "output": YES},
        SINGLE | {"prompt": user("Name\na tree.")},
    ),
    "Alpaca, system": (
        "sft",
        {"instruction": Q, "input": "", "output": YES, "system": "Be short."},
        SINGLE | {"prompt": SYSTEM + user(Q)},
    ),
    "Alpaca, input alone": ("sft", {"instruction": "", "input": Q, "output": YES}, SINGLE),
    "Alpaca, text": ("sft", {"instruction": Q, "output": YES, "text": "Q: A."}, {"text": "Q: A."}),
    "ms-swift": ("sft", {"query": Q, "response": YES}, SINGLE),
    "OpenOrca": (
        "sft",
        {"system_prompt": "Be short.", "question": Q, "response": YES},
        SINGLE | {"prompt": SYSTEM + user(Q)},
    ),
    "string answer": ("sft", {"prompt": user(Q), "completion": YES}, SINGLE),
    "text beside a completion": (
        "sft",
        {"prompt": Q, "completion": YES, "text": "x"},
        {"prompt": Q, "completion": YES},
    ),
    "classes": ("sft", {"text": Q, "labels": 1}, {"text": Q}),
    "ShareGPT": (
        "sft",
        {"conversations": share(("human", Q), ("gpt", YES)), "system": "Be short."},
        {"messages": SYSTEM + user(Q) + assistant(YES)},
    ),
    "own system turn": ("sft", {"messages": SYSTEM + EARLIER, "system": "Other."}, {"messages": SYSTEM + EARLIER}),
    "ShareGPT tools": (
        "sft",
        {
            "conversations": share(
                ("human", Q), ("function_call", json.dumps(CALL)), ("observation", "ok"), ("gpt", YES)
            ),
            "tools": json.dumps([SCHEMA]),
        },
        TOOL_CHAT,
    ),
    "ms-swift tools": (
        "sft",
        {
            "messages": [*user(Q), said("tool_call", json.dumps(CALL)), said("tool_response", "ok"), *assistant(YES)],
            "tools": TOOLS,
        },
        TOOL_CHAT,
    ),
    "OpenAI functions": (
        "sft",
        {
            "messages": [
                *user(Q),
                said("assistant", None, function_call={"name": "dim", "arguments": '{"level":0.3}'}),
                said("function", "ok"),
                *assistant(YES),
            ],
            "functions": [SCHEMA],
        },
        TOOL_CHAT,
    ),
    "parts under value": (
        "sft",
        {"messages": user([{"type": "text", "value": Q}]) + assistant([{"type": "text", "value": YES}])},
        {"messages": user(Q) + assistant(YES)},
    ),
    "prompt beside messages": ("sft", {"prompt": Q, "messages": EARLIER}, {"messages": EARLIER}),
    "Orca": (
        "dpo reward kto",
        {"system": "Be short.", "question": Q, "chosen": YES, "rejected": NO},
        PAIR | {"prompt": SYSTEM + user(Q)},
    ),
    "Alpaca pairs": (
        "dpo reward",
        {"instruction": Q, "input": "", "chosen": YES, "rejected": NO, "history": [["Hi", "Hello"]]},
        PAIR | {"prompt": EARLIER + user(Q)},
    ),
    "ShareGPT pairs": (
        "dpo reward",
        {"conversations": share(("human", Q)), "chosen": share(("gpt", YES))[0], "rejected": share(("gpt", NO))[0]},
        PAIR,
    ),
    "ms-swift pairs": ("dpo reward", {"messages": user(Q) + assistant(YES), "rejected_response": NO}, PAIR),
    "ms-swift whole pairs": (
        "dpo",
        {"messages": user(Q) + assistant(YES), "rejected_messages": user(Q) + assistant(NO)},
        PAIR,
    ),
    "OpenAI pairs": (
        "dpo reward",
        {
            "input": {"messages": user(Q), "tools": json.loads(TOOLS)},
            "preferred_output": assistant(YES),
            "non_preferred_output": assistant(NO),
        },
        PAIR | {"tools": TOOLS},
    ),
    "UltraFeedback": (
        "dpo reward kto",
        {"prompt": Q, "chosen": user(Q) + assistant(YES), "rejected": user(Q) + assistant(NO), "messages": EARLIER},
        PAIR,
    ),
    "question inside the answers": (
        "dpo reward",
        {"question": Q, "chosen": f"{Q} {YES}", "rejected": f"{Q} {NO}"},
        {"prompt": Q, "chosen": f" {YES}", "rejected": f" {NO}"},
    ),
    "messages and a label": ("kto", {"messages": user(Q) + assistant(YES), "label": True}, SINGLE | {"label": True}),
    "kto_tag": ("kto", {"instruction": Q, "output": YES, "kto_tag": "false"}, SINGLE | {"label": False}),
    "label -1": ("kto", SINGLE | {"label": -1}, SINGLE | {"label": False}),
}


def tokenizer_with_tools():
    from importlib.resources import files

    tokenizer = load()[1]
    tokenizer.chat_template = (files("trl") / "chat_templates/qwen2_5.jinja").read_text(encoding="utf-8")
    return tokenizer


def trainer_for(task, rows, **kwargs):
    return build(
        task, rows, processing_class=tokenizer_with_tools(), max_steps=1, per_device_train_batch_size=2, **kwargs
    )


def batch_of(task, rows, **kwargs):
    batch = next(iter(trainer_for(task, rows, **kwargs).get_train_dataloader()))
    return {key: value.tolist() for key, value in batch.items()}


def by_hand(task, row):
    """The token ids of a row in trl's format, from the chat template alone."""
    tokenizer = tokenizer_with_tools()
    answers = [row[key] for key in ("completion", "chosen", "rejected", "messages", "text") if key in row]
    if isinstance(answers[0], str):
        return [tokenizer.encode(row.get("prompt", "") + answer + tokenizer.eos_token) for answer in answers]
    tools = json.loads(row.get("tools", "null"))
    texts = [
        tokenizer.apply_chat_template(row.get("prompt", []) + answer, tools, tokenize=False) for answer in answers
    ]
    return tokenizer(texts, add_special_tokens=False)["input_ids"]


@pytest.mark.parametrize("stream", [False, True], ids=["dataset", "stream"])
@pytest.mark.parametrize("name, task", [(name, task) for name, case in CASES.items() for task in case[0].split()])
def test_layouts(name, task, stream):
    _, row, same_as = CASES[name]
    rows = IterableDataset.from_generator(lambda: (dict(row) for _ in range(2))) if stream else [row] * 2
    batch = batch_of(task, rows)
    prefix = "completion_" if "completion_input_ids" in batch else ""
    pairs = zip(batch[f"{prefix}input_ids"], batch[f"{prefix}attention_mask"], strict=True)
    assert all(ids[: sum(mask)] in by_hand(task, same_as) for ids, mask in pairs)
    exact = IterableDataset.from_generator(lambda: (dict(same_as) for _ in range(2)))
    if stream or task != "kto":  # KTO shuffles a dataset, but not a stream
        assert batch == batch_of(task, exact)


@pytest.mark.parametrize(
    "task, row",
    [
        ("sft", SINGLE),
        ("sft", {"text": Q}),
        ("dpo", PAIR),
        ("kto", SINGLE | {"label": True}),
        ("dpo", {"chosen": "a b", "rejected": "a c", "id": "x"}),
    ],
)
def test_trls_own_format_stays_as_it_is(task, row, caplog):
    dataset = Dataset.from_list([row] * 3)
    assert read(dataset, task).data.equals(dataset.data) and not caplog.text


def test_one_line_says_how_a_layout_was_read(caplog):
    trainer_for("sft", [CASES["Alpaca"][1]] * 2)
    (message,) = [record.message for record in caplog.records if record.name.startswith("trl.rows")]
    assert "['instruction', 'input', 'output'] of the train dataset as a conversation" in message


def test_a_late_row_is_read_too():
    late = [said("human", Q), said("gpt", YES)]
    rows = read(Dataset.from_list([{"messages": EARLIER}] * 5000 + [{"messages": late}]), "sft")
    assert (rows[0]["messages"], rows[-1]["messages"]) == (EARLIER, user(Q) + assistant(YES))


@pytest.mark.parametrize(
    "row, columns, same_as",
    [
        (
            {"frage": Q, "gut": YES, "rejected": NO},
            {"prompt": "frage", "chosen": "gut"},
            {"prompt": Q, "chosen": YES, "rejected": NO},
        ),
        ({"frage": Q, "chosen": YES, "rejected": NO}, {"question": "frage"}, PAIR),
        (
            PAIR,
            {"chosen": "rejected", "rejected": "chosen"},
            PAIR | {"chosen": assistant(NO), "rejected": assistant(YES)},
        ),
        (
            {"system": "Be short.", "prompt": Q, "chosen": YES, "rejected": NO},
            {"system": "system"},
            PAIR | {"prompt": SYSTEM + user(Q)},
        ),
        (
            {"system": "Be short.", "prompt": Q, "chosen": YES, "rejected": NO},
            {"system": None},
            {"prompt": Q, "chosen": YES, "rejected": NO},
        ),
        ({"chosen": YES, "rejected": NO, "note": "a b"}, {"prompt": None}, {"chosen": YES, "rejected": NO}),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_dataset_columns(row, columns, same_as, stream):
    dataset = Dataset.from_list([row] * 2)
    dataset = dataset.to_iterable_dataset() if stream else dataset
    assert batch_of("dpo", dataset, dataset_columns=json.dumps(columns)) == batch_of("dpo", [same_as] * 2)


@pytest.mark.parametrize(
    "task, rows, options, message",
    [
        ("dpo", [{"frage": Q, "chosen": YES, "rejected": NO}], {}, "share no prompt.*`frage`.*dataset_columns"),
        (
            "reward",
            [{"frage": Q, "chosen": assistant(YES), "rejected": assistant(NO)}],
            {},
            "`frage`.*dataset_columns",
        ),
        (
            "sft",
            [{"prompt": Q, "completion": YES, "system": text} for text in ("", "Be short.")],
            {},
            "Row 1 .*`system`.*dataset_columns",
        ),
        (
            "sft",
            [{"instruction": Q, "context": "Elm", "response": YES}],
            {},
            '`context` would not.*"input": "context"',
        ),
        ("sft", [{"problem": Q, "solution": "So: oak", "answer": YES}], {}, "`solution` would not"),
        (
            "sft",
            [{"a": Q, "b": YES}],
            {},
            r"found the columns \['a', 'b'\], but expected .*instruction, output.*dataset_columns",
        ),
        ("kto", [SINGLE], {}, "expected prompt, completion, label"),
        ("sft", [SINGLE], {"dataset_columns": {"frage": "prompt"}}, r"\['frage'\] are not among ours"),
        ("sft", [{"a": Q}], {"dataset_columns": {"text": "b"}}, r"names \['b'\], but the columns are \['a'\]"),
        ("dpo", [PAIR, PAIR | {"chosen": None}], {}, "Row 1 of the train dataset: it has no `chosen`"),
        ("dpo", [{"chosen": EARLIER, "rejected": user(Q) + assistant(NO)}], {}, "Row 0 .*share no prompt"),
        ("kto", [SINGLE | {"label": label} for label in (1, 4)], {}, "Row 1 .*`label` is '4'"),
        (
            "kto",
            [{"messages": [*user(Q), said("assistant", YES, weight=0)], "label": True}],
            {},
            "Row 0 .*not trained",
        ),
        ("sft", [{"messages": [*user(Q), said("assistant", YES, weight=0.5)]}], {}, "Row 0 .*weight: 0.5"),
        ("sft", [{"conversations": share(("human", Q), ("function_call", "dim(3)"))}], {}, "Row 0 .*must be JSON"),
        ("reward", [PAIR | {"images": ["a.png"]}], {}, "Row 0 .*never see"),
    ],
)
def test_what_is_unknown_or_ambiguous_is_named(task, rows, options, message):
    with pytest.raises(ValueError, match=message):
        trainer_for(task, rows, **options)


def test_a_formatting_func_gets_its_own_columns():
    dataset = Dataset.from_list([CASES["Alpaca"][1]])
    options = {"train_dataset": dataset, "formatting_func": lambda row: row["output"]}
    trainer = SFTTrainer(checkpoint(), SFTConfig(**arguments()), **options)
    assert trainer.train_dataset[0]["labels"] == load()[1].encode(YES + "<|im_end|>")


def test_evaluate_reads_a_layout_too():
    trainer = trainer_for("sft", [SINGLE] * 2)
    losses = [trainer.evaluate(Dataset.from_list([row]))["eval_loss"] for row in (SINGLE, CASES["ms-swift"][1])]
    assert torch.tensor(losses).isfinite().all() and losses[0] == losses[1]


def test_the_reward_trainer_names_the_rows_that_it_drops(caplog):
    rows = [{"prompt": "x" * size, "chosen": "a", "rejected": "b"} for size in (2, 30, 3)]
    assert len(trainer_for("reward", rows, max_length=10).train_dataset) == 2
    assert "rows_dropped in 1 row (1)" in caplog.text and "has 33 tokens" in caplog.text


def test_one_line_says_how_a_foreign_layout_was_read(caplog):
    read(Dataset.from_list([SINGLE]), "sft")
    read(Dataset.from_list([{"query": Q, "response": YES}] * 2), "sft")
    assert [record.message for record in caplog.records if record.name.startswith("trl.rows")] == [
        "Read ['query', 'response'] of the train dataset as a conversation in ['prompt', 'completion']."
    ]
