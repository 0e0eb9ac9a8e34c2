"""How long a sequence a model can read, and a row is."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow.compute as pc
from datasets import Dataset
from torch import nn
from transformers import PreTrainedModel

from ..data.layouts.storage import Data, column_names, quietly, tables
from ..data.media.rows import Row


def position_limit(model: PreTrainedModel) -> int | None:
    """Return the number of positions of a model that looks them up in a table. Rotary positions have no such end."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    tables = [
        module
        for name, module in model.named_modules()
        if isinstance(module, nn.Embedding) and ("position" in name or name.endswith("wpe")) and "vis" not in name
    ]
    return limit if limit and any(table.num_embeddings >= limit for table in tables) else None


def _stated_positions(config: Any) -> int | None:
    """Scaled rotary positions reach `factor` times as far, whether or not `max_position_embeddings` says so."""
    limit, rope = getattr(config, "max_position_embeddings", None), getattr(config, "rope_parameters", None) or {}
    return limit and max(limit, int((rope.get("factor") or 1) * rope.get("original_max_position_embeddings", limit)))


def positions_for(model: PreTrainedModel, max_length: int | None) -> int | None:
    """The length that no row may pass. A `max_length` past the rotary positions is a choice."""
    if max_length is None:
        return _stated_positions(model.config.get_text_config())
    limit = position_limit(model)
    return limit if limit is not None and limit < max_length else None


def longest_length(dataset: Dataset) -> int:
    lengths = (pc.list_value_length(table["input_ids"]) for table in tables(dataset, ["input_ids"]))
    return max(pc.max(part).as_py() for part in lengths)


def _unpadded(row: Mapping[str, Any]) -> Row:
    is_real = np.asarray(row["attention_mask"]) != 0
    names = [name for name in ("input_ids", "labels", "attention_mask") if len(row[name]) == len(is_real)]
    return {name: np.asarray(row[name])[is_real].tolist() for name in names}


def without_padding(dataset: Data) -> Data:
    """Take out the tokens that `attention_mask` marks as padding, since the collator does not read that column."""
    if "attention_mask" not in column_names(dataset):
        return dataset
    if isinstance(dataset, Dataset):
        masks = (pc.list_flatten(table["attention_mask"]) for table in tables(dataset, ["attention_mask"]))
        if all(pc.min(mask).as_py() for mask in masks):
            return dataset
    with quietly():
        return dataset.map(_unpadded)
