"""Let the processes of a run agree that one has run out of memory, before any waits for it in a collective call."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from accelerate import Accelerator, DistributedType
from accelerate.utils import gather_object
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ...common.isolation import swapped
from .budget import is_out_of_memory


T = TypeVar("T")

_SHARDING = (DistributedType.DEEPSPEED, DistributedType.FSDP)
_COLLECTIVES = ("gather", "reduce", "pad_across_processes")  # those of `Accelerator` that the trainers' losses call


class FailedElsewhere(torch.OutOfMemoryError):
    """Another process has run out of memory."""


def _ddp_of(model: nn.Module) -> DistributedDataParallel | None:
    model = getattr(model, "_orig_mod", model)  # within `torch.compile`
    return model if isinstance(model, DistributedDataParallel) else None


class Processes:
    def __init__(self, accelerator: Accelerator) -> None:
        self.accelerator = accelerator
        self._is_agreeing = False

    @property
    def are_in_lockstep(self) -> bool:
        """Whether the model's own layers communicate, so that all processes must make the same number of passes."""
        is_sharded = self.accelerator.distributed_type in _SHARDING or self.accelerator.parallelism_config is not None
        return is_sharded and self.accelerator.num_processes > 1

    def can_repeat_step(self, model: nn.Module) -> bool:
        """Whether the gradients of a step that has failed can be thrown away."""
        if (ddp := _ddp_of(model)) is not None:
            return not (ddp.static_graph or self.are_in_lockstep)
        return self.accelerator.distributed_type == DistributedType.NO and not isinstance(model, nn.DataParallel)

    def _vote(self, has_failed: bool) -> bool:
        votes = torch.tensor(int(has_failed), device=self.accelerator.device)
        torch.distributed.all_reduce(votes)
        return bool(votes)

    def _agree(self) -> None:
        if self._is_agreeing and self._vote(has_failed=False):
            raise FailedElsewhere("Another process has run out of memory.")

    def _after_agreeing(self, collective: Callable[..., T]) -> Callable[..., T]:
        def call(*args: Any, **kwargs: Any) -> T:
            self._agree()
            return collective(*args, **kwargs)

        return call

    def gather(self, items: list[T]) -> list[T]:
        self._agree()
        return gather_object(items)

    @contextmanager
    def agreeing(self, model: nn.Module) -> Iterator[None]:
        """
        Under DDP, make the block fail in every process if it runs out of memory in one. No gradient is reduced in it.

        The processes vote before each collective call and at the end. One that fails casts its vote at once.
        """
        if (ddp := _ddp_of(model)) is None:
            yield
            return
        checked = {name: self._after_agreeing(getattr(self.accelerator, name)) for name in _COLLECTIVES}
        ddp.require_forward_param_sync = False  # `reduce_gradients` broadcasts the buffers
        with ddp.no_sync(), swapped(self.accelerator, **checked), swapped(self, _is_agreeing=True):
            try:
                yield
            except RuntimeError as error:
                if is_out_of_memory(error) and not isinstance(error, FailedElsewhere):
                    traceback.clear_frames(error.__traceback__)
                    self._vote(has_failed=True)
                raise
            self._agree()

    def reduce_gradients(self, model: nn.Module) -> None:
        """Have DDP average the gradients of `agreeing` blocks, through a backward pass that adds zero to them."""
        if (ddp := _ddp_of(model)) is None:
            return
        weights = [weight for weight in ddp.parameters() if weight.requires_grad]
        if ddp.find_unused_parameters:  # those that no process has used must keep having no gradient
            weights = [weight for weight in weights if weight.grad is not None] or weights
        ddp.require_forward_param_sync = True
        with swapped(ddp.module, forward=lambda _: sum(0 * weight.sum() for weight in weights)):
            zero = ddp(torch.zeros((), device=self.accelerator.device))
        zero.backward()

    def accumulating(self, model: nn.Module, is_last: bool) -> AbstractContextManager[None]:
        """Return the context of one backward pass of a step."""
        self.accelerator.sync_gradients = is_last
        # Until it is reduced, FSDP holds the whole unsharded gradient in each process
        always_reduces = self.accelerator.distributed_type in _SHARDING
        return nullcontext() if is_last or always_reduces else self.accelerator.no_sync(model)
