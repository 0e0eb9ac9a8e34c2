"""Decode with CUDA graphs. A token has thousands of small kernels, which take longer to launch than to run."""

import copy
import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .cache import Cache
from .chains import ARGUMENT


_INPUTS = ("input_ids", "position_ids")


def can_graph(backbone: nn.Module) -> bool:
    """Its weights must all be on one GPU, and stay there."""
    weights = list(backbone.parameters())
    is_whole = not any(hasattr(weight, "ds_id") or hasattr(weight, "to_local") for weight in weights)
    has_engine = hasattr(backbone, "_is_fsdp_managed_module")
    return weights[0].is_cuda and len({weight.device for weight in weights}) == 1 and is_whole and not has_engine


@dataclass
class _Recorder:
    """A device's stream for capturing, and its last graph, whose memory the next one reuses."""

    stream: torch.cuda.Stream
    last: torch.cuda.CUDAGraph | None = None


@functools.cache
def _recorder(device: torch.device) -> _Recorder:
    return _Recorder(torch.cuda.Stream(device))


class Graphs:
    """Stands in for a backbone's `forward`. A step with new shapes runs as it is, and the next one is captured."""

    def __init__(self, eager: Callable[..., Any]) -> None:
        self.eager = eager
        self.shapes: tuple[int, int] | None = None
        self.graph: torch.cuda.CUDAGraph | None = None
        self.has_waited = False

    def _watch(self, kwargs: dict[str, Any]) -> Any:
        """Run a step, and note whether it waits for the device, as some mixtures of experts do. No graph can."""
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                output = self.eager(**kwargs)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        self.has_waited = any("called a synchronizing" in str(item.message) for item in caught)
        return output

    def _capture(self, kwargs: dict[str, Any]) -> torch.cuda.CUDAGraph:
        self.inputs: dict[str, Tensor] = {name: kwargs[name].clone() for name in _INPUTS}
        self.held = kwargs | self.inputs  # the graph reads their memory
        recorder, graph = _recorder(kwargs["input_ids"].device), torch.cuda.CUDAGraph()
        # `torch.cuda.graph` would also collect garbage and empty the cache, which takes longer than the step
        with torch.cuda.stream(recorder.stream):
            graph.capture_begin(recorder.last.pool() if recorder.last else None, capture_error_mode="thread_local")
            try:
                self.output = self.eager(**self.held)
            finally:
                graph.capture_end()
        recorder.last = graph
        return graph

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        cache = kwargs.get(ARGUMENT)
        if not (isinstance(cache, Cache) and cache.is_steady) or self.has_waited:
            return self.eager(*args, **kwargs)
        if self.shapes != (len(cache.live), cache.room):
            self.shapes, self.graph = (len(cache.live), cache.room), None
            return self._watch(kwargs)
        self.graph = self.graph or self._capture(kwargs)
        for name, held in self.inputs.items():
            held.copy_(kwargs[name])
        self.graph.replay()
        return copy.copy(self.output)
