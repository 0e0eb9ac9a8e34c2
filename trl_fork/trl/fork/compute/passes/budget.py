"""How many tokens a pass may have. A budget is given or measured, and is lowered when memory runs out."""

from dataclasses import dataclass

import torch
from accelerate.utils.memory import should_reduce_batch_size


_BEFORE_MEASURING = 2048  # tokens


def is_out_of_memory(error: BaseException) -> bool:
    # accelerate takes this for a lack of memory too, but a shape that cuDNN lacks is as likely
    is_refusal = "CUDNN_STATUS_NOT_SUPPORTED" in str(error)
    is_reported = isinstance(error, Exception) and should_reduce_batch_size(error) and not is_refusal
    return is_reported or isinstance(error, torch.OutOfMemoryError)


@dataclass
class Budget:
    """
    Each limit is a number of tokens, or `None` for no limit.

    Args:
        training:
            Of a pass with gradients. A longer row runs alone, with activation checkpointing.
        checkpointed:
            Of a pass with gradients and activation checkpointing. Only a measured budget has it, and then decides for
            itself which passes are checkpointed.
        scoring:
            Of a pass without gradients.
        cached:
            Of the prompts and new tokens that generation holds at once.
    """

    training: int | None = None
    checkpointed: int | None = None
    scoring: int | None = None
    cached: int | None = None

    @classmethod
    def of(cls, max_tokens_per_pass: int | str | None) -> "Budget":
        if isinstance(max_tokens_per_pass, str):
            return cls(scoring=_BEFORE_MEASURING)
        return cls(training=max_tokens_per_pass, scoring=max_tokens_per_pass)

    def lower_training(self, failed_size: int, was_checkpointed: bool) -> None:
        half = max(failed_size // 2, 1)
        self.training = min(self.training or half, half)
        if was_checkpointed and self.checkpointed is not None:
            self.checkpointed = half
