import contextlib
import re

import pytest
from transformers import AutoTokenizer

from tests.support.tiny_checkpoints import assistant, checkpoint, load, user
from tests.support.trainers import build
from trl.label_check import LabelCheckError


QA = {"question": "Which one is a tree?", "answer": "B"}
CASES = [
    (QA | {"options": ["Cod", "Oak"]}, "column_ignored"),
    (QA | {"alternatives": ["Cod", "Oak"]}, "column_ignored"),
    (QA | {"Complex_CoT": "A cod swims, so it is not one."}, "column_ignored"),
    (QA | {"x": "鳕鱼会游泳所以它不是一棵树"}, "column_ignored"),
    (QA | {"id": "a-17", "source": "Open Orca, second part", "tags": ["easy", "trees"], "level": "very easy"}, None),
    (QA | {"copy": "Which one is a tree?"}, None),
    (QA | {"label": False}, "undesirable_trained"),
    (QA | {"label": True}, None),
    ({"text": "Which one is a tree?", "role": "prompter", "parent_id": None}, "flat_messages"),
    ({"prompt": QA["question"], "completion": QA["question"] + " Oak."}, "prompt_repeated"),
    ({"messages": user("Find <ref-object>.") + assistant("<bbox>"), "objects": {"ref": ["a"]}}, "column_ignored"),
]


def codes(name, row, **options):
    return [finding.code for finding in build(name, [row], **options).show_labels()[0].findings]


@pytest.mark.parametrize("row, code", CASES)
def test_sft(row, code):
    assert codes("sft", row) == ([code] if code else [])


def test_pairs_that_repeat_their_prompt():
    row = {"prompt": "Name a tall tree.", "chosen": "Name a tall tree. Oak.", "rejected": "Name a tall tree. Cod."}
    assert codes("dpo", row) == ["prompt_repeated"]


@pytest.mark.parametrize("writes_calls", [True, False])
def test_calls_given_as_text_are_lost_only_if_the_template_skips_them(writes_calls):
    tokenizer = AutoTokenizer.from_pretrained(checkpoint())
    calls = "{{ m.function_calls or '' }}" if writes_calls else ""
    tokenizer.chat_template = "{% for m in messages %}{{ m.content or '' }}" + calls + "{{ eos_token }}{% endfor %}"
    row = {"messages": [*user("Light it."), {"role": "assistant", "content": None, "function_calls": "lamp(on=1)"}]}
    assert (
        "content_lost" in codes("sft", row, processing_class=tokenizer, check_dataset_labels=False)
    ) != writes_calls


@pytest.mark.parametrize(
    "column, values, is_label",
    [
        ("category", ["late"] * 4, True),
        ("kind", ["late", "charge", "late", "late"], True),
        ("stars", [1, 5, 5, 1], True),
        ("labels", [1, 0, 0, 1], True),
        ("completion", ["a", "b", "c", "d"], True),
        ("title", ["One", "Two", "Three", "Four"], False),
        ("language", ["en", "de", "en", "en"], False),
    ],
)
def test_a_label_beside_text(column, values, is_label, caplog):
    trainer = build("sft", [{"text": f"Parcel {at}?", column: value} for at, value in enumerate(values)], max_steps=1)
    mapping = f'{{"question": "text", "answer": "{column}"}}'
    assert [mapping in finding.message for finding in trainer.check_labels().findings] == [True] * is_label
    stops = is_label and column not in ("kind", "stars")  # those are only taken for labels by their values
    with pytest.raises(LabelCheckError, match=re.escape(mapping)) if stops else contextlib.nullcontext():
        trainer.train()
    assert (mapping in caplog.text) == (is_label and not stops)


def test_a_warning_of_screening_counts_in_the_report(caplog):
    tokenizer = AutoTokenizer.from_pretrained(checkpoint())
    tokenizer.add_tokens(["?x"])
    rows = [{"prompt": "Why?", "completion": answer} for answer in (" So.", "x", "xy")]
    model = load()[0]
    model.resize_token_embeddings(len(tokenizer))
    report = build("sft", rows, model, processing_class=tokenizer).check_labels()
    assert "2 rows (1, 2)" in caplog.text and "No findings" not in str(report)
    assert [(finding.code, finding.rows) for finding in report.findings] == [("context_differs", [1, 2])]
