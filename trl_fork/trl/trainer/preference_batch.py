"""What `DPOTrainer` expects of pre-tokenized rows and of a collator's batches."""

from collections.abc import Mapping
from typing import Any

import torch


_REQUIRED = ("input_ids", "attention_mask", "completion_mask")
_CONTRACT = (
    "A DPO collator must return `input_ids`, `attention_mask` and `completion_mask` as tensors of shape "
    "(2 * pairs, length): every chosen sequence, then every rejected one in the same order, with `completion_mask` 1 "
    "on the answer's tokens. Any other key, such as `pixel_values`, is passed to the policy and the reference model."
)


def is_pretokenized(row: Mapping[str, Any]) -> bool:
    return all(key in row for key in ("prompt_ids", "chosen_ids", "rejected_ids"))


def check_preference_batch(batch: Any, with_ref_logps: bool = False, shapes_only: bool = False) -> None:
    """Raise a `ValueError` that states the collator's contract, if `batch` breaks it."""
    if not isinstance(batch, Mapping):
        raise ValueError(f"The collator returned a `{type(batch).__name__}`, not a dictionary. {_CONTRACT}")
    if missing := [f"`{key}`" for key in _REQUIRED if not isinstance(batch.get(key), torch.Tensor)]:
        raise ValueError(f"The batch lacks {', '.join(missing)} as a tensor (its keys: {list(batch)}). {_CONTRACT}")
    shapes = [tuple(batch[key].shape) for key in _REQUIRED]
    if len(set(shapes)) > 1 or len(shapes[0]) != 2 or shapes[0][0] % 2:
        raise ValueError(f"The batch has the shapes {shapes}. {_CONTRACT}")
    if "labels" in batch:
        raise ValueError(f"The batch has `labels`, which DPO would not train on. Leave them out. {_CONTRACT}")
    if not shapes_only and (batch["completion_mask"].bool() & ~batch["attention_mask"].bool()).any():
        raise ValueError(f"The batch's `completion_mask` is 1 on padding, which would be trained on. {_CONTRACT}")
    if with_ref_logps and not ("ref_chosen_logps" in batch and "ref_rejected_logps" in batch):
        raise ValueError(
            "With `precompute_ref_log_probs=True`, the collator must also return the rows' `ref_chosen_logps` and "
            "`ref_rejected_logps` columns, where they have them, as tensors of shape (pairs,)."
        )
