"""
Generate from prompts that are prefilled as one packed row, and hold a prompt's keys and values once for all its rows.

transformers' own loop picks the tokens. A hook on the backbone stands in for the cache, which stays empty.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel
from transformers import DynamicCache, GenerationConfig

from ...common.escaping import warn
from ...common.isolation import swapped
from .attention import UnsupportedAttention
from .chains import ARGUMENT
from .kernels import BACKENDS, Heads, exact_products
from .media import CannotPack
from .packing import PrefixSharing
from .parts import mixers, plain
from .planning import Plan
from .support import sharing_of
from .trial import SHARED, autocast_dtype, compare_on_pair


_LEAST_SAVING = 0.1  # of the prompts' tokens
_MOST_OWN_KEYS = 2  # times the prompt's
_GROWTH = 16  # the steps for which the cache makes room at a time
_OTHER_CACHES = ("cache_implementation", "prefill_chunk_size")


def _seats(places: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Group the rows of equal prompts, at most `width` together. Return the groups' prompts, and each row's group and seat."""
    counts: Counter[bytes] = Counter()
    numbers: dict[tuple[bytes, int], int] = {}
    groups, seats = [], []
    for prompt in map(np.ndarray.tobytes, places):
        part, seat = divmod(counts[prompt], width)
        counts[prompt] += 1
        groups.append(numbers.setdefault((prompt, part), len(numbers)))
        seats.append(seat)
    return places[np.unique(groups, return_index=True)[1]], np.array(groups), np.array(seats)


class _StepPlan(NamedTuple):
    """What the layers of one kind share in a step. `seated` is a buffer for the queries, and `grouped` a view of it."""

    groups: Tensor
    seats: Tensor
    columns: Tensor
    bias: Tensor
    seated: Tensor
    grouped: Tensor


