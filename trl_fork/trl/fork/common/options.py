"""Declare an option of a config or a command."""

from dataclasses import field
from typing import Any


def option(default: Any, text: str, **metadata: Any) -> Any:
    return field(default=default, metadata={"help": text, **metadata})
