"""Make a saved adapter load, with plain `from_pretrained`, as the model that was trained."""

import copy
import re
import shutil
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from accelerate.utils import is_peft_model

from ..escaping import warn


_WEIGHTS = "adapter_model.safetensors"


def remember_start(model: Any) -> Any:
    """Keep the first weights of a new adapter that takes them out of the base, as PiSSA does."""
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


def _make_uniform(model: Any, folder: Path) -> None:
    """Give every layer one rank and one alpha, since servers ignore `rank_pattern` and `alpha_pattern`."""
    weights = safetensors.torch.load_file(folder / _WEIGHTS)
    config = copy.deepcopy(model.active_peft_config)  # its `r` is the largest
    for a in [name for name in weights if name.endswith(".lora_A.weight")]:
        b, lacking = a.replace(".lora_A.", ".lora_B."), config.r - len(weights[a])
        scaling = model.get_submodule(a.removesuffix(".lora_A.weight")).scaling[model.active_adapter]
        weights[a] = F.pad(weights[a], (0, 0, 0, lacking))
        weights[b] = F.pad(weights[b] * (scaling * config.r / config.lora_alpha), (0, lacking))
    safetensors.torch.save_file(weights, folder / _WEIGHTS, {"format": "pt"})
    config.rank_pattern, config.alpha_pattern, config.inference_mode = {}, {}, True
    config.save_pretrained(folder)


def export_adapter(model: Any, output_dir: str) -> None:
    """Finish a folder that `model` was just saved to. A checkpoint's weights stay, since it is resumed from."""
    folder = Path(output_dir)
    if is_peft_model(model) and model.can_generate():
        model.get_base_model().generation_config.to_json_file(folder / "generation_config.json")
    if not is_peft_model(model) or re.fullmatch(r"(tmp-)?checkpoint-\d+", folder.name):
        return
    if getattr(model.active_peft_config, "use_dora", False):
        warn(
            f"{folder} holds a DoRA, whose magnitudes transformers' own `from_pretrained` leaves out. Load it with PEFT's "
            "`AutoPeftModelForCausalLM`, or run `trl merge`."
        )
    name = model.active_adapter
    if name != "default" and (folder / name).is_dir():  # PEFT saves it in a subfolder, where nothing looks for it
        for file in ("adapter_config.json", _WEIGHTS) if "default" in model.peft_config else ():
            (folder / "default").mkdir(exist_ok=True)
            (folder / file).replace(folder / "default" / file)
        shutil.copytree(folder / name, folder, dirs_exist_ok=True)
    if "adapter_start" in vars(model):
        _subtract_start(model, folder)
    if "is_stacked" in vars(model):
        _make_uniform(model, folder)


def restore_adapter(model: Any, checkpoint: str) -> None:
    """If a checkpoint has the reference's adapter in a folder, older `Trainer`s load that one and forget the policy's."""
    folder = Path(checkpoint)
    if is_peft_model(model) and "default" in model.peft_config and (folder / "ref").is_dir():
        from peft import load_peft_weights, set_peft_model_state_dict

        set_peft_model_state_dict(model, load_peft_weights(str(folder), device="cpu"))
