"""Write records whole or not at all: those of the commands, and the generations that each evaluation leaves."""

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

from ..common.escaping import json_line, warn
from .decoding import Answer
from .questions import Question


Record = dict[str, Any]

REWARD = "reward/"  # before the name of each
# What a spreadsheet would run as a formula: text that starts like one, and is not just a number
_FORMULA = re.compile(r"(?![+-]?\d+(\.\d*)?\Z)\s*[=+\-@]|[\t\r]")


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
