"""Look through a dataset for media."""

import functools
from collections.abc import Callable
from itertools import islice
from typing import Any

import datasets
from datasets import Dataset, IterableDataset

from ...common.origins import Origin
from ..dataset import Row, each_dataset, undecoded
from .rows import CHAT_COLUMNS, MEDIA_COLUMNS, has_media, has_unlisted_media


NEEDS_VISION_MODEL = "The dataset is vision-related, so use a vision-language model with its processor."
_STREAM_PEEK = 100

RowTest = Callable[[Row], bool]


def _may_hold_media(name: str, feature: Any) -> bool:
    if name not in CHAT_COLUMNS:
        return name in MEDIA_COLUMNS
    message = getattr(feature, "feature", None)
    content = message.get("content", datasets.Value("null")) if isinstance(message, dict) else feature
    return not isinstance(content, datasets.Value)


def first_media_row(dataset: Any, test: RowTest = has_media) -> int | None:
    """Return the index of the first row that has media. Of a stream, only the first rows are read."""
    if isinstance(dataset, IterableDataset):
        rows = islice(undecoded(dataset), _STREAM_PEEK)
    elif not isinstance(dataset, Dataset):
        return None
    elif dataset.format["type"] == "custom":
        rows = islice(dataset, _STREAM_PEEK)
    elif columns := [name for name, feature in dataset.features.items() if _may_hold_media(name, feature)]:
        rows = undecoded(dataset.select_columns(columns).with_format(None))
    else:
        return None
    return next((index for index, row in enumerate(rows) if test(row)), None)


def _refuse(dataset_name: str, remedy: str, test: RowTest, row: Row, index: int) -> bool:
    if not test(row):
        return True
    column = next((name for name in MEDIA_COLUMNS if has_media({name: row.get(name)})), None)
    way_out = f' To train on the text alone, set `dataset_columns` to {{"{column}": null}}.' if column else ""
    raise ValueError(
        f"{Origin.of(row) or Origin(dataset_name, index)} has an image, a video or audio that the model would never see. "
        f"{remedy}{way_out}"
    )


def refuse_media(
    dataset: Dataset | IterableDataset, dataset_name: str, remedy: str, test: RowTest = has_media
) -> Dataset | IterableDataset:
    """Raise if a row has media, for a pipeline that would drop them. A stream raises when it reaches the row."""
    refuse = functools.partial(_refuse, dataset_name, remedy, test)
    if isinstance(dataset, IterableDataset):
        return dataset.filter(refuse, with_indices=True)
    if (index := first_media_row(dataset, test)) is not None:
        refuse(undecoded(dataset)[index], index)
    return dataset


def refuse_unlisted_media(train_dataset: Any, eval_dataset: Any) -> tuple[Any, Any]:
    """For a trainer that reads only the `images` column, and only if the train dataset has one."""
    names = getattr(train_dataset, "column_names", None) or next(iter(train_dataset or ()), ())
    test = has_unlisted_media if "image" in names or "images" in names else has_media
    remedy = "This trainer reads only an `images` column, of a vision-language model. Move the images there."
    refusing = functools.partial(refuse_media, remedy=remedy, test=test)
    return each_dataset(refusing, train_dataset, "train"), each_dataset(refusing, eval_dataset, "eval")
