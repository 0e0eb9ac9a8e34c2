"""Let the LM head project a shared position once, and not once for each row that scores it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .host import original


class Distinct(NamedTuple):
    """
    Args:
        where:
            The rows and the columns of the scored positions that differ in their packed place or in their label.
        copies:
            For every position of the batch, flattened, the number of its original in `where`. It is 0 if not scored.
    """

    where: tuple[Tensor, ...]
    copies: Tensor


@torch.compiler.disable
def distinct_positions(hidden_states: Tensor, labels: Tensor, device: torch.device) -> Distinct | None:
    """Work them out on the host, so that the device need not be waited for. `None` if the batch was not packed."""
    places = vars(hidden_states).get("packed_places")
    if places is None:
        return None
    targets = original(labels)[:, 1:].cpu().numpy()
    rows, columns = (targets != -100).nonzero()
    if not len(rows):
        return None
    kinds = places[rows, columns] * 2**32 + targets[rows, columns]
    _, first, kind_of = np.unique(kinds, return_index=True, return_inverse=True)
    numbers = np.zeros_like(targets)
    numbers[rows, columns] = kind_of
    *where, copies = (
        torch.from_numpy(array).to(device, non_blocking=True)
        for array in (rows[first], columns[first], numbers.ravel())
    )
    return Distinct(tuple(where), copies)
