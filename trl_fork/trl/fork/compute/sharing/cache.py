"""Keys and values for decoding, in which the rows of one prompt hold its keys and values once."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel

from .kernels import BACKENDS, Heads, exact_products


_MOST_OWN_KEYS = 2  # times the prompt's
_GROWTH = 16  # the steps for which the cache makes room at a time
_LEAST_FOR_A_GRAPH = 64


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


class Cache:
    """
    What the layers get in place of `Chains` while they decode.

    A group of rows has one sequence of keys: its prompt's, and then for each step one of each row. The rows are that
    sequence's queries, and a mask hides the others' keys from each. So a layer makes one call of SDPA, as it does unshared.

    Args:
        places (`np.ndarray` of shape `(rows, length)`):
            The place of each prompt token in the packed row, and -1 for padding.
        new_tokens (`int`):
            The most that a row will get.
        is_steady (`bool`):
            Whether to change shapes seldom, at the cost of some idle work. Each change needs a new CUDA graph.
    """

    host_places = None

    def __init__(self, places: np.ndarray, new_tokens: int, device: torch.device, is_steady: bool = False) -> None:
        # A row multiplies the masked keys too, so a group's own keys stay within a few times its prompt's
        prompts, groups, seats = _seats(places, max(_MOST_OWN_KEYS * places.shape[1] // new_tokens, 1))
        self.width = int(seats.max()) + 1
        self.prompts, self.groups, self.seats = (
            torch.from_numpy(item).to(device) for item in (prompts, groups, seats)
        )
        self.live = torch.arange(len(places), device=device)
        self.places = self.live[:, None]
        self.is_done = torch.zeros_like(self.live, dtype=torch.bool)
        self.new_tokens, self.is_steady = new_tokens, is_steady
        self.steps = self.room = 0
        self.step = self.live.new_zeros(())  # `steps`, where a graph can read it
        self.layers: dict[nn.Module, list[Tensor]] = {}  # keys and values, each `(groups, heads, columns, size)`
        self.of_step: dict[Any, _StepPlan] = {}

    def hold(self, module: nn.Module, heads: Heads) -> None:
        """Keep what a layer computed for the packed row."""
        index = self.prompts[:, -(heads.options.window or 0) :].to(heads.key.device)
        self.layers[module] = [item[index].transpose(1, 2).contiguous() for item in (heads.key, heads.value)]

    def drop(self, has_stopped: Tensor) -> None:
        """Let the rows that have finished leave the batch, and free the groups that have none left."""
        self.is_done |= has_stopped
        goes_on = ~self.is_done[self.live]
        most = len(goes_on) // 4 if self.is_steady else len(goes_on) - 1
        if not 0 < int(goes_on.sum()) <= most:  # with sharded weights, a process runs on until all have finished
            return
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
        self.step += 1
        self.of_step = {}
        if self.steps > self.room:
            growth = max(self.room, _LEAST_FOR_A_GRAPH) if self.is_steady else _GROWTH
            self.room = max(min(self.room + growth, self.new_tokens), self.steps)

    def _plan(self, heads: Heads) -> _StepPlan:
        query, window = heads.query, heads.options.window
        prompts = self.prompts[:, -(window or 0) :].to(query.device)
        groups, seats, length = self.groups.to(query.device), self.seats.to(query.device), prompts.size(1)
        # Past a sliding window, a step takes the columns of the step that has left it
        room = min(self.room, window or self.room)
        step = self.step.to(query.device)
        columns = length + (step - 1) % room * self.width + seats
        own = torch.arange(room * self.width, device=query.device)
        sees_own = (own % self.width == own[: self.width, None]) & (own < step * self.width)
        sees_prompt = prompts >= 0
        if window:
            sees_prompt &= torch.arange(length, device=query.device) >= length + step - window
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
