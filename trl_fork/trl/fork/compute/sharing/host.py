"""Keep what the host knows of a batch beside its tensors, so that nothing waits for the device."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor


def moved(batch: Any, device: torch.device, staying: Iterable[str] = ()) -> Any:
    """Send a batch to `device`, but for the keys `staying`."""
    if not isinstance(batch, Mapping):
        return send_to_device(batch, device, non_blocking=True)
    result = send_to_device(dict(batch), device, non_blocking=True, skip_keys=list(staying))
    for name, value in result.items():
        if isinstance(value, Tensor) and value is not batch[name] and not value.is_inference():
            vars(value)["_original"] = batch[name], value._version
    return result


def original(value: Any) -> Any:
    """What `moved` made `value` from. Or `value` itself, if it was made otherwise or has been changed in place."""
    if not isinstance(value, Tensor) or "_original" not in vars(value):
        return value
    source, version = vars(value)["_original"]
    return source if version == value._version else value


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
