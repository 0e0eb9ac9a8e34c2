"""The result of a label check, and its text. Whatever comes from the dataset is escaped."""

import os
import re
import sys
import textwrap
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from ...common.escaping import escape
from ...common.findings import Finding


_COLORS = {"trained": "32", "ignored": "2", "error": "1;31", "warning": "1;33", "accepted": "2"}
_FOLD_RUN = 6
_TABLE_LINES = 160
_SPAN_EDGE = 12
_TEXT_EDGE = 1000


@dataclass
class Sample:
    """One sequence. `pieces` has the text of each token; a character of several tokens stands with the last."""

    input_ids: list[int]
    labels: list[int]
    pieces: list[str]


def pieces_of(tokenizer: PreTrainedTokenizerBase, ids: list[int]) -> list[str]:
    def decode(span: list[int]) -> str:
        known = [token for token in span if 0 <= token < size]
        return tokenizer.decode(known, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    pieces, size, context, start = [], len(tokenizer), 0, 0
    for end, token in enumerate(ids, 1):
        # Decoding after the previous piece keeps the space that SentencePiece strips from the start of a text
        before, text = decode(ids[context:start]), decode(ids[context:end])
        if text.endswith("\ufffd") and end - start < 4 and end < len(ids):
            pieces.append("")
            continue
        piece = text[len(before) :] if text.startswith(before) else decode(ids[start:end])
        pieces.append(piece if 0 <= token < size else f"<unknown id {token}>")
        context, start = start, end
    return pieces


def _runs(items: list[Any]) -> list[tuple[Any, int]]:
    """Pair each item with 1, except that a long run of one item becomes a single pair with its length."""
    runs = [(item, len(list(group))) for item, group in groupby(items)]
    return [pair for item, count in runs for pair in ([(item, count)] if count >= _FOLD_RUN else [(item, 1)] * count)]


def folded(pieces: list[str]) -> str:
    return "".join(piece if count == 1 else f"{piece} ×{count:,} " for piece, count in _runs(pieces))


def paint(text: str, kind: str, color: bool) -> str:
    return f"\x1b[{_COLORS[kind]}m{text}\x1b[0m" if color else text


def sample_lines(sample: Sample, title: str, color: bool) -> list[str]:
    tokens = list(zip(sample.input_ids, sample.labels, sample.pieces, strict=True))
    spans = [
        (kind, list(group)) for kind, group in groupby(tokens, lambda t: "ignored" if t[1] == -100 else "trained")
    ]
    lines = [title]
    for kind, span in spans:
        text = folded([piece for _, _, piece in span])
        if len(text) > 3 * _TEXT_EDGE:
            text = f"{text[:_TEXT_EDGE]} … {len(text) - 2 * _TEXT_EDGE:,} characters … {text[-_TEXT_EDGE:]}"
        lines += [paint(f"  {kind} | {escape(line)}", kind, color) for line in re.findall(r".*\n|.+", text)]

    # The token comes last because its width on screen is unknown
    lines += ["", f"  {'id':>8} {'label':>8}  token"]
    tables = [(kind, _runs(span)) for kind, span in spans]
    is_long = sum(len(table) for _, table in tables) > _TABLE_LINES
    for kind, table in tables:
        rows = [
            f"  {token:>8} {label:>8}  "
            + (f'"{escape(piece)}"' if piece else "(start of the next character)")
            + (f" ×{count:,}" if count > 1 else "")
            for (token, label, piece), count in table
        ]
        if is_long and len(rows) > 3 * _SPAN_EDGE:
            hidden = sum(count for _, count in table[_SPAN_EDGE:-_SPAN_EDGE])
            rows[_SPAN_EDGE:-_SPAN_EDGE] = [f"  {'':>17}  … {hidden:,} more {kind} tokens"]
        lines += [paint(row, kind, color) for row in rows]
    return lines


def show(render: Callable[[bool], str]) -> None:
    """Write a report to standard output, in colour if that is a terminal that wants it."""
    color = sys.stdout.isatty() or bool(os.environ.get("FORCE_COLOR"))
    text = render(color and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb")
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding) + "\n")
    sys.stdout.flush()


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
