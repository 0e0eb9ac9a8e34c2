"""Turn tokens into text. Whatever comes from the dataset is escaped, so it cannot act on the terminal."""

import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from transformers import PreTrainedTokenizerBase

from ...common.escaping import escape


_COLORS = {"trained": "32", "ignored": "2", "error": "1;31", "warning": "1;33", "accepted": "2"}
_FOLD_RUN = 6
_TABLE_LINES = 160
_SPAN_EDGE = 12
_TEXT_EDGE = 1000


@dataclass
class Sample:
    """One sequence. `pieces` has the text of each token; a character of several tokens stands with the last."""

    input_ids: list[int]
    labels: list[int]
    pieces: list[str]


def pieces_of(tokenizer: PreTrainedTokenizerBase, ids: list[int]) -> list[str]:
    def decode(span: list[int]) -> str:
        known = [token for token in span if 0 <= token < size]
        return tokenizer.decode(known, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    pieces, size, context, start = [], len(tokenizer), 0, 0
    for end, token in enumerate(ids, 1):
        # Decoding after the previous piece keeps the space that SentencePiece strips from the start of a text
        before, text = decode(ids[context:start]), decode(ids[context:end])
        if text.endswith("\ufffd") and end - start < 4 and end < len(ids):
            pieces.append("")
            continue
        piece = text[len(before) :] if text.startswith(before) else decode(ids[start:end])
        pieces.append(piece if 0 <= token < size else f"<unknown id {token}>")
        context, start = start, end
    return pieces


def _runs(items: list[Any]) -> list[tuple[Any, int]]:
    """Pair each item with 1, except that a long run of one item becomes a single pair with its length."""
    runs = [(item, len(list(group))) for item, group in groupby(items)]
    return [pair for item, count in runs for pair in ([(item, count)] if count >= _FOLD_RUN else [(item, 1)] * count)]


def folded(pieces: list[str]) -> str:
    return "".join(piece if count == 1 else f"{piece} ×{count:,} " for piece, count in _runs(pieces))


def paint(text: str, kind: str, color: bool) -> str:
    return f"\x1b[{_COLORS[kind]}m{text}\x1b[0m" if color else text


def sample_lines(sample: Sample, title: str, color: bool) -> list[str]:
    tokens = list(zip(sample.input_ids, sample.labels, sample.pieces, strict=True))
    spans = [
        (kind, list(group)) for kind, group in groupby(tokens, lambda t: "ignored" if t[1] == -100 else "trained")
    ]
    lines = [title]
    for kind, span in spans:
        text = folded([piece for _, _, piece in span])
        if len(text) > 3 * _TEXT_EDGE:
            text = f"{text[:_TEXT_EDGE]} … {len(text) - 2 * _TEXT_EDGE:,} characters … {text[-_TEXT_EDGE:]}"
        lines += [paint(f"  {kind} | {escape(line)}", kind, color) for line in re.findall(r".*\n|.+", text)]

    # The token comes last because its width on screen is unknown
    lines += ["", f"  {'id':>8} {'label':>8}  token"]
    tables = [(kind, _runs(span)) for kind, span in spans]
    is_long = sum(len(table) for _, table in tables) > _TABLE_LINES
    for kind, table in tables:
        rows = [
            f"  {token:>8} {label:>8}  "
            + (f'"{escape(piece)}"' if piece else "(start of the next character)")
            + (f" ×{count:,}" if count > 1 else "")
            for (token, label, piece), count in table
        ]
        if is_long and len(rows) > 3 * _SPAN_EDGE:
            hidden = sum(count for _, count in table[_SPAN_EDGE:-_SPAN_EDGE])
            rows[_SPAN_EDGE:-_SPAN_EDGE] = [f"  {'':>17}  … {hidden:,} more {kind} tokens"]
        lines += [paint(row, kind, color) for row in rows]
    return lines


def show(render: Callable[[bool], str]) -> None:
    """Write a report to standard output, in colour if that is a terminal that wants it."""
    color = sys.stdout.isatty() or bool(os.environ.get("FORCE_COLOR"))
    text = render(color and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb")
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding) + "\n")
    sys.stdout.flush()
