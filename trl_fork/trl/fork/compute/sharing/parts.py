"""Find the parts of a model that sharing hooks."""

from typing import Any

from torch import nn

from .attention import is_mixer


_WRAPPED = ("_orig_mod", "module", "_fsdp_wrapped_module")  # by `torch.compile`, by DDP or DeepSpeed, and by FSDP1


def plain(model: Any) -> Any:
    """The transformers model within any wrappers and adapter. accelerate's function for this visits every module."""
    for name in _WRAPPED:
        inner = vars(model).get(name, model._modules.get(name))
        if inner is not None:
            return plain(inner)
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def backbone_of(model: Any) -> Any:
    """The module whose hidden states the head reads."""
    model = plain(model)
    return getattr(model, getattr(model, "base_model_prefix", "") or "model", getattr(model, "model", model))


def decoder(model: Any) -> nn.Module:
    """The innermost model that has the text config: the language model without any vision tower."""
    config_class = type(model.config.get_text_config())
    inner = [
        module
        for module in model.modules()
        if hasattr(module, "base_model_prefix") and type(module.config) is config_class
    ]
    return inner[-1] if inner else model


def attention_modules(model: Any) -> list[nn.Module]:
    modules = decoder(model).modules()
    return [module for module in modules if type(module).__name__.endswith("Attention") and hasattr(module, "config")]


def mixers(model: Any) -> list[nn.Module]:
    return list(filter(is_mixer, decoder(model).modules()))
