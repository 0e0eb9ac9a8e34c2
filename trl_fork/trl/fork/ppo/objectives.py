"""
PPO's arithmetic (https://huggingface.co/papers/1707.06347).

Per-token tensors have the shape `(rows, width)`. `mask` is true on a response's tokens, which start in column 0.
"""

import torch
from torch import Tensor


def kl_divergence(logprobs: Tensor, ref_logprobs: Tensor, estimator: str) -> Tensor:
    """Per-token estimate of KL(policy, reference): `k1` or `k3` of http://joschu.net/blog/kl-approx.html."""
    log_ratio = ref_logprobs - logprobs
    return -log_ratio if estimator == "k1" else log_ratio.expm1() - log_ratio


def token_rewards(scores: Tensor, kl: Tensor, mask: Tensor, kl_coef: float) -> Tensor:
    """The KL penalty on every token, plus each row's score on its last token."""
    last = mask.sum(1, keepdim=True) - 1
    return (-kl_coef * kl).masked_fill(~mask, 0).scatter_add(1, last, scores[:, None])


def whiten(values: Tensor, mask: Tensor, keep_mean: bool = False) -> Tensor:
    """Scale to variance 1 and, unless `keep_mean`, shift to mean 0. A single token has no variance and is left."""
    if mask.sum() < 2:
        return values
    variance, mean = torch.var_mean(values[mask])
    return ((values - mean) / (variance + 1e-8).sqrt() + keep_mean * mean).masked_fill(~mask, 0)


def rescale(values: Tensor, mask: Tensor) -> Tensor:
    """Scale to variance 1, with no shift: a shift of each token's reward would be a reward for length."""
    return values if mask.sum() < 2 else values / (values[mask].var() + 1e-8).sqrt()


def estimate_advantages(
    rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float
) -> tuple[Tensor, Tensor]:
    """Generalized advantage estimation (https://huggingface.co/papers/1506.02438). Return advantages and returns."""
    values = values.masked_fill(~mask, 0)
    errors = (rewards + gamma * torch.nn.functional.pad(values[:, 1:], (0, 1)) - values).masked_fill(~mask, 0)
    advantages = errors.clone()
    for column in range(errors.size(1) - 2, -1, -1):
        advantages[:, column] += gamma * lam * advantages[:, column + 1]
    return advantages, advantages + values


def policy_loss(ratio: Tensor, advantages: Tensor, cliprange: float) -> tuple[Tensor, Tensor]:
    """Return the clipped surrogate loss of each token, and whether the clip is what decides it."""
    free, clipped = ratio * advantages, ratio.clamp(1 - cliprange, 1 + cliprange) * advantages
    return -torch.minimum(free, clipped), clipped < free


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, cliprange: float) -> tuple[Tensor, Tensor]:
    """Return the clipped squared error of each token, halved, and whether the clip is what decides it."""
    free = (values - returns).square()
    clipped = (values.clamp(old_values - cliprange, old_values + cliprange) - returns).square()
    return torch.maximum(free, clipped) / 2, clipped > free
