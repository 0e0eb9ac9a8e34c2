"""Show users' text as text."""

import json
import logging
import os
import re
from itertools import zip_longest


logger = logging.getLogger("trl.rows")

# Control characters, line separators, the marks that reverse the direction of text, and halves of characters
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape(text: str, as_json: bool = False) -> str:
    """Write what would act on a terminal, or break a line, as Python's escapes or as JSON's."""
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}" if as_json else repr(match[0])[1:-1], text)


def json_line(value: object) -> str:
    return escape(json.dumps(value, ensure_ascii=False), as_json=True) + "\n"


def warn(text: str) -> None:
    """Log a warning once in a distributed run, also where there is no trainer yet."""
    if os.environ.get("RANK", "0") == "0":
        logger.warning(escape(text))


def table(lines: list[list[str]], texts: int = 1) -> str:
    """The first `texts` columns are flush left, and the others right."""
    lines = [list(map(escape, line)) for line in lines]
    widths = [max(map(len, column)) for column in zip_longest(*lines, fillvalue="")]
    rows = ([f"{cell:{'<>'[at >= texts]}{widths[at]}}" for at, cell in enumerate(line)] for line in lines)
    return "\n".join(map("  ".join, rows))


def error_text(error: Exception) -> str:
    return "\n".join(map(escape, f"error: {error}".splitlines())) + "\n"
