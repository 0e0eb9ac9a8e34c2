"""Decide how each preference dataset is prepared, and check the rows that are only tokenized batch by batch."""

from collections.abc import Mapping
from typing import Any

from datasets import Dataset, IterableDataset
from transformers import ProcessorMixin
from transformers.utils import is_vision_available

from ..media import (
    MEDIA_COLUMNS,
    ROW_INDEX,
    first_media_row,
    image_size,
    naming_row,
    refuse_media,
    undecoded,
    with_row_index,
)
from .dpo_config import DPOConfig
from .preference_encoding import (
    Pair,
    encode_pair,
    explicit_pair,
    has_mixed_formats,
    process_prompts,
    refuse_answer_media,
)
from .preference_screening import PairSummary, screen_pairs


if is_vision_available():
    from PIL import Image


class _MediaLength:
    """
    Counts the tokens that a prompt gains when the processor expands its placeholders.

    That depends on the sizes of the images alone, so it is measured on blank images, once for each size. Where the
    processor can also compute it, and has been right a few times, its figure is used for rows far from the limit.
    """

    _TRIALS = 3
    _MARGIN = 16  # tokens for each image

    def __init__(self, processor: ProcessorMixin, max_length: int) -> None:
        self.processor, self.max_length = processor, max_length
        self.measured: dict[tuple[tuple[int, int], ...], int] = {}
        self.can_compute = True

    def _measure(self, pair: Pair, decoded: tuple[list[Any], list[Any]]) -> int:
        ids = process_prompts(self.processor, [pair.prompt.content], [decoded])["input_ids"][0]
        return len(ids) - pair.merged - len(pair.prompt_ids)

    def _compute(self, sizes: tuple[tuple[int, int], ...]) -> int | None:
        try:
            counts = self.processor._get_num_multimodal_tokens(image_sizes=[size[::-1] for size in sizes])
            return sum(counts["num_image_tokens"]) - len(sizes)
        except (AttributeError, NotImplementedError, TypeError):
            return None

    def __call__(self, pair: Pair) -> int:
        if pair.prompt.videos:
            return self._measure(pair, pair.prompt.decode(self.processor))
        sizes = tuple(image_size(source) for source in pair.prompt.images)
        if sizes not in self.measured:
            computed = self._compute(sizes) if self.can_compute else None
            margin = self._MARGIN * len(sizes)
            if computed is not None and len(self.measured) >= self._TRIALS:
                if abs(len(pair.prompt_ids) + computed - self.max_length) > margin:
                    return computed
            self.measured[sizes] = self._measure(pair, ([Image.new("RGB", size) for size in sizes], []))
            self.can_compute = computed is not None and abs(computed - self.measured[sizes]) <= margin
        return self.measured[sizes]


def is_encoded_lazily(dataset: Dataset | IterableDataset) -> bool:
    """Whether a vision-language model's dataset stays raw. Any later row of a stream may have media."""
    if isinstance(dataset, IterableDataset):
        return True
    return (
        any(name.removeprefix("chosen_").removeprefix("rejected_") in MEDIA_COLUMNS for name in dataset.column_names)
        or first_media_row(dataset) is not None
    )


def prepare_lazily(
    dataset: Dataset | IterableDataset, processor: ProcessorMixin, args: DPOConfig, name: str
) -> Dataset | IterableDataset:
    """Check every row as the collator will read it, keep no pixels, and drop the rows that are too long."""
    media_length = None if args.max_length is None else _MediaLength(processor, args.max_length)

    def summarize(row: Mapping[str, Any], index: int) -> PairSummary:
        with naming_row(row.get(ROW_INDEX, index), name):
            pair, gained = encode_pair(row, processor), 0
            if pair.prompt and media_length is not None:
                gained = media_length(pair)
            elif pair.prompt.videos:
                pair.prompt.decode(processor)
            else:
                for source in pair.prompt.images:
                    image_size(source)
        return PairSummary(len(pair.prompt_ids) + gained, pair.chosen_ids, pair.rejected_ids, gained)

    return screen_pairs(with_row_index(undecoded(dataset)), args, name, summarize)


def as_text_pairs(dataset: Dataset | IterableDataset, name: str, check_media: bool) -> Dataset | IterableDataset:
    """Get a dataset ready for the text pipeline, which takes no media and one format for all three columns."""
    first = next(iter(dataset))
    if check_media:
        with naming_row(0, name):
            refuse_answer_media(first)
        remedy = "Use a vision-language model with its processor as `processing_class`, or remove the media."
        dataset = refuse_media(dataset, name, remedy)
    if has_mixed_formats(first):
        dataset = dataset.map(
            explicit_pair, remove_columns=[key for key in ("prompt", "chosen", "rejected") if key in first]
        )
    return dataset
