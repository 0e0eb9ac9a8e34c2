"""Refuse a model or a set-up that cannot give the same result on a packed row, and get the others ready for one."""

import inspect
import math
from collections.abc import Iterable
from typing import Any

from accelerate.utils import is_peft_model
from torch import nn
from transformers import Trainer

from .attention import UnsupportedAttention, refusing, route_attention, route_recurrence
from .media import MEDIA_MODELS
from .packing import PrefixSharing
from .parts import attention_modules, backbone_of, decoder, mixers, plain


def _check_layers(model: Any) -> None:
    layer_types = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    known = {"full_attention", "sliding_attention"} | ({"linear_attention"} if mixers(model) else set())
    if other := sorted(layer_types - known):
        raise UnsupportedAttention(f"it has {other} layers, which would mix the sequences of a packed row")
    in_mixers = {module for mixer in mixers(model) for module in mixer.modules()}
    if any(isinstance(module, nn.Conv1d | nn.RNNBase) for module in set(decoder(model).modules()) - in_mixers):
        raise UnsupportedAttention(
            "it has convolutional or recurrent layers, which would mix the sequences of a packed row"
        )
    if "position_ids" not in inspect.signature(decoder(model).forward).parameters:
        raise UnsupportedAttention(
            "it takes no `position_ids`, so its attention cannot restart them for a second answer"
        )


def _check_options(trainer: Trainer) -> None:
    if trainer.args.neftune_noise_alpha is not None:
        raise UnsupportedAttention("NEFTune scales its noise by the length of the row")
    parallelism = trainer.accelerator.parallelism_config
    if parallelism and (parallelism.cp_enabled or parallelism.sp_enabled):
        raise UnsupportedAttention("context and sequence parallelism cut the row up")
    if getattr(trainer, "padding_free", False) or getattr(trainer.args, "packing", False):
        raise UnsupportedAttention("`packing` and `padding_free` join the sequences before it can compare them")
    _leave_out_cuda_graphs(trainer)


def _check_inputs(model: Any, has_media: bool) -> None:
    adapters = model.peft_config.values() if is_peft_model(model) else ()
    if any(config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None) for config in adapters):
        raise UnsupportedAttention("its adapter adds or looks for tokens")
    config = plain(model).config
    if has_media and config is not config.get_text_config() and config.model_type not in MEDIA_MODELS:
        raise UnsupportedAttention(f"images can only be shared in {', '.join(MEDIA_MODELS)} models")


def _leave_out_cuda_graphs(trainer: Trainer) -> None:
    """Attention looks its layout up in Python, so a replayed graph would keep that of the first batch."""
    plugin = trainer.accelerator.state.dynamo_plugin
    if plugin.backend.value == "CUDAGRAPHS":
        raise UnsupportedAttention("CUDA graphs cannot hold a layout that changes with each batch")
    modes = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}
    plugin.mode = modes.get(plugin.mode, plugin.mode)
    if plugin.options:
        plugin.options["triton.cudagraphs"] = False


def _fixed_length(model: Any) -> float:
    config = model.config.get_text_config()
    rope_types = str([getattr(module, "rope_type", None) for module in decoder(model).modules()])
    if "dynamic" not in rope_types and "longrope" not in rope_types:
        return math.inf
    rope = getattr(config, "rope_parameters", None) or vars(config)
    return rope.get("original_max_position_embeddings") or config.max_position_embeddings


def _unhook(backbone: nn.Module) -> None:
    for handle in vars(backbone).pop("_sharing_hooks", ()):
        handle.remove()
    vars(backbone).pop("_sharing", None)


def _hook(trainer: Trainer | None, model: Any, has_media: bool) -> PrefixSharing:
    backbone = backbone_of(model)
    _unhook(backbone)
    _check_inputs(model, has_media)
    _check_layers(backbone)
    if trainer is not None:
        _check_options(trainer)
    for module in attention_modules(backbone):
        route_attention(module)
    for module in mixers(backbone):
        route_recurrence(module)
    is_rotary = any("Rotary" in type(module).__name__ for module in decoder(backbone).modules())
    sharing = backbone._sharing = PrefixSharing(backbone, is_rotary, _fixed_length(backbone))
    backbone._sharing_hooks = [
        backbone.register_forward_pre_hook(sharing.before, with_kwargs=True, prepend=True),
        backbone.register_forward_hook(sharing.after, with_kwargs=True, always_call=True),
    ]
    return sharing


def sharing_of(model: Any) -> PrefixSharing | None:
    """The hooks of a model, if it shares prefixes."""
    sharing = vars(backbone_of(model)).get("_sharing") if isinstance(model, nn.Module) else None
    return None if sharing is None or sharing.is_off else sharing


def set_prefix_sharing(trainer: Trainer | None, models: Iterable[Any], is_on: bool, has_media: bool = False) -> None:
    """
    Turn sharing on in `models`, or raise an error that says why it cannot be. Or undo what an earlier trainer did.

    Under `max_tokens_per_pass`, which works without sharing too, that error is a warning.
    """
    is_optional = trainer is not None and bool(getattr(trainer.args, "max_tokens_per_pass", None))
    for model in (model for model in models if model is not None):
        _unhook(backbone_of(model))
        if is_on:
            with refusing(plain(model), is_optional):
                _hook(trainer, model, has_media).is_optional = is_optional
