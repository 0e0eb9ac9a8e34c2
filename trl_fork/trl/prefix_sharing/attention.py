"""Attention over a packed row, in which each chain sees its own path and nothing else."""

import copy
import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from transformers import AttentionInterface

from .chains import ARGUMENT, Chains


try:
    from torch.nn.attention.varlen import varlen_attn

    _HAS_VARLEN_ATTN = "enable_gqa" in inspect.signature(varlen_attn).parameters
except ImportError:
    _HAS_VARLEN_ATTN = False

_NAME = "trl_shared_prefixes"
# cuDNN builds a graph for each shape, and every batch has new ones
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class UnsupportedAttention(Exception):
    """The model asks for something that attention over a packed row does not do."""


def _has_varlen_kernel(query: Tensor, value: Tensor) -> bool:
    size = query.size(-1)
    if not query.is_cuda or query.dtype == torch.float32 or size != value.size(-1) or size % 8 or size > 256:
        return False
    major, minor = torch.cuda.get_device_capability(query.device)
    # Consumer GPUs lack the shared memory for the backward pass of the largest heads
    is_capable = major >= 8 and (size <= 192 or (major, minor) in ((8, 0), (9, 0)))
    return is_capable and torch.version.hip is None and torch.backends.cuda.is_flash_attention_available()


def _attend_to_all(
    chains: Chains, query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float, dropout: float
) -> Tensor:
    """FlashAttention aligns a causal mask with the last key, which is just what a chain needs."""
    offsets = chains.query_offsets.to(query.device), chains.key_offsets.to(query.device)
    lengths = *offsets, max(chains.query_lengths), max(chains.key_lengths)
    if _HAS_VARLEN_ATTN and not dropout:
        sides = window - 1 if window else -1, 0
        return varlen_attn(query, key, value, *lengths, scale=scale, window_size=sides, enable_gqa=True)  # type: ignore[return-value]
    # The operator under it, which older torch has too, and which can drop weights out
    options = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    flash = torch.ops.aten._flash_attention_forward
    return flash(query, key, value, *lengths, dropout, True, False, scale=scale, **options)[0]


def _attend_to_path(
    chains: Chains,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    blocks: Tensor | None,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    **options: Any,
) -> Tensor:
    """One chain, of shape `(1, heads, queries, size)`, against its path, of which it is the end."""
    queries, keys = query.size(2), key.size(2)
    window = window if window and window < keys else None
    is_manual = bool(softcap) or sinks is not None  # no SDPA kernel caps scores, or has sinks
    if is_manual or query.device.type != "cpu":
        key, value = (item.repeat_interleave(query.size(1) // key.size(1), dim=1) for item in (key, value))
    if is_manual:
        scores = query @ key.mT * options["scale"]
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        scores = scores + chains.bias(query, keys, window, blocks)
        if sinks is not None:
            scores = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(1, -1, queries, 1)], dim=-1)
        weights = scores.softmax(-1, dtype=torch.float32)[..., :keys].to(value.dtype)
        return F.dropout(weights, options["dropout_p"]) @ value
    options["enable_gqa"] = key.size(1) != query.size(1)
    is_causal = window is None and blocks is None
    if is_causal and 2 * queries > keys:
        # The causal kernel skips half of its square, so it is worth filling the square up
        query = F.pad(query, (0, 0, keys - queries, 0)) if keys > queries else query
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, **options)[:, :, keys - queries :]
    if query.is_cuda and is_causal:
        mask: Tensor = causal_lower_right(queries, keys)
    else:
        mask = chains.bias(query, keys, window, blocks)
    return F.scaled_dot_product_attention(query, key, value, attn_mask=mask, **options)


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
    chains.windows[module] = sliding_window
    if module.config._unshared._attn_implementation == "sdpa":
        softcap = None  # the versions of transformers that allow both ignore the cap
    scale = query.size(-1) ** -0.5 if scaling is None else scaling
    if torch.is_autocast_enabled(query.device.type):
        query, key, value = (item.to(torch.get_autocast_dtype(query.device.type)) for item in (query, key, value))

    # From (1, heads, tokens, size) to (tokens, heads, size), which is how they lie in memory
    index = chains.key_index.to(query.device)
    query, key, value = (item.squeeze(0).transpose(0, 1) for item in (query, key, value))
    key, value = key.index_select(0, index), value.index_select(0, index)
    is_plain = not softcap and s_aux is None and all(blocks is None for blocks in chains.blocks)
    if is_plain and _has_varlen_kernel(query, value):
        return _attend_to_all(chains, query, key, value, sliding_window, scale, dropout)[None], None

    outputs = []
    splits = query.split(chains.query_lengths), key.split(chains.key_lengths), value.split(chains.key_lengths)
    with sdpa_kernel(_BACKENDS):
        for blocks, parts in zip(chains.blocks, zip(*splits, strict=True), strict=True):
            q, k, v = (part[None].transpose(1, 2) for part in parts)
            output = _attend_to_path(
                chains, q, k, v, blocks, sliding_window, softcap, s_aux, scale=scale, dropout_p=dropout
            )
            outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1), None


def _restore(module: Any, *_: Any) -> None:
    module.config = vars(module.config).get("_unshared", module.config)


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
