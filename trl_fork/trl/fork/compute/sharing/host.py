"""Let a tensor on a device keep its original on the host, so that planning need not wait for a copy."""

from collections.abc import Iterable, Mapping
from typing import Any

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
