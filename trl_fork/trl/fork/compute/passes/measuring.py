"""Find out how much memory is free and what a token costs, and make a budget of them."""

import os
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import PretrainedConfig

from .budget import Budget


PROBE_LENGTHS = 16, 48
# Of the free memory. The rest is for the LM head's tiles, workspaces and fragmentation, which is worse in a CPU's heap.
_SHARE_ON_DEVICE, _SHARE_ON_CPU = 0.7, 0.4
_WORKING_STATES = 64  # the hidden states for each token that the backward pass of one layer holds at once
_CGROUP = Path("/sys/fs/cgroup")


def _host_limits() -> Iterator[int]:
    """Yield the bytes that each limit leaves to this process. Past the first two, the kernel kills it."""
    sharers = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    yield psutil.virtual_memory().available // sharers
    if (_CGROUP / "memory.max").is_file() and (limit := (_CGROUP / "memory.max").read_text().strip()).isdigit():
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        yield (int(limit) - int(usage["anon"])) // sharers
    if hasattr(psutil, "RLIMIT_DATA"):
        process = psutil.Process()
        for kind, used in (
            (psutil.RLIMIT_DATA, process.memory_info().data),
            (psutil.RLIMIT_AS, process.memory_info().vms),
        ):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield limit - used


def free_memory(device: torch.device) -> int:
    """Return the bytes that this process can still allocate. What others hold, such as a colocated vLLM, is left out."""
    module = torch.get_device_module(device)
    if not hasattr(module, "mem_get_info"):
        return min(_host_limits())
    clear_device_cache(garbage_collection=True)
    free, total = module.mem_get_info(device)
    if hasattr(module, "get_per_process_memory_fraction"):
        free = min(free, total * module.get_per_process_memory_fraction(device) - module.memory_reserved(device))
    return int(free)


def optimizer_bytes(model: nn.Module, optimizer: Optimizer, shards: int) -> int:
    """Return the size of the two moments that an optimizer has yet to allocate. It does so in its first step."""
    while hasattr(optimizer, "optimizer"):
        if getattr(optimizer, "cpu_offload", False) or getattr(optimizer, "offload_optimizer", False):
            return 0
        optimizer = optimizer.optimizer
    if getattr(optimizer, "state", None):
        return 0
    size = sum(getattr(weight, "ds_numel", weight.numel()) for weight in model.parameters() if weight.requires_grad)
    return size * (2 if "8bit" in type(optimizer).__name__ else 8) // shards


class Allocations(TorchDispatchMode):
    """Follows the memory that the operators within the block allocate."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if not (function.is_view or function._schema.is_mutable):
            for tensor in (item for item in tree_leaves(result) if type(item) is Tensor and not item.is_sparse):
                self.sizes[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        return result

    def still_held(self) -> int:
        return sum(self.sizes.values())


@dataclass
class Costs:
    """In bytes: what a pass needs at any size, and what a token needs when it is trained in either way, or cached."""

    fixed: float
    training: float
    checkpointed: float
    cached: float

    @classmethod
    def of(cls, saved_bytes: Callable[[int], int], config: PretrainedConfig) -> "Costs":
        """`saved_bytes` runs a row of some length without checkpointing, and returns what it kept."""
        saved_bytes(2)  # the first call also tries prefix sharing out
        short, long = map(saved_bytes, PROBE_LENGTHS)
        kept = max(long - short, 1) / (PROBE_LENGTHS[1] - PROBE_LENGTHS[0])
        hidden, layers = 4 * config.hidden_size, config.num_hidden_layers
        working = max(_WORKING_STATES * hidden, 2 * kept / layers)
        checkpointed = min(layers * hidden, kept) + working
        return cls(
            max(short - kept * PROBE_LENGTHS[0], 0), kept + working, checkpointed, 2 * layers * hidden + working
        )

    def budget(self, room: float, on_cpu: bool) -> Budget:
        """On a CPU the lack of memory kills the process, so there generation is limited ahead too."""
        usable = (_SHARE_ON_CPU if on_cpu else _SHARE_ON_DEVICE) * room - self.fixed
        training, checkpointed, cached = (
            max(int(usable / cost), 1) for cost in (self.training, self.checkpointed, self.cached)
        )
        return Budget(training, checkpointed, scoring=checkpointed, cached=cached if on_cpu else None)
