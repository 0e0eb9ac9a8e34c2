"""Make a saved adapter load, with plain `from_pretrained`, as the model that was trained."""

import copy
import re
import shutil
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from accelerate.utils import is_peft_model


_WEIGHTS = "adapter_model.safetensors"


def changes_base(config: Any) -> bool:
    """Whether a LoRA starts from a part of the base's weights, which it takes out of them, as PiSSA does."""
    return str(getattr(config, "init_lora_weights", "")).lower().startswith(("pissa", "olora", "corda", "lora_ga"))


def remember_start(model: Any) -> Any:
    """Keep the first weights of a new adapter that `changes_base`."""
    from peft import get_peft_model_state_dict

    weights = get_peft_model_state_dict(model, save_embedding_layers=False)
    model.adapter_start = {name: weight.cpu().clone() for name, weight in weights.items() if ".lora_" in name}
    return model


def _subtract_start(model: Any, folder: Path) -> None:
    """Against the original base, the update is BA - B₀A₀: a plain LoRA of twice the rank."""
    weights = safetensors.torch.load_file(folder / _WEIGHTS)
    for name, start in model.adapter_start.items():
        start = start.to(weights[name].dtype)
        is_b = ".lora_B." in name
        weights[name] = torch.cat([weights[name], -start if is_b else start], dim=int(is_b))
    safetensors.torch.save_file(weights, folder / _WEIGHTS, {"format": "pt"})
    config = copy.deepcopy(model.active_peft_config)
    growth = 2**0.5 if config.use_rslora else 2
    config.r, config.lora_alpha = 2 * config.r, growth * config.lora_alpha
    config.rank_pattern = {key: 2 * rank for key, rank in config.rank_pattern.items()}
    config.alpha_pattern = {key: growth * alpha for key, alpha in config.alpha_pattern.items()}
    config.init_lora_weights, config.inference_mode = True, True
    config.save_pretrained(folder)


def export_adapter(model: Any, output_dir: str) -> None:
    """Finish a folder that `model` was just saved to. A checkpoint stays as it is, since it is resumed from."""
    folder = Path(output_dir)
    if not is_peft_model(model) or re.fullmatch(r"(tmp-)?checkpoint-\d+", folder.name):
        return
    name = model.active_adapter
    if name != "default" and (folder / name).is_dir():  # PEFT saves it in a subfolder, where nothing looks for it
        for file in ("adapter_config.json", _WEIGHTS) if "default" in model.peft_config else ():
            (folder / "default").mkdir(exist_ok=True)
            (folder / file).replace(folder / "default" / file)
        shutil.copytree(folder / name, folder, dirs_exist_ok=True)
    if "adapter_start" in vars(model):
        _subtract_start(model, folder)


def restore_adapter(model: Any, checkpoint: str) -> None:
    """If a checkpoint has the reference's adapter in a folder, older `Trainer`s load that one and forget the policy's."""
    folder = Path(checkpoint)
    if is_peft_model(model) and "default" in model.peft_config and (folder / "ref").is_dir():
        from peft import load_peft_weights, set_peft_model_state_dict

        set_peft_model_state_dict(model, load_peft_weights(str(folder), device="cpu"))
