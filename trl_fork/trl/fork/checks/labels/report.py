"""The result of a label check."""

import textwrap
from dataclasses import asdict, dataclass, field
from typing import Any

from transformers import TrainingArguments

from ...common.escaping import escape, listed
from .codes import CODES, Fault
from .rendering import Sample, paint, sample_lines


@dataclass
class Finding:
    """
    One kind of fault, and the rows that have it.

    Args:
        code (`str`):
            Name of the fault, such as `"eos_not_trained"`.
        severity (`str`):
            `"error"`, which stops training, or `"warning"`.
        rows (`list[int]`):
            0-based indices in the dataset that was passed, before any dropping, shuffling or packing.
        message (`str`):
            The effect, and the cause and remedy for the first of the rows.
        excerpt (`str`):
            Text around the fault in that row.
        dataset (`str`):
            Name of the dataset.
        accepted (`bool`):
            Whether the code is in `accept_label_findings`, and so does not stop training.
    """

    code: str
    severity: str
    rows: list[int]
    message: str
    excerpt: str
    dataset: str
    accepted: bool = False

    @classmethod
    def of(cls, fault: Fault, row: int | None, dataset: str, args: TrainingArguments) -> "Finding":
        """
        Make a finding with no rows yet. `row` is the first row that has the fault, or `None` if no row is at fault.
        """
        severity, effect = CODES[fault.code]
        message = f"{effect} {fault.cause}" if row is None else f"{effect} In row {row}, {fault.cause}"
        accepted = fault.code in (args.accept_label_findings or ())
        return cls(fault.code, severity, [], message, (fault.text or "")[:300], dataset, accepted)

    @property
    def count(self) -> int:
        return len(self.rows)

    def summary(self) -> str:
        return f"{self.code} in {listed(self.rows)}" if self.rows else self.code


@dataclass
class LabelReport:
    """
    What a dataset trains on. `print(report)` shows it.

    Args:
        dataset (`str`):
            Name of the dataset.
        rows (`int`):
            Number of rows read, dropped ones included.
        tokens (`int`):
            Tokens in their batches, without padding.
        trained_tokens (`int`):
            Tokens that enter the loss. The first of a sequence never does, since nothing predicts it.
        lengths (`dict[str, int]`):
            Percentiles of the rows' lengths before truncation.
        max_length (`int`, *optional*):
            The trainer's `max_length`.
        findings (`list[Finding]`):
            The faults, errors first.
        partial (`bool`):
            Whether some rows were not read.
        notes (`list[str]`):
            How to read the figures: what a partial scan covers, and what rows mean under packing.
        sample (`Sample`, *optional*):
            The first sequence, as the model gets it. Of a pair, it is the chosen one.
        rejected_sample (`Sample`, *optional*):
            The rejected sequence of the first pair.
        later_samples (`list[Sample]`):
            With `train_each_turn`, the other sequences of the first conversation.
        others_share (`float`, *optional*):
            In SFT on whole conversations, the share of the trained tokens that are not the assistant's.
    """

    dataset: str
    rows: int
    tokens: int
    trained_tokens: int
    lengths: dict[str, int]
    max_length: int | None
    findings: list[Finding]
    partial: bool
    notes: list[str]
    sample: Sample | None = field(repr=False)
    rejected_sample: Sample | None = field(default=None, repr=False)
    later_samples: list[Sample] = field(default_factory=list, repr=False)
    others_share: float | None = None

    @property
    def errors(self) -> list[Finding]:
        """The findings that stop training."""
        return [finding for finding in self.findings if finding.severity == "error" and not finding.accepted]

    def to_dict(self) -> dict[str, Any]:
        findings = [{"count": finding.count, **vars(finding)} for finding in self.findings]
        result = vars(self) | {"findings": findings, "sample": self.sample and asdict(self.sample)}
        del result["rejected_sample"], result["later_samples"]
        if self.later_samples:
            result["later_samples"] = list(map(asdict, self.later_samples))
        if self.rejected_sample is not None:
            result["rejected_sample"] = asdict(self.rejected_sample)
        return result

    def render(self, color: bool = False) -> str:
        lines = [f"Labels of the {escape(self.dataset)} dataset", ""]
        if self.sample is not None and self.rejected_sample is not None:
            lines += [*sample_lines(self.sample, "First sample, chosen:", color), ""]
            lines += [*sample_lines(self.rejected_sample, "First sample, rejected:", color), ""]
        elif self.sample is not None:
            lines += [*sample_lines(self.sample, "First sample:", color), ""]
        for number, sample in enumerate(self.later_samples, 2):
            lines += [*sample_lines(sample, f"First sample, sequence {number}:", color), ""]
        share = self.trained_tokens / max(self.tokens, 1)
        lengths = ", ".join(f"{name} {value:,}" for name, value in self.lengths.items())
        lines.append(f"Rows: {self.rows:,}. Tokens: {self.tokens:,}. Trained: {self.trained_tokens:,} ({share:.1%}).")
        if self.others_share is not None:
            lines.append(f"Of the trained tokens, {self.others_share:.1%} are not the assistant's.")
        lines += [f"Lengths before truncation: {lengths or 'none'} (max_length={self.max_length}).", *self.notes, ""]
        for finding in self.findings:
            kind = "accepted" if finding.accepted else finding.severity
            lines.append(paint(f"{kind.upper()} {finding.summary()}", kind, color))
            lines += textwrap.wrap(escape(finding.message), 110, initial_indent="  ", subsequent_indent="  ")
            has_excerpt = finding.rows and finding.excerpt
            lines += [f"  Row {finding.rows[0]}: {escape(finding.excerpt)}", ""] if has_excerpt else [""]
        if not self.findings:
            lines += ["No findings.", ""]
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.render()


class LabelCheckError(ValueError):
    """The label check found errors, so training did not start."""
