"""Make a saved adapter load, with plain `from_pretrained`, as the model that was trained."""

import copy
import re
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors.torch
import torch
import torch.nn.functional as F
from accelerate.utils import is_peft_model
from transformers import PreTrainedModel

from ..common.escaping import warn


if TYPE_CHECKING:
    from peft import PeftModel


MAGNITUDE = "lora_magnitude_vector"
_WEIGHTS = "adapter_model.safetensors"
_AS_TRAINED = "adapter_as_trained.safetensors"
_FACTOR_A = r"(?P<start>(base_model\.model\.)?(?P<layer>.*)\.lora_(embedding_)?)A(?P<end>(\.weight)?)"
_LEAVE_BASE = (True, False, "gaussian", "orthogonal", "eva")  # the initializations that loading need not repeat
_VLLM_RANKS = (16, 32, 64, 128, 256, 320, 512)  # what `--max-lora-rank` takes, from its default on


def remember_start(model: "PeftModel") -> "PeftModel":
    """Keep the first weights of a new adapter that takes them out of the base, as PiSSA does."""
    from peft import get_peft_model_state_dict

    weights = get_peft_model_state_dict(model, save_embedding_layers=False)
    start = {name: weight.cpu().clone() for name, weight in weights.items() if ".lora_" in name}
    model.adapter_start = start  # type: ignore[assignment]
    return model


def _subtract_start(model: "PeftModel", folder: Path) -> None:
    """Against the original base, the update is BA - B₀A₀: a plain LoRA of twice the rank."""
    weights = safetensors.torch.load_file(folder / _WEIGHTS)
    for name, start in vars(model)["adapter_start"].items():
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


def _scaling(config: Any, alpha: float, rank: int) -> float:
    return alpha / (rank**0.5 if config.use_rslora else rank)


def _pad_to_one_rank(config: Any, path: Path) -> int:
    """Give every layer the largest rank and the scaling of a layer that no pattern names. Return that rank."""
    from peft.utils.other import get_pattern_key

    weights = safetensors.torch.load_file(path)
    factors = {name: match for name in weights if (match := re.fullmatch(_FACTOR_A, name))}
    rank = max(len(weights[a]) for a in factors)
    for a, match in factors.items():
        b, own = f"{match['start']}B{match['end']}", len(weights[a])
        alpha = config.alpha_pattern.get(get_pattern_key(config.alpha_pattern, match["layer"]), config.lora_alpha)
        scale = _scaling(config, alpha, own) / _scaling(config, config.lora_alpha, config.r)
        weights[a] = F.pad(weights[a].movedim(0, -1), (0, rank - own)).movedim(-1, 0).contiguous()
        weights[b] = F.pad(scale * weights[b].movedim(1, -1), (0, rank - own)).movedim(-1, 1).contiguous()
    safetensors.torch.save_file(weights, path, {"format": "pt"})
    return rank


def _make_uniform(folder: Path, is_checkpoint: bool) -> None:
    """Servers scale every layer by `lora_alpha / r`, whatever `use_rslora` and the patterns say. Make that right."""
    from peft import PeftConfig

    config: Any = PeftConfig.from_pretrained(str(folder))
    if config.peft_type != "LORA" or not (config.use_rslora or config.rank_pattern or config.alpha_pattern):
        return
    rank, scaling = config.r, _scaling(config, config.lora_alpha, config.r)
    if config.rank_pattern or config.alpha_pattern:
        if config.lora_bias or config.target_parameters or config.init_lora_weights not in _LEAVE_BASE:
            return
        if is_checkpoint:
            shutil.copyfile(folder / _WEIGHTS, folder / _AS_TRAINED)
        rank = _pad_to_one_rank(config, folder / _WEIGHTS)
    config.r, config.lora_alpha, config.use_rslora = rank, scaling * rank, False
    config.rank_pattern, config.alpha_pattern = {}, {}
    config.save_pretrained(folder)


def _name_magnitudes(folder: Path) -> None:
    """transformers leaves out a DoRA's magnitudes under the names that PEFT saves. PEFT reads either name."""
    weights = safetensors.torch.load_file(folder / _WEIGHTS)
    named = {f"{name}.weight" if name.endswith(MAGNITUDE) else name: weight for name, weight in weights.items()}
    safetensors.torch.save_file(named, folder / _WEIGHTS, {"format": "pt"})


def warn_of_limits(model: "PeftModel", folder: Path) -> None:
    config = model.active_peft_config
    if config.peft_type != "LORA" or not model.can_generate() or not (folder / _WEIGHTS).is_file():
        return
    with safetensors.safe_open(folder / _WEIGHTS, "pt") as file:
        names = file.keys()
    if any("vis" in name for name in names):
        warn(
            f"{folder} has a LoRA on the vision tower, which vLLM leaves off without `--enable-tower-connector-lora`. To "
            "serve it anywhere, run `trl merge`."
        )
    saved = type(config).from_pretrained(folder)
    rank = saved.r
    if saved.rank_pattern or saved.alpha_pattern:
        warn(f"{folder} has a scale for each layer, which llama.cpp and SGLang ignore. For them, run `trl merge`.")
    if any(".lora_" not in name for name in names):
        warn(
            f"{folder} holds token rows or whole layers beside its LoRA, which vLLM and llama.cpp do not load as an "
            "adapter. To serve it with them, run `trl merge`."
        )
    elif rank > _VLLM_RANKS[0]:
        enough = next((size for size in _VLLM_RANKS if size >= rank), None)
        remedy = f"start it with `--max-lora-rank {enough}`, or run `trl merge`" if enough else "run `trl merge`"
        warn(f"The LoRA in {folder} has rank {rank}, which is past vLLM's default limit. To serve it there, {remedy}.")


def export_adapter(model: "PeftModel", folder: Path, is_checkpoint: bool) -> None:
    """Finish a folder that `model` was just saved to. A checkpoint also keeps the weights as they are trained."""
    if not is_peft_model(model):
        return
    if model.can_generate():
        base: PreTrainedModel = model.get_base_model()
        base.generation_config.to_json_file(folder / "generation_config.json")
    name = model.active_adapter
    own = folder if name == "default" else folder / name
    if getattr(model.active_peft_config, "use_dora", False) and (own / _WEIGHTS).is_file():
        _name_magnitudes(own)
    if is_checkpoint:
        if name == "default" and (folder / _WEIGHTS).is_file():
            _make_uniform(folder, is_checkpoint)
        return
    if name != "default" and (folder / name).is_dir():  # PEFT saves it in a subfolder, where nothing looks for it
        for file in ("adapter_config.json", _WEIGHTS) if "default" in model.peft_config else ():
            (folder / "default").mkdir(exist_ok=True)
            (folder / file).replace(folder / "default" / file)
        shutil.copytree(folder / name, folder, dirs_exist_ok=True)
    if "adapter_start" in vars(model):
        _subtract_start(model, folder)
    if (folder / _WEIGHTS).is_file():
        _make_uniform(folder, is_checkpoint)


def restore_stack(model: "PeftModel", checkpoint: str | Path) -> bool:
    """Load the weights as they were before they got one rank, if the checkpoint has them. Return whether it has."""
    path = Path(checkpoint, _AS_TRAINED)
    if not (is_peft_model(model) and path.is_file()):
        return False
    from peft import set_peft_model_state_dict

    set_peft_model_state_dict(model, safetensors.torch.load_file(path))
    return True
