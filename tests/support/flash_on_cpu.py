"""CPU kernels for FlashAttention's operators, so that torch's own `varlen_attn` runs, forward and backward."""

from contextlib import contextmanager
from itertools import pairwise
from unittest import mock

import torch


def _attend(query, key, value, query_offsets, key_offsets, scale, left, from_the_end):
    """By its documented rules: a causal mask ends at the last key, a window counts back, and heads are grouped."""
    outputs = []
    for (a, b), (c, d) in zip(pairwise(query_offsets.tolist()), pairwise(key_offsets.tolist()), strict=True):
        k, v = (item[c:d].float().repeat_interleave(query.size(1) // key.size(1), dim=1) for item in (key, value))
        distance = torch.arange(b - a)[:, None] + (d - c - b + a if from_the_end else 0) - torch.arange(d - c)
        hidden = (distance < 0) | (distance > (left if left is not None and left >= 0 else d))
        scores = torch.einsum("qhs,khs->hqk", query[a:b].float(), k) * scale
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        outputs.append((weights, k, v))
    return outputs


@contextmanager
def flash_on_cpu(from_the_end=True, gradient_factor=1.0):
    """Yields a list that gets the number of keys of each forward call. The arguments can make the kernels wrong."""
    calls = []

    def forward(q, k, v, q_offsets, k_offsets, max_q, max_k, dropout, is_causal, debug, **options):
        assert is_causal or options["window_size_right"] == 0
        assert q_offsets.dtype == torch.int32 and q.dtype == k.dtype == v.dtype
        assert (max_q, max_k) == (q_offsets.diff().max(), k_offsets.diff().max())
        calls.append(len(k))
        with torch.autocast("cpu", enabled=False):
            parts = _attend(
                q, k, v, q_offsets, k_offsets, options["scale"], options.get("window_size_left"), from_the_end
            )
            output = torch.cat([torch.einsum("hqk,khs->qhs", weights, values) for weights, _, values in parts])
        unused = (torch.zeros(2) for _ in range(3))
        return output.to(q.dtype), torch.zeros(q.size(1), len(q)), *unused

    def backward(grad, q, k, v, out, lse, q_offsets, k_offsets, *_, scale, window_size_left=None, **options):
        grads, lengths = ([], [], []), q_offsets.diff().tolist()
        with torch.autocast("cpu", enabled=False):
            parts = _attend(q, k, v, q_offsets, k_offsets, scale, window_size_left, from_the_end)
            for (weights, keys, values), g, query in zip(
                parts, grad.float().split(lengths), q.float().split(lengths), strict=True
            ):
                of_weights = torch.einsum("qhs,khs->hqk", g, values)
                of_scores = scale * weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True))
                grads[0].append(torch.einsum("hqk,khs->qhs", of_scores, keys))
                grads[1].append(torch.einsum("hqk,qhs->khs", of_scores, query) * gradient_factor)
                grads[2].append(torch.einsum("hqk,qhs->khs", weights, g))
        of_q, of_k, of_v = map(torch.cat, grads)
        return of_q.to(q.dtype), *(item.unflatten(1, (k.size(1), -1)).sum(2).to(q.dtype) for item in (of_k, of_v))

    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch("torch.backends.cuda.can_use_flash_attention", lambda parameters: True),
    ):
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield calls
