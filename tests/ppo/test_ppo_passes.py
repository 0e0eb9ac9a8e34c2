"""PPO keeps to a budget, and runs a minibatch again when memory runs out."""

from contextlib import nullcontext

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from tests.support.small_device import small_device
from tests.support.tiny_checkpoints import checkpoint, logged
from tests.support.trainers import build, trained_weights


ROWS = [{"prompt": f"Why {number}? " * (number % 3 + 2)} for number in range(8)]


def train(device=None, **options):
    torch.manual_seed(0)
    reward_model = AutoModelForSequenceClassification.from_pretrained(checkpoint(), num_labels=1)
    options |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "num_ppo_epochs": 2}
    trainer = build("ppo", ROWS, reward_model=reward_model, optim="sgd", learning_rate=0.01, max_steps=2, **options)
    with device or nullcontext() as failures:
        return trained_weights(trainer), logged(trainer, "loss/value_avg"), failures


@pytest.mark.parametrize(
    "where, after, budget",
    [("forward", 0, None), ("backward", 0, None), ("gradients", 4, None), ("forward", 0, 60), ("backward", 0, "auto")],
)
def test_the_results_are_those_of_a_run_with_room(where, after, budget):
    expected, expected_losses, _ = train()
    weights, losses, failures = train(small_device(70, where, after), max_tokens_per_pass=budget)
    torch.testing.assert_close(weights, expected, atol=2e-5, rtol=1e-4)
    assert losses == pytest.approx(expected_losses, rel=1e-3)
    assert bool(failures) == (budget != 60)
