"""Let the processes of a run agree that one has run out of memory, before any waits for it in a collective call."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from accelerate import DistributedType
from accelerate.utils.memory import clear_device_cache
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer

from ...common.isolation import swapped
from .cutting import is_out_of_memory


T = TypeVar("T")

_SHARDING = (DistributedType.DEEPSPEED, DistributedType.FSDP)
_COLLECTIVES = ("gather", "reduce", "pad_across_processes")  # those of `Accelerator` that the trainers' losses call


class FailedElsewhere(torch.OutOfMemoryError):
    """Another process has run out of memory."""


def _ddp_of(model: nn.Module) -> DistributedDataParallel | None:
    """Regional compilation copies the wrapper, and then the copy is the one that runs."""
    candidates = model, getattr(model, "_orig_mod", None)
    return next((item for item in candidates if isinstance(item, DistributedDataParallel)), None)


def is_sharded(trainer: Trainer) -> bool:
    """Whether the model's own layers communicate, so that all processes must make the same number of passes."""
    accelerator = trainer.accelerator
    has_engine = accelerator.distributed_type in _SHARDING or accelerator.parallelism_config is not None
    came_sharded = getattr(trainer, "is_distributed_loading_by_transformers", False)
    return accelerator.num_processes > 1 and (has_engine or came_sharded)


def _can_repeat_step(trainer: Trainer) -> bool:
    """DDP cannot overlap its reduction with a backward pass that may fail, so there the user must ask for it."""
    args = trainer.args
    if trainer.accelerator.distributed_type in _SHARDING or is_sharded(trainer) or args.n_gpu > 1:
        return False
    return args.world_size == 1 or (args.asks_for_retry and not args.ddp_static_graph)


class Processes:
    """`can_repeat_step` says whether the gradients of a step that has failed can be thrown away."""

    def __init__(self, trainer: Trainer) -> None:
        self.accelerator = trainer.accelerator
        self.are_in_lockstep, self.can_repeat_step = is_sharded(trainer), _can_repeat_step(trainer)
        self._must_vote = False
        self._votes_once = False

    def _vote(self, has_failed: bool) -> bool:
        votes = torch.tensor(int(has_failed), device=self.accelerator.device)
        torch.distributed.all_reduce(votes)
        return bool(votes)

    def _agree(self) -> None:
        if self._must_vote and self._vote(has_failed=False):
            raise FailedElsewhere("Another process has run out of memory.")
        self._must_vote &= not self._votes_once

    def voting_once(self) -> AbstractContextManager[None]:
        """For a block that allocates next to nothing, so that only its first collective call needs a vote."""
        return swapped(self, _votes_once=True, _must_vote=self._must_vote)

    def _after_agreeing(self, collective: Callable[..., T]) -> Callable[..., T]:
        def call(*args: Any, **kwargs: Any) -> T:
            self._agree()
            return collective(*args, **kwargs)

        return call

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
        with ddp.no_sync(), swapped(self.accelerator, **checked), swapped(self, _must_vote=True):
            try:
                yield
            except RuntimeError as error:
                if is_out_of_memory(error) and not isinstance(error, FailedElsewhere):
                    traceback.clear_frames(error.__traceback__)
                    clear_device_cache(garbage_collection=True)  # NCCL allocates outside torch's cache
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
        always_reduces = self.accelerator.distributed_type in _SHARDING or self.are_in_lockstep
        return nullcontext() if is_last or always_reduces else self.accelerator.no_sync(model)
