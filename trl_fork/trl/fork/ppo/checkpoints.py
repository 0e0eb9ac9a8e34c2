"""
Save and resume PPO.

A checkpoint is the policy, in the usual layout, the critic in `value_model/`, and the trainer's usual state files.
"""

from pathlib import Path
from typing import TYPE_CHECKING

import safetensors.torch
import torch
from accelerate.utils import gather_object, is_peft_model
from transformers import PreTrainedModel, Trainer
from transformers.integrations.deepspeed import deepspeed_load_checkpoint
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState
from transformers.utils import SAFE_WEIGHTS_NAME

from ..adapters.saving import restore_stack
from ..checkpoints.folder import read_json
from .engines import gathered_weights
from .models import Critic


if TYPE_CHECKING:
    from trl.experimental.ppo.ppo_trainer import PPOTrainer


CRITIC = "value_model"


def _frozen_names(model: PreTrainedModel) -> set[str]:
    """What a critic that was made from the policy need not save: under LoRA, nearly all of it."""
    if not isinstance(model, Critic):
        return set()
    return model.state_dict().keys() - {name for name, weight in model.named_parameters() if weight.requires_grad}


def _save_critic(trainer: "PPOTrainer", folder: Path) -> None:
    critic: PreTrainedModel = trainer.value_model
    weights = gathered_weights(trainer, "value_model")
    if not trainer.args.should_save:
        return
    if isinstance(critic, PreTrainedModel) or is_peft_model(critic):
        critic.save_pretrained(folder, state_dict=weights)
    else:
        folder.mkdir(exist_ok=True)
        frozen = _frozen_names(critic)
        weights = {name: weight for name, weight in (weights or critic.state_dict()).items() if name not in frozen}
        copies = {name: weight.contiguous().clone() for name, weight in weights.items()}
        safetensors.torch.save_file(copies, folder / SAFE_WEIGHTS_NAME)


def _save_state(trainer: "PPOTrainer", folder: Path) -> None:
    state = trainer.state
    callbacks = [
        item for item in (*trainer.callback_handler.callbacks, trainer.control) if isinstance(item, ExportableState)
    ]
    state.stateful_callbacks = type(state)(stateful_callbacks=callbacks).stateful_callbacks
    state.save_to_json(str(folder / TRAINER_STATE_NAME))


def save_checkpoint(trainer: "PPOTrainer") -> None:
    folder = Path(trainer.args.output_dir, f"checkpoint-{trainer.state.global_step}")
    trainer.save_model(str(folder), _internal_call=True)
    _save_critic(trainer, folder / CRITIC)
    if not trainer.args.save_only_model:
        trainer._save_optimizer_and_scheduler(str(folder))
        trainer._save_scaler(str(folder))
        trainer._save_rng_state(str(folder))
    if trainer.args.should_save:
        _save_state(trainer, folder)


def _load_model(model: PreTrainedModel, folder: Path) -> None:
    if restore_stack(model, folder):
        return
    if is_peft_model(model):
        from peft import load_peft_weights, set_peft_model_state_dict

        for name in model.peft_config:
            if (path := folder if name == "default" else folder / name).is_dir():
                set_peft_model_state_dict(model, load_peft_weights(str(path), device="cpu"), adapter_name=name)
        return
    weights: dict[str, torch.Tensor] = {}
    for path in folder.glob("model*.safetensors"):
        weights |= safetensors.torch.load_file(path)
    own = model.state_dict()
    loaded = {own[name].data_ptr() for name in weights if name in own}  # a tied weight is saved once
    if isinstance(model, PreTrainedModel) and any(weight.data_ptr() not in loaded for weight in own.values()):
        # Some architectures are saved under older names, which only `from_pretrained` translates
        copy, report = type(model).from_pretrained(folder, dtype=model.dtype, output_loading_info=True)
        if report["missing_keys"]:
            raise ValueError(f"{folder} does not hold this model: it lacks {sorted(report['missing_keys'])[:3]}.")
        weights = copy.state_dict()
    if not isinstance(model, Critic):
        model.load_state_dict(weights, strict=not isinstance(model, PreTrainedModel))
    elif missing := set(model.load_state_dict(weights, strict=False).missing_keys) - _frozen_names(model):
        raise ValueError(f"{folder} does not hold this critic: it lacks {sorted(missing)[:3]}.")


def load_weights(trainer: "PPOTrainer", folder: str | Path) -> None:
    if trainer.is_deepspeed_enabled:
        deepspeed_load_checkpoint(trainer.model_wrapped, str(folder))
    elif trainer.is_fsdp_enabled:
        trainer._load_from_checkpoint(str(folder), trainer.model_wrapped)
    else:
        with torch.random.fork_rng():
            _load_model(trainer.policy_model, Path(folder))
            _load_model(trainer.value_model, Path(folder, CRITIC))


def _refuse_partial(trainer: "PPOTrainer", folder: Path) -> None:
    args = trainer.args
    optimizer = (
        "global_step*" if trainer.is_deepspeed_enabled else "optimizer*" if trainer.is_fsdp_enabled else "optimizer.pt"
    )
    missing = [name for name in (TRAINER_STATE_NAME, CRITIC, "scheduler.pt", optimizer) if not any(folder.glob(name))]
    if missing := sorted(set(gather_object(missing))):
        raise ValueError(
            f"Cannot resume from {folder}: it lacks {', '.join(missing)}. Checkpoints from trl 1.12.0 have no critic, "
            "and those saved with `save_only_model` no optimizer. Resume with the same engine, or load it as the policy of a new run."
        )
    state = read_json(folder / TRAINER_STATE_NAME)
    size = state["episode"] // max(state["global_step"], 1)
    if size != args.batch_size and not args.resume_anyway:  # a checkpoint of format version 1 records nothing else
        raise ValueError(
            f"In {folder}, batch_size was {size} and is {args.batch_size}. Restore that, or set `resume_anyway`."
        )


def resume(trainer: "PPOTrainer", folder: Path) -> None:
    """Put the trainer where it was when it wrote the checkpoint `folder`."""
    _refuse_partial(trainer, folder)
    load_weights(trainer, folder)
    trainer._load_optimizer_and_scheduler(str(folder))
    trainer._load_scaler(str(folder))
    state = read_json(folder / TRAINER_STATE_NAME) | {"is_local_process_zero": trainer.is_local_process_zero()}
    trainer.state = type(trainer.state)(**state | {"is_world_process_zero": trainer.is_world_process_zero()})
    trainer._load_callback_state()
    Trainer._load_rng_state(trainer, str(folder))  # without the evaluation, which waits for the run to begin
