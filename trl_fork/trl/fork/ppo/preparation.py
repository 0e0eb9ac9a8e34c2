"""Get PPO's four models ready, so that what is fixed stays fixed and the policy scores what it sampled."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from trl.models.utils import disable_encoder_input_grads
from trl.trainer.utils import frozen_copy

from .batches import backbone


def detached(model: PreTrainedModel, *trained: nn.Module) -> Any:
    """Return `model`, or a copy of it if it shares a weight that training would change."""
    if model is None:
        return None
    moving = {id(weight) for other in trained for weight in other.parameters() if weight.requires_grad}
    return frozen_copy(model) if any(id(weight) in moving for weight in model.parameters()) else model.eval()


def silence_noise(model: nn.Module) -> None:
    """Zero the dropout and router noise that modules keep as plain numbers, such as `attention_dropout`."""
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, float) and any(word in name for word in ("dropout", "layerdrop", "jitter_noise")):
                setattr(module, name, 0.0)


def enable_checkpointing(model: PreTrainedModel, kwargs: dict[str, Any] | None) -> None:
    model = model if hasattr(model, "supports_gradient_checkpointing") else backbone(model)
    if not getattr(model, "supports_gradient_checkpointing", False):
        return
    kwargs = dict(kwargs or {})
    if kwargs.get("use_reentrant"):  # it gives adapters no gradient unless the inputs need one
        model.enable_input_require_grads()
    options = {key: kwargs.pop(key) for key in ("every_n_layers", "offload") if key in kwargs}
    model.activation_checkpointing_enable(kwargs or None, **options)
    disable_encoder_input_grads(model, kwargs.get("use_reentrant", False))