class _Cache:
    """
    What the layers get in place of `Chains` while they decode.

    A group of rows has one sequence of keys: its prompt's, and then for each step one of each row. The rows are that
    sequence's queries, and a mask hides the others' keys from each. So a layer makes one call of SDPA, as it does unshared.

    Args:
        places (`np.ndarray` of shape `(rows, length)`):
            The place of each prompt token in the packed row, and -1 for padding.
        new_tokens (`int`):
            The most that a row will get.
    """

    def __init__(self, places: np.ndarray, new_tokens: int, device: torch.device) -> None:
        # A row multiplies the masked keys too, so a group's own keys stay within a few times its prompt's
        prompts, groups, seats = _seats(places, max(_MOST_OWN_KEYS * places.shape[1] // new_tokens, 1))
        self.width = int(seats.max()) + 1
        self.prompts, self.groups, self.seats = (
            torch.from_numpy(item).to(device) for item in (prompts, groups, seats)
        )
        self.live = torch.arange(len(places), device=device)
        self.places = self.live[:, None]
        self.steps = 0
        self.layers: dict[nn.Module, list[Tensor]] = {}  # keys and values, each `(groups, heads, columns, size)`
        self.of_step: dict[Any, _StepPlan] = {}

    def hold(self, module: nn.Module, heads: Heads) -> None:
        """Keep what a layer computed for the packed row."""
        index = self.prompts[:, -(heads.options.window or 0) :].to(heads.key.device)
        self.layers[module] = [item[index].transpose(1, 2).contiguous() for item in (heads.key, heads.value)]

    def keep(self, goes_on: Tensor) -> None:
        """Let the live rows that have finished leave the batch, and free the groups that have none left."""
        self.live, self.seats = self.live[goes_on], self.seats[goes_on]
        kept, self.groups = self.groups[goes_on].unique(return_inverse=True)
        self.places = torch.full_like(self.places, -1)
        self.places[self.live, 0] = torch.arange(len(self.live), device=self.live.device)
        if len(kept) < len(self.prompts):
            self.prompts = self.prompts[kept]
            for layer in self.layers.values():
                layer[:] = (item[kept.to(item.device)] for item in layer)

    def begin_step(self) -> None:
        self.steps += 1
        self.of_step = {}

    def _plan(self, heads: Heads) -> _StepPlan:
        query, window = heads.query, heads.options.window
        prompts = self.prompts[:, -(window or 0) :].to(query.device)
        groups, seats, length = self.groups.to(query.device), self.seats.to(query.device), prompts.size(1)
        # Past a sliding window, a step takes the columns of the step that has left it
        columns = length + (self.steps - 1) % (window or self.steps) * self.width + seats
        room = min(-(self.steps // -_GROWTH) * _GROWTH, window or 2**62)
        own = torch.arange(room * self.width, device=query.device)
        sees_own = (own % self.width == own[: self.width, None]) & (own < self.steps * self.width)
        sees_prompt = prompts >= 0
        if window:
            sees_prompt[:, : max(length + self.steps - window, 0)] = False
        parts = sees_prompt[:, None].expand(-1, self.width, -1), sees_own.expand(len(prompts), -1, -1)
        bias = query.new_zeros(()).masked_fill(~torch.cat(parts, dim=2), -torch.inf)
        repeats = query.size(1) // heads.key.size(1)
        seated = query.new_zeros(len(prompts), query.size(1), self.width, query.size(2))
        # The query heads that share a key head are more queries of it
        grouped = seated.view(len(prompts), heads.key.size(1), -1, query.size(2))
        return _StepPlan(groups, seats, columns, bias.repeat(1, repeats, 1)[:, None], seated, grouped)

    def attend(self, module: nn.Module, heads: Heads) -> Tensor:
        options = heads.options
        kind = options.window, heads.query.shape, heads.key.shape, heads.query.device, heads.query.dtype
        if kind not in self.of_step:
            self.of_step[kind] = self._plan(heads)
        groups, seats, columns, bias, seated, query = self.of_step[kind]
        layer = self.layers[module]
        if lacking := bias.size(-1) - layer[0].size(2):
            layer[:] = (F.pad(item, (0, 0, 0, lacking)) for item in layer)
        keys, values = layer
        keys[groups, :, columns] = heads.key
        values[groups, :, columns] = heads.value
        seated[groups, :, seats] = heads.query
        if options.by_hand:
            products = exact_products(query, keys).view(*seated.shape[:3], -1)
            weights = options.weights(products, bias[:, :, : self.width]).to(values.dtype)
            output = weights.view(*query.shape[:3], -1) @ values
        else:
            with sdpa_kernel(BACKENDS):
                output = F.scaled_dot_product_attention(query, keys, values, bias, scale=options.scale)
        return output.reshape(*seated.shape[:3], -1)[groups, :, seats]


def _prefilling(cache: _Cache, plan: Plan, inputs: dict[str, Any]) -> dict[str, Any]:
    """Return the backbone's arguments for the prompts."""
    arguments = replace(plan, places=plan.places[:, -1:]).arguments(inputs)
    arguments[ARGUMENT].listener = cache.hold
    return arguments


def _decoding(cache: _Cache, ids: Tensor, positions: Tensor) -> dict[str, Any]:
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
        cache = _Cache(plan.places, 1, device)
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
        self.cache: Any = None
        self.rows: _Cache | None = None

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
        if (plan.places[:, -1] < 0).any() or plan.size > (1 - _LEAST_SAVING) * (plan.places >= 0).sum():
            return None
        self.rows = _Cache(plan.places, self.new_tokens, device)
        return _prefilling(self.rows, plan, inputs)

    def _step(self, rows: _Cache, inputs: dict[str, Any]) -> dict[str, Any]:
        ids = inputs["input_ids"]
        goes_on = ~torch.isin(ids[rows.live, 0], self.stops.to(ids))
        if 0 < int(goes_on.sum()) < len(goes_on):  # with sharded weights, a process runs on until all have finished
            rows.keep(goes_on)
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
            hook = _Generation(sharing, config).before
            stack.enter_context(sharing.model.register_forward_pre_hook(hook, with_kwargs=True, prepend=True))
            # Or `generate` would encode every copy of an image before the backbone sees the batch
            stack.enter_context(swapped(plain(model), _supports_mm_encoder_outputs=lambda: False))
        yield
