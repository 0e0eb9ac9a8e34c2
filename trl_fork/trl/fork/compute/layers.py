"""Run a LoRA and an RMS norm in fewer passes over the activations. The results are the same up to rounding."""

import functools
import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..common.isolation import swapped


class _FrozenLora(torch.autograd.Function):
    """A frozen layer and its LoRA as one node, whose backward pass scales and sums inside its products too."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, base: nn.Linear, down: Tensor, up: Tensor, scale: float) -> Tensor:
        down, up = down.to(rows.dtype), up.to(rows.dtype)
        narrow = F.linear(rows, down)
        ctx.save_for_backward(rows, down, up, narrow)
        ctx.weight, ctx.scale = base.weight, scale
        return F.linear(rows, base.weight, base.bias).addmm_(narrow, up.T, alpha=scale)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, down, up, narrow = ctx.saved_tensors
        of_narrow = torch.empty_like(narrow).addmm_(gradient, up, beta=0, alpha=ctx.scale)
        of_up = torch.empty_like(up).addmm_(gradient.T, narrow, beta=0, alpha=ctx.scale)
        of_rows = (gradient @ ctx.weight).addmm_(of_narrow, down) if ctx.needs_input_grad[0] else None
        return of_rows, None, of_narrow.T @ rows, of_up, None


def _is_frozen_in(base: nn.Module, x: Tensor) -> bool:
    """Whether `base` is a plain layer that does not train, and that computes in the precision of `x`."""
    if type(base) is not nn.Linear or "forward" in vars(base):
        return False
    device = x.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
    is_frozen = not base.weight.requires_grad and (base.bias is None or not base.bias.requires_grad)
    return is_frozen and base.weight.dtype == x.dtype == dtype


def _lora_forward(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """PEFT casts the input up to the adapter's float32, autocast casts it back, and scaling and adding are two more passes."""
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    if args or kwargs or len(names) != 1 or layer.disable_adapters or layer.merged:
        return type(layer).forward(layer, x, *args, **kwargs)
    (name,) = names
    down, up = layer.lora_A[name].weight, layer.lora_B[name].weight
    if x.dtype != down.dtype and not torch.is_autocast_enabled(x.device.type):
        return type(layer).forward(layer, x)
    rows = x.reshape(-1, x.size(-1))
    if isinstance(layer.lora_dropout[name], nn.Identity) and _is_frozen_in(layer.base_layer, x):
        return _FrozenLora.apply(rows, layer.base_layer, down, up, layer.scaling[name]).unflatten(0, x.shape[:-1])
    result = layer.base_layer(rows)
    narrow = F.linear(layer.lora_dropout[name](rows), down).to(result.dtype)
    # A quantized layer's output may be a view
    add = Tensor.addmm_ if type(layer.base_layer) is nn.Linear else torch.addmm
    return add(result, narrow, up.to(result.dtype).T, alpha=layer.scaling[name]).unflatten(0, x.shape[:-1])


def _is_plain_lora(module: Any) -> bool:
    is_linear = type(module).__name__ in ("Linear", "Linear4bit", "Linear8bitLt")
    if not (is_linear and type(module).__module__.startswith("peft.tuners.lora.")) or module.lora_variant:
        return False
    matrices = [*module.lora_A.values(), *module.lora_B.values()]
    is_watched = any(part._forward_hooks or part._forward_pre_hooks for part in (module.base_layer, *matrices))
    are_plain = all(part.bias is None and "forward" not in vars(part) for part in matrices)
    return isinstance(module.base_layer, nn.Linear) and are_plain and not is_watched


@functools.cache
def _fused_norm(kind: type[nn.Module], size: int, epsilon: float) -> type[nn.Module]:
    """Return a subclass that uses torch's fused kernel, or `kind` itself if that computes something else."""

    def forward(norm: Any, x: Tensor) -> Tensor:
        if x.dtype != norm.weight.dtype:
            return kind.forward(norm, x)
        with torch.autocast(x.device.type, enabled=False):  # it computes in float32 as it is
            return F.rms_norm(x, (size,), norm.weight, epsilon)

    # Some scale by one plus their weight, work in groups, or have a gate
    x, weight = torch.rand(2, size, generator=torch.Generator().manual_seed(0))
    sample: Any = SimpleNamespace(weight=weight, variance_epsilon=epsilon)
    x = x[None, None] * epsilon**0.5
    with suppress(AttributeError, TypeError):
        is_same = torch.allclose(kind.forward(sample, x), forward(sample, x), rtol=1e-4)
        if is_same and len(inspect.signature(kind.forward).parameters) == 2:
            return type(kind.__name__, (kind,), {"forward": forward, "__module__": __name__})
    return kind


def _is_norm(module: nn.Module) -> bool:
    has_weight = isinstance(getattr(module, "weight", None), Tensor) and hasattr(module, "variance_epsilon")
    return type(module).__name__.endswith("RMSNorm") and has_weight and type(module).__module__ != __name__


@contextmanager
def fast_layers(model: Any, fuses_norms: bool) -> Iterator[None]:
    """The weights must be whole. A `forward` that was set on a module, such as Liger's or a Hub kernel's, goes first."""
    with ExitStack() as stack:
        for module in model.modules():
            if _is_plain_lora(module) and "forward" not in vars(module):
                stack.enter_context(swapped(module, forward=partial(_lora_forward, module)))
            elif fuses_norms and _is_norm(module):
                # Hub kernels reset a norm's own `forward` whenever the model's mode changes
                stack.callback(setattr, module, "__class__", type(module))
                kind: Any = type(module)
                module.__class__ = _fused_norm(kind, module.weight.numel(), module.variance_epsilon)
        yield
