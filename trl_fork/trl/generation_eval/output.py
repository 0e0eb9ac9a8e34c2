"""The file of generations that each evaluation leaves."""

import json
import os
import re
from pathlib import Path

from .decoding import Answer
from .examples import Example, is_plain


# Legal in JSON as they are, but they break lines for some readers, or act on a terminal
_ESCAPED = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def _line(example: Example, answer: Answer) -> str:
    record = {"prompt": example.prompt, "prediction": answer.text, "reference": example.reference}
    for key, value in example.columns.items():
        if is_plain(value):
            while key in record:
                key = f"row_{key}"
            record[key] = value
    return _ESCAPED.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(record, ensure_ascii=False)) + "\n"


def write_generations(output_dir: str, prefix: str, step: int, examples: list[Example], answers: list[Answer]) -> None:
    """Write `generations/<prefix>-step-<step>.jsonl`. A reader sees the whole file or none of it."""
    name = re.sub(r'[\x00-\x1f%/\\:*?"<>|]', lambda match: f"%{ord(match[0]):02X}", prefix)
    path = Path(output_dir, "generations", f"{name}-step-{step}.jsonl")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        with partial.open("w", encoding="utf-8", newline="\n") as file:
            file.writelines(map(_line, examples, answers))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
