"""Find the preference pairs that would teach nothing, and say which they are."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from accelerate.logging import get_logger
from accelerate.utils import tqdm
from datasets import Dataset, IterableDataset

from .dpo_config import DPOConfig


logger = get_logger(__name__)


class PairSummary(NamedTuple):
    """What screening needs to know of a row. `prompt_length` includes `media_length`."""

    prompt_length: int
    chosen_ids: list[int]
    rejected_ids: list[int]
    media_length: int = 0


def summarize_tokens(row: Mapping[str, Any], index: int) -> PairSummary:
    return PairSummary(len(row["prompt_ids"]), list(row["chosen_ids"]), list(row["rejected_ids"]))


def _listed(rows: list[int]) -> str:
    return ", ".join(map(str, rows[:20])) + (f" and {len(rows) - 20:,} more" if len(rows) > 20 else "")


def _too_long(index: int, pair: PairSummary, name: str, limit: int | None) -> str:
    media = f" (about {pair.media_length:,} from its images or videos)" if pair.media_length else ""
    remedy = "lower the image size or the number of frames" if pair.media_length else "shorten the prompts"
    return (
        f"Row {index} of the {name} dataset has {pair.prompt_length:,} prompt tokens{media}, so max_length={limit} "
        f"leaves no completion. Raise `max_length`, set it to `None`, or {remedy}."
    )


def screen_pairs(
    dataset: Dataset | IterableDataset,
    args: DPOConfig,
    name: str,
    summarize: Callable[[Mapping[str, Any], int], PairSummary] = summarize_tokens,
) -> Dataset | IterableDataset:
    """
    Drop the rows whose prompt alone fills `max_length`, and warn of those and of rows with two identical answers.

    With `keep_start` truncation, the collator would remove every completion token of such a row. `keep_end` keeps the
    end of the completion, so nothing is dropped there. A stream is screened as it is read.
    """
    limit = args.max_length if args.truncation_mode == "keep_start" else None
    dropped: dict[int, str] = {}
    identical: dict[int, None] = {}
    is_stream = isinstance(dataset, IterableDataset)
    no_signal = (
        "the same chosen and rejected answer, at least within `max_length`, and so no preference to learn. Remove "
        "such rows, or raise `max_length` if the answers differ later."
    )

    def keep(row: Mapping[str, Any], index: int) -> bool:
        pair = summarize(row, index)
        room = None if limit is None else limit - pair.prompt_length
        if room is not None and room <= 0:
            if index not in dropped:
                dropped[index] = _too_long(index, pair, name, limit) if is_stream or not dropped else ""
                if is_stream:
                    logger.warning(f"Dropped a row ({len(dropped):,} so far). {dropped[index]}")
            return False
        if pair.chosen_ids[:room] == pair.rejected_ids[:room] and index not in identical:
            identical[index] = None
            if is_stream:
                logger.warning(f"Row {index} of the {name} dataset ({len(identical):,} so far) has {no_signal}")
        return True

    if is_stream:
        screened = dataset.filter(keep, with_indices=True)
        is_empty = next(iter(screened), None) is None
    else:
        rows = dataset
        if summarize is summarize_tokens:
            rows = dataset.select_columns(["prompt_ids", "chosen_ids", "rejected_ids"]).with_format(None)
        progress = tqdm(rows, desc=f"Checking {name} dataset", delay=2, disable=args.disable_tqdm)
        kept = [index for index, row in enumerate(progress) if keep(row, index)]
        screened, is_empty = dataset.select(kept) if dropped else dataset, not kept

    example = next(iter(dropped.values()), "")
    if is_empty and dropped:
        raise ValueError(f"No row of the {name} dataset is left: all {len(dropped):,} are too long. {example}")
    if dropped and not is_stream:
        logger.warning(
            f"Dropped {len(dropped):,} of {len(dataset):,} rows of the {name} dataset (rows {_listed(list(dropped))}). "
            + example
        )
    if identical and not is_stream:
        logger.warning(
            f"{len(identical):,} of {len(dataset):,} rows of the {name} dataset (rows {_listed(list(identical))}) "
            f"are identical pairs: they have {no_signal}"
        )
    return screened
