"""Find out how much memory is free and what a token costs."""

import os
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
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


PROBE_LENGTHS = 16, 48
# Of the free memory. The rest is for the LM head's tiles, workspaces and fragmentation, which is worse in a CPU's heap.
_SHARE_ON_DEVICE, _SHARE_ON_CPU = 0.7, 0.4
_WORKING_STATES = 64  # the hidden states for each token that the backward pass of one layer holds at once
_SAMPLE_SIDE = 256
_TWO_MOMENTS = 8  # bytes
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
    # Without a limit, torch's own count is of no use: it includes what a sleeping vLLM has given back
    share = module.get_per_process_memory_fraction(device.index) if device.type == "cuda" else 1
    return int(min(free, total * share - module.memory_reserved(device)) if share < 1 else free)


def _state_for_a_weight(optimizer: Optimizer, group: dict[str, Any], like: Tensor) -> float:
    """Let a copy of the optimizer take a step on a small weight, and return the bytes that it keeps for each number."""
    shape = [_SAMPLE_SIDE**2] if like.ndim < 2 else [_SAMPLE_SIDE] * 2
    weight = nn.Parameter(torch.ones(shape, dtype=like.dtype, device=like.device))
    weight.grad = torch.ones_like(weight)
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), state=defaultdict(dict), param_groups=[group | {"params": [weight]}])
    vars(twin).update(_optimizer_step_pre_hooks={}, _optimizer_step_post_hooks={})
    try:
        type(optimizer).step(twin)
    except Exception:  # it needs a closure, say
        return _TWO_MOMENTS
    return sum(item.nbytes for item in tree_leaves(twin.state[weight]) if isinstance(item, Tensor)) / weight.numel()


def optimizer_bytes(optimizer: Optimizer) -> Counter[torch.device]:
    """Return what an optimizer has yet to allocate on each of this process's devices. It does so in its first step."""
    shards: list[Tensor] = []
    while hasattr(optimizer, "optimizer"):
        shards = getattr(optimizer, "fp32_partitioned_groups_flat", shards)  # ZeRO-3 lends them out for each step
        optimizer = optimizer.optimizer
    groups = [optimizer.param_groups[0] | {"params": shards}] if shards else optimizer.param_groups
    sizes: Counter[torch.device] = Counter()
    for group in groups:
        costs: dict[object, float] = {}
        for weight in (weight for weight in group["params"] if weight.requires_grad or shards):
            own = weight.to_local() if hasattr(weight, "to_local") else weight
            kind = own.ndim < 2, own.dtype, own.device
            if kind not in costs:
                costs[kind] = _state_for_a_weight(optimizer, group, own)
            sizes[own.device] += 0 if optimizer.state.get(weight) else int(costs[kind] * own.numel())
    return sizes


class _Allocations(TorchDispatchMode):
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


@dataclass
class Use:
    """In bytes: what a forward pass keeps for its backward pass, and the most that the two hold at once."""

    kept: int
    peak: int


def memory_use(
    devices: list[torch.device], forward: Callable[[], Tensor], backward: Callable[[Tensor], None]
) -> list[Use]:
    """Return a pass's use of each device. A CPU's allocator keeps no count, so there the operators are followed."""
    module = torch.get_device_module(devices[0])
    if not hasattr(module, "max_memory_allocated"):
        with _Allocations() as allocations:
            outputs = forward()
        size = sum(allocations.sizes.values())
        backward(outputs)
        return [Use(size, size)]
    for device in devices:
        module.reset_peak_memory_stats(device)
    before = list(map(module.memory_allocated, devices))
    outputs = forward()
    after = list(map(module.memory_allocated, devices))
    backward(outputs)
    peaks = map(module.max_memory_allocated, devices)
    return [Use(held - start, peak - start) for start, held, peak in zip(before, after, peaks, strict=True)]


def _slope(short: Use, long: Use) -> float:
    return max(long.kept - short.kept, 1) / (PROBE_LENGTHS[1] - PROBE_LENGTHS[0])


@dataclass
class Costs:
    """In bytes: what a pass needs at any size, and what a token needs when it is trained in either way, or cached."""

    fixed: float
    training: float
    checkpointed: float
    cached: float

    @classmethod
    def of(cls, uses: Sequence[Use], config: PretrainedConfig) -> "Costs":
        """`uses` are those of rows of the `PROBE_LENGTHS`: first without checkpointing, and then with it."""
        kept, checkpointed = _slope(*uses[:2]), _slope(*uses[2:])
        hidden, layers = 4 * config.hidden_size, config.num_hidden_layers
        working = max(_WORKING_STATES * hidden, 2 * kept / layers)
        fixed = max(uses[0].peak - kept * PROBE_LENGTHS[0], 0)
        return cls(fixed, kept + working, min(checkpointed, kept) + working, 2 * layers * hidden + working)

    def tokens(self, room: float, on_cpu: bool) -> list[int]:
        """How many fit when they are trained, checkpointed and cached."""
        usable = (_SHARE_ON_CPU if on_cpu else _SHARE_ON_DEVICE) * room - self.fixed
        return [int(usable / cost) for cost in (self.training, self.checkpointed, self.cached)]
