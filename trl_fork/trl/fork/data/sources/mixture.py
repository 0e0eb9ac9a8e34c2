"""Size the sources, read them, hold some rows out, and say what each gives."""

from dataclasses import dataclass, replace
from typing import Any

from datasets import Dataset

from ...common.escaping import escape, warn
from ..layouts.reader import Reading
from ..layouts.storage import Data
from ..task import Task
from .joining import joined, read_source
from .sources import Source
from .splitting import hold_out


_LISTED = 20


@dataclass
class Mixture:
    train: Data
    held_out: dict[str, Data]
    table: str


def _in_fractions(sources: list[Source]) -> list[Data]:
    """As stock trl sizes them: the largest mixture that repeats no row, from the first rows of each source."""
    fractions = [source.fraction for source in sources if source.fraction is not None]
    if not fractions:
        return [source.dataset for source in sources]
    if len(fractions) < len(sources) or sources[0].size is None or min(fractions) < 0 or not any(fractions):
        raise ValueError("Give every source a positive `fraction`, or none. Streams take `max_rows` instead.")
    weights = [fraction / sum(fractions) for fraction in fractions]
    total = min(len(source.dataset) / weight for source, weight in zip(sources, weights, strict=True) if weight)
    return [source.dataset.take(round(weight * total)) for source, weight in zip(sources, weights, strict=True)]


def _refuse_unlike(readings: dict[str, Reading], task: Task) -> None:
    tokenized = [name for name, reading in readings.items() if not reading.has_text]
    if 0 < len(tokenized) < len(readings):
        raise ValueError(f"{tokenized[0]} holds tokens, and other sources hold text. Give its text.")
    plain = [name for name, reading in readings.items() if reading.layout and not reading.layout.is_chat]
    if not task.answers and 0 < len(plain) < len(readings):
        raise ValueError(
            f"The prompts of {plain[0]} are plain text, and others are conversations, but a batch is generated in one "
            "form. Give it `dataset_columns: {question: prompt}`, which reads them as a user's turn."
        )


def _count(dataset: Data) -> str:
    return "0" if dataset is None else f"{len(dataset):,}" if isinstance(dataset, Dataset) else "stream"


def _table(lines: list[list[str]]) -> str:
    shown = [["source", "read from", "rows", "skipped", "train", "eval"], *lines[:_LISTED]]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    text = [
        "  ".join(f"{cell:{'<' if at < 2 else '>'}{widths[at]}}" for at, cell in enumerate(line)) for line in shown
    ]
    more = [f"and {len(lines) - _LISTED:,} more"] if len(lines) > _LISTED else []
    return "\n".join(map(escape, text + more))


def mix(sources: list[Source], test_size: float | None = None, seed: int = 42) -> Mixture:
    readings = {}
    for source, dataset in zip(sources, _in_fractions(sources), strict=True):
        if isinstance(dataset, Dataset) and not len(dataset):
            warn(f"{source.name} gives no row to the mixture.")
            continue
        # A text model's template wants a turn of text parts as a string, and any other takes one
        readings[source.name] = read_source(dataset, replace(source.reader, joins_text=True), source.name)
        if len(readings) <= _LISTED:
            readings[source.name].announced()
    if not readings:
        raise ValueError("No source has a row.")
    reader = replace(sources[0].reader, columns=None)
    _refuse_unlike(readings, reader.task)
    whole = [reading.dataset for reading in readings.values()]
    parts: list[Any] = (
        [(item, None) for item in whole] if test_size is None else hold_out(whole, test_size, seed, reader)
    )

    lines, by_name = [], {source.name: source for source in sources}
    held_out: dict[str, Data] = {}
    for (name, reading), (train, test) in zip(readings.items(), parts, strict=True):
        size, skipped = by_name[name].size, by_name[name].skipped
        columns = reading.layout.columns if reading.layout else [reader.text_field if reading.has_text else "tokens"]
        rows = "stream" if size is None else f"{size + skipped:,}"
        lines.append([name, ", ".join(columns), rows, f"{skipped:,}", _count(train), _count(test)])
        if test is not None:
            held_out[name] = test
    return Mixture(joined([train for train, _ in parts if train is not None]), held_out, _table(lines))
