"""Send a layer's attention or recurrence along the chains of a packed row, in the calls that bring them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from ...common.escaping import warn
from .chains import ARGUMENT, Chains, attend_chains
from .kernels import Heads, Options, copies


_NAME = "trl_shared_prefixes"


class UnsupportedAttention(Exception):
    """The model asks for something that attention over a packed row does not do."""


@contextmanager
def refusing(model: nn.Module, is_optional: bool = False) -> Iterator[None]:
    try:
        yield
    except UnsupportedAttention as reason:
        cause = f"would not be exact for {type(model).__name__}: {reason}"
        if not is_optional:
            raise ValueError(f"`prefix_sharing=True` {cause}. Set `prefix_sharing=False`.") from reason
        warn(f"Passes do not share prefixes, since that {cause}.")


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
    if module.config.unshared._attn_implementation == "sdpa":
        softcap = None  # the versions of transformers that allow both ignore the cap
    scale = query.size(-1) ** -0.5 if scaling is None else scaling
    if torch.is_autocast_enabled(query.device.type):
        query, key, value = (item.to(torch.get_autocast_dtype(query.device.type)) for item in (query, key, value))

    options = Options(scale, sliding_window, dropout, softcap, s_aux, by_hand=bool(softcap) or s_aux is not None)
    # From (batch, heads, length, size) to (tokens, heads, size), which is how they lie in memory
    q, k, v = (item.squeeze(2) if item.size(2) == 1 else item[0].transpose(0, 1) for item in (query, key, value))
    if torch.compiler.is_compiling() and not (options.by_hand or dropout):
        output = attend_chains(q, k, v, chains.handle, scale, sliding_window or 0)
    else:
        output = _eagerly(chains, module, Heads(q, k, v, options))
    return output.unflatten(0, (len(query), -1)), None


@torch.compiler.disable
def _eagerly(chains: Any, module: nn.Module, heads: Heads) -> Tensor:
    return chains.attend(module, heads)


class _RoutedConfig:
    """A module's config, but for the attention function that it names."""

    _attn_implementation = _NAME

    def __init__(self, unshared: Any) -> None:
        self.unshared = unshared

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unshared, name)


def switch_attention(module: Any, is_shared: bool) -> None:
    config = module.config.unshared if isinstance(module.config, _RoutedConfig) else module.config
    module.config = _RoutedConfig(config) if is_shared else config


def _restore(module: Any, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        switch_attention(module, False)


def _switch(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
    if not torch.compiler.is_compiling():  # a graph cannot, so the backbone's own hook has switched it
        switch_attention(module, ARGUMENT in kwargs)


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


def is_mixer(module: nn.Module) -> bool:
    return type(module).__name__.endswith("GatedDeltaNet")


def _as_paths(values: Tensor, chains: Chains) -> Tensor:
    """From `(1, tokens, size)` to `(chains, longest path, size)`. What pads a path comes after it, and so is unseen."""
    return copies(values[0], chains.paths.flatten()).unflatten(0, chains.paths.shape)


def _as_row(values: Tensor, chains: Chains) -> Tensor:
    return values.flatten(0, 1).index_select(0, chains.own.to(values.device))[None]


class _Rescan:
    """
    Gives a mixer each whole path as a row, so that its convolution and its state are right with any kernel.

    Its projections, which are most of its arithmetic, still get each token once.
    """

    chains: Chains | None = None

    def enter_mixer(self, mixer: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        self.chains = kwargs.pop(ARGUMENT, None)
        if self.chains is not None:
            if self.chains.listener is not None:
                self.chains.listener(mixer, None)
            kwargs |= {"hidden_states": _as_paths(kwargs["hidden_states"], self.chains), "attention_mask": None}
        return args, kwargs

    def leave_mixer(self, mixer: nn.Module, args: Any, output: Tensor) -> Tensor:
        return output if self.chains is None else _as_row(output, self.chains)

    def enter_projection(self, projection: nn.Module, args: Any) -> Any:
        return args if self.chains is None else (_as_row(args[0], self.chains),)

    def leave_projection(self, projection: nn.Module, args: Any, output: Tensor) -> Tensor:
        return output if self.chains is None else _as_paths(output, self.chains)


def route_recurrence(mixer: Any) -> None:
    """Make a mixer follow the chains in the calls that bring them, and only in those."""
    if hasattr(mixer, "_rescan"):
        return
    rescan = mixer._rescan = _Rescan()
    mixer.register_forward_pre_hook(rescan.enter_mixer, with_kwargs=True)
    mixer.register_forward_hook(rescan.leave_mixer)
    for name, child in mixer.named_children():
        if name.startswith(("in_proj", "out_proj")):
            child.register_forward_pre_hook(rescan.enter_projection)
            child.register_forward_hook(rescan.leave_projection)
