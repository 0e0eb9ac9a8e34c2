"""Send a layer's attention to the chains of a packed row, in the calls that bring them."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from .chains import ARGUMENT
from .kernels import Heads, Options


_NAME = "trl_shared_prefixes"


class UnsupportedAttention(Exception):
    """The model asks for something that attention over a packed row does not do."""


@contextmanager
def refusing(model: nn.Module) -> Iterator[None]:
    try:
        yield
    except UnsupportedAttention as reason:
        raise ValueError(
            f"`prefix_sharing=True` would not be exact for {type(model).__name__}: {reason}. Set "
            "`prefix_sharing=False`, and leave `max_tokens_per_pass` unset."
        ) from reason


@torch.compiler.disable
def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    chains = kwargs.get(ARGUMENT)
    if chains is None or (attention_mask is not None and attention_mask.numel() != 1):
        raise UnsupportedAttention("its attention layers drop their arguments or build their own masks")
    if extra := [name for name in ("position_bias", "indices", "alibi") if kwargs.get(name) is not None]:
        raise UnsupportedAttention(f"its attention uses a position bias or selected keys (`{extra[0]}`)")
    if not getattr(module, "is_causal", True):
        raise UnsupportedAttention("its attention is not causal")
    if module.config._unshared._attn_implementation == "sdpa":
        softcap = None  # the versions of transformers that allow both ignore the cap
    scale = query.size(-1) ** -0.5 if scaling is None else scaling
    if torch.is_autocast_enabled(query.device.type):
        query, key, value = (item.to(torch.get_autocast_dtype(query.device.type)) for item in (query, key, value))

    options = Options(scale, sliding_window, dropout, softcap, s_aux, by_hand=bool(softcap) or s_aux is not None)
    # From (batch, heads, length, size) to (tokens, heads, size), which is how they lie in memory
    q, k, v = (item.transpose(1, 2).flatten(0, 1) for item in (query, key, value))
    return chains.attend(module, Heads(q, k, v, options)).unflatten(0, (len(query), -1)), None


@torch.compiler.disable
def _restore(module: Any, *_: Any) -> None:
    module.config = vars(module.config).get("_unshared", module.config)


@torch.compiler.disable
def _switch(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
    _restore(module)
    if ARGUMENT in kwargs:
        config = copy.copy(module.config)
        vars(config).update(_attn_implementation_internal=_NAME, _unshared=module.config)
        module.config = config


def route_attention(module: nn.Module) -> None:
    """
    Make an attention module use `_attention` in the calls that bring `Chains`, and only in those.

    Switching for each call, rather than around the forward pass, also covers the call that activation checkpointing
    repeats in the backward pass. It leaves the model's config alone, and so generation and saving too.
    """
    AttentionInterface.register(_NAME, _attention)
    if _switch not in module._forward_pre_hooks.values():
        module.register_forward_pre_hook(_switch, with_kwargs=True)
        module.register_forward_hook(_restore, always_call=True)
