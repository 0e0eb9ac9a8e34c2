"""Make a reference model from a policy that is already in memory."""

import copy

from accelerate.hooks import add_hook_to_module
from transformers import PreTrainedModel


def frozen_copy(model: PreTrainedModel) -> PreTrainedModel:
    """Return a frozen copy of `model`, in evaluation mode, that shares nothing with it."""
    reference = copy.deepcopy(model)
    # An earlier trainer may have wrapped `forward` in closures, and their copies would still run `model`
    for name in ("forward", "_original_forward", "_old_forward"):
        vars(reference).pop(name, None)
    if (hook := vars(reference).pop("_hf_hook", None)) is not None:  # a model that is split with `device_map`
        add_hook_to_module(reference, hook)
    return reference.requires_grad_(False).eval()
