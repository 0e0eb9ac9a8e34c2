"""The check says when turns that are not the assistant's are trained."""

import re

import pytest

from tests.support.tiny_checkpoints import assistant, user
from tests.support.trainers import build, texts


AGENT = {"messages": [*user("Q?"), *assistant("Wait."), {"role": "tool", "content": "R"}, *assistant("A.")]}
SHAREGPT = {"conversations": [{"from": "human", "value": "Q?"}, {"from": "gpt", "value": "A."}]}


@pytest.mark.parametrize("row", [AGENT, SHAREGPT])
def test_only_the_assistants_turns_are_trained_unless_asked(row):
    trainer = build("sft", [row])
    ((whole, trained),) = texts(trainer)
    assert trained == "".join(re.findall(r"(?s)<\|im_start\|>assistant\n(.*?<\|im_end\|>\n)", whole))
    assert not trainer.check_labels().findings
    assert texts(build("sft", [row], assistant_only_loss=False)) == [(whole, whole)]


def test_a_role_that_may_be_a_misspelt_assistant_is_named():
    messages = [*user("Tree?"), {"role": "assistant.", "content": "Oak."}, *user("Fish?"), *assistant("Cod.")]
    (finding,) = build("sft", [{"messages": messages}]).check_labels().findings
    assert (finding.code, finding.severity) == ("unknown_role", "warning") and "message 1" in finding.message
