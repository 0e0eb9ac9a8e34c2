"""Estimate what prefix sharing would save, from some of the rows."""

import os
import random
from itertools import chain, pairwise

from transformers import TrainingArguments


SAMPLE = 512  # rows
Sequences = list[list[int]]  # those of one row


def _shared(rows: list[Sequences], step_size: int) -> float:
    """The share of the positions that a sequence has in common with an earlier one of its step."""
    shared = 0
    for start in range(0, len(rows), step_size):
        sequences = sorted(chain.from_iterable(rows[start : start + step_size]))
        shared += sum(len(os.path.commonprefix(pair)) for pair in pairwise(sequences))
    return shared / max(sum(map(len, chain.from_iterable(rows))), 1)


def sharing_notes(rows: list[Sequences], args: TrainingArguments) -> list[str]:
    if not hasattr(args, "max_tokens_per_pass") or args.prefix_sharing or args.max_tokens_per_pass:
        return []
    step_size = args.per_device_train_batch_size * args.gradient_accumulation_steps
    shuffled = _shared(random.Random(0).sample(rows, len(rows)), step_size)
    grouped = _shared(sorted(rows), step_size)
    if grouped <= 1 / 3:
        return []
    groups = grouped > shuffled + 0.1 or shuffled <= 1 / 3
    flags = "--max_tokens_per_pass auto" + (" --group_by_prefix" if groups else "")
    share = grouped if groups else shuffled
    return [
        f"In {len(rows):,} of the rows, {share:.0%} of a step's positions repeat a prefix. {flags} computes each once."
    ]
