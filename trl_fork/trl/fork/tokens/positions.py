"""How long a sequence a model can read."""

import numpy as np
import pyarrow.compute as pc
from datasets import Dataset
from torch import nn
from transformers import PreTrainedModel

from ..common.escaping import listed, warn
from ..data.layouts.storage import Data, is_readable, tables


def position_limit(model: PreTrainedModel) -> int | None:
    """Return the number of positions of a model that looks them up in a table. Rotary positions have no such end."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    tables = [
        module
        for name, module in model.named_modules()
        if isinstance(module, nn.Embedding) and ("position" in name or name.endswith("wpe")) and "vis" not in name
    ]
    return limit if limit and any(table.num_embeddings >= limit for table in tables) else None


def _lengths(dataset: Dataset) -> np.ndarray:
    """The length of each row's longest sequence."""
    names = ("prompt_ids", "input_ids", "chosen_ids", "rejected_ids", "completion_ids")
    parts = []
    for table in tables(dataset, names):
        lengths = {name: pc.list_value_length(table[name]).fill_null(0).to_numpy() for name in table.column_names}
        prompts = lengths.pop("prompt_ids", 0)
        parts.append(prompts + np.max(list(lengths.values()), axis=0))
    return np.concatenate(parts) if parts else np.zeros(0)


def refuse_long_rows(dataset: Data, name: str, limit: int | None, max_length: int | None) -> None:
    """Raise if a row of tokens would reach the model with more of them than its `limit`."""
    if limit is None or (max_length is not None and max_length <= limit):
        return
    problem = f"the model has only {limit:,} positions. Set `max_length` to {limit} or less."
    if not isinstance(dataset, Dataset) or not is_readable(dataset):
        return warn(f"The rows of the {name} dataset are not cut to fit, and {problem}")
    lengths = _lengths(dataset)
    if rows := np.flatnonzero(lengths > limit).tolist():
        raise ValueError(f"The {name} dataset has up to {lengths.max():,} tokens in {listed(rows)}, but {problem}")
