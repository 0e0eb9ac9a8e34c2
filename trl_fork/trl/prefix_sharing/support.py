"""Decide whether a model gives the same result on a packed row, and get it ready for one."""

import inspect
import math
from typing import Any

import torch
from accelerate.utils import is_peft_model
from torch import nn

from ..trainer.isolation import restored_modes
from .attention import ARGUMENT, UnsupportedAttention, route_attention
from .layout import Planner
from .media import GRID_MODELS, ROW_MODELS
from .packing import PrefixSharing


# Sharded weights cannot be tried out at construction, so with them only these are accepted
_TESTED = ("llama", "qwen2", "qwen3", "mistral", "gemma", "gemma2", "gemma3_text", *GRID_MODELS)


def _decoder(model: Any) -> nn.Module:
    """The innermost model that has the text config: the language model without any vision tower."""
    config_class = type(model.config.get_text_config())
    inner = [
        module
        for module in model.modules()
        if hasattr(module, "base_model_prefix") and type(module.config) is config_class
    ]
    return inner[-1] if inner else model


def _attention_modules(model: Any) -> list[nn.Module]:
    modules = _decoder(model).modules()
    return [module for module in modules if type(module).__name__.endswith("Attention") and hasattr(module, "config")]


def _check_layers(model: Any) -> None:
    layer_types = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    if other := sorted(layer_types - {"full_attention", "sliding_attention"}):
        raise UnsupportedAttention(f"it has {other} layers, which would mix the sequences of a packed row")
    if any(isinstance(module, nn.Conv1d | nn.RNNBase) for module in _decoder(model).modules()):
        raise UnsupportedAttention(
            "it has convolutional or recurrent layers, which would mix the sequences of a packed row"
        )
    if "position_ids" not in inspect.signature(_decoder(model).forward).parameters:
        raise UnsupportedAttention(
            "it takes no `position_ids`, so its attention cannot restart them for a second answer"
        )


def _check_windows(model: Any, windows: dict[nn.Module, int | None]) -> None:
    config, modules = model.config.get_text_config(), _attention_modules(model)
    if len(windows) < max(len(modules), config.num_hidden_layers):
        raise UnsupportedAttention("its attention ignores the registered attention function")
    window = getattr(config, "sliding_window", None) if getattr(config, "use_sliding_window", True) else None
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"] * len(modules)
    for module, layer_type in zip(modules, layer_types, strict=False):
        if (windows[module] or None) != ((window or None) if layer_type == "sliding_attention" else None):
            raise UnsupportedAttention("it applies its sliding window through a mask alone")


def _try_out(model: Any, sharing: PrefixSharing, is_half: bool) -> None:
    """Score one small pair both ways."""
    device = model.get_input_embeddings().weight.device
    ids = (torch.arange(24, device=device).view(2, 12) * 7 + 5) % min(model.config.get_text_config().vocab_size, 97)
    ids[1, :5] = ids[0, :5]
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    packed = sharing._pack(inputs, ids)
    with torch.no_grad(), restored_modes(model):
        expected = model.eval()(**inputs, labels=ids, fused_lm_head=True).log_probs
        try:
            actual = packed(model).log_probs
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            raise UnsupportedAttention(f"its attention fails on a packed row ({error})") from error
    _check_windows(model, packed.inputs[ARGUMENT].windows)
    if (difference := (actual - expected).abs().mean()) > (0.5 if is_half else 0.01):
        raise UnsupportedAttention(f"a trial pair's log-probabilities differ by {difference:.3g} when it is packed")


def _check_options(trainer: Any, models: list[Any], has_media: bool) -> None:
    parallelism = trainer.accelerator.parallelism_config
    adapters = trainer.model.peft_config.values() if is_peft_model(trainer.model) else ()
    types = {model.config.model_type for model in models}
    reasons = {
        "its router's auxiliary loss counts the prompt twice (`router_aux_loss_coef=0.0` turns that loss off)": trainer.aux_loss_enabled,
        "NEFTune scales its noise by the length of the row": trainer.args.neftune_noise_alpha is not None,
        "context and sequence parallelism cut the row up": parallelism
        and (parallelism.cp_enabled or parallelism.sp_enabled),
        "its adapter adds or looks for tokens": any(
            c.is_prompt_learning or getattr(c, "alora_invocation_tokens", None) for c in adapters
        ),
        f"images can only be shared in {', '.join(GRID_MODELS + ROW_MODELS)} models": has_media
        and not types <= {*GRID_MODELS, *ROW_MODELS},
        "the reference model lays out images in another way": len(types) > 1 and types & {*GRID_MODELS, *ROW_MODELS},
    }
    for reason, applies in reasons.items():
        if applies:
            raise UnsupportedAttention(reason)


def _fixed_length(model: Any) -> float:
    config = model.config.get_text_config()
    rope_types = str([getattr(module, "rope_type", None) for module in _decoder(model).modules()])
    if "dynamic" not in rope_types and "longrope" not in rope_types:
        return math.inf
    rope = getattr(config, "rope_parameters", None) or vars(config)
    return rope.get("original_max_position_embeddings") or config.max_position_embeddings


def enable_prefix_sharing(trainer: Any, planner: Planner, has_media: bool = False) -> PrefixSharing:
    """Get the trainer's policy and reference ready for packed rows, or raise an error that says why they cannot be."""
    policy = trainer.model.get_base_model() if is_peft_model(trainer.model) else trainer.model
    models = [model for model in (policy, trainer.ref_model) if model is not None]
    is_rotary = all(any("Rotary" in type(module).__name__ for module in _decoder(model).modules()) for model in models)
    sharing = PrefixSharing(policy, planner, is_rotary, min(map(_fixed_length, models)))
    model = policy
    try:
        _check_options(trainer, models, has_media)
        for model in models:
            _check_layers(model)
            for module in _attention_modules(model):
                route_attention(module)
            if not (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled):
                with trainer.accelerator.autocast():
                    _try_out(model, sharing, trainer.accelerator.mixed_precision != "no" or model.dtype.itemsize < 4)
            elif model.config.model_type not in _TESTED:
                raise UnsupportedAttention(f"with DeepSpeed or FSDP, only {', '.join(_TESTED)} models are supported")
    except UnsupportedAttention as reason:
        raise ValueError(
            f"`prefix_sharing=True` would not be exact for {type(model).__name__}: {reason}. Set `prefix_sharing=False`."
        ) from reason
    return sharing
