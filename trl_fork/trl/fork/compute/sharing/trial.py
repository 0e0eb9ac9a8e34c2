"""
Try a model out on a packed row, when it is first called, and so on the device and in the precision in which it trains.

A difference counts if it is well above the noise of that precision, which is measured in the same trial.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ...common.isolation import all_swapped, restored_modes
from .attention import UnsupportedAttention
from .chains import ARGUMENT
from .kernels import Group, Heads, Options, attend
from .parts import attention_modules, decoder, mixers
from .planning import Packer


_WINDOW, SHARED = 4, 5  # tokens
_NOISES = 4  # how many times the noise a difference may be
_ALWAYS_ALLOWED = 0.005  # TF32 rounds products, whatever the type of the tensors


def _check_windows(model: Any, calls: dict[nn.Module, Heads]) -> None:
    config, modules = model.config.get_text_config(), attention_modules(model)
    if not calls.keys() >= set(mixers(model)):
        raise UnsupportedAttention("its recurrent layers get no arguments in this version of transformers")
    if len(calls) < max(len(modules), config.num_hidden_layers):
        raise UnsupportedAttention("its attention ignores the registered attention function")
    window = getattr(config, "sliding_window", None) if getattr(config, "use_sliding_window", True) else None
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"] * len(modules)
    layer_types = [layer_type for layer_type in layer_types if layer_type != "linear_attention"]
    for module, layer_type in zip(modules, layer_types, strict=False):
        if (calls[module].options.window or None) != ((window or None) if layer_type == "sliding_attention" else None):
            raise UnsupportedAttention("it applies its sliding window through a mask alone")


def _check(what: str, difference: Tensor, noise: Tensor) -> None:
    if not difference <= max(_NOISES * float(noise), _ALWAYS_ALLOWED):
        raise UnsupportedAttention(f"{what} differ by {difference:.1%} when packed, where rounding gives {noise:.1%}")


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def _rounded_otherwise(module: nn.Module, args: Any, embeddings: Tensor) -> Tensor:
    """Move each number by the last digit that the model computes with."""
    dtype = autocast_dtype(embeddings.device) or embeddings.dtype
    signs = torch.randn(embeddings.shape, generator=torch.Generator().manual_seed(0)).sign()
    return embeddings * (1 + torch.finfo(dtype).eps * signs.to(embeddings))


def _typical_difference(actual: Tensor, expected: Tensor) -> Tensor:
    """In the worse of the two answers. It is a median, since rounding may send a token to another expert."""
    differences = (actual.float() - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-6)
    return differences.median(dim=1).values.max()


def compare_on_pair(model: Any, device: torch.device, run: Callable[[dict[str, Any]], Tensor]) -> None:
    """Raise unless `run` gives the model's own hidden states for the answers of a pair that shares `SHARED` tokens."""
    ids = (torch.arange(24, device=device).view(2, 12) * 7 + 5) % min(model.config.get_text_config().vocab_size, 97)
    ids[1, :SHARED] = ids[0, :SHARED]
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
    owners = [model.config.get_text_config(), *decoder(model).modules()]
    windowed = [owner for owner in owners if getattr(owner, "sliding_window", None)]  # the pair is to be longer
    with torch.no_grad(), restored_modes(model), all_swapped(windowed, sliding_window=_WINDOW):
        for module in model.modules():  # in eval mode, bitsandbytes may repack its weights for good, with no gradient
            module.training = type(module).__module__.startswith("bitsandbytes")
        expected = model(**inputs).last_hidden_state[:, SHARED:].float()
        with model.get_input_embeddings().register_forward_hook(_rounded_otherwise):
            noisy = model(**inputs).last_hidden_state[:, SHARED:]
        try:
            actual = run(inputs)
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise UnsupportedAttention(f"its attention fails on a packed row ({error})") from error
    _check("a trial pair's hidden states", _typical_difference(actual, expected), _typical_difference(noisy, expected))


def _output_and_gradients(group: Group, options: Options, tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    *inputs, direction = (tensor.to(dtype, copy=True).requires_grad_() for tensor in tensors)
    output = attend(group, options, *inputs)
    return [output.detach().float(), *(item.float() for item in torch.autograd.grad(output, inputs, direction))]


def _try_kernel(heads: Heads) -> None:
    """
    Compare a layer's kernel, forward and backward, with plain products in float32, on chains that span its tiles.

    No weight takes part, so an engine that shards them sees no backward pass.
    """
    device, dtype = heads.query.device, heads.query.dtype
    paths = [torch.arange(300), torch.cat([torch.arange(200), torch.arange(300, 340)])]
    group = Group([300, 40], paths, [None, None], device)
    shapes = [item.shape[1:] for item in (heads.query, heads.key, heads.value)]
    shapes.append(torch.Size([heads.query.size(1), heads.value.size(2)]))
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randn(340, *shape, generator=generator).to(device, dtype) for shape in shapes]
    options = Options(heads.query.size(2) ** -0.5, window=150 if heads.options.window else None)
    with torch.autocast(device.type, enabled=False):
        actual = _output_and_gradients(group, options, tensors, dtype)
        noisy = _output_and_gradients(group, replace(options, by_hand=True), tensors, dtype)
        exact = _output_and_gradients(group, replace(options, by_hand=True), tensors, torch.float32)
    names = ["its attention's outputs", *["its attention's gradients"] * 3]
    for name, ours, rounded, right in zip(names, actual, noisy, exact, strict=True):
        _check(name, (ours - right).norm() / right.norm(), (rounded - right).norm() / right.norm())


def try_out(model: Any, packer: Packer, device: torch.device) -> None:
    """Raise `UnsupportedAttention` unless a hooked backbone gives the same on a packed row as on a padded batch."""
    calls: dict[nn.Module, Heads] = {}

    def run_packed(inputs: dict[str, Any]) -> Tensor:
        packed = packer.plan(inputs).arguments(inputs)
        packed[ARGUMENT].listener = calls.__setitem__
        hidden_states = model(**packed).last_hidden_state
        _check_windows(model, calls)
        return hidden_states[:, SHARED:]

    compare_on_pair(model, device, run_packed)
    with_kernel = [heads for heads in calls.values() if heads is not None and not heads.options.by_hand]
    kinds = {(item.query.shape, item.key.shape, item.query.device, item.options.window): item for item in with_kernel}
    with torch.inference_mode(False), torch.enable_grad():
        for heads in kinds.values():
            _try_kernel(heads)
