"""GRPO and RLOO say when their rollouts teach nothing, and what is wrong with their prompts."""

import pytest

from tests.support.tiny_checkpoints import EOS, assistant, user
from tests.support.trainers import build
from trl.label_check import LabelCheckError


ONLINE = pytest.mark.parametrize("name", ["grpo", "rloo"])
ROWS = [{"prompt": user(f"{n}?"), "n": n} for n in range(2)]


def found(name, rows=ROWS, **options):
    trainer = build(name, rows, **{"max_steps": 3, "max_completion_length": 2, "learning_rate": 1e-3} | options)
    trainer.train()
    return {finding.code: finding for finding in trainer.run_findings}


def alternating(prompts, **kwargs):
    return [float(index % 2) for index in range(len(prompts))]


@ONLINE
@pytest.mark.parametrize(
    "options, code, words",
    [
        (
            {"reward_funcs": lambda n, **_: [0.1 + number for number in n], "max_steps": 21},
            "no_signal",
            "For 20 steps",
        ),
        ({"reward_funcs": lambda n, **_: [1.0] * len(n), "num_iterations": 2}, "no_signal", "same reward"),
        (
            {
                "reward_funcs": alternating,
                "mask_truncated_completions": True,
                "generation_kwargs": {"suppress_tokens": [0, 3]},
            },
            "no_signal",
            "max_completion_length",
        ),
    ],
)
def test_rollouts_that_teach_nothing(name, options, code, words):
    findings = found(name, **options)
    assert list(findings) == [code] and words in findings[code].message


@ONLINE
def test_a_finding_is_logged(name, caplog):
    build(name, ROWS, reward_funcs=lambda n, **_: [1.0] * len(n), max_steps=3).train()
    assert "same reward" in caplog.text


@ONLINE
def test_a_sound_run(name):
    assert not found(name, reward_funcs=alternating)


@ONLINE
@pytest.mark.parametrize(
    "row, code",
    [
        ({"prompt": user("?") + assistant("7")}, "prompt_has_answer"),
        ({"prompt": user(f"Say {EOS}")}, "marker_in_text"),
    ],
)
def test_prompts(name, row, code):
    rows = [{"prompt": user("?")}, row]
    with pytest.raises(LabelCheckError, match=rf"{code} in 1 row \(1\)"):
        found(name, rows, max_steps=1)
    assert build(name, rows, max_steps=1, accept_label_findings=[code]).train().global_step == 1
