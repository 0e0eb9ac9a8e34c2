"""What depends on the engine: the weights that a backward pass must touch, and the layers that can be made faster."""

from contextlib import ExitStack
from typing import Any

import torch
from accelerate.utils import DynamoBackend
from torch import Tensor, nn
from transformers import ProcessorMixin, Trainer

from ..compute.keeping import keeping_images
from ..compute.layers import fast_layers
from ..compute.passes.inference import inference_of
from ..compute.passes.processes import is_sharded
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


def with_fast_layers(trainer: Trainer) -> ExitStack:
    """A compiler fuses them itself, and an engine gathers a layer's weights only if it is called."""
    args, stack = trainer.args, ExitStack()
    has_engine = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or is_sharded(trainer) or args.n_gpu > 1
    if has_engine or trainer.accelerator.state.dynamo_plugin.backend != DynamoBackend.NO:
        return stack
    reference = getattr(trainer, "ref_model", None)
    for model in filter(None, (trainer.model, reference)):
        stack.enter_context(fast_layers(model, fuses_norms=bool(args.max_tokens_per_pass)))
    if args.max_tokens_per_pass:
        fixed = None if getattr(args, "sync_ref_model", False) else reference
        for model in filter(None, (trainer._trl_policy, getattr(trainer, "value_model", None), fixed)):
            stack.enter_context(keeping_images(model, inference_of(trainer).kept))
    return stack
