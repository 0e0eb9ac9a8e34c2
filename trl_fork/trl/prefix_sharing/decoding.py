"""
Generate from prompts that are prefilled as one packed row, and hold a prompt's keys and values once for all its rows.

transformers' own loop picks the tokens. A hook on the backbone stands in for the cache, which stays empty.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationConfig

from ..escaping import warn
from ..trainer.isolation import swapped
from .chains import ARGUMENT
from .kernels import Heads
from .media import CannotPack
from .packing import PrefixSharing
from .parts import mixers, plain
from .support import sharing_of


_LEAST_SAVING = 0.1  # of the prompts' tokens
_OTHER_CACHES = ("cache_implementation", "prefill_chunk_size")


@dataclass
class _Held:
    """One layer's keys or values: the prompts', `(prompts, heads, length, size)`, and each live row's own."""

    prompts: Tensor
    own: Tensor

    def append(self, new: Tensor, window: int | None) -> None:
        self.own = torch.cat([self.own, new[:, :, None]], dim=2)
        if window:
            self.own = self.own[:, :, -window:]
            self.prompts = self.prompts[:, :, max(self.prompts.size(2) + self.own.size(2) - window, 0) :]


class _Rows:
    """
    What the layers get in place of `Chains` while they decode.

    The rows of one prompt have seats side by side, so that one matrix product gives the scores of them all.
    """

    def __init__(self, places: np.ndarray, device: torch.device) -> None:
        prompts, prompt_of = np.unique(places, axis=0, return_inverse=True)
        prompt_of = prompt_of.reshape(-1)
        seats = np.zeros_like(prompt_of)
        for number in range(len(prompts)):
            seats[prompt_of == number] = np.arange((prompt_of == number).sum())
        self.width = int(seats.max()) + 1
        self.prompts = torch.from_numpy(prompts).to(device)
        self.prompt_of, self.seats = torch.from_numpy(prompt_of).to(device), torch.from_numpy(seats).to(device)
        self.live = torch.arange(len(places), device=device)
        self.places = self.live[:, None]
        self.layers: dict[nn.Module, tuple[_Held, _Held]] = {}

    def hold(self, module: nn.Module, heads: Heads) -> None:
        """Keep what a layer computed for the packed row."""
        index = self.prompts[:, -(heads.options.window or 0) :].to(heads.key.device)
        keys, values = (
            _Held(
                item[index].transpose(1, 2).contiguous(), item.new_zeros(len(self.live), item.size(1), 0, item.size(2))
            )
            for item in (heads.key.float(), heads.value)
        )
        self.layers[module] = keys, values

    def keep(self, goes_on: Tensor) -> None:
        """Let the live rows that have finished leave the batch."""
        self.live, self.prompt_of, self.seats = self.live[goes_on], self.prompt_of[goes_on], self.seats[goes_on]
        self.places = torch.full_like(self.places, -1)
        self.places[self.live, 0] = torch.arange(len(self.live), device=self.live.device)
        for layer in self.layers.values():
            for held in layer:
                held.own = held.own[goes_on.to(held.own.device)]

    def _times_prompts(self, rows: Tensor, prompts: Tensor) -> Tensor:
        """Multiply each of `rows`, `(rows, heads, repeats, a)`, by its own of `prompts`, `(prompts, heads, a, b)`."""
        seat = self.prompt_of.to(rows.device), slice(None), self.seats.to(rows.device)
        seated = rows.new_zeros(len(prompts), rows.size(1), self.width, *rows.shape[2:])
        seated[seat] = rows
        return (seated.flatten(2, 3) @ prompts).unflatten(2, (self.width, -1))[seat]

    def attend(self, module: nn.Module, heads: Heads) -> Tensor:
        keys, values = self.layers[module]
        keys.append(heads.key.float(), heads.options.window)
        values.append(heads.value, heads.options.window)
        query = heads.query.float().unflatten(1, (heads.key.size(1), -1))
        # In float32, as in SDPA: with Qwen2's large biases, half precision rounds away what tells the keys apart
        with torch.autocast(query.device.type, enabled=False):
            products = torch.cat([self._times_prompts(query, keys.prompts.mT), query @ keys.own.mT], dim=-1)
        length = keys.prompts.size(2)
        is_padding = self.prompts[self.prompt_of, self.prompts.size(1) - length :] < 0
        bias = products.new_zeros(len(products), products.size(-1))
        bias[:, :length].masked_fill_(is_padding.to(bias.device), -torch.inf)
        weights = heads.options.weights(products.flatten(1, 2)[:, :, None], bias[:, None, None]).view_as(products)
        weights = weights.to(heads.value.dtype)
        output = self._times_prompts(weights[..., :length], values.prompts) + weights[..., length:] @ values.own
        return output.flatten(1, 2)


def _decline(sharing: PrefixSharing, reason: object) -> None:
    if not vars(sharing).get("_has_declined"):
        warn(f"Generation does not share prefixes, because {reason}. Training still does.")
    vars(sharing)["_has_declined"] = True


class _Generation:
    def __init__(self, sharing: PrefixSharing, stops: int | list[int] | None) -> None:
        self.sharing = sharing
        # Rotary positions that are rescaled depend on the longest row, which must then stay
        self.stops = torch.tensor([] if stops is None or np.isfinite(sharing.fixed_length) else stops)
        self.cache: Any = None
        self.rows: _Rows | None = None

    def _prefill(self, inputs: dict[str, Any]) -> dict[str, Any] | None:
        self.sharing.try_out(inputs["input_ids"].device)
        if type(self.cache) is not DynamicCache or self.cache.get_seq_length():
            raise CannotPack("its cache is of another kind")
        # `generate` leaves out a mask that has no padding
        inputs = {"attention_mask": torch.ones_like(inputs["input_ids"])} | inputs
        plan = self.sharing.packer.plan(inputs)
        if (plan.places[:, -1] < 0).any() or plan.size > (1 - _LEAST_SAVING) * (plan.places >= 0).sum():
            return None
        self.rows = _Rows(plan.places, inputs["input_ids"].device)
        arguments = replace(plan, places=plan.places[:, -1:]).arguments(inputs)
        arguments[ARGUMENT].listener = self.rows.hold
        return arguments

    def _step(self, rows: _Rows, inputs: dict[str, Any]) -> dict[str, Any]:
        ids = inputs["input_ids"]
        goes_on = ~torch.isin(ids[rows.live, 0], self.stops.to(ids))
        if 0 < int(goes_on.sum()) < len(goes_on):  # with sharded weights, a process runs on until all have finished
            rows.keep(goes_on)
        positions = inputs["position_ids"].expand(*inputs["position_ids"].shape[:-2], len(ids), 1)
        arguments = {"input_ids": ids[rows.live], "position_ids": positions[..., rows.live, :], "use_cache": False}
        return arguments | {"attention_mask": torch.zeros(1, 1, 1, 1, device=ids.device), ARGUMENT: rows}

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
            hook = _Generation(sharing, config.eos_token_id).before
            stack.enter_context(sharing.model.register_forward_pre_hook(hook, with_kwargs=True, prepend=True))
            # Or `generate` would encode every copy of an image before the backbone sees the batch
            stack.enter_context(swapped(plain(model), _supports_mm_encoder_outputs=lambda: False))
        yield
