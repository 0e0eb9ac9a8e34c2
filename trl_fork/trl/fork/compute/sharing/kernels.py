"""Attention in which each chain sees its own path and nothing else, with the best kernel that there is."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel


# cuDNN builds a graph for each shape, and every batch has new ones
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Options:
    """What a layer asks of its attention. `by_hand` means plain matrix products: no kernel caps scores or has sinks."""

    scale: float
    window: int | None = None
    dropout: float = 0.0
    softcap: float | None = None
    sinks: Tensor | None = None
    by_hand: bool = False

    def weights(self, products: Tensor, bias: Tensor) -> Tensor:
        """From the products of queries and keys, `(batch, heads, queries, keys)`, to the weights of the values."""
        scores = products * self.scale
        if self.softcap:
            scores = self.softcap * torch.tanh(scores / self.softcap)
        scores = scores + bias
        if self.sinks is not None:
            scores = torch.cat([scores, self.sinks.view(1, -1, 1, 1).expand(*scores.shape[:-1], 1)], dim=-1)
        return F.dropout(scores.softmax(-1)[..., : products.size(-1)], self.dropout)


def exact_products(query: Tensor, key: Tensor) -> Tensor:
    """Multiply in float32, as SDPA does. With large biases, half precision rounds away what tells the keys apart."""
    with torch.autocast(query.device.type, enabled=False):
        return query.float() @ key.float().mT


class _Copies(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, index: Tensor) -> Tensor:
        ctx.index, ctx.shape = index, values.shape
        return values.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        terms = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
        return terms.new_zeros(ctx.shape).index_add_(0, ctx.index, terms).to(gradient.dtype), None


def copies(values: Tensor, index: Tensor) -> Tensor:
    """`values[index]`, but the gradients of a row's copies are summed in float32. There may be hundreds of them."""
    return _Copies.apply(values, index.to(values.device))


@dataclass
class Heads:
    """One call of a layer's attention. The tensors have the shape `(tokens, heads, size)`."""

    query: Tensor
    key: Tensor
    value: Tensor
    options: Options


def _offsets(lengths: list[int], device: torch.device) -> Tensor:
    return torch.tensor([0, *lengths]).cumsum(0).int().to(device, non_blocking=True)


class Group:
    """
    Chains that follow each other in the packed row, and whose keys are gathered together.

    Args:
        query_lengths (`list[int]`):
            The length of each chain.
        paths (`list[Tensor]`):
            The places of the tokens of each chain's path.
        blocks (`list[Tensor | None]`):
            For each path with images whose tokens all see each other: a number for each token, equal within an image.
    """

    def __init__(
        self, query_lengths: list[int], paths: list[Tensor], blocks: list[Tensor | None], device: torch.device
    ) -> None:
        self.query_lengths, self.blocks = query_lengths, blocks
        self.key_lengths = [len(path) for path in paths]
        self.offsets = _offsets(query_lengths, device), _offsets(self.key_lengths, device)
        self.key_index = torch.cat(paths).to(device, non_blocking=True)
        self._biases: dict[Any, Tensor] = {}

    def bias(self, query: Tensor, keys: int, window: int | None, blocks: Tensor | None) -> Tensor:
        """The additive mask of one chain against its path. All layers share it."""
        queries = query.size(2)
        name = (queries, keys, window, id(blocks), query.device, query.dtype)
        if name not in self._biases:
            visible = query.new_ones((queries, keys), dtype=torch.bool).tril(keys - queries)
            if blocks is not None:
                visible |= (blocks[keys - queries :, None] == blocks).to(query.device)
            visible = visible.triu(keys - queries - window + 1) if window else visible
            self._biases[name] = query.new_zeros((queries, keys)).masked_fill(~visible, -torch.inf)
        return self._biases[name]


def _has_varlen_kernel(query: Tensor, value: Tensor, dropout: float) -> bool:
    size = query.size(-1)
    if size != value.size(-1) or size % 8 or torch.version.hip is not None:
        return False
    # torch knows which cards, precisions and sizes its FlashAttention takes
    one = (query if query.requires_grad else value)[None].transpose(1, 2)
    parameters = torch.backends.cuda.SDPAParams(one, one, one, None, dropout, False, False)
    return torch.backends.cuda.can_use_flash_attention(parameters)


def _attend_to_all(group: Group, options: Options, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """FlashAttention aligns a causal mask with the last key, which is just what a chain needs."""
    query_offsets, key_offsets = (offsets.to(query.device) for offsets in group.offsets)
    lengths = query_offsets, key_offsets, max(group.query_lengths), max(group.key_lengths)
    window, scale = options.window, options.scale
    # This is the operator under `varlen_attn`, which cannot drop weights out, and lacks grouped queries in torch 2.11
    more = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    flash = torch.ops.aten._flash_attention_forward
    return flash(query, key, value, *lengths, options.dropout, True, False, scale=scale, **more)[0]


def _attend_to_path(
    group: Group, options: Options, blocks: Tensor | None, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    """One chain, of shape `(1, heads, queries, size)`, against its path, of which it is the end."""
    queries, keys = query.size(2), key.size(2)
    window = options.window if options.window and options.window < keys else None
    if options.by_hand or query.device.type != "cpu":
        key, value = (item.repeat_interleave(query.size(1) // key.size(1), dim=1) for item in (key, value))
    if options.by_hand:
        weights = options.weights(exact_products(query, key), group.bias(query, keys, window, blocks))
        return weights.to(value.dtype) @ value
    more: dict[str, Any] = {"scale": options.scale, "dropout_p": options.dropout}
    more["enable_gqa"] = key.size(1) != query.size(1)
    if window is None and blocks is None and 2 * queries > keys:
        # The causal kernel skips half of its square, so it is worth filling the square up
        query = F.pad(query, (0, 0, keys - queries, 0)) if keys > queries else query
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, **more)[:, :, keys - queries :]
    return F.scaled_dot_product_attention(query, key, value, group.bias(query, keys, window, blocks), **more)


def attend(group: Group, options: Options, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The queries of a group against the keys and values of the whole packed row."""
    key, value = copies(key, group.key_index), copies(value, group.key_index)
    is_plain = not options.by_hand and all(blocks is None for blocks in group.blocks)
    if is_plain and _has_varlen_kernel(query, value, options.dropout):
        return _attend_to_all(group, options, query, key, value)
    outputs = []
    splits = query.split(group.query_lengths), key.split(group.key_lengths), value.split(group.key_lengths)
    with sdpa_kernel(BACKENDS):
        for blocks, *parts in zip(group.blocks, *splits, strict=True):
            output = _attend_to_path(group, options, blocks, *(part[None].transpose(1, 2) for part in parts))
            outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)
