"""The files of `trl evaluate`."""

import json
from collections.abc import Iterable
from pathlib import Path

from ..adapters.loading import has_file
from ..common.escaping import warn
from ..data.layouts.known import TURN
from .output import REWARD, Record, apart_from, finite, whole_file, write_jsonl
from .results import Result
from .rows import EvalRows, given


RESULT_FILES = ("metrics.json", "rows.jsonl", "baseline_rows.jsonl")
_LATER_FIELDS = ("media", "rewards", "seed", "chat_template", "max_pixels", "video_fps")  # of metrics.json
_MEASURES = {"loss", "tokens", "bytes", "chosen_score", "rejected_score", "never_stopped", "length"}
_MEASURES |= {"prompt", "prediction", "reasoning", "reference"}


def _records(result: Result, rows: EvalRows) -> Iterable[Record]:
    for at, (row, origin) in enumerate(zip(rows, rows.origins, strict=True)):
        record: Record = {"row": origin.index, "origin": str(origin)}
        record |= {"turn": row[TURN]} if TURN in row else {}
        record |= {name: values[at] for name, values in result.measures.items()}
        for name, score in result.scores.items():
            record[name] = float(score.values[at]) if score.weights[at] else None
        yield record | apart_from((*record, *_MEASURES), given(row))


def write_results(folder: Path, summary: Record, rows: EvalRows, result: Result, baseline: Result | None) -> None:
    write_jsonl(folder / "rows.jsonl", _records(result, rows))
    if baseline is None:
        (folder / "baseline_rows.jsonl").unlink(missing_ok=True)
    else:
        write_jsonl(folder / "baseline_rows.jsonl", _records(baseline, rows))
    with whole_file(folder / "metrics.json") as file:
        file.write(json.dumps(finite(summary), indent=2) + "\n")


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
