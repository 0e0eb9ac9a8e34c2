"""Let the LM head project a shared position once, and not once for each row that scores it."""

import torch
from torch import Tensor


@torch.compiler.disable
def without_copies(hidden_states: Tensor, labels: Tensor, mask: Tensor) -> tuple[Tensor, Tensor | None]:
    """
    Leave out of `mask` the positions that have the packed place and the label of an earlier one.

    Returns:
        The smaller mask and, for each position of the given one, the number of its original among those of the smaller.
        That is `None` if the batch was not packed.
    """
    places = vars(hidden_states).get("packed_places")
    if places is None:
        return mask, None
    where = mask.flatten().nonzero()[:, 0]
    places = places[:, : mask.size(1)].to(mask.device)
    kinds, kind_of = (places.flatten()[where] * 2**32 + labels.flatten()[where]).unique(return_inverse=True)
    first = where.new_zeros(len(kinds)).scatter_reduce(0, kind_of, where, "amin", include_self=False)
    distinct = torch.zeros_like(mask).flatten().index_fill(0, first, True)
    return distinct.view_as(mask), (distinct.cumsum(0) - 1)[first[kind_of]]
