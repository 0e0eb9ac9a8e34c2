"""The files of `trl evaluate` and `trl generate`."""

import csv
import json
import math
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from ..adapters.folders import has_file
from ..common.escaping import json_line, warn
from .output import whole_file
from .results import Result
from .rewarding import REWARD
from .rows import EvalRows


Record = dict[str, Any]

RESULT_FILES = ("metrics.json", "rows.jsonl", "baseline_rows.jsonl")
_LATER_FIELDS = ("media", "rewards", "seed")  # of metrics.json
_MEASURES = {"loss", "tokens", "bytes", "chosen_score", "rejected_score", "never_stopped", "length"}
_MEASURES |= {"prompt", "prediction", "reasoning", "reference"}
# What a spreadsheet would run as a formula: text that starts like one, and is not just a number
_FORMULA = re.compile(r"(?![+-]?\d+(\.\d*)?\Z)\s*[=+\-@]|[\t\r]")


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def apart_from(ours: Collection[str], given: Record) -> Record:
    """Return the user's columns, with the prefix `row_` on each whose name is one of `ours`."""
    result = {}
    for name, value in given.items():
        key = name
        while key in ours or key.startswith(REWARD) or (key != name and key in given):
            key = f"row_{key}"
        result[key] = value
    return result


def write_jsonl(path: Path, records: Iterable[Record]) -> None:
    with whole_file(path) as file:
        file.writelines(json_line(_finite(record)) for record in records)


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def write_csv(path: Path, records: list[Record]) -> None:
    names = list(dict.fromkeys(name for record in records for name in record))
    with whole_file(path, "utf-8-sig") as file:  # without the mark, Excel guesses another encoding
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_cell, names))
        writer.writerows([_cell(record.get(name)) for name in names] for record in map(_finite, records))


def _records(result: Result, rows: EvalRows) -> Iterable[Record]:
    for at, number in enumerate(rows.numbers):
        record: Record = {"row": number} | {name: values[at] for name, values in result.measures.items()}
        for name, score in result.scores.items():
            record[name] = float(score.values[at]) if score.weights[at] else None
        yield record | apart_from((*record, *_MEASURES), rows.given[at])


def write_results(folder: Path, summary: Record, rows: EvalRows, result: Result, baseline: Result | None) -> None:
    write_jsonl(folder / "rows.jsonl", _records(result, rows))
    if baseline is None:
        (folder / "baseline_rows.jsonl").unlink(missing_ok=True)
    else:
        write_jsonl(folder / "baseline_rows.jsonl", _records(baseline, rows))
    with whole_file(folder / "metrics.json") as file:
        file.write(json.dumps(_finite(summary), indent=2) + "\n")


def holds_results(folder: str) -> bool:
    """Whether a folder is the output of `trl evaluate`, and no model."""
    is_model = any(has_file(folder, name) for name in ("config.json", "adapter_config.json"))
    return Path(folder, "metrics.json").is_file() and not is_model


def read_results(folder: str, run: Record) -> Result:
    """Return what an earlier `trl evaluate` measured. It must agree with `run` in every field that it recorded."""
    try:
        summary = json.loads(Path(folder, "metrics.json").read_bytes())
        records = list(map(json.loads, Path(folder, "rows.jsonl").read_bytes().splitlines()))
    except ValueError as error:
        raise ValueError(f"{folder} does not hold the files of `trl evaluate` ({error}). Give the model.") from error
    # Without a hash of the rows, only the dataset's name says which they were
    names: tuple[str, ...] = ("rows", "data", "generation_kwargs") if "data" in summary else ("rows", "dataset")
    names += tuple(name for name in _LATER_FIELDS if name in summary)
    if unknown := [name for name in _LATER_FIELDS if name not in summary and run[name] is not None]:
        warn(f"{folder} does not record its {unknown}. If they have changed, give the model itself as --baseline.")
    if differing := [name for name in names if summary.get(name) != run[name]]:
        raise ValueError(
            f"{folder} was scored with other `{differing[0]}`, so it cannot be compared. Use the same data, rewards and "
            "generation options, or give the model itself as --baseline."
        )
    kept = [name for name in records[0] if name in _MEASURES or name.startswith(REWARD)]
    measures = {name: [record[name] for record in records] for name in kept}
    return Result(summary["model"], measures, summary.get("vocabulary"), summary.get("is_policy", False))
