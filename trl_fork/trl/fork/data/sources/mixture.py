"""Load the sources, hold some of their rows out, join the rest, and say what each gives."""

import json
import pickle
from dataclasses import dataclass
from functools import partial
from typing import Any

import datasets
import numpy as np
from datasets import Dataset, Features, Json, Value

from trl.data_utils import extract_prompt, unpair_preference_dataset

from ...common.escaping import table, warn
from ...common.findings import DataFileError, Finding
from ..dataset import Data, Row, column_names, map_rows, quietly, undecoded
from ..layouts.storage import portable, restored
from ..task import Task
from ..verdicts import indices_of
from .draw import chosen
from .sources import Entry, Loading, Source, name_of


_PACKED = "trl_packed"
_LISTED = 20


def _as_json(value: Any, name: str, features: Features | None) -> str | None:
    if value is None:
        return None
    value = portable(restored(value, (features or {}).get(name)))
    if name == "tools" and not isinstance(value, str):  # as text, in which numbers stay exact
        value = json.dumps(value, ensure_ascii=False)
    return json.dumps(value, default=str)


def _encoded(names: list[str], features: Features | None, row: Row) -> Row:
    return {name: _as_json(row.get(name), name, features) for name in names}


def _packed(names: list[str], features: Features | None, row: Row) -> Row:
    return {_PACKED: pickle.dumps({name: restored(row.get(name), (features or {}).get(name)) for name in names})}


def _unpacked(row: Row) -> Row:
    return pickle.loads(row[_PACKED])


def _interleaved(streams: list[Data]) -> Data:
    """`datasets` interleaves only streams of one type, so each row goes through it in one piece."""
    names = list(dict.fromkeys(name for stream in streams for name in column_names(stream)))
    alike = []
    for stream in streams:
        pack = partial(_packed, names, stream.features)
        alike.append(
            stream.map(pack, remove_columns=column_names(stream), features=Features({_PACKED: Value("binary")}))
        )
    mixed = datasets.interleave_datasets(alike, stopping_strategy="all_exhausted_without_replacement")
    return mixed.map(_unpacked, remove_columns=_PACKED)


def joined(sources: list[Data]) -> Data:
    """A column that the sources have in different types becomes JSON, and one that a source lacks is `None` there."""
    if len(sources) == 1:
        return sources[0]
    if not isinstance(sources[0], Dataset):
        return _interleaved(sources)
    kinds: dict[str, set[str]] = {}
    for dataset in sources:
        for name, feature in dataset.features.items():
            kinds.setdefault(name, set()).update(() if feature == Value("null") else [repr(feature)])
    alike = []
    for dataset in sources:
        if names := [name for name in dataset.column_names if len(kinds[name]) > 1]:
            features = Features(undecoded(dataset).features | dict.fromkeys(names, Json()))
            encode = partial(_encoded, names, dataset.features)
            with quietly():
                dataset = map_rows(undecoded(dataset), encode, ("joined", names), features=features)
        alike.append(dataset)
    return datasets.concatenate_datasets(alike)


@dataclass
class Mixture:
    train: Data
    held_out: dict[str, Data]
    findings: list[Finding]
    table: str


def _load(entries: list[Entry], loading: Loading, name: str) -> list[Source]:
    """The files of a pattern are one source for each layout among them. One error names every file's bad rows."""
    parts = []
    for entry in entries:
        own = loading.for_entry(entry)
        parts += [(own, entry, paths) for paths in own.by_layout(entry.files()) or [[]]]
    sources: dict[str, Source] = {}
    errors = []
    for number, (own, entry, paths) in enumerate(parts, 1):
        key = name_of(entry, paths) if len(parts) > 1 else name
        key += f"_{number}" if key in sources else ""
        try:
            sources[key] = own.source(entry, paths, key)
            sources[key].fraction = entry.fraction
        except DataFileError as error:
            errors.append(str(error))
    if errors:
        raise DataFileError("\n".join(errors))
    return list(sources.values())


def _cut_to_fractions(sources: list[Source]) -> None:
    """As stock trl sizes them: the largest mixture that repeats no row, from the first rows of each source."""
    fractions = [source.fraction for source in sources if source.fraction is not None]
    if not fractions:
        return
    readings = [source.reading for source in sources]
    is_stream = not isinstance(readings[0].dataset, Dataset)
    if len(fractions) < len(sources) or is_stream or min(fractions) < 0 or not any(fractions):
        raise ValueError("Give every source a positive `fraction`, or none. Streams take `max_rows` instead.")
    weights = [fraction / sum(fractions) for fraction in fractions]
    total = min(len(reading.dataset) / weight for reading, weight in zip(readings, weights, strict=True) if weight)
    for source, weight in zip(sources, weights, strict=True):
        source.reading.dataset = source.reading.dataset.take(round(weight * total))
        if source.sample is not None:
            is_left = np.isin(np.asarray(source.lots.indices)[source.sample], indices_of(source.reading.dataset))
            source.sample = source.sample[is_left]


