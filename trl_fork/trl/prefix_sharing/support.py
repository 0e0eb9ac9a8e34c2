"""Decide whether a model gives the same result on a packed row, and get it ready for one."""

import inspect
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel, is_peft_model
from torch import nn
from transformers import Trainer

from ..trainer.isolation import restored_modes
from .attention import UnsupportedAttention, route_attention
from .chains import ARGUMENT
from .layout import Planner
from .media import MEDIA_MODELS
from .packing import PrefixSharing
from .planning import Packer
from .recurrence import is_mixer, route_recurrence
from .tree import share_across_batch


# Sharded weights cannot be tried out at construction, so with them only these are accepted
_TESTED = ("llama", "qwen2", "qwen3", "mistral", "gemma", "gemma2", "gemma3_text", "qwen2_vl", "qwen2_5_vl")
_TRIAL_WINDOW = 4


def _plain(model: Any) -> Any:
    model = extract_model_from_parallel(model, keep_torch_compile=False)
    return model.get_base_model() if is_peft_model(model) else model


def _backbone(model: Any) -> Any:
    """The module whose hidden states the head reads."""
    return getattr(model, getattr(model, "base_model_prefix", "") or "model", getattr(model, "model", model))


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


def _mixers(model: Any) -> list[nn.Module]:
    return list(filter(is_mixer, _decoder(model).modules()))


def _check_layers(model: Any) -> None:
    layer_types = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    known = {"full_attention", "sliding_attention"} | ({"linear_attention"} if _mixers(model) else set())
    if other := sorted(layer_types - known):
        raise UnsupportedAttention(f"it has {other} layers, which would mix the sequences of a packed row")
    in_mixers = {module for mixer in _mixers(model) for module in mixer.modules()}
    if any(isinstance(module, nn.Conv1d | nn.RNNBase) for module in set(_decoder(model).modules()) - in_mixers):
        raise UnsupportedAttention(
            "it has convolutional or recurrent layers, which would mix the sequences of a packed row"
        )
    if "position_ids" not in inspect.signature(_decoder(model).forward).parameters:
        raise UnsupportedAttention(
            "it takes no `position_ids`, so its attention cannot restart them for a second answer"
        )


def _check_windows(model: Any, windows: dict[nn.Module, int | None]) -> None:
    config, modules = model.config.get_text_config(), _attention_modules(model)
    if not windows.keys() >= set(_mixers(model)):
        raise UnsupportedAttention("its recurrent layers get no arguments in this version of transformers")
    if len(windows) < max(len(modules), config.num_hidden_layers):
        raise UnsupportedAttention("its attention ignores the registered attention function")
    window = getattr(config, "sliding_window", None) if getattr(config, "use_sliding_window", True) else None
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"] * len(modules)
    layer_types = [layer_type for layer_type in layer_types if layer_type != "linear_attention"]
    for module, layer_type in zip(modules, layer_types, strict=False):
        if (windows[module] or None) != ((window or None) if layer_type == "sliding_attention" else None):
            raise UnsupportedAttention("it applies its sliding window through a mask alone")


@contextmanager
def _short_windows(model: Any) -> Iterator[None]:
    """Make any sliding window shorter than the trial's sequences."""
    owners = [model.config.get_text_config(), *_decoder(model).modules()]
    sizes = [(owner, owner.sliding_window) for owner in owners if getattr(owner, "sliding_window", None)]
    try:
        for owner, _ in sizes:
            owner.sliding_window = _TRIAL_WINDOW
        yield
    finally:
        for owner, size in sizes:
            owner.sliding_window = size


def _try_out(model: Any, sharing: PrefixSharing, is_half: bool) -> None:
    """Run one small pair both ways."""
    device = model.get_input_embeddings().weight.device
    ids = (torch.arange(24, device=device).view(2, 12) * 7 + 5) % min(model.config.get_text_config().vocab_size, 97)
    ids[1, :5] = ids[0, :5]
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
    packed = sharing.packer.plan(inputs).attach(inputs).arguments(inputs)
    with torch.no_grad(), restored_modes(model), _short_windows(model):
        for module in model.modules():  # in eval mode, bitsandbytes may repack its weights for good, with no gradient
            module.training = type(module).__module__.startswith("bitsandbytes")
        expected = model(**inputs).last_hidden_state.float()
        try:
            actual = sharing.after(model, (), packed, model(**packed)).last_hidden_state
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            raise UnsupportedAttention(f"its attention fails on a packed row ({error})") from error
        _check_windows(model, packed[ARGUMENT].windows)
    difference = ((actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-6)).mean()
    if not difference <= (0.1 if is_half else 0.005):
        raise UnsupportedAttention(f"a trial pair's hidden states differ by {difference:.1%} when it is packed")


