"""A stand-in for what needs CUDA's driver. torch's own Python wrappers still run, and check their arguments."""

import warnings
import weakref
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


WAITING = ("_local_scalar_dense", "nonzero", "_unique2", "masked_select", "equal")


def _is_new(function):
    return not (function.is_view or function._schema.is_mutable)


class Driver(TorchDispatchMode):
    """Counts the tensors that are made on the CPU as the memory of a device, of which `free` bytes are free."""

    def __init__(self, free):
        super().__init__()
        self.free, self.total, self.reserved, self.fraction = free, 80 * 2**30, 0, 1.0
        self.live = self.peak = self.sync_mode = 0
        self.capturing, self.graphs = None, []

    def _release(self, size):
        self.live -= size

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function.overloadpacket.__name__ in WAITING:
            assert self.capturing is None, "a graph cannot wait for the device"
            if self.sync_mode:
                warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        if self.capturing is not None:
            self.capturing.calls.append((function, args, kwargs or {}, result))
        for tensor in tree_leaves(result) if _is_new(function) else ():
            if type(tensor) is torch.Tensor and not hasattr(storage := tensor.untyped_storage(), "is_counted"):
                storage.is_counted = True
                weakref.finalize(storage, self._release, storage.nbytes())
                self.live += storage.nbytes()
                self.peak = max(self.peak, self.live)
        return result

    def stats(self, index):
        assert isinstance(index, int)
        sizes = {"current": self.live, "peak": self.peak}
        return {"allocated_bytes": {"all": sizes}, "reserved_bytes": {"all": {"current": self.reserved}}}


class Graph:
    """Replays the operators that it saw, on the same memory, and runs none of the Python around them."""

    def __init__(self, driver):
        self.driver, self.calls, self.replays = driver, [], 0
        driver.graphs.append(self)

    def capture_begin(self, pool, capture_error_mode):
        self.driver.capturing = self

    def capture_end(self):
        self.driver.capturing = None

    def pool(self):
        return None

    def replay(self):
        self.replays += 1
        for function, args, kwargs, result in self.calls:
            again = function(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True) if _is_new(function) else ():
                if isinstance(old, torch.Tensor):
                    old.copy_(new)


@contextmanager
def cuda_driver(free=2**30):
    driver = Driver(free)
    native = {
        "_cuda_getDevice": lambda: 0,
        "_cuda_memoryStats": driver.stats,
        "_cuda_resetPeakMemoryStats": lambda index: setattr(driver, "peak", driver.live),
        "_cuda_getMemoryFraction": lambda index: driver.fraction,
        "_cuda_get_sync_debug_mode": lambda: driver.sync_mode,
        "_cuda_set_sync_debug_mode": lambda mode: setattr(driver, "sync_mode", mode),
    }
    python = {
        "_lazy_init": lambda: None,
        "cudart": lambda: SimpleNamespace(cudaMemGetInfo=lambda index: (driver.free, driver.total)),
        "default_generators": (torch.Generator(),),
        "device_count": lambda: 1,
        "is_initialized": lambda: True,
        "CUDAGraph": lambda: Graph(driver),
        "Stream": lambda device: None,
        "stream": lambda stream: nullcontext(),
    }
    with ExitStack() as stack:
        for name, value in native.items():
            stack.enter_context(mock.patch.object(torch._C, name, value, create=True))
        for module in (torch.cuda, torch.cuda.memory, torch.cuda.random):
            for name in python.keys() & vars(module):
                stack.enter_context(mock.patch.object(module, name, python[name]))
        stack.enter_context(driver)
        yield driver
