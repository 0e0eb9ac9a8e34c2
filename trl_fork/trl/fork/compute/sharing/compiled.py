"""
Attention over a packed row as one operator, so that `torch.compile` makes one graph of the layers around it.

The layout differs in each batch, so the operator is given only a handle to it. Its backward pass repeats the attention.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from .kernels import Heads, Options, attend


_CHAINS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def handle_of(chains: object) -> Tensor:
    _CHAINS[id(chains)] = chains
    return torch.tensor(id(chains))


@torch.library.custom_op("trl::attend_chains", mutates_args=())
def attend_chains(query: Tensor, key: Tensor, value: Tensor, handle: Tensor, scale: float, window: int) -> Tensor:
    heads = Heads(query, key, value, Options(scale, window or None))
    return _CHAINS[int(handle)].attend(None, heads).contiguous()


@torch.library.custom_op("trl::attend_chains_backward", mutates_args=())
def _gradients(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, handle: Tensor, scale: float, window: int
) -> list[Tensor]:
    inputs, start = [item.detach().requires_grad_() for item in (query, key, value)], 0
    # torch runs an operator with autograd turned off
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False), torch.enable_grad():
        for group in _CHAINS[int(handle)].groups:
            own = slice(start, start := start + sum(group.query_lengths))
            attend(group, Options(scale, window or None), inputs[0][own], *inputs[1:]).backward(gradient[own])
    return [item.grad.contiguous() for item in inputs if item.grad is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[4:]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradients(gradient, *ctx.saved_tensors, *ctx.options), None, None, None


attend_chains.register_fake(lambda query, key, value, *_: query.new_empty(*query.shape[:2], value.size(2)))
attend_chains.register_autograd(_backward, setup_context=_save)
_gradients.register_fake(lambda gradient, *inputs: [item.new_empty(item.shape) for item in inputs[:3]])
