"""Each foreign row gives the tokens and labels of the plain row that means the same."""

import pytest

from tests.support.service_layouts import (
    ASK,
    CASES,
    DONE,
    by_the_template,
    qwen,
    turn,
)
from tests.support.tiny_checkpoints import assistant
from tests.support.trainers import build, texts


@pytest.mark.parametrize("name", CASES)
def test_a_layout_renders_as_the_plain_row(name):
    row, meant = CASES[name]
    assert texts(build("sft", [row], processing_class=qwen(), max_length=None))[0][0] == by_the_template(meant)


def test_a_document_is_refused():
    with pytest.raises(ValueError, match="Row 0 .* kind 'document', which is not read"):
        build("sft", [{"messages": [turn("user", {"document": {"name": "a"}}), *DONE]}])


def test_whole_conversations_as_a_pair():
    foreign = {"chosen_messages": ASK + DONE, "rejected_messages": ASK + assistant("No.")}
    assert texts(build("dpo", [foreign])) == texts(
        build("dpo", [{"prompt": ASK, "chosen": DONE, "rejected": assistant("No.")}])
    )
