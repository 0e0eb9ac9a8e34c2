"""The file of generations that each evaluation leaves."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from ..common.escaping import json_line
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


def write_generations(
    output_dir: str, prefix: str, step: int, questions: list[Question], answers: list[Answer]
) -> None:
    """Write `generations/<prefix>-step-<step>.jsonl`."""
    name = re.sub(r'[\x00-\x1f%/\\:*?"<>|]', lambda match: f"%{ord(match[0]):02X}", prefix)
    has_reasoning = any(answer.reasoning is not None for answer in answers)
    with whole_file(Path(output_dir, "generations", f"{name}-step-{step}.jsonl")) as file:
        file.writelines(_line(*pair, has_reasoning) for pair in zip(questions, answers, strict=True))
