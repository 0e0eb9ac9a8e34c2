"""Run the passes of an optimizer step, and run them again, cut finer, when memory runs out."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

import torch
from accelerate.utils import gather_object
from accelerate.utils.memory import clear_device_cache
from torch import nn
from torch.utils.checkpoint import checkpoint

from ...common.escaping import warn
from ...common.isolation import all_swapped
from ..keeping import Kept
from .cutting import Cutter, Pass, is_out_of_memory
from .inference import Inference
from .processes import FailedElsewhere, Processes


P = TypeVar("P")
T = TypeVar("T")

_RECOMPUTING = 1.5  # what a checkpointed token costs, against one that is not
# In tokens: what a pass costs beyond its own, and what it costs to compute the loss of one more micro-batch in it
_PASS_ON_CPU, _PASS_ON_DEVICE, _LOSS = 64, 2048, 16


class Switches:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.modules = list(model.modules())
        is_supported = any(getattr(type(module), "supports_gradient_checkpointing", False) for module in self.modules)
        self.layers = [module for module in self.modules if is_supported and hasattr(module, "gradient_checkpointing")]
        self.adapters = [module for module in self.modules if hasattr(module, "_disable_adapters")]

    def train(self) -> None:
        if not all(module.training for module in self.modules):
            self.model.train()

    def checkpointing(self, is_on: bool | None) -> AbstractContextManager[None]:
        """Turn activation checkpointing on or off in every layer. `None` leaves the model as it is."""
        if is_on is None:
            return nullcontext()
        own = (layer._gradient_checkpointing_func for layer in self.layers if layer.gradient_checkpointing)
        function = next(own, partial(checkpoint, use_reentrant=False))
        return all_swapped(self.layers, gradient_checkpointing=is_on, _gradient_checkpointing_func=function)

    def using_lora(self, name: str | None) -> AbstractContextManager[None]:
        """Use another LoRA, or none, without gradients."""
        if name is None:
            return all_swapped(self.adapters, _disable_adapters=True)
        return all_swapped(self.adapters, _active_adapter=[name])


@dataclass
class Round:
    """
    One pass in every process.

    Args:
        rows (`list[int]`):
            This process's rows. With none, it only keeps in step with the others.
        size (`int`):
            The tokens that they make the model compute.
        is_checkpointed (`bool`, *optional*):
            With `None`, as the model is set up.
        alone (`list[list[int]]`):
            The rows' tokens, if they cannot be cut further.
        batches (`set[int]`):
            The micro-batches that any process has rows of.
    """

    rows: list[int] = field(default_factory=list)
    size: int = 0
    is_checkpointed: bool | None = None
    alone: list[list[int]] = field(default_factory=list)
    batches: set[int] = field(default_factory=set)


class RowTooLong(torch.OutOfMemoryError):
    """The sequences of one row do not fit, even alone and with checkpointing. Every process raises it."""

    is_in_every_process = True

    def __init__(self, sequences: list[list[int]], tokens_that_fit: int | None = None) -> None:
        super().__init__(f"A row of {max(map(len, sequences)):,} tokens runs out of memory even alone.")
        self.sequences, self.tokens_that_fit = sequences, tokens_that_fit


class Passes:
    """`inference` has the budget."""

    def __init__(self, processes: Processes, inference: Inference) -> None:
        self.processes, self.inference, self.budget = processes, inference, inference.budget
        self.current: Round | None = None  # the pass that runs, or that has failed
        self.can_split = True
        self.obstacle: str | None = None  # why no step can be split, or why one could not
        self.is_measured = False
        self.compiled: Callable[..., object] | None = None  # the backbone's `forward`
        self._has_failed = self._has_warned = False
        self._switches: Switches | None = None

    def switches(self, model: nn.Module) -> Switches:
        if self._switches is None or self._switches.model is not model:
            self._switches = Switches(model)
        return self._switches

    def forget_model(self) -> None:
        """Between two runs, the user may change it."""
        self._switches = self.compiled = None
        self.inference.kept = Kept()

    def _cut(self, cutter: Cutter, units: list[list[int]], budget: int, batch_of: Callable[[int], int]) -> list[Pass]:
        """
        Cut a step into passes, in the cheapest of several ways.

        Sorted rows share more, and unsorted ones keep their micro-batches together. A measured budget also has larger
        passes with checkpointing, which repeat fewer shared tokens.
        """
        overhead = _PASS_ON_CPU if self.processes.accelerator.device.type == "cpu" else _PASS_ON_DEVICE

        def cost(item: Pass) -> float:
            losses = len(set(map(batch_of, item.rows)))
            return overhead + _LOSS * losses + item.size * (_RECOMPUTING if item.size > budget else 1)

        best = cutter.cut(units, budget)
        if len(best) == 1:
            return best
        limits = filter(None, (budget, self.budget.checkpointed))
        choices = [cutter.cut(units, limit, sorts) for limit in limits for sorts in (True, False)]
        return min(choices, key=lambda passes: sum(map(cost, passes)))

    def rounds(
        self, cutter: Cutter, units: list[list[int]], batch_of: Callable[[int], int] = lambda row: 0
    ) -> list[Round]:
        """Cut `units` within the budget, into as many passes in every process. `batch_of` gives a row's micro-batch."""
        budget = self.budget.training
        assert budget is not None
        own = [
            Round(item.rows, item.size, item.size > budget, cutter.token_ids(item.rows) if item.is_one_unit else [])
            for item in self._cut(cutter, units, budget, batch_of)
        ]
        plans = gather_object([[(this.is_checkpointed, set(map(batch_of, this.rows))) for this in own]])
        otherwise = None if self.budget.checkpointed is None else False
        rounds = []
        # An optimizer's momentum moves the weights even when all gradients are 0, but not when there are none
        for number in range(max(1, *map(len, plans))):
            others = [plan[number] for plan in plans if number < len(plan)]
            is_checkpointed = any(is_over for is_over, _ in others) or otherwise
            batches = set().union(*(batches for _, batches in others))
            this = own[number] if number < len(own) else Round()
            rounds.append(replace(this, is_checkpointed=is_checkpointed, batches=batches))
        return rounds

    @contextmanager
    def running(self, model: nn.Module, this: Round, is_last: bool) -> Iterator[None]:
        """The context of one pass, forward and backward."""
        self.current = this
        with self.processes.accumulating(model, is_last), self.switches(model).checkpointing(this.is_checkpointed):
            yield
        self.current = None

    def _give_way(self, error: RuntimeError) -> None:
        """Lower the budget below each pass that has failed in any process, or raise what a smaller one cannot mend."""
        own = [] if isinstance(error, FailedElsewhere) else [self.current]
        self.current = None
        traceback.clear_frames(error.__traceback__)  # which hold the activations
        for failed in gather_object(own):
            if failed is None or not failed.rows:
                raise error
            if failed.alone and failed.is_checkpointed:
                raise RowTooLong(failed.alone) from error
            self.budget.lower_training(failed.size, bool(failed.is_checkpointed))

    def attempt(self, model: nn.Module, work: Callable[[], T], ends_step: bool = True) -> T | None:
        """Return what `work` returns. If it runs out of memory, drop all gradients, lower the budget and return `None`."""
        if not (self.can_split and self.processes.can_repeat_step):
            return work()
        try:
            with self.processes.agreeing(model):
                result = work()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            self._give_way(error)
            self._has_failed = True
        else:
            if ends_step:
                self.processes.reduce_gradients(model)
                self._tell()
            return result
        model.zero_grad()
        clear_device_cache(garbage_collection=True)
        return None

    def until_it_fits(
        self, model: nn.Module, plan: Callable[[], P], work: Callable[[P], T], ends_step: bool = True
    ) -> T:
        """Call `work` on what `plan` returns. Only `work` may run out of memory, so only there the processes vote."""
        while (result := self.attempt(model, partial(work, plan()), ends_step)) is None:
            pass
        return result

    def _tell(self) -> None:
        if self._has_failed and not self._has_warned:
            self._has_warned = True
            warn(
                f"A step ran out of memory, and was run again in passes of {self.budget.training:,} tokens. The results "
                "are the same, and later steps keep to that size."
            )
