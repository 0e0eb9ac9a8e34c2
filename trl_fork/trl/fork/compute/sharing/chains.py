"""A layout as the layers want it. Its lengths are Python numbers, so that no layer waits for the device."""

import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .kernels import Group, Heads, Options, attend
from .layout import Layout


_CHAINS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
ARGUMENT = "shared_prefixes"  # the keyword under which the layers get it
_MOST_COPIES = 4  # of keys that are gathered at once, for each token that a pass has room for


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


def _blocks(is_two_way: np.ndarray, device: torch.device) -> Tensor | None:
    if not is_two_way.any():
        return None
    goes_on = is_two_way & np.concatenate([[False], is_two_way[:-1]])
    return torch.from_numpy((~goes_on).cumsum()).to(device, non_blocking=True)


def _runs(lengths: list[int], limit: int) -> Iterator[slice]:
    """Cut `lengths` into runs whose sums are at most `limit`."""
    start = total = 0
    for end, length in enumerate(lengths):
        if total + length > limit:
            yield slice(start, end)
            start, total = end, 0
        total += length
    yield slice(start, len(lengths))


class Chains:
    """
    It is no dataclass, because FSDP2 rebuilds those that it finds among a layer's arguments.

    Args:
        places (`np.ndarray` of shape `(batch, length)`):
            The place in the packed row of each token whose hidden state is wanted, and -1 for padding.
        is_two_way (`np.ndarray`, *optional*):
            For each token of the packed row, whether it is of an image whose tokens all see each other.

    Attributes:
        paths (`Tensor` of shape `(chains, longest path)`):
            The places of the tokens of each path, padded on the right.
        own (`Tensor` of shape `(tokens,)`):
            Where each token of the packed row is in the flattened `paths`.
        listener (`Callable`, *optional*):
            Is told of each layer that follows the chains, and of its heads if it has any.
    """

    listener: Callable[[nn.Module, Any], None] | None = None

    def __init__(
        self, layout: Layout, places: np.ndarray, is_two_way: np.ndarray | None, device: torch.device, room: int
    ) -> None:
        paths = [torch.from_numpy(layout.paths[row]) for row in layout.order]
        starts = [layout.shared[row] for row in layout.order]
        key_lengths = [len(path) for path in paths]
        query_lengths = [length - start for length, start in zip(key_lengths, starts, strict=True)]
        blocks = [None if is_two_way is None else _blocks(is_two_way[path.numpy()], device) for path in paths]
        self.groups = [
            Group(query_lengths[run], paths[run], blocks[run], device)
            for run in _runs(key_lengths, _MOST_COPIES * max(sum(query_lengths), room))
        ]
        columns = torch.arange(max(key_lengths))
        is_own = (columns >= torch.tensor(starts)[:, None]) & (columns < torch.tensor(key_lengths)[:, None])
        self.handle = handle_of(self)
        self.places = torch.from_numpy(places).to(device, non_blocking=True)
        self.host_places = places
        self.paths = nn.utils.rnn.pad_sequence(paths, batch_first=True).to(device, non_blocking=True)
        self.own = is_own.flatten().nonzero()[:, 0].to(device, non_blocking=True)

    def attend(self, module: nn.Module, heads: Heads) -> Tensor:
        if self.listener is not None:
            self.listener(module, heads)
        outputs: list[Tensor] = []
        queries = heads.query.split([sum(group.query_lengths) for group in self.groups])
        for group, query in zip(self.groups, queries, strict=True):
            run = partial(attend, group, heads.options)
            # Only the first group's copies of the keys are kept. The backward pass gathers the others' again.
            if outputs and query.requires_grad | heads.key.requires_grad | heads.value.requires_grad:
                run = partial(checkpoint, run, use_reentrant=False, preserve_rng_state=heads.options.dropout > 0)
            outputs.append(run(query, heads.key, heads.value))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)
