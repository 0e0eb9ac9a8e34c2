"""
Keep the vision tower in step across processes and passes.

DeepSpeed and FSDP exchange each module's weights or gradients as it runs, so all processes must run the same modules. A
process whose batch has no image, when another's has, runs a small one and multiplies the result by zero. So does every
backward pass once a tower has been trained under DeepSpeed, which keeps only the gradients of a step's last one when it
offloads.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers.utils import ModelOutput


_PIXELS = ("pixel_values", "pixel_values_videos")


class _Lockstep:
    def __init__(self, backbone: Any, inputs: dict[str, Tensor], in_every_pass: bool) -> None:
        self.backbone, self.inputs, self.in_every_pass = backbone, inputs, in_every_pass
        self.owed = 0
        self.least = 0  # of the tower's runs in a pass with gradients

    def _trains_tower(self) -> bool:
        others = set(self.backbone.get_decoder().parameters())
        return any(weight.requires_grad and weight not in others for weight in self.backbone.parameters())

    def count(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        own = sum(kwargs.get(name) is not None for name in _PIXELS)
        device = next(value.device for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        most = torch.tensor(own, device=device)
        torch.distributed.all_reduce(most, torch.distributed.ReduceOp.MAX)
        if self.in_every_pass and not self.least and most and torch.is_grad_enabled():
            self.least = int(self._trains_tower())
        self.owed = max(int(most), self.least * torch.is_grad_enabled()) - own

    def catch_up(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Runs just before the language model, as the real images do."""
        owed, self.owed = self.owed, 0
        for _ in range(owed):
            embeddings = kwargs["inputs_embeds"]
            inputs = {
                name: value.to(embeddings.device, embeddings.dtype if value.is_floating_point() else None)
                for name, value in self.inputs.items()
            }
            output = self.backbone.get_image_features(**inputs)
            if isinstance(output, ModelOutput):  # ZeRO-3 also notices an output that only one process has used
                output = [output.get("pooler_output"), output.get("deepstack_features")]
            features = tree_leaves(output)
            means = [value.mean() for value in features if isinstance(value, Tensor) and value.is_floating_point()]
            kwargs = kwargs | {"inputs_embeds": embeddings + 0 * torch.stack(means).sum().to(embeddings.dtype)}
        return args, kwargs


def keep_in_step(model: Any, processor: Any, in_every_pass: bool = False) -> None:
    """Hook a vision-language model, with whatever wrappers, for a run with DeepSpeed or FSDP."""
    from PIL import Image

    owners = [module for module in model.modules() if hasattr(type(module), "get_image_features")]
    if not owners or any(
        isinstance(getattr(hook, "__self__", None), _Lockstep) for hook in owners[-1]._forward_pre_hooks.values()
    ):
        return
    backbone = owners[-1]
    inputs = processor.image_processor([[Image.new("RGB", (64, 64), "red")]], return_tensors="pt")
    names = inspect.signature(backbone.get_image_features).parameters
    lockstep = _Lockstep(backbone, {name: value for name, value in inputs.items() if name in names}, in_every_pass)
    backbone.register_forward_pre_hook(lockstep.count, with_kwargs=True)
    backbone.get_decoder().register_forward_pre_hook(lockstep.catch_up, with_kwargs=True)
