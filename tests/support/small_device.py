"""Stand in for a device with little memory."""

from contextlib import contextmanager

import torch
from torch.nn.modules.module import register_module_forward_hook


class _FailsBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return values.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise torch.OutOfMemoryError("CUDA out of memory.")


@contextmanager
def small_device(positions, where="forward", after=0):
    """
    Make any model's MLP run out of memory above some positions, and yield a list that gets the size of each failure.

    `where` is "forward", "backward" (when the later layers have their gradients), "gradients" (the forward passes that
    have them) or "inference" (the others). The first `after` calls that would fail are spared.
    """
    failures, spared = [], iter(range(after))

    def hook(module, args, output):
        if not type(module).__name__.endswith("MLP") or args[0].shape[:-1].numel() <= positions:
            return None
        applies = where == "forward" or torch.is_grad_enabled() != (where == "inference")
        if not applies or next(spared, None) is not None:
            return None
        failures.append(args[0].shape[:-1].numel())
        if where == "backward":
            return _FailsBackward.apply(output)
        raise torch.OutOfMemoryError("CUDA out of memory.")

    with register_module_forward_hook(hook):
        yield failures
