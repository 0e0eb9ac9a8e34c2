"""Set a model up for one pass. Its parts are found once, since a walk over a large model takes as long as a layer."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from ...common.isolation import swapped


@contextmanager
def _all_swapped(modules: Iterable[nn.Module], **values: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(swapped(module, **values))
        yield


class Switches:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.modules = list(model.modules())
        is_supported = any(getattr(type(module), "supports_gradient_checkpointing", False) for module in self.modules)
        self.layers = [module for module in self.modules if is_supported and hasattr(module, "gradient_checkpointing")]
        self.adapters = [module for module in self.modules if hasattr(module, "_disable_adapters")]

    def train(self) -> None:
        if not all(module.training for module in self.modules):
            self.model.train()

    def checkpointing(self, is_on: bool | None) -> AbstractContextManager[None]:
        """Turn activation checkpointing on or off in every layer. `None` leaves the model as it is."""
        if is_on is None:
            return nullcontext()
        own = (layer._gradient_checkpointing_func for layer in self.layers if layer.gradient_checkpointing)
        function = next(own, partial(checkpoint, use_reentrant=False))
        return _all_swapped(self.layers, gradient_checkpointing=is_on, _gradient_checkpointing_func=function)

    def using_lora(self, name: str | None) -> AbstractContextManager[None]:
        """Use another LoRA, or none, without gradients."""
        if name is None:
            return _all_swapped(self.adapters, _disable_adapters=True)
        return _all_swapped(self.adapters, _active_adapter=[name])
