"""Add an adapter to its base's weights. The sums are in float32, but only one layer is held so at a time."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers import PreTrainedModel


if TYPE_CHECKING:
    from peft import PeftModel


_TOLERANCE = 1e-3  # of the largest value


class _ToFloat32(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


@contextmanager
def _computing_in_float32(model: nn.Module) -> Iterator[None]:
    """Convert each half-precision weight whenever it is read, and keep no copy."""
    with ExitStack() as stack:
        for module in list(model.modules()):
            for name, weight in list(module.named_parameters(recurse=False)):
                if weight.dtype in (torch.bfloat16, torch.float16):
                    parametrize.register_parametrization(module, name, _ToFloat32(), unsafe=True)
                    stack.callback(parametrize.remove_parametrizations, module, name, leave_parametrized=False)
        yield


@torch.no_grad()
def probe_logits(model: PreTrainedModel) -> Tensor:
    """Return the logits, computed in float32, for a short probe that includes the last token id."""
    size = model.config.get_text_config().vocab_size
    ids = torch.linspace(0, size - 1, 12).long()[None]
    with _computing_in_float32(model):
        return model.eval()(input_ids=ids.to(model.device)).logits.float()


def refuse_different(actual: Tensor, expected: Tensor, what: str) -> None:
    difference = (actual - expected).abs().max()
    if not difference <= _TOLERANCE * max(float(expected.abs().max()), 1):
        raise ValueError(
            f"{what} gives other logits than the adapter (by {difference:.3g}), so nothing was written. Serve the "
            "adapter itself, with PEFT."
        )


def _round(module: nn.Module, dtype: torch.dtype) -> None:
    """Buffers, such as rotary frequencies, keep their precision."""
    for weight in module.parameters():
        weight.data = weight.data.to(dtype)


@dataclass
class Rounding:
    """
    Rounds up or down at random, by nearness. Most of a LoRA's update is below half of bf16's spacing, so rounding to the
    nearest value would put the base's back.
    """

    dtype: torch.dtype
    kept: float = 0.0  # the rounded update's product with the exact one
    whole: float = 0.0  # the exact one's with itself
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    @property
    def share(self) -> float:
        return self.kept / self.whole if self.whole else 1.0

    def __call__(self, exact: Tensor, before: Tensor) -> Tensor:
        near = exact.to(self.dtype)
        if self.dtype == exact.dtype:
            return near
        error = exact - near
        far = near.nextafter(torch.full_like(near, torch.inf).copysign(error.to(self.dtype)))
        goes_far = torch.rand(exact.shape, generator=self.generator) < error / (far.float() - near)
        result, update = far.where(goes_far, near), exact - before
        self.kept += float(((result.float() - before) * update).sum())
        self.whole += float(update.square().sum())
        return result


@torch.no_grad()
def _merge_layer(name: str, layer: Any, rounding: Rounding) -> None:
    """A linear layer is compared before and after, ahead of the rounding that would hide a small error."""
    base = layer.get_base_layer()
    originals = [weight.detach().clone() for weight in base.parameters()]
    _round(layer, torch.float32)
    if isinstance(base, nn.Linear):
        inputs = torch.randn(1, 4, base.in_features, generator=torch.Generator())
        before = layer(inputs)
        layer.merge(safe_merge=True)
        refuse_different(base(inputs), before, f"With `{name}` merged, the model")
    else:
        layer.merge(safe_merge=True)
    for weight, original in zip(base.parameters(), originals, strict=False):
        weight.data = rounding(weight.data, original)


def merged(model: "PeftModel", rounding: Rounding) -> PreTrainedModel:
    """Return the base of a `PeftModel`, with the adapter in its weights. `model` is used up."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    base: PreTrainedModel = model.eval().get_base_model()
    config, head = base.config.get_text_config(), base.get_output_embeddings()
    is_tied = head is not None and getattr(
        config, "tie_word_embeddings", getattr(base.config, "tie_word_embeddings", False)
    )
    # An adapter may change a tied embedding and not the head, or the two in different ways
    for layer in head.modules() if is_tied else ():
        if type(layer) is nn.Linear:
            layer.weight = nn.Parameter(layer.weight.detach().clone())
    for name, layer in list(base.named_modules()):
        if isinstance(layer, BaseTunerLayer) and not name.endswith("token_adapter"):  # unloading merges those rows
            _merge_layer(name, layer, rounding)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All adapters are already merged|Input and output embeddings are no longer")
        result = model.merge_and_unload(safe_merge=True)
    _round(result, rounding.dtype)
    if is_tied:
        head, embedding = result.get_output_embeddings(), result.get_input_embeddings()
        result.config.tie_word_embeddings = config.tie_word_embeddings = head.weight.equal(embedding.weight)
        head.weight = embedding.weight if config.tie_word_embeddings else head.weight
    return result
