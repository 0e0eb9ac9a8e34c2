"""Follow a sample of the weights that are trained. Only `moved` waits for the device."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ...common.isolation import local_part


LEAST_MOVED = 0.05  # of a matrix in half precision
_TENSORS, _VALUES = 32, 4096


class WeightSample:
    def __init__(self, weights: Iterable[Tensor]) -> None:
        held = [weight for weight in weights if weight.requires_grad and local_part(weight).numel()]
        # A norm's scale of about 1 may well be too coarse to move in half precision
        held = [weight for weight in held if len(getattr(weight, "ds_shape", weight.shape)) > 1] or held
        places = torch.linspace(0, len(held) - 1, min(len(held), _TENSORS)).round().int().tolist()
        self.weights = [held[place] for place in places]
        self.start = self._values()

    def _values(self) -> list[Tensor]:
        flat = [local_part(weight).flatten() for weight in self.weights]
        return [values[:: max(len(values) // _VALUES, 1) | 1].clone() for values in flat]

    @property
    def is_half(self) -> bool:
        return 2 * sum(values.element_size() == 2 for values in self.start) > len(self.start)

    def moved(self) -> list[float]:
        """For each tensor, the share of its values that have changed, in ascending order."""
        pairs = zip(self.start, self._values(), strict=True)
        return sorted(float((old != new).float().mean()) for old, new in pairs)

    def movable(self, step: float) -> float:
        """The share of the values for which a step of this size is more than half their spacing."""
        spacings = [values.float().abs() * torch.finfo(values.dtype).eps * 0.75 for values in self.start]
        return float((torch.cat([item.cpu() for item in spacings]) < 2 * step).float().mean())
