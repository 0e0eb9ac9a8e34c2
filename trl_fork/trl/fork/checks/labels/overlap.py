"""Find the eval rows that are in the train set too."""

import math
import time
from collections.abc import Iterator

from datasets import Dataset
from transformers import TrainingArguments

from ...common.findings import Fault, Findings
from ...data.dataset import Data, is_readable, rows_of, undecoded
from ...data.example import COLUMNS, digest
from ...data.layouts.reader import text_field_of
from ...data.verdicts import origins_at


_TOKENS = ("input_ids", "prompt_ids", "chosen_ids", "rejected_ids")


def _digests(dataset: Dataset, names: list[str], deadline: float) -> Iterator[bytes]:
    for batch in undecoded(dataset.select_columns(names).with_format(None)).iter(64):
        yield from map(digest, rows_of(batch))
        if time.monotonic() > deadline:
            return


def find_overlap(
    train: Data, held: Data, findings: Findings, args: TrainingArguments, seconds: float = math.inf
) -> None:
    """Streams are not read, and of a large train set only as much as `seconds` allow."""
    if not all(isinstance(dataset, Dataset) and is_readable(dataset) for dataset in (train, held)):
        return
    shared = [column for column in train.column_names if column in held.column_names]
    names = [column for column in shared if column in (*COLUMNS, text_field_of(args))]
    names = names or [column for column in shared if column in _TOKENS]
    if not names:
        return
    deadline = time.monotonic() + seconds
    keys = list(_digests(held, names, deadline - seconds / 2 if seconds < math.inf else deadline))
    repeated = set(keys).intersection(_digests(train, names, deadline))
    cause = "all is the same as in a row of the train dataset. Remove such rows from one, or use --test_split_size."
    for origin in origins_at(held, [place for place, key in enumerate(keys) if key in repeated], findings.name):
        findings.add(Fault("eval_in_train", cause), origin)
