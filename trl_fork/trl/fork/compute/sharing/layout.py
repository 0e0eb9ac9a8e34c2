"""
Lay sequences out in one row, in which each holds only the tokens that it does not share with an earlier one.

    chosen    p1 p2 c1 c2        packed row   p1 p2 c1 c2 r1
    rejected  p1 p2 r1           paths        [0 1 2 3]  [0 1 4]

A sequence's own tokens are its chain. They attend, causally, to its path.
"""

from dataclasses import dataclass

import numpy as np


@dataclass
class Layout:
    """
    Args:
        order (`list[int]`):
            The sequences that have tokens of their own, in the order of the packed row.
        shared (`list[int]`):
            For each sequence, how many of its first tokens an earlier one holds.
        paths (`list[np.ndarray]`):
            For each sequence, the place in the packed row of each of its tokens.
    """

    order: list[int]
    shared: list[int]
    paths: list[np.ndarray]

    def pack(self, values: list[np.ndarray]) -> np.ndarray:
        """Pack an array for each sequence, whose last axis runs over its tokens."""
        return np.concatenate([values[row][..., self.shared[row] :] for row in self.order], axis=-1)


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = (first[:length] != second[:length]).any(1).nonzero()[0]
    return int(differences[0]) if len(differences) else length


def lay_out(keys: list[np.ndarray]) -> Layout:
    """
    `keys` are each sequence's, of shape `(length, k)`, and are equal where the model's computation is.

    In sorted order, no earlier sequence has more in common with a sequence than its neighbour does. So sharing with that
    lays out the batch's prefix tree, with each node once, without building it.
    """
    layout, size = Layout([], [0] * len(keys), [np.zeros(0, dtype=np.int64)] * len(keys)), 0
    order = sorted(range(len(keys)), key=lambda row: keys[row].tobytes())
    for row, parent in zip(order, [None, *order[:-1]], strict=True):
        shared = 0 if parent is None else common_length(keys[row], keys[parent])
        own = len(keys[row]) - shared
        layout.shared[row] = shared
        layout.paths[row] = np.concatenate([layout.paths[parent or 0][:shared], np.arange(size, size + own)])
        layout.order += [row] * (own > 0)
        size += own
    return layout
