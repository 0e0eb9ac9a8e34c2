"""Stop a run whose numbers are no longer finite, before it applies or saves them."""

import math
from collections.abc import Sequence

import torch
from accelerate.utils import reduce
from transformers import Trainer

from ..common.isolation import local_part


class NotFinite(FloatingPointError):
    is_in_every_process = True


def _likely_cause(trainer: Trainer) -> str:
    if any(weight.dtype == torch.float16 for weight in trainer.model.parameters() if weight.requires_grad):
        return "Weights in float16 overflow, and Adam divides by zero in it. Load the model in float32 or bfloat16."
    if trainer.state.global_step == 0:
        return "No weight has changed yet, so look at the model as it was loaded, at those rows, and at their rewards."
    return "The learning rate may be too high, or one of those rows may have an extreme value."


def refuse_broken_weights(trainer: Trainer, alone: bool = False) -> None:
    """Unless it is `alone`, every process must call it."""
    parts = [local_part(weight) for weight in trainer.model.parameters() if weight.requires_grad]
    extremes = [torch.stack(part.aminmax()).float().cpu() for part in parts if part.numel() and not part.is_meta]
    is_broken = torch.tensor(float(any(not pair.isfinite().all() for pair in extremes)), device=trainer.args.device)
    if is_broken if alone else reduce(is_broken, "sum"):
        raise NotFinite(
            f"Some weights are not finite after step {trainer.state.global_step}, so they were not saved. "
            + _likely_cause(trainer)
        )


def refuse_broken_update(trainer: Trainer, norm: float, rows: str) -> None:
    """fp16's scaler expects overflows, and skips their steps."""
    if math.isfinite(norm) or trainer.accelerator.mixed_precision == "fp16" or trainer.args.fp16:
        return
    outcome = "DeepSpeed may have applied it" if trainer.is_deepspeed_enabled else "it was not applied"
    raise NotFinite(
        f"The gradient of step {trainer.state.global_step + 1} has the norm {norm}, and {outcome}. The step had {rows}. "
        + _likely_cause(trainer)
    )


def refuse_infinite_rewards(rewards: dict[str, Sequence[float]], prompts: Sequence[object], step: int) -> None:
    for name, values in rewards.items():
        for value, prompt in zip(values, prompts, strict=False):
            if math.isinf(value):
                raise NotFinite(
                    f"In step {step}, `{name}` gave the reward {value} for the prompt {str(prompt)[-200:]!r}, so no "
                    "update was made. Return a finite penalty, or `None` for a completion that cannot be scored."
                )
