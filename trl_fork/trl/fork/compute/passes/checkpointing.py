"""Turn activation checkpointing on or off for one pass."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn
from transformers import PreTrainedModel

from ...common.isolation import swapped


def _outermost_models(module: nn.Module) -> Iterator[PreTrainedModel]:
    if isinstance(module, PreTrainedModel):
        yield module
    else:
        for child in module.children():
            yield from _outermost_models(child)


@contextmanager
def _turned_on(model: PreTrainedModel) -> Iterator[None]:
    if model.is_activation_checkpointing or not model.supports_gradient_checkpointing:
        yield
        return
    model.activation_checkpointing_enable({"use_reentrant": False})
    try:
        yield
    finally:
        model.activation_checkpointing_disable()
        model.disable_input_require_grads()


@contextmanager
def checkpointing(model: nn.Module, is_on: bool | None) -> Iterator[None]:
    """Turn activation checkpointing on or off for a block. `None` leaves the model as it is."""
    with ExitStack() as stack:
        if is_on:
            for inner in _outermost_models(model):
                stack.enter_context(_turned_on(inner))
        elif is_on is not None:
            for module in (module for module in model.modules() if vars(module).get("gradient_checkpointing")):
                stack.enter_context(swapped(module, gradient_checkpointing=False))
        yield
