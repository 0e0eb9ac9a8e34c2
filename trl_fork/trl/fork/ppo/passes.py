"""Cut PPO's batches into passes that fit."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..compute.passes.cutting import Cutter
from ..compute.passes.running import Round
from .batches import Batch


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
