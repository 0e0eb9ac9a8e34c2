"""A mask covers just its turn, under any chat template, and no mark is ignored."""

import json
import re

import pytest

from tests.support.tiny_checkpoints import EOS, assistant, checkpoint, load, user
from tests.support.tiny_families import TEMPLATES, merging_tokenizer, template
from tests.support.trainers import build, texts
from trl.fork.data.example import Example
from trl.fork.tokens.render import Renderer


pytestmark = pytest.mark.quick


CALL = {"id": "123456789", "type": "function", "function": {"name": "lamp", "arguments": {"room": "hall"}}}
TOOLS = [{"type": "function", "function": {"name": "lamp", "description": "?", "parameters": {"properties": {}}}}]
RESULT = {"role": "tool", "name": "lamp", "tool_call_id": "123456789", "content": "glowing"}
AGENT = [*user("Light it."), {"role": "assistant", "content": "", "tool_calls": [CALL]}, RESULT, *assistant("Done.")]


def chat(*marks):
    turns = user("One?") + assistant("Wrong.") + user("Two?") + assistant("Right.")
    return [turn | (mark or {}) for turn, mark in zip(turns, [*marks, None, None, None, None], strict=False)]


def trained(messages, name="qwen3", chat_template=None, **options):
    tokenizer = merging_tokenizer(chat_template or template(name), eos=EOS)
    return texts(
        build("sft", [{"messages": messages}], checkpoint(vocab_size=512), processing_class=tokenizer, **options)
    )[0][1]


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_shipped_template(name):
    tokenizer = merging_tokenizer(template(name))
    has_blocks = re.search(r"{%-? *generation", tokenizer.chat_template)
    for messages, tools, words in ((chat(), None, ["Wrong.", "Right."]), (AGENT, TOOLS, ["hall", "Done."])):
        try:
            plain = tokenizer.apply_chat_template(messages, tools, tokenize=False)
        except Exception:  # it takes no tools, or only parts
            continue
        if name in ("mistral_large_4", "mistral_medium_3_5") and tools:
            continue  # refused: it builds its own messages, and a call has no text to be found by
        example = Example([], [messages], template_kwargs={"tools": tools})
        (tokens,) = Renderer(tokenizer, assistant_only=True, trains_prompt=True)(example).sequences
        assert tokens.text == plain
        text = tokenizer.decode([token for token, is_on in zip(tokens.ids, tokens.trained, strict=True) if is_on])
        assert all(word in text for word in words if word in plain)
        assert not any(word in text for word in ("One?", "Two?", "Light", "glowing"))
        if has_blocks:
            stock = tokenizer.apply_chat_template(messages, tools, return_dict=True, return_assistant_tokens_mask=True)
            assert tokens.trained.tolist() == list(map(bool, stock["assistant_masks"]))


@pytest.mark.parametrize(
    "chat_template",
    [
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}",
        "{% for i in range(messages | length) %}{% set m = messages[i] %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}",
        "{% set all %}{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}{% endset %}{{ all | trim }}",
        "{{ messages | map(attribute='content') | join('<|im_end|>') }}<|im_end|>",
    ],
)
def test_assistant_only_loss_with_a_template_of_ones_own(chat_template):
    chat_template += "{% if add_generation_prompt and messages[0].role %}assistant: {% endif %}"
    text = trained(chat(), chat_template=chat_template, assistant_only_loss=True)
    assert text.replace(" ", "") == f"Wrong.{EOS}Right.{EOS}"


EMPTY = "<think>\n\n</think>\n\n"


@pytest.mark.parametrize(
    "marks, expected",
    [
        ([None, None, {"weight": 0}], f"Wrong.{EOS}\n{EMPTY}Right.{EOS}\n"),
        ([None, None, None, {"weight": 0}], f"Wrong.{EOS}\n"),
        ([None, {"weight": 1}], f"Wrong.{EOS}\n{EMPTY}Right.{EOS}\n"),
        ([None, {"training": False}], f"{EMPTY}Right.{EOS}\n"),
        ([None, {"trainable": False}], f"{EMPTY}Right.{EOS}\n"),
        ([None, {"content": [{"type": "text", "text": "Wrong.", "train": False}]}], f"{EMPTY}Right.{EOS}\n"),
        ([None, {"train": False}, {"train": True}], f"Two?{EOS}\n{EMPTY}Right.{EOS}\n"),
    ],
)
def test_marks_under_qwen3(marks, expected):
    assert trained(chat(*marks)) == expected


def test_a_turn_of_the_prompt_that_is_marked_to_be_trained():
    turns = chat(None, {"weight": 1})
    assert texts(build("sft", [{"prompt": turns[:3], "completion": turns[3:]}]))[0][1] == f"Wrong.{EOS}\nRight.{EOS}\n"


@pytest.mark.parametrize(
    "text_mark, call_mark", [({}, {"loss": False}), ({"loss": True}, {"loss": False}), ({"loss": False}, {})]
)
def test_a_call_has_a_mark_of_its_own(text_mark, call_mark):
    call = {"role": "tool_call", "content": json.dumps(CALL["function"])} | call_mark
    text = trained(
        [*user("Light it."), assistant("At once")[0] | text_mark, call, RESULT, *assistant("Done.")], "qwen2_5"
    )
    assert ("At once" in text, "hall" in text) == (bool(call_mark), not call_mark)
    assert "Done." in text and "glowing" not in text and "Light" not in text


@pytest.mark.parametrize(
    "row, name",
    [
        (
            {"messages": chat(None, {"train_detail": [{"begin_offset": 0, "end_offset": 2, "train": False}]})},
            "train_detail",
        ),
        (
            {
                "messages": chat(
                    None, {"content": [{"type": "text", "text": "A", "train": False}, {"type": "text", "text": "B"}]}
                )
            },
            "train",
        ),
        ({"messages": chat(), "weight": 0}, "weight"),
        ({"messages": chat(), "weight": 0.5}, "weight"),
        ({"text": "A.", "train": False}, "train"),
    ],
)
def test_a_mark_that_cannot_be_honoured_is_named(row, name):
    with pytest.raises(ValueError, match=f"Row 0 .*`{name}"):
        build("sft", [row])


def test_a_column_that_only_looks_like_a_mark():
    trainer = build("sft", [{"text": "A.", "weight": 70}], dataset_columns={"weight": None})
    assert trainer.train_dataset[0]["labels"] == load()[1].encode(f"A.{EOS}")


def test_one_row_that_max_length_drops_among_many_is_named(caplog):
    rows = [{"prompt": "?" * (80 if number == 701 else 3), "completion": "!"} for number in range(2000)]
    trainer = build("sft", rows, max_length=16)
    assert len(trainer.train_dataset) == 1999
    assert "rows_dropped in 1 row (701)" in caplog.text
