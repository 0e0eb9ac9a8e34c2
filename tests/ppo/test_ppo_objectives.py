import math

import pytest
import torch

from trl.fork.ppo.objectives import estimate_advantages, kl_divergence, policy_loss, token_rewards, value_loss, whiten


MASK = torch.tensor([[True, True, True], [True, True, False]])


def test_advantages_worked_by_hand():
    rewards = token_rewards(torch.tensor([2.0, -1.0]), torch.tensor([[1.0, 0.0, 2.0], [0.0, 4.0, 9.0]]), MASK, 0.5)
    assert rewards.tolist() == [[-0.5, 0, 1], [0, -3, 0]]
    values = torch.tensor([[1.0, 2.0, 4.0], [2.0, -2.0, 9.0]])
    # Errors with gamma = 0.5: [-0.5, 0, -3] and [-3, -1]. Each then gains a quarter of the next advantage.
    advantages, returns = estimate_advantages(rewards, values, MASK, gamma=0.5, lam=0.5)
    assert advantages.tolist() == [[-0.6875, -0.75, -3], [-3.25, -1, 0]]
    assert returns.tolist() == [[0.3125, 1.25, 1], [-1.25, -3, 0]]
    assert whiten(torch.tensor([[1.0, 1.0, 3.0], [5.0, 5.0, 9.0]]), MASK).tolist() == [[-1, -1, 0], [1, 1, 0]]


def test_losses_worked_by_hand():
    loss, clipped = policy_loss(torch.tensor([2.0, 2.0, 0.5, 0.5]), torch.tensor([1.0, -1.0, 1.0, -1.0]), 0.25)
    assert (loss.tolist(), clipped.tolist()) == ([-1.25, 2, -0.5, 0.75], [True, False, False, True])
    loss, clipped = value_loss(torch.tensor([2.0, -2.0]), torch.zeros(2), torch.tensor([3.0, 3.0]), 1.0)
    assert (loss.tolist(), clipped.tolist()) == ([2, 12.5], [True, False])
    logprobs = torch.tensor([0.25]).log(), torch.tensor([0.5]).log()
    assert [kl_divergence(*logprobs, name).item() for name in ("k1", "k3")] == pytest.approx(
        [-math.log(2), 1 - math.log(2)]
    )
