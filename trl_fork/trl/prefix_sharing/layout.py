"""
Lay sequences out in one row, in which each holds only the tokens that it does not share with an earlier one.

    chosen    p1 p2 c1 c2        packed row   p1 p2 c1 c2 r1
    rejected  p1 p2 r1           paths        [0 1 2 3]  [0 1 4]

A sequence's own tokens are its chain. They attend, causally, to its path.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


# Takes each sequence's keys, of shape (length, k), which are equal where the model's computation is. Returns
# (sequence, an earlier sequence to share with or None), in the order in which to lay them out.
Planner = Callable[[list[np.ndarray]], list[tuple[int, int | None]]]


def share_within_pairs(keys: list[np.ndarray]) -> list[tuple[int, int | None]]:
    """Share each rejected sequence with its chosen one, which is half a batch before it."""
    pairs = len(keys) // 2
    return [item for chosen in range(pairs) for item in ((chosen, None), (chosen + pairs, chosen))]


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


def lay_out(keys: list[np.ndarray], planner: Planner) -> Layout:
    layout, size = Layout([], [0] * len(keys), [np.zeros(0, dtype=np.int64)] * len(keys)), 0
    for row, parent in planner(keys):
        shared = 0 if parent is None else common_length(keys[row], keys[parent])
        own = len(keys[row]) - shared
        layout.shared[row] = shared
        layout.paths[row] = np.concatenate([layout.paths[parent or 0][:shared], np.arange(size, size + own)])
        layout.order += [row] * (own > 0)
        size += own
    return layout
