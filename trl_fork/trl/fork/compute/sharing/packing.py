"""Turn the padded batch that a backbone gets into a packed row, and its outputs back into the padded shape."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from accelerate.logging import get_logger
from torch import Tensor, nn

from ...common.isolation import swapped
from .attention import refusing, switch_attention
from .chains import ARGUMENT
from .kernels import copies
from .media import CannotPack, media_inputs
from .parts import attention_modules
from .planning import MEDIA, Packer, Plan, Sequence, refuse_unknown
from .trial import autocast_dtype, try_out


logger = get_logger(__name__)

_LEAST_SAVING = 0.02  # of the batch's positions


def _unpacked(values: Tensor, places: Tensor) -> Tensor:
    """From `(tokens, size)` to `(batch, length, size)`. The place -1, which padding has, gets a row of zeros."""
    values = torch.cat([values, values.new_zeros(1, values.size(1))])
    return copies(values, places.flatten() % len(values)).unflatten(0, places.shape)


@dataclass(eq=False)
class PrefixSharing:
    """
    A pair of hooks on a backbone. They act on the calls that have `use_cache=False`, as those of training do.

    Whatever reads the hidden states (an LM head, a reward's or a critic's) gets them in the padded shape.

    Args:
        model ([`~transformers.PreTrainedModel`]):
            The backbone.
        is_rotary, fixed_length:
            See `Packer`.
        is_optional (`bool`):
            Whether a failed trial turns it off with a warning, and is no error.
    """

    model: Any
    is_rotary: bool
    fixed_length: float
    is_optional: bool = False
    is_off = False  # after an optional one has failed its trial
    _is_on_trial = False
    _given: list[Sequence] | None = None
    _room = 0
    _tried: set[torch.dtype | None] = field(default_factory=set)  # the precisions of autocast

    @cached_property
    def packer(self) -> Packer:
        return Packer(self.is_rotary, self.fixed_length, type(self.model), self.model.config)

    @cached_property
    def _attention_modules(self) -> list[nn.Module]:
        return attention_modules(self.model)

    def try_out(self, device: torch.device) -> None:
        """Call this only within the model's forward pass, when an engine has the weights at hand."""
        precision = autocast_dtype(device)
        if precision in self._tried or self.is_off:
            return
        has_passed = False
        with swapped(self, _is_on_trial=True), refusing(self.model, self.is_optional):
            try_out(self.model, self.packer, device)
            has_passed = True
        self._tried.add(precision)
        self.is_off = not has_passed

    def expecting(self, sequences: list[Sequence], room: int) -> AbstractContextManager[None]:
        """Say which rows the next call has, and how many tokens fit. The call then leaves the rows' media out."""
        return swapped(self, _given=sequences, _room=room)

    def _plan(self, inputs: dict[str, Any]) -> Plan | None:
        inputs = {key: value for key, value in inputs.items() if value is not None}
        try:
            refuse_unknown(inputs, MEDIA)
            return self.packer.plan(inputs, self._given)
        except CannotPack as reason:
            logger.warning_once(f"`prefix_sharing` is skipped for a batch, and for any like it, because {reason}.")
            return None

    @torch.compiler.disable
    def before(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
        if kwargs.get("use_cache") is not False or len(args) > 1 or ARGUMENT in kwargs or self._is_on_trial:
            return None
        inputs = kwargs | ({"input_ids": args[0]} if args else {})
        device = next(value.device for value in inputs.values() if isinstance(value, Tensor))
        self.try_out(device)
        plan = None if self.is_off else self._plan(inputs)
        if plan is None or plan.size > (1 - _LEAST_SAVING) * inputs["input_ids"].numel():
            return args, kwargs | media_inputs((pixels for row in self._given or () for pixels in row.media), device)
        self._switch(True)
        return (), plan.arguments(inputs, self._room)

    def _switch(self, is_shared: bool) -> None:
        for module in self._attention_modules:
            switch_attention(module, is_shared)

    @torch.compiler.disable
    def after(self, module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
        self._switch(False)
        if ARGUMENT not in kwargs or output is None:  # which it is after an error
            return output
        places = kwargs[ARGUMENT].places
        output["last_hidden_state"] = _unpacked(output["last_hidden_state"].flatten(0, 1), places)
        if (node := output["last_hidden_state"].grad_fn) is not None:  # a compiled backward pass has only a handle
            node.metadata[ARGUMENT] = kwargs[ARGUMENT]
        vars(output["last_hidden_state"])["packed_places"] = kwargs[ARGUMENT].host_places
        if output.get("router_logits"):  # so a shared token counts once for each row that has it
            layers = (logits.reshape(-1, logits.size(-1)) for logits in output["router_logits"])
            output["router_logits"] = tuple(_unpacked(logits, places).flatten(0, 1) for logits in layers)
        return output

    def compiling_layers(self, compiled: Callable[..., Any]) -> AbstractContextManager[None]:
        """Run the backbone's `compiled` forward. Around the packed row, each new padded shape would add small graphs."""
        eager = self.model.forward

        def forward(*args: Any, **kwargs: Any) -> Any:
            return (eager if self._is_on_trial else compiled)(*args, **kwargs)

        return swapped(self.model, forward=forward)
