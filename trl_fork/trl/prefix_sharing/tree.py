"""Share every common prefix in a batch: a system prompt, or a prompt or image that several pairs have."""

import numpy as np


def share_across_batch(keys: list[np.ndarray]) -> list[tuple[int, int | None]]:
    """
    Sort the sequences, and share each with the one before it.

    In sorted order, no earlier sequence has more in common with a sequence than its neighbour does. So this lays out
    the batch's prefix tree, with each node once, without building it.
    """
    order = sorted(range(len(keys)), key=lambda row: keys[row].tobytes())
    return list(zip(order, [None, *order[:-1]], strict=True))
