"""
Give each row its origin, and act on what a stage found in it.

A stage writes its faults into the column `VERDICT`, and so they are cached with its work.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset, Features, IterableDataset, Value
from datasets.fingerprint import Hasher

from ..common.findings import BAD, Fault, Findings
from ..common.origins import ORIGIN, Origin
from .dataset import Data, Row, column_names, rows_of, tables, with_columns, without


VERDICT = "trl_verdict"
ORIGIN_TYPE = {"source": Value("string"), "index": Value("int64"), "line": Value("int64")}
_DROPS = ("rows_dropped", "no_trained_tokens")
_PATIENCE = 10_000  # the first rows of a stream, among which one must be left


def verdict(faults: Iterable[Fault]) -> str | None:
    faults = list(faults)
    return json.dumps(faults) if faults else None


def bad(cause: str) -> str | None:
    return verdict([Fault(BAD, cause)])


def faults_of(row: Row) -> list[Fault]:
    return [Fault(*fields) for fields in json.loads(row.get(VERDICT) or "[]")]


def is_dropped(faults: Iterable[Fault]) -> bool:
    return any(fault.code in _DROPS for fault in faults)


def mapped(stream: IterableDataset, function: Callable[..., Row], added: dict[str, object], **options: object) -> Data:
    """`IterableDataset.map`, after which the stream still knows its columns if it did before."""
    features = None if stream.features is None else Features(stream.features | added)
    return stream.map(function, features=features, **options)


def _origin(name: str, row: Row, index: int) -> Row:
    return {ORIGIN: Origin(name, index).stored}


def origin_array(source: str, first: int, lines: Sequence[int | None]) -> pa.StructArray:
    """The origins of consecutive rows. Arrow takes far longer over a dictionary for each."""
    count = len(lines)
    fields = [pa.repeat(source, count), pa.array(np.arange(first, first + count)), pa.array(lines, pa.int64())]
    return pa.StructArray.from_arrays(fields, list(ORIGIN_TYPE))


def with_origins(dataset: Data, name: str) -> Data:
    """Number the rows of the dataset `name`, unless they know where they came from."""
    if ORIGIN in column_names(dataset):
        return dataset
    if isinstance(dataset, IterableDataset):
        return mapped(dataset, partial(_origin, name), {ORIGIN: ORIGIN_TYPE}, with_indices=True)
    count = len(dataset)
    table = pa.table({ORIGIN: origin_array(name, 0, [None] * count)})
    added = Dataset(table, fingerprint=Hasher.hash((name, count)))
    return with_columns(dataset, added).with_format(**_format_of(dataset))


def _format_of(dataset: Dataset) -> dict[str, object]:
    given = dataset.format
    if given["type"] is None and given["columns"] == dataset.column_names:
        return {}
    return {"type": given["type"], "columns": given["columns"], "output_all_columns": True, **given["format_kwargs"]}


def indices_of(dataset: Dataset) -> np.ndarray:
    """The index that each row has in its source."""
    parts = [pc.struct_field(table[ORIGIN], "index").to_numpy() for table in tables(dataset, [ORIGIN])]
    return np.concatenate(parts) if parts else np.zeros(0, dtype=int)


def report(row: Row, findings: Findings) -> list[Fault]:
    faults = faults_of(row)
    for fault in faults:
        findings.add(fault, Origin.of(row))
    return faults


def _keeps(findings: Findings, row: Row, index: int) -> bool:
    faults = report(row, findings)
    return not faults or (findings.keeps(Origin(**row[ORIGIN]), index + 1) and not is_dropped(faults))


def _none_left(findings: Findings) -> ValueError:
    return ValueError(f"No row of the {findings.name} dataset is left. {findings.items[0].message}")


def sifted(judged: Data, findings: Findings, total: int | None = None) -> Data:
    """Report the verdicts, and return the rows that are left. A stream is sifted as it is read."""
    if isinstance(judged, IterableDataset):
        kept = partial(IterableDataset.filter, function=partial(_keeps, findings), with_indices=True)
        if not any(kept(judged.take(_PATIENCE))) and findings.items:
            raise _none_left(findings)
        return without(kept(judged), VERDICT)
    flagged, dropped, start = {}, set(), 0
    for table in tables(judged, [VERDICT, ORIGIN]) if VERDICT in judged.column_names else ():
        places = np.flatnonzero(table[VERDICT].is_valid())
        for place, row in zip(start + places, rows_of(table.take(places).to_pydict()), strict=True):
            flagged[place] = Origin.of(row)
            if is_dropped(report(row, findings)):
                dropped.add(place)
        start += len(table)
    skipped = findings.settle(total or len(judged))
    dropped.update(place for place, origin in flagged.items() if origin in skipped)
    if dropped and len(dropped) == len(judged):
        raise _none_left(findings)
    result = without(judged, VERDICT)
    return result.select(np.delete(np.arange(len(judged)), list(dropped))) if dropped else result


def origins_at(dataset: object, places: Iterable[int], name: str = "train") -> list[Origin]:
    """The origins of some rows of a dataset, which may or may not record them."""
    if isinstance(dataset, Dataset) and ORIGIN in dataset.column_names:
        return [Origin(**stored) for stored in dataset.with_format(None)[ORIGIN][list(places)]]
    return [Origin(name, place) for place in places]
