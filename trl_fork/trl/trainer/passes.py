"""
Run the rows of an optimizer step in passes of a limited number of distinct tokens.

The micro-batches stay as they are, and so does the trainer's loss on each, which gets its rows from the passes. A row's
gradient depends only on its own outputs, so it is right even while other rows of its micro-batch are still unknown.
"""

import copy
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn

from ..escaping import warn
from ..prefix_sharing.calls import Call, Recorder, Replayer, Rows
from ..prefix_sharing.cutting import cut
from ..prefix_sharing.host import moved
from ..prefix_sharing.media import CannotPack
from ..prefix_sharing.support import sharing_of
from .isolation import swapped
from .utils import use_adapter


@dataclass
class _Round:
    """
    One pass in every process.

    Args:
        rows (`list[int]`):
            This process's rows. With none, it only keeps in step with the others.
        batches (`set[int]`):
            The micro-batches that any process has rows of.
        is_over_budget (`bool`):
            Whether any process has a pass that is.
    """

    rows: list[int]
    batches: set[int]
    is_over_budget: bool


def _agreed_rows(trainer: Any, model: nn.Module, calls: list[Call]) -> Rows | None:
    """The rows of `calls`, unless a process cannot cut its own."""
    sharing, rows, reasons = sharing_of(model), None, []
    assert sharing is not None
    try:
        rows = Rows(calls, sharing.packer)
    except CannotPack as reason:
        reasons.append(str(reason))
    reasons = gather_object(reasons)
    if reasons and not vars(trainer).get("_has_skipped_passes"):
        warn(f"`max_tokens_per_pass` is skipped for a step, and for any like it, because of a batch: {reasons[0]}.")
        trainer._has_skipped_passes = True
    return None if reasons else rows


def _rounds(rows: Rows, units: list[list[int]], budget: int) -> list[_Round]:
    passes = cut(units, rows.keys, budget)
    own = [(number, {rows.rows[row][0].batch for row in item.rows}, item.size) for number, item in enumerate(passes)]
    rounds: dict[int, _Round] = {}
    for number, batches, size in gather_object(own):
        this = rounds.setdefault(number, _Round(passes[number].rows if number < len(passes) else [], set(), False))
        this.batches |= batches
        this.is_over_budget |= size > budget
    return [rounds[number] for number in sorted(rounds)]


def _run(trainer: Any, model: nn.Module, rows: Rows, numbers: list[int]) -> Any:
    """Run some rows, and hand out their outputs. With no rows, run the shortest for nothing."""
    shortest = min(range(len(rows.keys)), key=lambda number: len(rows.keys[number]))
    with trainer.accelerator.autocast():
        outputs = model(**moved(rows.batch(numbers or [shortest]), trainer.args.device))
    rows.fill(numbers, outputs)
    return outputs


@torch.no_grad()
def _score(trainer: Any, model: nn.Module, rows: Rows, numbers: list[int]) -> None:
    for this in _rounds(rows, [[number] for number in numbers], trainer.args.max_tokens_per_pass):
        _run(trainer, model, rows, this.rows)


