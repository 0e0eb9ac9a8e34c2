"""Put PPO's models under DDP, DeepSpeed or FSDP2, and get whole weights back."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer
from transformers.integrations.deepspeed import deepspeed_init

from trl.models.utils import prepare_deepspeed, prepare_fsdp

from ..common.escaping import warn


def _prepare_deepspeed(trainer: Trainer, steps: int) -> None:
    plugin = trainer.accelerator.state.deepspeed_plugin
    config = plugin.deepspeed_config
    if "scheduler" in config:
        raise ValueError(
            "DeepSpeed would step its `scheduler` after each minibatch, but PPO's schedule counts updates. Remove that "
            "block from its config, and set `lr_scheduler_type`."
        )
    given = trainer.lr_scheduler
    trainer.optimizer, _ = deepspeed_init(trainer, steps) if trainer.optimizer is None else (trainer.optimizer, None)
    for weight in trainer.model.parameters() if plugin.zero_stage == 3 else ():
        # ZeRO-3 needs one precision, and does not cast a LoRA that was added to a sharded model
        if type(weight) is nn.Parameter and weight.is_floating_point() and not hasattr(weight, "ds_id"):
            weight.data = weight.data.to(plugin.hf_ds_config.dtype())
    config["train_micro_batch_size_per_gpu"] = trainer.args.per_device_train_batch_size
    trainer.model_wrapped, trainer.optimizer = trainer.accelerator.prepare(trainer.model, trainer.optimizer)
    trainer.deepspeed, trainer.lr_scheduler = trainer.model_wrapped, given
    trainer.create_scheduler(steps, trainer.model_wrapped.basic_optimizer)


def device_map(model: nn.Module) -> dict[str, Any]:
    """Where `device_map` put the parts of any model within `model`."""
    maps = {path: vars(module).get("hf_device_map") or {} for path, module in model.named_modules()}
    return {f"{path}.{name}": device for path, places in maps.items() for name, device in places.items()}


def _placed(trainer: Trainer, model: nn.Module) -> nn.Module:
    return model if device_map(model) else model.to(trainer.accelerator.device)


def prepare_training(trainer: Trainer, steps: int) -> None:
    """Make the optimizer and a schedule of `steps` updates, and wrap the policy and the critic."""
    if trainer.args.use_transformers_continuous_batching and (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled):
        raise ValueError("`use_transformers_continuous_batching` does not go with DeepSpeed or FSDP. Turn it off.")
    if trainer.args.use_liger_kernel:
        warn(
            'PPO does not apply `use_liger_kernel`. Use the Hub\'s kernels: `model_init_kwargs={"use_kernels": True}`.'
        )
    if trainer.is_deepspeed_enabled:
        _prepare_deepspeed(trainer, steps)
        return
    if trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2:
        raise ValueError(
            'PPO needs FSDP2, since FSDP1 cannot save its policy apart from its critic. Set `"version": 2`.'
        )
    if device_map(trainer.model):  # `Trainer` has then moved neither
        _placed(trainer, trainer.policy_model)
        _placed(trainer, trainer.value_model)
    trainer.create_optimizer_and_scheduler(steps)
    trainer.model_wrapped, trainer.optimizer = trainer.accelerator.prepare(trainer.model, trainer.optimizer)


def prepare_fixed(trainer: Trainer, model: nn.Module | None, is_reference: bool = False) -> Any:
    """Place a model that is not trained. The reference must compute in the policy's precision."""
    if model is None:
        return None
    if trainer.is_deepspeed_enabled:
        return prepare_deepspeed(model, trainer.accelerator)
    if trainer.is_fsdp_enabled and is_reference:
        return prepare_fsdp(model, trainer.accelerator)
    return _placed(trainer, model)


def gathered_weights(trainer: Trainer, part: str) -> dict[str, Tensor] | None:
    """The weights of `policy` or `value_model` if they are sharded, on the main process. All processes must call it."""
    if trainer.is_fsdp_enabled:
        weights, prefix = trainer.accelerator.get_state_dict(trainer.model_wrapped) or {}, f"{part}."
        return {name.removeprefix(prefix): weight for name, weight in weights.items() if name.startswith(prefix)}
    if not trainer.is_deepspeed_enabled or trainer.accelerator.state.deepspeed_plugin.zero_stage != 3:
        return None
    import deepspeed

    weights, copies = {}, {}
    for name, weight in getattr(trainer.model, part).state_dict(keep_vars=True).items():
        if id(weight) not in copies:  # a tied weight stays one tensor
            with deepspeed.zero.GatheredParameters([weight]):
                copies[id(weight)] = weight.detach().cpu().clone() if trainer.args.should_save else torch.zeros(0)
        weights[name] = copies[id(weight)]
    return weights
