"""Get PPO's four models ready, so that what is fixed stays fixed and the policy scores what it sampled."""

from typing import Any

import torch
import transformers
from packaging.version import Version
from torch import nn

from ...trainer.reference_copy import frozen_copy


def detached(model: Any, *trained: nn.Module) -> Any:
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


def add_reference_adapter(policy: Any, source: str) -> str:
    """Copy the adapter that the policy came with, and return the copy's name: without it, the policy is another."""
    from peft import get_peft_model_state_dict, set_peft_model_state_dict

    name = "ref"
    while name in policy.peft_config:
        name += "_"
    with torch.random.fork_rng():
        policy.add_adapter(name, policy.peft_config[source])
    weights = get_peft_model_state_dict(policy, adapter_name=source, save_embedding_layers=False)
    set_peft_model_state_dict(policy, weights, adapter_name=name)
    policy.set_adapter(source)
    return name


def add_stop_token(policy: Any, token_id: int | None) -> None:
    """Make the saved model stop where training did, as well as where it stopped before."""
    known = policy.generation_config.eos_token_id
    known = [] if known is None else [known] if isinstance(known, int) else list(known)
    if token_id is not None and token_id not in known:
        policy.generation_config.eos_token_id = [*known, token_id]


def enable_checkpointing(model: Any, kwargs: dict[str, Any] | None) -> None:
    if not getattr(model, "supports_gradient_checkpointing", False):
        return
    kwargs = dict(kwargs or {})
    if kwargs.get("use_reentrant"):  # it gives adapters no gradient unless the inputs need one
        model.enable_input_require_grads()
    if Version(transformers.__version__) >= Version("5.23.0"):
        options = {key: kwargs.pop(key) for key in ("every_n_layers", "offload") if key in kwargs}
        model.activation_checkpointing_enable(kwargs or None, **options)
    else:
        model.gradient_checkpointing_enable(kwargs or None)
