"""Turn the padded batch that a backbone gets into a packed row, and its outputs back into the padded shape."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from accelerate.logging import get_logger
from torch import Tensor, nn

from .attention import refusing
from .chains import ARGUMENT
from .layout import Planner
from .media import CannotPack
from .planning import Packer, Plan
from .trial import try_out


logger = get_logger(__name__)

_LEAST_SAVING = 0.02  # of the batch's positions


def _unpacked(values: Tensor, places: Tensor) -> Tensor:
    """From `(tokens, size)` to `(batch, length, size)`. The place -1, which padding has, gets a row of zeros."""
    values = torch.cat([values, values.new_zeros(1, values.size(1))])
    return nn.functional.embedding(places.to(values.device) % len(values), values)


@dataclass(eq=False)
class PrefixSharing:
    """
    A pair of hooks on a backbone. They act on the calls that have `use_cache=False`, as those of training do.

    Whatever reads the hidden states (an LM head, a reward's or a critic's) gets them in the padded shape.

    Args:
        model ([`~transformers.PreTrainedModel`]):
            The backbone.
        planner, is_rotary, fixed_length:
            See `Packer`.
    """

    model: Any
    planner: Planner
    is_rotary: bool
    fixed_length: float
    _is_on_trial = False
    _has_passed = False

    @cached_property
    def packer(self) -> Packer:
        return Packer(self.planner, self.is_rotary, self.fixed_length, type(self.model), self.model.config)

    def try_out(self, device: torch.device) -> None:
        """Call this only within the model's forward pass, when an engine has the weights at hand."""
        if self._has_passed:
            return
        self._is_on_trial = True
        try:
            with refusing(self.model):
                try_out(self.model, self.packer, device)
        finally:
            self._is_on_trial = False
        self._has_passed = True

    def _plan(self, inputs: dict[str, Any]) -> Plan | None:
        inputs = {key: value for key, value in inputs.items() if value is not None}
        try:
            return self.packer.plan(inputs)
        except CannotPack as reason:
            logger.warning_once(f"`prefix_sharing` is skipped for a batch, and for any like it, because {reason}.")
            return None

    @torch.compiler.disable
    def before(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
        if kwargs.get("use_cache") is not False or len(args) > 1 or ARGUMENT in kwargs or self._is_on_trial:
            return None
        inputs = kwargs | ({"input_ids": args[0]} if args else {})
        self.try_out(next(value.device for value in inputs.values() if isinstance(value, Tensor)))
        plan = self._plan(inputs)
        if plan is None or plan.size > (1 - _LEAST_SAVING) * inputs["input_ids"].numel():
            return None
        return (), plan.arguments(inputs)

    @torch.compiler.disable
    def after(self, module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
        if ARGUMENT not in kwargs:
            return output
        places = kwargs[ARGUMENT].places
        output["last_hidden_state"] = _unpacked(output["last_hidden_state"].flatten(0, 1), places)
        if output.get("router_logits"):  # so a shared token counts once for each row that has it
            layers = (logits.reshape(-1, logits.size(-1)) for logits in output["router_logits"])
            output["router_logits"] = tuple(_unpacked(logits, places).flatten(0, 1) for logits in layers)
        return output

    def pack(self, inputs: dict[str, Any], labels: Tensor) -> Callable[[Any], Any] | None:
        """Return a function that scores a batch with a model that shares prefixes, or `None` if it cannot be packed."""
        if self._plan(inputs) is None:
            return None
        return lambda model: model(**inputs, labels=labels, fused_lm_head=True)
