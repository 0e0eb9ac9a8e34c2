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
from accelerate.utils import is_compiled_module, send_to_device
from torch import Tensor, nn

from ...common.escaping import warn
from ..sharing.host import moved
from ..sharing.parts import plain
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
            return self.passes.until_it_fits(self.model, self._run_in_passes)
        return torch.zeros((), device=self.accelerator.device)

    def _loss(self, number: int, policy: Policy, reference: Policy | None = None, is_complete: bool = True) -> Tensor:
        with_metrics = is_complete and number not in self.logged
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

    def _record(self) -> tuple[CallRows, CallRows]:
        """Return the rows that the losses ask of the policy and of the reference. If any process cannot, none does."""
        self.policy, self.reference, reasons = Recorder(), Recorder(), []
        try:
            for number in range(len(self.batches)):
                self.policy.batch = self.reference.batch = number
                self._loss(number, self.policy, self.reference, is_complete=False)
            rows = CallRows(self.policy.calls, self.model), CallRows(self.reference.calls, self.model)
        except CannotSplit as reason:
            reasons.append(str(reason))
        for text in self.passes.processes.gather(reasons):
            raise CannotSplit(text)
        return rows

    def _score(self, model: nn.Module, rows: CallRows, numbers: list[int]) -> None:
        # Only a sharded model needs its wrapper. DDP's would make the processes wait for each other.
        runner = model if self.passes.processes.are_in_lockstep else plain(model)
        with self.accelerator.autocast():
            self.passes.inference.score(rows, numbers, runner, self.accelerator.device)

    def _units(self) -> list[list[int]]:
        units, start = [], 0
        for call in self.policy.calls:
            if call.needs_grad:
                own = self.objective.units(self.batches[call.batch], len(call))
                units += [[start + row for row in unit] for unit in own]
            start += len(call)
        return units

    def _replay(self, number: int, is_complete: bool) -> Tensor:
        policy = Replayer(call for call in self.policy.calls if call.batch == number)
        reference = Replayer(call for call in self.reference.calls if call.batch == number)
        return self._loss(number, policy, reference, is_complete)

    def _forward(self, inputs: dict[str, Any]) -> Any:
        sharing = sharing_of(self.model)
        with self.accelerator.autocast():
            if sharing is None or not is_compiled_module(self.model):
                return self.model(**inputs)
            with sharing.compiling_layers(self.accelerator.state.dynamo_plugin.to_kwargs()):
                return self.model._orig_mod(**inputs)

    def _round_loss(self, rows: CallRows, this: Round, finished: set[int]) -> Tensor:
        """Has the gradient of this pass's rows, and the value of the micro-batches that the pass finishes."""
        shortest = min(range(len(rows)), key=lambda number: len(rows.cutter.keys[number]))
        outputs = self._forward(moved(rows.batch(this.rows or [shortest]), self.accelerator.device))
        rows.fill(this.rows, outputs)
        total = 0 * (outputs["log_probs"] if "log_probs" in outputs else outputs["logits"]).float().sum()
        value = total.detach()
        for number in sorted(this.batches | finished):
            loss = self._replay(number, is_complete=number in finished)
            total = total + loss
            if number in finished and number >= self.counted:
                value = value + loss.detach()
        for number in this.rows:
            rows.rows[number][0].detach()
        with torch.no_grad():
            return total.copy_(value)

    def _run_in_passes(self) -> Tensor:
        try:
            rows, reference_rows = self._record()
        except CannotSplit as reason:
            return self._run_unsplit(str(reason))
        if reference_rows:
            with self.objective.reference() as reference:
                self._score(reference, reference_rows, list(range(len(reference_rows))))
        units = self._units()
        trained = {row for unit in units for row in unit}
        if self.objective.needs_every_row():
            self._score(self.model, rows, [row for row in range(len(rows)) if row not in trained])
        else:
            self.logged |= set(range(len(self.batches)))
            for call in self.policy.calls:
                call.outputs["log_probs"] = call.outputs["log_probs"] + _NEVER_SAMPLED

        rounds = self.passes.rounds(rows.cutter, units, lambda row: rows.rows[row][0].batch)
        last_round = dict.fromkeys(range(len(self.batches)), 0)
        for number, this in enumerate(rounds):
            last_round |= dict.fromkeys(this.batches, number)
        total = torch.zeros((), device=self.accelerator.device)
        for number, this in enumerate(rounds):
            finished = {batch for batch, last in last_round.items() if last == number}
            with self.passes.running(self.model, this, is_last=number == len(rounds) - 1):
                total += self.objective.backward(partial(self._round_loss, rows, this, finished)).to(total.device)
        return total
