"""
Generate from prompts that are prefilled as one packed row, and hold a prompt's keys and values once for all its rows.

transformers' own loop picks the tokens. A hook on the backbone stands in for the cache, which stays empty.
"""

import copy
import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationConfig

from ...common.escaping import warn
from ...common.isolation import swapped
from .attention import UnsupportedAttention
from .cache import Cache
from .chains import ARGUMENT
from .media import CannotPack
from .packing import PrefixSharing
from .parts import mixers, plain
from .planning import Plan
from .support import sharing_of
from .trial import SHARED, autocast_dtype, compare_on_pair


_INPUTS = ("input_ids", "position_ids")
_LEAST_SAVING = 0.1  # of the prompts' tokens
_OTHER_CACHES = ("cache_implementation", "prefill_chunk_size")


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


def _prefilling(cache: Cache, plan: Plan, inputs: dict[str, Any]) -> dict[str, Any]:
    """Return the backbone's arguments for the prompts."""
    arguments = replace(plan, places=plan.places[:, -1:]).arguments(inputs)
    arguments[ARGUMENT].listener = cache.hold
    return arguments


def _decoding(cache: Cache, ids: Tensor, positions: Tensor) -> dict[str, Any]:
    """Return the backbone's arguments for one more token of each live row."""
    cache.begin_step()
    positions = positions.expand(*positions.shape[:-2], len(ids), 1)
    arguments = {"input_ids": ids[cache.live], "position_ids": positions[..., cache.live, :], "use_cache": False}
    return arguments | {"attention_mask": torch.zeros(1, 1, 1, 1, device=ids.device), ARGUMENT: cache}


def _try_decoding(sharing: PrefixSharing, device: torch.device) -> None:
    """Decode the trial pair's answers token by token, once in each precision. Raise `CannotPack` if that differs."""

    def decode(inputs: dict[str, Any]) -> Tensor:
        ids = inputs["input_ids"]
        prompts = inputs | {name: inputs[name][:, :SHARED] for name in ("input_ids", "attention_mask")}
        plan = sharing.packer.plan(prompts)
        cache = Cache(plan.places, ids.size(1), device)
        sharing.model(**_prefilling(cache, plan, prompts))
        steps = (_decoding(cache, ids[:, [at]], ids.new_full((1, 1), at)) for at in range(SHARED, ids.size(1)))
        return torch.cat([sharing.model(**arguments).last_hidden_state for arguments in steps], dim=1)

    verdicts = vars(sharing).setdefault("_decoding_verdicts", {})
    precision = autocast_dtype(device)
    if precision not in verdicts:
        try:
            with swapped(sharing, _is_on_trial=True):
                compare_on_pair(sharing.model, device, decode)
            verdicts[precision] = None
        except UnsupportedAttention as reason:
            verdicts[precision] = str(reason)
    if verdicts[precision] is not None:
        raise CannotPack(verdicts[precision])


def _decline(sharing: PrefixSharing, reason: object) -> None:
    if not vars(sharing).get("_has_declined"):
        warn(f"Generation does not share prefixes, because {reason}. Training still does.")
    vars(sharing)["_has_declined"] = True


class _Generation:
    def __init__(self, sharing: PrefixSharing, config: GenerationConfig) -> None:
        self.sharing, self.new_tokens, stops = sharing, config.max_new_tokens or 2**30, config.eos_token_id
        # Rotary positions that are rescaled depend on the longest row, which must then stay
        self.stops = torch.tensor([] if stops is None or np.isfinite(sharing.fixed_length) else stops)
        self.graphs = Graphs(sharing.model.forward) if can_graph(sharing.model) else None
        self.cache: Any = None
        self.rows: Cache | None = None

    def _prefill(self, inputs: dict[str, Any]) -> dict[str, Any] | None:
        device = inputs["input_ids"].device
        self.sharing.try_out(device)
        if self.sharing.is_off:
            return None
        _try_decoding(self.sharing, device)
        if type(self.cache) is not DynamicCache or self.cache.get_seq_length():
            raise CannotPack("its cache is of another kind")
        # `generate` leaves out a mask that has no padding
        inputs = {"attention_mask": torch.ones_like(inputs["input_ids"])} | inputs
        plan = self.sharing.packer.plan(inputs)
        saves = plan.size <= (1 - _LEAST_SAVING) * (plan.places >= 0).sum()
        if (plan.places[:, -1] < 0).any() or not (saves or self.graphs):
            return None
        self.rows = Cache(plan.places, self.new_tokens, device, is_steady=self.graphs is not None)
        self.stops = self.stops.to(inputs["input_ids"])
        return _prefilling(self.rows, plan, inputs)

    def _step(self, rows: Cache, inputs: dict[str, Any]) -> dict[str, Any]:
        ids = inputs["input_ids"]
        rows.drop(torch.isin(ids[:, 0], self.stops))
        return _decoding(rows, ids, inputs["position_ids"])

    def before(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
        inputs = {key: value for key, value in kwargs.items() if value is not None}
        inputs |= {"input_ids": args[0]} if args else {}
        cache = inputs.pop("cache", None)
        if cache is None or not inputs.keys() >= {"input_ids", "position_ids"}:
            return None
        if self.cache is not None:
            return ((), self._step(self.rows, inputs)) if self.rows is not None and cache is self.cache else None
        self.cache = cache
        try:
            arguments = self._prefill(inputs | {"use_cache": False})
        except CannotPack as reason:
            _decline(self.sharing, reason)
            return None
        return None if arguments is None else ((), arguments)


def _obstacle(model: Any, config: GenerationConfig) -> str | None:
    if mixers(model):
        return "the model has recurrent layers"
    for options in (config, model.generation_config):
        if options.get_generation_mode() not in ("sample", "greedy_search") or (options.num_return_sequences or 1) > 1:
            return "it is not plain sampling or greedy decoding"
        if names := [name for name in _OTHER_CACHES if getattr(options, name, None)]:
            return f"`{names[0]}` is set"
    return None


@contextmanager
def shared_generation(model: Any, config: GenerationConfig) -> Iterator[None]:
    """Have one call of `model.generate` with `config` share, if the model shares prefixes."""
    sharing = sharing_of(model)
    with ExitStack() as stack:
        if sharing is not None and (reason := _obstacle(plain(model), config)):
            _decline(sharing, reason)
        elif sharing is not None:
            generation = _Generation(sharing, config)
            stack.enter_context(
                sharing.model.register_forward_pre_hook(generation.before, with_kwargs=True, prepend=True)
            )
            if generation.graphs is not None:
                stack.enter_context(swapped(sharing.model, forward=generation.graphs.forward))
            # Or `generate` would encode every copy of an image before the backbone sees the batch
            stack.enter_context(swapped(plain(model), _supports_mm_encoder_outputs=lambda: False))
        yield