def in_passes(method: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a trainer's method that scores rows with the model that it is given, for its calls with no gradient."""

    @wraps(method)
    def scoring(trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        is_on = getattr(trainer.args, "max_tokens_per_pass", None) and sharing_of(model) is not None
        if is_on and not torch.is_grad_enabled():
            recorder = Recorder()
            method(trainer, recorder, *args, **kwargs)
            if (rows := _agreed_rows(trainer, model, recorder.calls)) is not None:
                _score(trainer, model, rows, list(range(len(rows.rows))))
                model = Replayer(recorder.calls)
        return method(trainer, model, *args, **kwargs)

    return scoring


class Step:
    """The micro-batches of one optimizer step, and what their losses ask of the policy and the reference."""

    def __init__(self, trainer: Any, model: nn.Module, batches: list[Any], count: Tensor | int | None) -> None:
        self.trainer, self.model, self.batches, self.count = trainer, model, batches, count
        self.policy, self.reference = Recorder(), Recorder()
        for number in range(len(batches)):
            self.policy.batch = self.reference.batch = number
            self._loss(number, self.policy, self.reference, is_logged=False)

    def _loss(self, number: int, policy: Any, reference: Any, is_logged: bool) -> Tensor:
        trainer = self.trainer
        if not is_logged:
            trainer = copy.copy(trainer)
            trainer._metrics = defaultdict(lambda: defaultdict(list))
        with swapped(trainer, ref_model=reference), trainer.compute_loss_context_manager():
            return trainer.compute_loss(policy, self.batches[number], num_items_in_batch=self.count)

    def _replay(self, number: int, is_logged: bool) -> Tensor:
        policy, reference = (
            Replayer(call for call in recorder.calls if call.batch == number)
            for recorder in (self.policy, self.reference)
        )
        return self._loss(number, policy, reference, is_logged)

    def _score_reference(self) -> bool:
        trainer = self.trainer
        adapter: AbstractContextManager[Any] = nullcontext()
        model = trainer.model if trainer.ref_model is None else trainer.ref_model
        if (rows := _agreed_rows(trainer, model, self.reference.calls)) is None:
            return False
        if trainer.ref_model is None:
            peft_model = trainer.accelerator.unwrap_model(model)
            adapter = use_adapter(peft_model, adapter_name="ref" if "ref" in peft_model.peft_config else None)
        with adapter:
            _score(trainer, model, rows, list(range(len(rows.rows))))
        return True

    def _units(self) -> list[list[int]]:
        """The rows that need a gradient, with those together whose loss is one."""
        units, start = [], 0
        for call in self.policy.calls:
            if call.needs_grad:
                own = self.trainer._units(self.batches[call.batch], len(call))
                units += [[start + row for row in unit] for unit in own]
            start += len(call)
        return units

    def _round_loss(self, rows: Rows, this: _Round, finished: set[int], *args: Any, **kwargs: Any) -> Tensor:
        """Has the gradient of this pass's rows, and the value of the micro-batches that the pass finishes."""
        outputs = _run(self.trainer, self.model, rows, this.rows)
        total = 0 * (outputs["log_probs"] if "log_probs" in outputs else outputs["logits"]).float().sum()
        value = total.detach()
        for number in sorted(this.batches | finished):
            loss = self._replay(number, is_logged=number in finished)
            total = total + loss
            value = value + loss.detach() if number in finished else value
        for number in this.rows:
            rows.rows[number][0].detach()
        with torch.no_grad():
            return total.copy_(value)

    def losses(self) -> list[tuple[Callable[..., Tensor], bool]]:
        """Score what needs no gradient. Return a loss for each backward pass, and whether that is over the budget."""
        trainer = self.trainer
        rows = _agreed_rows(trainer, self.model, self.policy.calls)
        if rows is None or (self.reference.calls and not self._score_reference()):
            return [(partial(_plain_loss, trainer, batch), False) for batch in self.batches]
        units = self._units()
        trained = {row for unit in units for row in unit}
        _score(trainer, self.model, rows, [row for row in range(len(rows.rows)) if row not in trained])
        # An optimizer's momentum moves the weights even when all gradients are 0, but not when there are none
        rounds = _rounds(rows, units, trainer.args.max_tokens_per_pass) or [_Round([], set(), False)]
        last_round = dict.fromkeys(range(len(self.batches)), 0)
        for number, this in enumerate(rounds):
            last_round |= dict.fromkeys(this.batches, number)
        result: list[tuple[Callable[..., Tensor], bool]] = []
        for number, this in enumerate(rounds):
            finished = {batch for batch, last in last_round.items() if last == number}
            result.append((partial(self._round_loss, rows, this, finished), this.is_over_budget))
        return result


def _plain_loss(trainer: Any, batch: Any, model: nn.Module, inputs: Any, **kwargs: Any) -> Tensor:
    return trainer.compute_loss(model, batch, **kwargs)
