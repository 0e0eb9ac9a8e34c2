"""Measure a block of code. Each measure yields a list, which has its results once the block has ended."""

import re
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any


_KINDS = {"attention": "attention|attn|flash|fmha", "matrix products": "mm$|mm_|gemm|nvjet|cutlass"}


@contextmanager
def _time() -> Iterator[list[Any]]:
    import torch

    result: list[Any] = []
    start = time.perf_counter()
    yield result
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    result.append(time.perf_counter() - start)


@contextmanager
def _profile() -> Iterator[list[Any]]:
    """The peak of new tensors in MiB, and the share of the time that each kind of operator or GPU kernel takes."""
    import torch

    result: list[Any] = []
    with (
        torch.autograd.profiler.profile(
            use_device="cuda" if torch.cuda.is_available() else None, use_kineto=True, profile_memory=True
        ) as profiler,
        _time() as seconds,
    ):
        yield result
    device = torch.autograd.DeviceType.CUDA if torch.cuda.is_available() else torch.autograd.DeviceType.CPU
    assert profiler.kineto_results is not None
    events = [event for event in profiler.kineto_results.events() if event.device_type() == device]
    events.sort(key=lambda event: event.start_ns())
    result.append(max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"), default=0) / 2**20)
    shares: Counter[str] = Counter()
    counted_until = 0  # an operator's time includes that of those that it calls
    for event in events:
        kind = next((kind for kind, pattern in _KINDS.items() if re.search(pattern, event.name())), None)
        if kind is not None and event.start_ns() >= counted_until:
            shares[kind] += event.duration_ns()
            counted_until = event.start_ns() + event.duration_ns()
    result.append({kind: shares[kind] / 1e9 / seconds[0] for kind in _KINDS})


MEASURES = {"time": _time, "profile": _profile}
