"""`max_tokens_per_pass="auto"`: measure a budget before the first step, and try the longest row."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from accelerate import DistributedType
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import PretrainedConfig

from ...common.escaping import warn
from ...common.isolation import forked_rng
from .budget import is_out_of_memory
from .checkpointing import checkpointing
from .cutting import Cutter, Pass
from .measuring import Allocations, Costs, free_memory, optimizer_bytes
from .running import Passes, Round, RowTooLong


def _size(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if abs(size) >= 2**30 else f"{size / 2**20:,.0f} MiB"


@dataclass
class Probe:
    """
    Runs rows through a model, forward and backward, and adds zero to its gradients.

    Args:
        config:
            The config of the language model.
        forward (`Callable`):
            Takes `input_ids`, `attention_mask` and any media, and returns outputs that depend on all that is trained.
    """

    passes: Passes
    model: nn.Module
    config: PretrainedConfig
    forward: Callable[[dict[str, Tensor]], Tensor]

    @property
    def device(self) -> torch.device:
        return self.passes.processes.accelerator.device

    def text(self, length: int, rows: int = 1) -> dict[str, Tensor]:
        """Return inputs of rows that share nothing."""
        ids = (torch.arange(length) + torch.arange(rows)[:, None]) % min(self.config.vocab_size, 97)
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    def _backward(self, outputs: Tensor) -> None:
        self.passes.processes.accelerator.backward(0 * outputs.float().sum())

    def _run(self, inputs: dict[str, Tensor], this: Round) -> int:
        """Return the bytes that the forward pass has kept."""
        with self.passes.running(self.model, this, is_last=False):
            with Allocations() as allocations:
                outputs = self.forward(inputs)
            kept = allocations.still_held()
            self._backward(outputs)
        return kept

    def _saved_bytes(self, length: int) -> int:
        return self._run(self.text(length), Round(is_checkpointed=False))

    def _try(self, inputs: dict[str, Tensor], cutter: Cutter) -> bool:
        (this,) = self.passes.rounds(cutter, [list(range(len(cutter.keys)))])
        self._run(inputs, this)
        return True

    def choose_budget(self, optimizer: Optimizer, longest: dict[str, Tensor] | None, cutter: Cutter | None) -> None:
        """Set the budget, and say so. Raise `RowTooLong` if the inputs `longest`, which `cutter` is of, do not fit."""
        passes, processes = self.passes, self.passes.processes
        accelerator = processes.accelerator
        with forked_rng(self.device):
            costs = Costs.of(self._saved_bytes, self.config)
            shards = accelerator.num_processes if processes.are_in_lockstep else 1
            room = free_memory(self.device) - optimizer_bytes(self.model, optimizer, shards)
            room = min(processes.gather([room]))
            on_cpu = self.device.type == "cpu"
            budget = costs.budget(room, on_cpu)
            vars(passes.budget).update(vars(budget))
            if longest is not None and cutter is not None:
                row = cutter.joined(Pass(), list(range(len(cutter.keys))))
                if on_cpu and costs.fixed + row.size * costs.checkpointed > room:
                    raise RowTooLong(cutter.token_ids(row.rows), int((room - costs.fixed) / costs.checkpointed))
                passes.until_it_fits(self.model, lambda: self._try(longest, cutter), ends_step=False)
        if accelerator.distributed_type != DistributedType.DEEPSPEED:
            processes.reduce_gradients(self.model)  # DDP remembers which weights have had a gradient since it last did
            self.model.zero_grad()
        left = room - costs.fixed - (passes.budget.training or 0) * costs.training
        warn(
            f'`max_tokens_per_pass="auto"` chose {passes.budget.training:,} tokens, or {passes.budget.checkpointed:,} with '
            f"activation checkpointing. A full pass leaves {_size(left)} of the {_size(room)} that are free."
        )

    def _fits(self, length: int, rows: int) -> bool:
        try:
            with self.passes.processes.agreeing(self.model), checkpointing(self.model, True):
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
