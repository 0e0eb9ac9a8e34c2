"""A layout as the layers want it. Its lengths are Python numbers, so that no layer waits for the device."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .layout import Layout


ARGUMENT = "shared_prefixes"  # the keyword under which the layers get it
_TENSORS = ("places", "key_index", "query_offsets", "key_offsets", "paths", "own")


def _blocks(is_two_way: np.ndarray) -> Tensor | None:
    if not is_two_way.any():
        return None
    goes_on = is_two_way & np.concatenate([[False], is_two_way[:-1]])
    return torch.from_numpy((~goes_on).cumsum())


def _offsets(lengths: list[int]) -> Tensor:
    return torch.tensor([0, *lengths]).cumsum(0).int()


@dataclass
class Chains:
    """
    Args:
        places (`Tensor` of shape `(batch, length)`):
            The place in the packed row of each token of the padded batch, and -1 for padding.
        query_lengths, key_lengths (`list[int]`):
            The length of each chain, and of its path.
        query_offsets, key_offsets (`Tensor` of shape `(chains + 1,)`):
            Their running sums.
        key_index (`Tensor`):
            The places of the tokens of all paths, one path after another.
        paths (`Tensor` of shape `(chains, longest path)`):
            The same, padded on the right.
        own (`Tensor` of shape `(tokens,)`):
            Where each token of the packed row is in the flattened `paths`.
        blocks (`list[Tensor | None]`):
            For each path with images whose tokens all see each other: a number for each token, equal within an image.
    """

    places: Tensor
    query_lengths: list[int]
    key_lengths: list[int]
    query_offsets: Tensor
    key_offsets: Tensor
    key_index: Tensor
    paths: Tensor
    own: Tensor
    blocks: list[Tensor | None]
    # The layers that have followed it, and the window that each asked for
    windows: dict[nn.Module, int | None] = field(default_factory=dict, init=False)
    _biases: dict[Any, Tensor] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, layout: Layout, places: np.ndarray, is_two_way: np.ndarray | None) -> "Chains":
        """`is_two_way` says for each token of the packed row whether it is of an image whose tokens see each other."""
        paths = [torch.from_numpy(layout.paths[row]) for row in layout.order]
        starts = [layout.shared[row] for row in layout.order]
        key_lengths = [len(path) for path in paths]
        query_lengths = [length - start for length, start in zip(key_lengths, starts, strict=True)]
        columns = torch.arange(max(key_lengths))
        is_own = (columns >= torch.tensor(starts)[:, None]) & (columns < torch.tensor(key_lengths)[:, None])
        return cls(
            places=torch.from_numpy(places),
            query_lengths=query_lengths,
            key_lengths=key_lengths,
            query_offsets=_offsets(query_lengths),
            key_offsets=_offsets(key_lengths),
            key_index=torch.cat(paths),
            paths=nn.utils.rnn.pad_sequence(paths, batch_first=True),
            own=is_own.flatten().nonzero()[:, 0],
            blocks=[None if is_two_way is None else _blocks(is_two_way[path.numpy()]) for path in paths],
        )

    def on(self, device: torch.device) -> "Chains":
        """A copy on `device`, for one pass."""
        tensors = {name: getattr(self, name).to(device, non_blocking=True) for name in _TENSORS}
        blocks = [None if item is None else item.to(device, non_blocking=True) for item in self.blocks]
        return replace(self, **tensors, blocks=blocks)

    def bias(self, query: Tensor, keys: int, window: int | None, blocks: Tensor | None) -> Tensor:
        """The additive mask of one chain against its path. All layers share it."""
        queries = query.size(2)
        name = (queries, keys, window, id(blocks), query.device, query.dtype)
        if name not in self._biases:
            visible = query.new_ones((queries, keys), dtype=torch.bool).tril(keys - queries)
            if blocks is not None:
                visible |= (blocks[keys - queries :, None] == blocks).to(query.device)
            visible = visible.triu(keys - queries - window + 1) if window else visible
            self._biases[name] = query.new_zeros((queries, keys)).masked_fill(~visible, -torch.inf)
        return self._biases[name]
