"""`max_tokens_per_pass="auto"`: measure a budget before the first step, and try the longest row."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from accelerate import DistributedType
from accelerate.utils import gather_object
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import PretrainedConfig

from ...common.escaping import warn
from ...common.isolation import forked_rng
from ...data.media.options import vision_tower
from ..sharing.parts import plain
from ..sharing.planning import PIXELS
from .cutting import Budget, Cutter, Pass, is_out_of_memory
from .measuring import PROBE_LENGTHS, Costs, Use, free_memory, memory_use, optimizer_bytes
from .running import Passes, Round, RowTooLong


_BUSY = 4096  # the tokens of a pass that keeps a GPU busy


def _size(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if abs(size) >= 2**30 else f"{size / 2**20:,.0f} MiB"


@dataclass
class Probe:
    """
    Runs rows through a model, forward and backward, and adds zero to its gradients.

    Args:
        policy:
            The language model within `model`.
        forward (`Callable`):
            Takes `input_ids`, `attention_mask` and any media, and returns outputs that depend on all that is trained.
    """

    passes: Passes
    model: nn.Module
    policy: nn.Module
    forward: Callable[[dict[str, Tensor]], Tensor]

    @property
    def config(self) -> PretrainedConfig:
        return plain(self.policy).config.get_text_config()

    @property
    def device(self) -> torch.device:
        return self.passes.processes.accelerator.device

    def text(self, length: int, rows: int = 1) -> dict[str, Tensor]:
        """Return inputs of rows that share nothing."""
        ids = (torch.arange(length) + torch.arange(rows)[:, None]) % min(self.config.vocab_size, 97)
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    def _backward(self, outputs: Tensor) -> None:
        self.passes.processes.accelerator.backward(0 * outputs.float().sum())

    @property
    def _devices(self) -> list[torch.device]:
        """With `device_map`, there are several."""
        devices = dict.fromkeys(weight.device for weight in self.model.parameters())
        return [device for device in devices if device.type == self.device.type] or [self.device]

    def _use(self, inputs: dict[str, Tensor], this: Round) -> list[Use]:
        with self.passes.running(self.model, this, is_last=False):
            return memory_use(self._devices, partial(self.forward, inputs), self._backward)

    def _costs(self) -> list[Costs]:
        """Return those of each device."""
        self._use(self.text(2), Round(is_checkpointed=False))  # which tries sharing out, and makes the gradients
        rounds = Round(is_checkpointed=False), Round(is_checkpointed=True)
        uses = [self._use(self.text(length), this) for this in rounds for length in PROBE_LENGTHS]
        return [Costs.of(own, self.config) for own in zip(*uses, strict=True)]

    def _try(self, inputs: dict[str, Tensor], is_checkpointed: bool = False) -> int:
        """Run one row, with checkpointing if it is asked for or needed. Return the bytes that it keeps."""
        cutter = Cutter.of([inputs], self.policy)

        def plan() -> Round:
            (this,) = self.passes.rounds(cutter, [list(range(len(cutter.keys)))])
            return replace(this, is_checkpointed=is_checkpointed or this.is_checkpointed)

        uses = self.passes.until_it_fits(self.model, plan, partial(self._use, inputs), ends_step=False)
        return sum(use.kept for use in uses)

    def _measure(self, optimizer: Optimizer, row: Pass, batch_size: int) -> tuple[Budget, int, float]:
        """Return the budget for text, the tokens that fit in all of the free memory, and its bytes."""
        states, on_cpu = optimizer_bytes(optimizer), self.device.type == "cpu"
        costs = self._costs()
        own = [(cost, free_memory(device) - states[device]) for cost, device in zip(costs, self._devices, strict=True)]
        places = gather_object(own)
        free = max(min(room for _, room in places), 0)
        most = min(int((room - cost.fixed) / cost.checkpointed) for cost, room in places)
        training, checkpointed, cached = (
            max(min(sizes), 1) for sizes in zip(*(cost.tokens(room, on_cpu) for cost, room in places), strict=True)
        )
        # The estimate is cautious, and a step that does not fit after all is run again
        can_dare = self.passes.processes.can_repeat_step and not on_cpu
        least = min(batch_size * row.size, _BUSY) if can_dare else 0
        if checkpointed <= least and not on_cpu:
            return Budget(), most, free
        # On a CPU the lack of memory kills the process, so there generation is limited ahead too
        return Budget(training, checkpointed, scoring=checkpointed, cached=cached if on_cpu else None), most, free

    def _count_tower(self, longest: dict[str, Tensor], size: int) -> None:
        """A checkpointed pass keeps the input of each layer that trains, which shows what images add to `size` tokens."""
        budget, with_images = self.passes.budget, self._try(longest, is_checkpointed=True)
        factor = max(1, *gather_object([with_images / self._try(self.text(size), is_checkpointed=True)]))
        budget.training = math.ceil((budget.training or 1) / factor)
        budget.checkpointed = math.ceil((budget.checkpointed or 1) / factor)

    def choose_budget(self, optimizer: Optimizer, longest: dict[str, Tensor] | None, batch_size: int) -> None:
        """Set the budget, and say so. Raise `RowTooLong` if the inputs `longest` do not fit."""
        cutter = None if longest is None else Cutter.of([longest], self.policy)
        row = Pass() if cutter is None else cutter.joined(Pass(), list(range(len(cutter.keys))))
        budget, tower = self.passes.budget, vision_tower(plain(self.policy))
        with forked_rng(self.device):
            measured, most, free = self._measure(optimizer, row, batch_size)
            vars(budget).update(vars(measured))
            if longest is not None and cutter is not None and budget.training is not None:
                if self.device.type == "cpu" and row.size > most:
                    raise RowTooLong(cutter.token_ids(row.rows), most)
                if longest.keys() & PIXELS and tower and any(weight.requires_grad for weight in tower.parameters()):
                    self._count_tower(longest, row.size)
                else:
                    self._try(longest)
        self._clear_gradients()
        choice = f"runs whole micro-batches, since only {_size(free)} are free"
        if budget.training is not None:
            choice = f"chose {budget.training:,} tokens, or {budget.checkpointed:,} with activation checkpointing, "
            choice += f"for the {_size(free)} that are free"
        warn(f'`max_tokens_per_pass="auto"` {choice}.')

    def try_batch(self, inputs: dict[str, Tensor]) -> None:
        """Run a micro-batch as it is, so that any lack of memory shows now."""
        with forked_rng(self.device), self.passes.running(self.model, Round(), is_last=False):
            self._backward(self.forward(inputs))
        self._clear_gradients()

    def _clear_gradients(self) -> None:
        if self.passes.processes.accelerator.distributed_type != DistributedType.DEEPSPEED:
            self.passes.processes.reduce_gradients(self.model)  # DDP remembers which weights have had a gradient
            self.model.zero_grad()

    def _fits(self, length: int, rows: int) -> bool:
        try:
            with self.passes.processes.agreeing(self.model), self.passes.switches(self.model).checkpointing(True):
                self._backward(self.forward(self.text(length, rows)))
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return False
        return True

    def longest_that_fits(self, failure: RowTooLong) -> int:
        """Return a length, within a tenth of the greatest, at which a row like the one that has failed fits."""
        rows = len(failure.sequences)
        if failure.tokens_that_fit is not None:
            return max(failure.tokens_that_fit, 0) // rows
        low, high = 1, max(map(len, failure.sequences))
        with forked_rng(self.device):
            while high - low > max(high // 10, 1):
                clear_device_cache(garbage_collection=True)
                middle = (low + high) // 2
                low, high = (middle, high) if self._fits(middle, rows) else (low, middle)
        return low
