"""The file of generations that each evaluation leaves."""

import itertools
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from transformers import Trainer

from ..common.escaping import json_line, warn
from .decoding import Answer
from .questions import Question


def _is_plain(value: Any) -> bool:
    """Whether `value` can be written as strict JSON."""
    if isinstance(value, list):
        return all(map(_is_plain, value))
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    return math.isfinite(value) if isinstance(value, float) else value is None or isinstance(value, str | int)


def _line(question: Question, answer: Answer, has_reasoning: bool) -> str:
    record = {"prompt": question.prompt.text, "prediction": answer.text, "reference": question.reference}
    if has_reasoning:
        record["reasoning"] = answer.reasoning
    for key, value in question.columns.items():
        if _is_plain(value):
            while key in record:
                key = f"row_{key}"
            record[key] = value
    return json_line(record)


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
    with whole_file(_own_path(trainer, f"{name}-step-{trainer.state.global_step}")) as file:
        file.writelines(_line(*pair, has_reasoning) for pair in zip(questions, answers, strict=True))
