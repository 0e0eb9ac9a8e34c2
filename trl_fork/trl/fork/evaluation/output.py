"""The files of generations and of scores. Each is written whole or not at all."""

import csv
import itertools
import json
import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from torch.utils._pytree import tree_all, tree_map_only
from transformers import Trainer

from ..adapters.loading import has_file
from ..common.escaping import json_line, warn
from ..data.layouts.known import TURN
from .calling import REWARD
from .decoding import Answer
from .questions import Question
from .results import Result
from .rows import EvalRows, given


Record = dict[str, Any]

# What a spreadsheet would run as a formula: text that starts like one, and is not just a number
_FORMULA = re.compile(r"(?![+-]?\d+(\.\d*)?\Z)\s*[=+\-@]|[\t\r]")
RESULT_FILES = ("metrics.json", "rows.jsonl", "baseline_rows.jsonl")
_LATER_FIELDS = ("media", "rewards", "seed", "chat_template", "max_pixels", "video_fps")  # of metrics.json
_MEASURES = {"loss", "tokens", "bytes", "chosen_score", "rejected_score", "never_stopped", "length"}
_MEASURES |= {"prompt", "prediction", "reasoning", "reference"}


@contextmanager
def whole_file(path: Path, encoding: str = "utf-8") -> Iterator[TextIO]:
    """Open a text file to write. A reader sees all of it or none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        with partial.open("w", encoding=encoding, newline="") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def finite(value: Any) -> Any:
    """JSON has no NaN."""
    return tree_map_only(float, lambda number: number if math.isfinite(number) else None, value)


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
        file.writelines(json_line(finite(record)) for record in records)


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def write_csv(path: Path, records: Callable[[], Iterable[Record]]) -> None:
    """`records` is called twice, first to learn the columns."""
    names = list(dict.fromkeys(name for record in records() for name in record))
    with whole_file(path, "utf-8-sig") as file:  # without the mark, Excel guesses another encoding
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_cell, names))
        writer.writerows([_cell(record.get(name)) for name in names] for record in map(finite, records()))


def _is_plain(value: Any) -> bool:
    """Whether `value` can be written as strict JSON."""
    return tree_all(lambda leaf: isinstance(leaf, str | int | float | None), value) and finite(value) == value


def _generation(question: Question, answer: Answer, has_reasoning: bool) -> Record:
    record = {"prompt": question.prompt.text, "prediction": answer.text, "reference": question.reference}
    record |= {"reasoning": answer.reasoning} if has_reasoning else {}
    return record | apart_from(record, {name: value for name, value in question.columns.items() if _is_plain(value)})


def _own_path(trainer: Trainer, stem: str) -> Path:
    """The file of another run's evaluation stays, and this one's then gets a number."""
    folder, run = Path(trainer.args.output_dir, "generations"), getattr(trainer, "_trl_last_run", None)
    path = folder / f"{stem}.jsonl"
    replaces = trainer.args.overwrite_output_dir or (run is not None and run.claim.goes_on)
    written = vars(trainer).setdefault("_trl_generations", {})
    if path not in written and path.exists() and not replaces:
        numbered = (folder / f"{stem}.{number}.jsonl" for number in itertools.count(2))
        written[path] = next(other for other in numbered if not other.exists())
        warn(f"{path} is from another run, so the generations are in {written[path].name}.")
    return written.setdefault(path, path)


def write_generations(trainer: Trainer, prefix: str, questions: list[Question], answers: list[Answer]) -> None:
    """Write `generations/<prefix>-step-<step>.jsonl`."""
    name = re.sub(r'[\x00-\x1f%/\\:*?"<>|]', lambda match: f"%{ord(match[0]):02X}", prefix)
    has_reasoning = any(answer.reasoning is not None for answer in answers)
    records = (_generation(*pair, has_reasoning) for pair in zip(questions, answers, strict=True))
    write_jsonl(_own_path(trainer, f"{name}-step-{trainer.state.global_step}"), records)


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