def _check_options(trainer: Trainer, model: Any, has_media: bool) -> None:
    if trainer.args.neftune_noise_alpha is not None:
        raise UnsupportedAttention("NEFTune scales its noise by the length of the row")
    parallelism = trainer.accelerator.parallelism_config
    if parallelism and (parallelism.cp_enabled or parallelism.sp_enabled):
        raise UnsupportedAttention("context and sequence parallelism cut the row up")
    if getattr(trainer, "padding_free", False) or getattr(trainer.args, "packing", False):
        raise UnsupportedAttention("`packing` and `padding_free` join the sequences before it can compare them")
    adapters = model.peft_config.values() if is_peft_model(model) else ()
    if any(config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None) for config in adapters):
        raise UnsupportedAttention("its adapter adds or looks for tokens")
    config = _plain(model).config
    if has_media and config is not config.get_text_config() and config.model_type not in MEDIA_MODELS:
        raise UnsupportedAttention(f"images can only be shared in {', '.join(MEDIA_MODELS)} models")


def _fixed_length(model: Any) -> float:
    config = model.config.get_text_config()
    rope_types = str([getattr(module, "rope_type", None) for module in _decoder(model).modules()])
    if "dynamic" not in rope_types and "longrope" not in rope_types:
        return math.inf
    rope = getattr(config, "rope_parameters", None) or vars(config)
    return rope.get("original_max_position_embeddings") or config.max_position_embeddings


def _unhook(backbone: nn.Module) -> None:
    for handle in vars(backbone).pop("_sharing_hooks", ()):
        handle.remove()
    vars(backbone).pop("_packer", None)


def _hook(trainer: Trainer, model: Any, planner: Planner, has_media: bool) -> PrefixSharing:
    backbone = _backbone(_plain(model))
    _unhook(backbone)
    is_rotary = any("Rotary" in type(module).__name__ for module in _decoder(backbone).modules())
    sharing = PrefixSharing(backbone, planner, is_rotary, _fixed_length(backbone))
    try:
        _check_options(trainer, model, has_media)
        _check_layers(backbone)
        for module in _attention_modules(backbone):
            route_attention(module)
        for module in _mixers(backbone):
            route_recurrence(module)
        if not (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled):
            with trainer.accelerator.autocast():
                _try_out(backbone, sharing, trainer.accelerator.mixed_precision != "no" or backbone.dtype.itemsize < 4)
        elif backbone.config.model_type not in _TESTED:
            raise UnsupportedAttention(f"with DeepSpeed or FSDP, only {', '.join(_TESTED)} models are supported")
    except UnsupportedAttention as reason:
        name = type(_plain(model)).__name__
        raise ValueError(
            f"`prefix_sharing=True` would not be exact for {name}: {reason}. Set `prefix_sharing=False`."
        ) from reason
    backbone._packer = sharing.packer
    backbone._sharing_hooks = [
        backbone.register_forward_pre_hook(sharing.before, with_kwargs=True),
        backbone.register_forward_hook(sharing.after, with_kwargs=True),
    ]
    return sharing


def packer_of(model: Any) -> Packer | None:
    """What plans the batches of a model, if it shares prefixes."""
    return vars(_backbone(_plain(model))).get("_packer")


def set_prefix_sharing(trainer: Trainer, models: Iterable[Any], is_on: bool, has_media: bool = False) -> None:
    """Turn sharing on in `models`, or raise an error that says why it cannot be. Or undo what an earlier trainer did."""
    for model in models:
        if model is not None and is_on:
            _hook(trainer, model, share_across_batch, has_media)
        elif model is not None:
            _unhook(_backbone(_plain(model)))


def enable_prefix_sharing(trainer: Any, planner: Planner, has_media: bool = False) -> PrefixSharing:
    """Turn sharing on in a trainer's policy and reference, with a planner of your own."""
    if trainer.ref_model is not None:
        _hook(trainer, trainer.ref_model, planner, has_media)
    return _hook(trainer, trainer.model, planner, has_media)
