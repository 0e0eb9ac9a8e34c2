"""
The micro-batches of one optimizer step: each run whole while memory lasts, and otherwise all together in passes.

In passes, the micro-batches stay as they are, and so does the trainer's loss on each, which gets its rows from the passes.
A row's gradient depends only on its own outputs, so it is right even while other rows of its micro-batch are unknown.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Protocol

import torch
from accelerate.utils import gather_object, is_compiled_module, send_to_device
from torch import Tensor, nn

from ...common.escaping import warn
from ..sharing.support import sharing_of
from .calls import CallRows, CannotSplit, OnHost, Recorder, Replayer
from .running import Passes, Round


MicroBatch = Mapping[str, Any]
Policy = Callable[..., object]  # a model, or what records or replays its calls

_NEVER_SAMPLED = -1e4  # a log-probability that keeps a loss's ratios finite


class Objective(Protocol):
    """What a step needs of a trainer."""

    def loss(
        self, batch: MicroBatch, policy: Policy, reference: Policy | None = None, with_metrics: bool = True
    ) -> Tensor:
        """Return the loss of a micro-batch. `reference` stands in for the trainer's own, if it is given."""

    def backward(self, loss: Callable[[], Tensor]) -> Tensor:
        """Compute `loss`, scale it as the step's micro-batches are, run the backward pass, and return it so scaled."""

    def units(self, batch: MicroBatch, size: int) -> list[list[int]]:
        """Return those of a micro-batch's `size` sequences that need a gradient, in groups whose loss is one."""

    def reference(self) -> AbstractContextManager[nn.Module]:
        """Within the context, the model that it yields is the reference."""

    def needs_every_row(self) -> bool:
        """Whether the metrics need the outputs of the rows that have no gradient."""


def _tokens(batch: MicroBatch) -> int:
    return sum(batch[name].numel() for name in ("input_ids", "prompt_ids", "completion_ids") if name in batch)


