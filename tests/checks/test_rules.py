import numpy as np
import pytest

from tests.support.tiny_checkpoints import EOS, arguments, assistant, load, user
from trl import SFTConfig
from trl.fork.checks.labels.collation import Sequence
from trl.fork.checks.labels.subject import Subject
from trl.fork.checks.labels.text_rules import TextRules
from trl.fork.checks.labels.token_rules import TokenRules
from trl.fork.data.task import Task
from trl.fork.tokens.render import Renderer


pytestmark = pytest.mark.quick


@pytest.fixture
def subject():
    tokenizer = load()[1]
    args = SFTConfig(**arguments())
    return Subject(Task.SFT, args, Renderer(tokenizer), None, True, None, len(tokenizer), [tokenizer.eos_token_id], [])


@pytest.mark.parametrize("masks_eos, expected", [(False, []), (True, ["eos_not_trained"])])
def test_a_masked_stop_token(subject, masks_eos, expected):
    ids = np.array(subject.tokenizer.encode(f"An oak.{EOS}"))
    labels = np.append(ids[:-1], -100) if masks_eos else ids
    row = {"input_ids": ids.tolist()}
    assert [fault.code for fault in TokenRules(subject)(row, row, Sequence(ids, labels), False)] == expected


@pytest.mark.parametrize("text, expected", [("Which tree? An oak.", []), ("An oak.", ["content_lost"])])
def test_a_turn_that_is_not_in_the_tokens(subject, text, expected):
    row, ids = {"messages": user("Which tree?") + assistant("An oak.")}, np.array(subject.tokenizer.encode(text))
    assert [fault.code for fault in TextRules(subject, True)(row, [ids], [])] == expected
