"""Load PPO's four models, and get them ready: what is fixed stays fixed, and the policy scores what it sampled."""

from dataclasses import replace
from typing import Any

import torch
from accelerate.utils import is_peft_model
from torch import nn
from transformers import PreTrainedModel, TrainingArguments
from transformers.integrations import is_deepspeed_zero3_enabled

from trl.models.utils import disable_encoder_input_grads
from trl.trainer.utils import frozen_copy, get_config_model_id

from ..adapters.stages import load_stage
from ..common.escaping import warn
from ..compute.sharing.parts import backbone_of, plain


def load_model(model: str | PreTrainedModel | None, args: TrainingArguments, is_scorer: bool = False) -> Any:
    """Load `model` if it is a path. A revision belongs to the policy alone."""
    if not isinstance(model, str):
        return model
    kwargs = {"trust_remote_code": args.trust_remote_code} | (args.model_init_kwargs or {})
    if args.distributed_state.num_processes > 1 or args.deepspeed_plugin is not None:
        kwargs["device_map"] = None
    if is_scorer:
        kwargs["revision"] = None
    return load_stage(model, is_scorer, **kwargs)


def copy_adapter(model: PreTrainedModel, name: str) -> None:
    """Add a frozen copy of the active adapter."""
    from peft import get_peft_model_state_dict, set_peft_model_state_dict

    config = replace(model.active_peft_config)
    if hasattr(config, "init_lora_weights"):  # PiSSA and OLoRA would split the base weights again
        config.init_lora_weights = True
    with torch.random.fork_rng():
        model.add_adapter(name, config)
    weights = get_peft_model_state_dict(model, adapter_name=model.active_adapter, save_embedding_layers=False)
    set_peft_model_state_dict(model, weights, adapter_name=name)


def copy_of(model: PreTrainedModel, args: TrainingArguments) -> Any:
    """A copy of `model` as it is now, with the same weights trainable."""
    if is_deepspeed_zero3_enabled():
        warn(
            "ZeRO-3's shards cannot be copied, so a model is loaded again. Changes made since loading it are not in that."
        )
        return load_model(get_config_model_id(model.config), args, hasattr(plain(model), "score"))
    result = frozen_copy(model)
    for weight, original in zip(result.parameters(), model.parameters(), strict=True):
        weight.requires_grad_(original.requires_grad)
        if not original.requires_grad and type(original) is nn.Parameter:
            weight.data = original.data  # what neither trains is kept once
    return result.train()


class Critic(nn.Module):
    """A language model's backbone, under a head that starts at zero."""

    base_model_prefix = "model"

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model, self.config = backbone_of(model), model.config
        embeddings = self.model.get_input_embeddings().weight
        size = model.config.get_text_config().hidden_size
        self.score = nn.Linear(size, 1, bias=False, dtype=embeddings.dtype, device=embeddings.device)
        nn.init.zeros_(self.score.weight)
        if places := getattr(model, "hf_device_map", None):
            self.hf_device_map = places


def _lora_like(policy: PreTrainedModel) -> Any:
    from peft import LoraConfig

    config = policy.active_peft_config
    options: dict[str, Any] = (
        {"r": config.r, "lora_alpha": config.lora_alpha} if isinstance(config, LoraConfig) else {}
    )
    return LoraConfig(task_type="SEQ_CLS", target_modules="all-linear", **options)


def default_critic(
    policy: PreTrainedModel, reward_model: PreTrainedModel | None, args: TrainingArguments
) -> nn.Module:
    """`reward_model` is the reward model if that can read all that the policy reads, and otherwise `None`."""
    with torch.random.fork_rng():
        if reward_model is None:
            return Critic(copy_of(policy, args))
        critic = copy_of(reward_model, args)
        if is_peft_model(critic):
            critic.set_adapter(critic.active_adapter)  # which makes it trainable
        elif is_peft_model(policy):
            from peft import get_peft_model

            critic = get_peft_model(critic, _lora_like(policy))
        else:
            for weight in critic.parameters():
                weight.data = weight.data.clone()
                weight.requires_grad_(weight.is_floating_point())
        return critic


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
    model = model if hasattr(model, "supports_gradient_checkpointing") else backbone_of(model)
    if not getattr(model, "supports_gradient_checkpointing", False):
        return
    kwargs = dict(kwargs or {})
    if kwargs.get("use_reentrant"):  # it gives adapters no gradient unless the inputs need one
        model.enable_input_require_grads()
    options = {key: kwargs.pop(key) for key in ("every_n_layers", "offload") if key in kwargs}
    model.activation_checkpointing_enable(kwargs or None, **options)
    disable_encoder_input_grads(model, kwargs.get("use_reentrant", False))
