"""Every loss that trl has either gives the gradient of its whole micro-batches when it is split, or is refused."""

import inspect
import re

import pytest

import trl
from tests.support.budgets import compare, trainer_for
from trl.fork.hooks.passes import SEPARABLE_LOSSES


def losses_of(name):
    """Those that the trainer's source compares `loss_type` with."""
    tests = re.findall(
        r'loss_type (?:==|!=|in|not in) ("\w+"|[\[(].*?[\])])', inspect.getsource(getattr(trl, f"{name}Trainer"))
    )
    return sorted({loss for test in tests for loss in re.findall(r'"(\w+)"', test)})


CASES = [(name, loss) for name in ("SFT", "DPO", "Reward", "KTO", "GRPO", "RLOO") for loss in losses_of(name)]
COUPLED = [("DPO", "aot"), ("DPO", "aot_unpaired")]


def test_each_loss_has_been_looked_at():
    assert sorted(CASES) == sorted(
        [(name, loss) for name in SEPARABLE_LOSSES for loss in SEPARABLE_LOSSES[name]] + COUPLED
    )


@pytest.mark.parametrize("name, loss", [case for case in CASES if case not in COUPLED])
def test_passes_train_as_whole_micro_batches(name, loss):
    options = {"label_smoothing": 0.1} if loss in ("exo_pair", "robust", "udpo") else {}
    options |= {"num_iterations": 2} if name == "GRPO" else {}
    options["per_device_train_batch_size"] = 3
    assert len(compare(name, budget=1, loss_type=loss, gradient_accumulation_steps=2, **options)) > 4


def test_a_loss_that_is_new_is_not_split(monkeypatch):
    monkeypatch.setitem(SEPARABLE_LOSSES, "DPO", ["sigmoid"])
    with pytest.raises(ValueError, match="would not be exact.*hinge"):
        trainer_for("DPO", loss_type=["sigmoid", "hinge"], max_tokens_per_pass=100)
