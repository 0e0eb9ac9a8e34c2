"""
Train a new LoRA on top of an earlier one.

Two LoRAs are exactly one whose rank is the sum of theirs: B₁A₁ + B₂A₂ = [B₁ B₂][A₁; A₂]. So the model gets that one
adapter, and the earlier part of it gets no gradient. Whatever then saves, resumes, shards or merges the adapter needs to
know nothing of this.
"""

import copy
import re
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.utils import is_peft_model
from torch import Tensor, nn

from .saving import changes_base, remember_start


@dataclass
class _Factors:
    """The update of one layer is `scaling * b @ a`."""

    a: Tensor
    b: Tensor
    scaling: float


@dataclass
class _FrozenRanks:
    """A forward pre-hook. It hooks the weight anew when it must, since FSDP puts other tensors in its place."""

    count: int
    axis: int

    def _zeroed(self, gradient: Tensor) -> Tensor:
        gradient = gradient.clone()
        gradient.narrow(self.axis, 0, self.count).zero_()
        return gradient

    def __call__(self, module: nn.Linear, args: Any) -> None:
        if module.weight.requires_grad and not module.weight._backward_hooks:
            module.weight.register_hook(self._zeroed)


def _layers(model: Any) -> dict[str, Any]:
    from peft.tuners.lora import LoraLayer

    return {name: layer for name, layer in model.get_base_model().named_modules() if isinstance(layer, LoraLayer)}


def _refuse_unless_plain(config: Any) -> None:
    from peft import LoraConfig

    extras = ("use_dora", "lora_bias", "target_parameters", "layer_replication", "alora_invocation_tokens")
    is_plain = type(config) is LoraConfig and config.bias == "none" and not changes_base(config)
    if not is_plain or any(getattr(config, name, None) for name in extras):
        raise ValueError(
            "The model has an adapter already, and only two plain LoRAs can be stacked. Leave out `peft_config` (or "
            "--use_peft) to train that adapter on, or run `trl merge` and start from its result."
        )


def _factors(model: Any) -> dict[str, _Factors]:
    name, result = model.active_adapter, {}
    for path, layer in _layers(model).items():
        if name in layer.lora_embedding_A or (name in layer.lora_A and not isinstance(layer.lora_A[name], nn.Linear)):
            raise ValueError(f"A LoRA on `{path}` cannot be stacked. Run `trl merge`, and start from its result.")
        if name in layer.lora_A:
            result[path] = _Factors(
                layer.lora_A[name].weight.data, layer.lora_B[name].weight.data, layer.scaling[name]
            )
    return result


def _joint_config(earlier: Any, new: Any, parts: dict[str, list[_Factors]]) -> Any:
    config = copy.deepcopy(new)
    ranks = {path: sum(len(part.a) for part in stack) for path, stack in parts.items()}
    # The new part keeps its scaling, and so its effective learning rate
    alphas = {path: ranks[path] * stack[-1].scaling for path, stack in parts.items()}
    largest = max(ranks, key=ranks.__getitem__)
    config.r, config.lora_alpha, config.use_rslora = ranks[largest], alphas[largest], False
    config.rank_pattern = {re.escape(path): rank for path, rank in ranks.items() if rank != config.r}
    config.alpha_pattern = {re.escape(path): alpha for path, alpha in alphas.items() if alpha != config.lora_alpha}
    config.target_modules, config.exclude_modules = set(parts), None
    config.layers_to_transform = config.layers_pattern = None
    config.modules_to_save = sorted({*(earlier.modules_to_save or ()), *(new.modules_to_save or ())}) or None
    config.trainable_token_indices = earlier.trainable_token_indices or new.trainable_token_indices
    return config


def _stacked(model: Any, new_config: Any) -> Any:
    import peft

    earlier_config = model.active_peft_config
    for config in (earlier_config, new_config):
        _refuse_unless_plain(config)
    earlier = _factors(model)
    weights = peft.get_peft_model_state_dict(model, adapter_name=model.active_adapter, save_embedding_layers=False)
    others = {name: weight for name, weight in weights.items() if ".lora_" not in name}
    trial = peft.get_peft_model(model.unload(), copy.deepcopy(new_config))  # PEFT finds the layers, and draws A
    new = _factors(trial)
    parts = {path: [part[path] for part in (earlier, new) if path in part] for path in earlier | new}
    model = peft.get_peft_model(trial.unload(), _joint_config(earlier_config, new_config, parts))

    own = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    peft.set_peft_model_state_dict(model, own | others)
    for path, layer in _layers(model).items():
        a, b = layer.lora_A["default"], layer.lora_B["default"]
        a.weight.data.copy_(torch.cat([part.a for part in parts[path]]))
        b.weight.data.copy_(torch.cat([part.b * (part.scaling / layer.scaling["default"]) for part in parts[path]], 1))
        if path in earlier:
            a.register_forward_pre_hook(_FrozenRanks(len(earlier[path].a), 0))
            b.register_forward_pre_hook(_FrozenRanks(len(earlier[path].a), 1))
    return model


def continue_adapter(model: Any, peft_config: Any) -> tuple[Any, Any]:
    """
    Return the model and the `peft_config` that a trainer goes on with.

    Where the new adapter needs our care, it is already on the returned model, and the config is `None`. The trainer then
    takes a copy of that adapter as its reference.
    """
    if not hasattr(peft_config, "peft_type"):
        return model, peft_config
    if is_peft_model(model):
        return _stacked(model, peft_config), None
    if changes_base(peft_config):
        import peft

        return remember_start(peft.get_peft_model(model, peft_config)), None
    return model, peft_config
