"""Cut the sequences of an optimizer step into passes, each of which has a limited number of distinct tokens."""

from bisect import bisect
from dataclasses import dataclass, field

import numpy as np

from .layout import common_length


# A head reads the last hidden states in the padded shape. This many of them for a token are about what a layer keeps.
_MOST_PADDING = 32


@dataclass
class Pass:
    """`size` counts the distinct tokens of the sequences that have the numbers `rows`."""

    rows: list[int] = field(default_factory=list)
    size: int = 0
    longest: int = 0
    keys: list[np.ndarray] = field(default_factory=list)

    def with_rows(self, rows: list[int], keys: list[np.ndarray]) -> "Pass":
        result = Pass(self.rows + rows, self.size, self.longest, self.keys.copy())
        for row in rows:
            # In sorted order, no sequence has more in common with this one than one of its neighbours does
            place = bisect(result.keys, keys[row].tobytes(), key=np.ndarray.tobytes)
            neighbours = result.keys[max(place - 1, 0) : place + 1]
            shared = max((common_length(keys[row], other) for other in neighbours), default=0)
            result.keys.insert(place, keys[row])
            result.size += len(keys[row]) - shared
            result.longest = max(result.longest, len(keys[row]))
        return result


def cut(units: list[list[int]], keys: list[np.ndarray], budget: int) -> list[Pass]:
    """The rows of a unit stay together, and a unit that is over the budget is alone. The largest pass comes first."""
    full: list[Pass] = []
    current = Pass()
    for unit in sorted(units, key=lambda unit: keys[unit[0]].tobytes()):
        joined = current.with_rows(unit, keys)
        if joined.size <= budget and len(joined.rows) * joined.longest <= _MOST_PADDING * budget:
            current = joined
        elif (alone := Pass().with_rows(unit, keys)).size > budget:
            full.append(alone)
        else:
            full.append(current)
            current = alone
    return sorted((item for item in [*full, current] if item.rows), key=lambda item: -item.size)
