"""How many tokens a pass may have, and how sequences are cut into such passes."""

from bisect import bisect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from accelerate.utils.memory import should_reduce_batch_size
from torch import nn

from ..sharing.host import original
from ..sharing.layout import common_length
from ..sharing.media import CannotPack
from ..sharing.planning import Sequence, packable
from ..sharing.support import sharing_of


_BEFORE_MEASURING = 2048  # tokens
# A head reads the last hidden states in the padded shape. This many of them for a token are about what a layer keeps.
_MOST_PADDING = 32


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


@dataclass
class Pass:
    """The sequences that have the numbers `rows`. `size` is the number of tokens that the model computes for them."""

    rows: list[int] = field(default_factory=list)
    size: int = 0
    longest: int = 0
    sorted_keys: list[np.ndarray] = field(default_factory=list)
    is_one_unit: bool = True


def _padded_keys(inputs: Mapping[str, Any]) -> list[np.ndarray]:
    ids = original(inputs["input_ids"]).cpu().numpy()
    mask = original(inputs["attention_mask"]).bool().cpu().numpy()
    ends = mask.shape[1] - mask[:, ::-1].argmax(1)
    return [row[:end, None] for row, end in zip(ids, ends, strict=True)]


@dataclass
class Cutter:
    """
    Args:
        keys (`list[np.ndarray]`):
            For each sequence, a row for each token, which starts with its id.
        sequences (`list[Sequence]`, *optional*):
            As they were read, if the model computes equal prefixes once. Otherwise it computes a pass's padded shape.
    """

    keys: list[np.ndarray]
    sequences: list[Sequence] | None = None

    @classmethod
    def of(cls, batches: list[Mapping[str, Any]], model: nn.Module) -> "Cutter":
        """Measure the rows of several model inputs, and number them across all of those."""
        if (sharing := sharing_of(model)) is not None:
            with suppress(CannotPack):
                # The policy and its reference are given the same tensors
                keys = [tuple(map(id, packable(inputs).values())) for inputs in batches]
                distinct = dict(zip(keys, batches, strict=True))
                read = {key: sharing.packer.read(packable(inputs)) for key, inputs in distinct.items()}
                sequences = [row for key in keys for row in read[key]]
                return cls([row.keys for row in sequences], sequences)
        return cls([key for inputs in batches for key in _padded_keys(inputs)])

    def _new_tokens(self, key: np.ndarray, sorted_keys: list[np.ndarray]) -> int:
        """Insert `key`, and count its tokens past the prefix that it shares. Its neighbours share the longest."""
        place = bisect(sorted_keys, key.tobytes(), key=np.ndarray.tobytes)
        neighbours = sorted_keys[max(place - 1, 0) : place + 1]
        sorted_keys.insert(place, key)
        return len(key) - max((common_length(key, other) for other in neighbours), default=0)

    def joined(self, start: Pass, unit: list[int]) -> Pass:
        rows, sorted_keys = start.rows + unit, start.sorted_keys.copy()
        longest = max(start.longest, *(len(self.keys[row]) for row in unit))
        if self.sequences:
            size = start.size + sum(self._new_tokens(self.keys[row], sorted_keys) for row in unit)
        else:
            size = len(rows) * longest
        return Pass(rows, size, longest, sorted_keys, is_one_unit=not start.rows)

    def _place(self, unit: list[int]) -> bytes | int:
        return self.keys[unit[0]].tobytes() if self.sequences else max(len(self.keys[row]) for row in unit)

    def cut(self, units: list[list[int]], budget: int, sorts: bool = True) -> list[Pass]:
        """
        Group the rows into passes, after sorting them by prefix or by length.

        The rows of a unit stay together, and a unit that is over the budget is alone. The largest pass is first.
        """
        full: list[Pass] = []
        current = Pass()
        for unit in sorted(units, key=self._place) if sorts else units:
            joined = self.joined(current, unit)
            if joined.size <= budget and len(joined.rows) * joined.longest <= _MOST_PADDING * budget:
                current = joined
            elif (alone := self.joined(Pass(), unit)).size > budget:
                full.append(alone)
            else:
                full.append(current)
                current = alone
        return sorted((item for item in [*full, current] if item.rows), key=lambda item: -item.size)

    def token_ids(self, rows: list[int]) -> list[list[int]]:
        return [self.keys[row][:, 0].tolist() for row in rows]
