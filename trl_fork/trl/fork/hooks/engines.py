"""Make each backward pass touch the weights that DeepSpeed and FSDP expect it to."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import ProcessorMixin, Trainer

from ..data.media.lockstep import keep_in_step


def _touch_experts(block: Any, args: Any, output: Any) -> Any:
    """Add zero times each expert's weights. ZeRO-3 has gathered them only if the block is one of its leaf modules."""
    weights = [weight for weight in block.experts.parameters() if weight.requires_grad and weight.numel()]
    if not weights or not torch.is_grad_enabled():
        return output
    zero = 0 * torch.stack([weight.sum(dtype=torch.float32) for weight in weights]).sum()
    first = output if isinstance(output, Tensor) else output[0]
    first = first + zero.to(first.dtype)
    return first if isinstance(output, Tensor) else (first, *output[1:])


def touch_all_weights(trainer: Trainer, *models: nn.Module | None) -> None:
    """
    Under DeepSpeed or FSDP, make every pass give a gradient to weights that its rows do not use.

    A batch may have no image, or route no token to an expert, where another process's or an earlier pass's has.
    """
    is_deepspeed = trainer.is_deepspeed_enabled
    if not (is_deepspeed or (trainer.is_fsdp_enabled and trainer.accelerator.num_processes > 1)):
        return
    for model in (model for model in models if model is not None):
        if isinstance(trainer.processing_class, ProcessorMixin):
            keep_in_step(model, trainer.processing_class, in_every_pass=is_deepspeed)
        for block in model.modules() if is_deepspeed else ():
            # From transformers 5 on, most models hold all their experts in one tensor, which every token touches
            has_list = isinstance(getattr(block, "experts", None), nn.ModuleList)
            if has_list and _touch_experts not in block._forward_hooks.values():
                block.register_forward_hook(_touch_experts, prepend=True)
