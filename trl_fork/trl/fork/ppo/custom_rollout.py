"""Make a batch of what the user's `rollout_func` generated."""

from collections.abc import Mapping
from typing import Any

import torch

from trl.trainer.utils import pad

from .batches import WRITTEN, Batch


_OWN_KEYS = ("prompt_ids", "completion_ids", "env_mask", "logprobs", "logprob_token_ids")


def batch_of(output: Any, indices: list[int], device: torch.device) -> Batch:
    """`indices` are the numbers of the rows whose prompts the function got."""
    if not isinstance(output, Mapping) or not {"prompt_ids", "completion_ids"} <= output.keys():
        raise ValueError("`rollout_func` must return a dictionary with `prompt_ids` and `completion_ids`.")
    for key in _OWN_KEYS[:3]:
        if output.get(key) is not None and len(output[key]) != len(indices):
            raise ValueError(f"`rollout_func` returned {len(output[key])} `{key}` for {len(indices)} prompts.")
    prompts, responses = (
        [torch.as_tensor(ids, dtype=torch.long).cpu() for ids in output[key]] for key in _OWN_KEYS[:2]
    )
    masks = output.get("env_mask")
    written = (
        [torch.ones_like(ids) for ids in responses]
        if masks is None
        else [torch.as_tensor(mask).long().cpu() for mask in masks]
    )
    for index, prompt, response, mask in zip(indices, prompts, responses, written, strict=True):
        if not len(prompt) or len(mask) != len(response) or not mask.any():
            raise ValueError(
                f"For row {index}, `rollout_func` returned {len(prompt)} prompt tokens, {len(response)} completion tokens "
                f"and an `env_mask` of {len(mask)} with {int(mask.sum())} ones. Each row needs a prompt, a mask value for "
                "each completion token, and a token that the policy wrote."
            )

    def joined(left: list[torch.Tensor], right: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat([pad(left, padding_side="left"), pad(right)], dim=1).to(device)

    tokens = {
        "input_ids": joined(prompts, responses),
        "attention_mask": joined(
            [torch.ones_like(ids) for ids in prompts], [torch.ones_like(ids) for ids in responses]
        ),
        WRITTEN: joined([torch.zeros_like(ids) for ids in prompts], written),
    }
    columns = {key: value for key, value in output.items() if key not in _OWN_KEYS}
    return Batch(tokens, {}, max(map(len, responses)), columns)