def _refuse_unlike(sources: list[Source], task: Task) -> None:
    tokenized = [source.name for source in sources if not source.reading.has_text]
    if 0 < len(tokenized) < len(sources):
        raise ValueError(f"{tokenized[0]} holds tokens, and other sources hold text. Give its text.")
    plain = [source.name for source in sources if not source.reading.is_chat]
    if not task.answers and 0 < len(plain) < len(sources):
        raise ValueError(
            f"The prompts of {plain[0]} are plain text, and others are conversations, but a batch is generated in one "
            "form. Give it `dataset_columns: {question: prompt}`, which reads them as a user's turn."
        )


def _hold_out(sources: list[Source], size: float) -> None:
    """Each source gives in proportion. A group that one of them holds out is held out of all."""
    samples = [(source, source.sample) for source in sources if source.sample is not None]
    if not samples:
        return
    total = sum(len(sample) for _, sample in samples)
    share = size if size < 1 else size / total
    held = np.concatenate([source.lots.held_groups(sample, share) for source, sample in samples])
    if not len(held) or share <= 0 or round(share * total) >= total:
        groups = set().union(*(np.asarray(source.lots.groups)[sample].tolist() for source, sample in samples))
        raise ValueError(
            f"--test_split_size {size:g} cannot be held out of {total:,} rows with {len(groups):,} different prompts or "
            "images. Give a share between 0 and 1, or --dataset_eval_file."
        )
    for source, sample in samples:
        is_held, whole = np.isin(np.asarray(source.lots.groups)[sample], held), source.reading.dataset
        source.held_out = chosen(whole, source.lots, sample[is_held]) if is_held.any() else None
        source.reading.dataset = chosen(whole, source.lots, sample[~is_held])


def _unpaired(dataset: Data) -> Data:
    """KTO would unpair all of a dataset or none."""
    names = column_names(dataset)
    if "chosen" not in names:
        return dataset
    with quietly():
        return unpair_preference_dataset(dataset if "prompt" in names else dataset.map(extract_prompt))


def _with_margins(sources: list[Data]) -> list[Data]:
    """Beside sources that have margins, one that has none has 0."""
    if not any("margin" in column_names(dataset) for dataset in sources):
        return sources
    with quietly():
        return [dataset.map(lambda row: {"margin": row.get("margin", 0.0)}) for dataset in sources]


def _count(dataset: Data | None) -> str:
    return "0" if dataset is None else f"{len(dataset):,}" if isinstance(dataset, Dataset) else "stream"


def _table(sources: list[Source]) -> str:
    lines = [["source", "read from", "rows", "skipped", "train", "eval"]]
    for source in sources[:_LISTED]:
        counts = ["stream" if source.size is None else f"{source.size:,}", f"{len(source.findings.bad):,}"]
        counts += [_count(source.reading.dataset), _count(source.held_out)]
        lines.append([source.name, ", ".join(source.reading.columns), *counts])
    return table(lines, texts=2) + (f"\nand {len(sources) - _LISTED:,} more" if len(sources) > _LISTED else "")


def mix(entries: list[Entry], loading: Loading, name: str = "train") -> Mixture:
    """`name` is that of a source that stands alone."""
    sources, task = _load(entries, loading, name), loading.reader.task
    _cut_to_fractions(sources)
    for source in [source for source in sources if _count(source.reading.dataset) == "0"]:
        warn(f"{source.name} gives no row.")
        sources.remove(source)
    if not sources:
        raise ValueError("No source has a row.")
    _refuse_unlike(sources, task)
    if loading.draw.test_size is not None:
        _hold_out(sources, loading.draw.test_size)
    train = [source.reading.dataset for source in sources]
    held_out = {source.name: source.held_out for source in sources if _count(source.held_out) != "0"}
    if task is Task.KTO and len(sources) > 1:
        train = list(map(_unpaired, train))
    if task is Task.REWARD and len(sources) > 1:
        train = _with_margins(train)
    findings = [finding for source in sources for finding in source.findings.items]
    return Mixture(joined(train), held_out, findings, _table(sources) if len(sources) > 1 else "")