class Step:
    def __init__(self, passes: Passes, model: nn.Module, objective: Objective) -> None:
        self.passes, self.objective = passes, objective
        self.model: Any = model
        self.accelerator = passes.processes.accelerator
        self.batches: list[MicroBatch] = []
        self.counted = 0  # how many of them `add` has returned the loss of
        self.logged: set[int] = set()  # those that have given their metrics

    def add(self, batch: MicroBatch, is_last: bool) -> Tensor:
        """Take a micro-batch, and return the loss of those that are run now. The last one completes the gradients."""
        self.batches.append(batch)
        if self.passes.budget.training is None:
            this = Round([0], _tokens(batch))
            work = partial(self._run_whole, len(self.batches) - 1, this, is_last)
            if (loss := self.passes.attempt(self.model, work, ends_step=is_last)) is not None:
                self.counted += 1
                return loss
        if is_last:
            return self._finish()
        return torch.zeros((), device=self.accelerator.device)

    def _loss(self, number: int, policy: Policy, reference: Policy | None = None, with_metrics: bool = True) -> Tensor:
        with_metrics = with_metrics and number not in self.logged
        loss = self.objective.loss(self.batches[number], policy, reference, with_metrics)
        self.logged |= {number} if with_metrics else set()
        return loss

    def _run_whole(self, number: int, this: Round, is_last: bool) -> Tensor:
        with self.passes.running(self.model, this, is_last):
            return self.objective.backward(partial(self._loss, number, self.model))

    def _run_unsplit(self, reason: str) -> Tensor:
        if not self.passes.obstacle:
            warn(f"A step's micro-batches run whole, and so will any like them, since one cannot be split: {reason}.")
        self.passes.obstacle = f"a batch cannot be split: {reason}"
        total = torch.zeros((), device=self.accelerator.device)
        for number, batch in enumerate(self.batches):
            batch = {name: value.pixels if isinstance(value, OnHost) else value for name, value in batch.items()}
            self.batches[number] = send_to_device(batch, self.accelerator.device)
            loss = self._run_whole(number, Round(), is_last=number == len(self.batches) - 1)
            total += loss.to(total.device) * (number >= self.counted)
        return total

    def _record(self) -> None:
        """Note the rows that the losses ask of the policy and of the reference. If any process cannot, none does."""
        self.policy, self.reference, own = Recorder(), Recorder(), []
        try:
            for number in range(len(self.batches)):
                self.policy.batch = self.reference.batch = number
                self._loss(number, self.policy, self.reference, with_metrics=False)
            self.rows = CallRows(self.policy.calls + self.reference.calls, self.model)
        except CannotSplit as reason:
            own.append(str(reason))
        reasons = gather_object(own)
        if reasons:
            raise CannotSplit(reasons[0])

    def _units(self) -> list[list[int]]:
        units = []
        for call in (call for call in self.policy.calls if call.needs_grad):
            own = self.objective.units(self.batches[call.batch], len(call))
            units += [[self.rows.starts[call] + row for row in unit] for unit in own]
        return units

    def _score(self, model: nn.Module, numbers: list[int]) -> None:
        with self.accelerator.autocast():
            self.passes.inference.score(self.rows, numbers, model, self.accelerator.device)

    def _score_untrained(self, units: list[list[int]]) -> None:
        """Run the rows that need no gradient."""
        if self.reference.calls:
            with self.objective.reference() as reference:
                self._score(reference, self.rows.numbers(self.reference.calls))
        if self.objective.needs_every_row():
            trained = {row for unit in units for row in unit}
            self._score(self.model, [row for row in self.rows.numbers(self.policy.calls) if row not in trained])
        else:
            self.logged |= set(range(len(self.batches)))
            self.rows.unknown_log_prob = _NEVER_SAMPLED

    def _replay(self, number: int, with_metrics: bool) -> Tensor:
        policy = Replayer(self.rows, (call for call in self.policy.calls if call.batch == number))
        reference = Replayer(self.rows, (call for call in self.reference.calls if call.batch == number))
        return self._loss(number, policy, reference, with_metrics)

    def _forward(self, **inputs: Any) -> Any:
        sharing = sharing_of(self.model)
        with self.accelerator.autocast():
            if sharing is None or not is_compiled_module(self.model):
                return self.model(**inputs)
            if self.passes.compiled is None:
                options = self.accelerator.state.dynamo_plugin.to_kwargs()
                self.passes.compiled = torch.compile(sharing.model.forward, **options)
            with sharing.compiling_layers(self.passes.compiled):
                return self.model._orig_mod(**inputs)

    def _round_loss(self, this: Round) -> Tensor:
        """Has the gradient of this pass's rows, and the value 1."""
        room = self.passes.budget.training or 0
        outputs = self.rows.run(this.rows, self.model, self._forward, self.accelerator.device, room)
        total = 0 * (outputs["log_probs"] if "log_probs" in outputs else outputs["logits"]).float().sum()
        with self.passes.processes.voting_once():
            for number in sorted(this.batches):
                total = total + self._replay(number, with_metrics=False)
        with torch.no_grad():
            return total.fill_(1)

    def _plan(self, units: list[list[int]]) -> list[Round]:
        self.rows.outputs = {name: values.detach() for name, values in self.rows.outputs.items()}  # of a failed pass
        return self.passes.rounds(self.rows.cutter, units, lambda row: self.rows.rows[row][0].batch)

    def _run_rounds(self, rounds: list[Round]) -> Tensor:
        """Return the factor by which a micro-batch's loss is scaled."""
        for this in rounds:
            with self.passes.running(self.model, this, is_last=this is rounds[-1]):
                scale = self.objective.backward(partial(self._round_loss, this))
        return scale

    def _finish(self) -> Tensor:
        try:
            self._record()
        except CannotSplit as reason:
            return self.passes.until_it_fits(self.model, partial(str, reason), self._run_unsplit)
        units = self._units()
        self._score_untrained(units)
        scale = self.passes.until_it_fits(self.model, partial(self._plan, units), self._run_rounds)
        # Metrics are read from the device, so they wait until it has been given all its work
        with torch.no_grad():
            losses = [self._replay(number, with_metrics=True) for number in range(len(self.batches))]
        return (scale * sum(losses[self.counted :])).to(self.accelerator.device)
