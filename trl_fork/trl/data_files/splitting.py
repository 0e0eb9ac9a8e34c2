"""Hold out some rows for evaluation, with no prompt on both sides."""

import random
from collections.abc import Mapping
from itertools import takewhile
from typing import Any

from datasets.fingerprint import Hasher

from ..data_utils import extract_prompt
from ..media import MEDIA_COLUMNS, undecoded
from ..rows import Reader


def _prompt_of(row: Mapping[str, Any], text_field: str) -> Any:
    prompt = next((row[name] for name in ("prompt", "messages", "prompt_ids") if name in row), None)
    if prompt is None and "chosen" in row:
        prompt = extract_prompt(dict(row))["prompt"]
    if "prompt" not in row and "messages" in row:
        prompt = list(takewhile(lambda turn: turn["role"] != "assistant", row["messages"]))
    text = prompt or row.get("input_ids") or row.get(text_field) or list(row.values())
    return text, [row.get(name) for name in MEDIA_COLUMNS]


def hold_out(dataset: Any, size: float, seed: int, reader: Reader) -> tuple[Any, Any]:
    """Return the rows to train on and those held out. `size` is a share of the rows or, from 1 up, a number."""
    groups: dict[str, list[int]] = {}
    for index, row in enumerate(reader(undecoded(dataset)).dataset):
        groups.setdefault(Hasher.hash_bytes(ascii(_prompt_of(row, reader.text_field)).encode()), []).append(index)
    total = sum(map(len, groups.values()))
    wanted = max(round(size * total), 1) if size < 1 else size
    if size <= 0 or wanted >= total or len(groups) < 2:
        raise ValueError(
            f"--test_split_size {size:g} cannot be held out of {total:,} rows with {len(groups):,} different prompts. "
            "Give a share between 0 and 1, or --dataset_eval_file."
        )
    held: set[int] = set()
    for group in random.Random(seed).sample(list(groups.values()), len(groups) - 1):
        if len(held) < wanted:
            held.update(group)
    train = dataset.filter(lambda _, index: index not in held, with_indices=True)
    return train, dataset.filter(lambda _, index: index in held, with_indices=True)
