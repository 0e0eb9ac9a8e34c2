"""The optimizer steps of one PPO update, in passes that fit."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..checkpoints.finite import refuse_broken_update
from ..common.origins import listed
from ..compute.passes.cutting import Cutter
from ..compute.passes.running import Round
from ..data.verdicts import origins_at
from .batches import Batch
from .objectives import policy_loss, value_loss


if TYPE_CHECKING:
    from trl.experimental.ppo.ppo_trainer import PPOTrainer


def rounds_of(trainer: "PPOTrainer", model: PreTrainedModel, batch: Batch, rows: Tensor) -> list[Round]:
    """Return the passes of a minibatch: its micro-batches, or under a budget its rows sorted by prefix and cut anew."""
    passes = trainer._trl_passes
    if passes.budget.training is None:
        width = batch.tokens["input_ids"].size(1)
        return [
            Round(part.tolist(), len(part) * width) for part in rows.split(trainer.args.per_device_train_batch_size)
        ]
    cutter = Cutter.of([batch.inputs()], model)
    return passes.rounds(cutter, rows[:, None].tolist())


def in_passes(
    trainer: "PPOTrainer",
    model: PreTrainedModel,
    batch: Batch,
    minibatches: list[Tensor],
    score: Callable[[Tensor], tuple[Tensor, ...]],
) -> list[Tensor]:
    """Call `score` on the row numbers of each pass of `model`. Join each of its outputs, in the batch's order."""
    passes, wrapped = trainer._trl_passes, trainer.model_wrapped

    def plan() -> list[Round]:
        return [this for rows in minibatches for this in rounds_of(trainer, model, batch, rows)]

    def work(rounds: list[Round]) -> list[Tensor]:
        order, outputs = [], []
        for this in rounds:
            with passes.running(wrapped, this, is_last=True):
                results = score(torch.tensor(this.rows or [0]))
            order += this.rows
            outputs.append([result[: len(this.rows)] for result in results])
        return [torch.cat(parts)[torch.tensor(order).argsort()] for parts in zip(*outputs, strict=True)]

    return passes.until_it_fits(wrapped, plan, work, ends_step=False)


def probe_forward(trainer: "PPOTrainer", inputs: dict[str, Tensor]) -> Tensor:
    tokens = {name: value.to(trainer.args.device) for name, value in inputs.items()}
    logprobs, _, values = trainer.model_wrapped(batch=Batch(tokens, {}, tokens["input_ids"].size(1) - 1))
    return logprobs + values


@dataclass
class Experience:
    """What the models said of a batch before the update. All but `scores`, of shape `(rows,)`, are `(rows, width)`."""

    batch: Batch
    logprobs: Tensor
    values: Tensor
    kl: Tensor  # as it is penalized
    logged_kl: Tensor
    scores: Tensor
    indices: list[int]  # in the dataset

    def row_metrics(self, kl_coef: float) -> dict[str, Tensor]:
        kl = self.kl.sum(1)
        return {
            "objective/kl": self.logged_kl.sum(1),
            "objective/entropy": -self.logprobs.sum(1),
            "objective/non_score_reward": -kl_coef * kl,
            "objective/rlhf_reward": self.scores - kl_coef * kl,
            "objective/scores": self.scores,
        }


def _losses(
    trainer: "PPOTrainer", experience: Experience, advantages: Tensor, returns: Tensor, rows: Tensor
) -> dict[str, Tensor]:
    """Return the loss and the statistics of some rows, each summed over their response tokens."""
    args, batch = trainer.args, experience.batch.select(rows)
    logprobs, entropy, values = trainer.model_wrapped(batch=batch)
    log_ratio = logprobs - experience.logprobs[rows]
    policy, policy_clipped = policy_loss(log_ratio.exp(), advantages[rows], args.cliprange)
    value, value_clipped = value_loss(values, experience.values[rows], returns[rows], args.cliprange_value)
    per_token = {
        "loss": policy + args.vf_coef * value,
        "loss/policy_avg": policy,
        "loss/value_avg": value,
        "policy/approxkl_avg": log_ratio.square() / 2,
        "policy/clipfrac_avg": policy_clipped,
        "policy/entropy_avg": entropy,
        "val/clipfrac_avg": value_clipped,
        "val/ratio": log_ratio.exp(),
        "val/ratio_var": log_ratio.expm1().square(),  # about 1, until the mean is known
    }
    return {key: value.float().masked_fill(~batch.action_mask, 0).sum() for key, value in per_token.items()}


def _step(trainer: "PPOTrainer", rows: str) -> float:
    limit = trainer.args.max_grad_norm or math.inf
    norm = float(trainer.accelerator.clip_grad_norm_(trainer.model_wrapped.parameters(), limit) or 0.0)
    refuse_broken_update(trainer, norm, rows)
    trainer.optimizer.step()
    trainer.optimizer.zero_grad()
    return norm


def _backward(
    trainer: "PPOTrainer", losses: Callable[[Tensor], dict[str, Tensor]], tokens: Tensor, rounds: list[Round]
) -> dict[str, Tensor]:
    """Compute the gradient of a minibatch that has so many `tokens`, and return its mean statistics."""
    accelerator, passes = trainer.accelerator, trainer._trl_passes
    totals: dict[str, Tensor] = {}
    for this in rounds:
        weight = bool(this.rows) / tokens  # a process with no rows left keeps in step with the others
        with passes.running(trainer.model_wrapped, this, is_last=this is rounds[-1]):
            sums = losses(torch.tensor(this.rows or [0]))
            if trainer.is_deepspeed_enabled:
                accelerator.backward(sums["loss"] * weight, scale_wrt_gas=False)
            else:
                accelerator.backward(sums["loss"] * weight * accelerator.gradient_accumulation_steps)
        totals = {key: totals.get(key, 0) + value.detach() * weight for key, value in sums.items()}
    return totals


def optimize(trainer: "PPOTrainer", experience: Experience, advantages: Tensor, returns: Tensor) -> dict[str, float]:
    """Take `num_ppo_epochs * num_mini_batches` optimizer steps, and return their mean statistics."""
    args, accelerator, size = trainer.args, trainer.accelerator, len(experience.batch)
    losses = partial(_losses, trainer, experience, advantages, returns)
    totals: dict[str, Tensor] = {}
    norms = []
    for epoch in range(args.num_ppo_epochs):
        # The prompts are already shuffled. Repeating the passes that scored them makes the first ratio exactly 1,
        # even in half precision.
        order = torch.randperm(size) if epoch else torch.arange(size)
        for rows in order.split(args.local_mini_batch_size):
            # Every token of the minibatch weighs the same, however it is split over passes and processes
            tokens = accelerator.reduce(experience.batch.action_mask[rows].sum().float(), "mean")
            plan = partial(rounds_of, trainer, trainer.policy_model, experience.batch, rows)
            own = trainer._trl_passes.until_it_fits(
                trainer.model_wrapped, plan, partial(_backward, trainer, losses, tokens)
            )
            totals = {key: totals.get(key, 0) + value for key, value in own.items()}
            origins = origins_at(trainer.train_dataset, [experience.indices[row] for row in rows])
            norms.append(_step(trainer, f"{listed(origins)} of the train dataset"))

    means = accelerator.reduce(torch.stack(list(totals.values())), "mean") / len(norms)
    stats = dict(zip(totals, means.tolist(), strict=True))
    stats["val/ratio_var"] = max(stats["val/ratio_var"] - (stats["val/ratio"] - 1) ** 2, 0.0)
    return stats | {"grad_norm": sum(norms) / len(norms)}
