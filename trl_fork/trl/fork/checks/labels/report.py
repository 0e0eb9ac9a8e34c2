"""The result of a label check."""

import textwrap
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from ...common.escaping import escape
from ...common.findings import Finding
from .rendering import Sample, paint, sample_lines


def percentiles(counts: Counter[int]) -> dict[str, int]:
    lengths = sorted(counts)
    ranks = np.cumsum([counts[length] for length in lengths])
    shares = {"min": 0, "p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1} if lengths else {}
    return {name: lengths[np.searchsorted(ranks, share * ranks[-1])] for name, share in shares.items()}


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
            If its turns are trained apart, the other sequences of the first conversation.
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

    @property
    def errors(self) -> list[Finding]:
        """The findings that stop training."""
        return [finding for finding in self.findings if finding.is_fatal]

    def to_dict(self) -> dict[str, Any]:
        findings = [finding.to_dict() for finding in self.findings]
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
        lines += [f"Lengths before truncation: {lengths or 'none'} (max_length={self.max_length}).", *self.notes, ""]
        for finding in self.findings:
            kind = "accepted" if finding.accepted else finding.severity
            lines.append(paint(f"{kind.upper()} {finding.summary()}", kind, color))
            lines += textwrap.wrap(escape(finding.message), 110, initial_indent="  ", subsequent_indent="  ")
            has_excerpt = finding.rows and finding.excerpt
            lines += [f"  There: {escape(finding.excerpt)}", ""] if has_excerpt else [""]
        if not self.findings:
            lines += ["No findings.", ""]
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.render()
