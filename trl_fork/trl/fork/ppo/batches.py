"""The collator's batch, laid out so that any of its rows can be generated from, extended and scored."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from trl.trainer.utils import pad

from ..compute.sharing.parts import backbone_of
from ..data.media.ownership import media_items


WRITTEN = "env_mask"  # where it is 0, a tool or an environment wrote the token, and not the policy
IMAGE_ROWS = "image_rows"  # for each image of a batch, the row that has it
_OWN_KEYS = ("prompt_ids", "completion_ids", "env_mask", "logprobs", "logprob_token_ids")


def input_names(module: nn.Module) -> set[str]:
    """The inputs that `module.forward` takes by name."""
    parameters = inspect.signature(module.forward).parameters.values()
    return {p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)} - {"labels"}


@dataclass
class Batch:
    """
    Prompts that are padded on the left, followed by responses that are padded on the right.

    Args:
        tokens (`dict[str, Tensor]`):
            The inputs of shape `(rows, length)`: `input_ids`, `attention_mask` and whatever else has a value per token.
        extras (`dict[str, tuple[Any, Tensor | None]]`):
            Each other input, with the row that owns each entry of its first dimension (`None` if all rows share it).
        response_width (`int`):
            How many of the last columns hold responses.
        columns (`dict[str, Any]`):
            What else the rollout has for the reward functions.
    """

    tokens: dict[str, Tensor]
    extras: dict[str, tuple[Any, Tensor | None]]
    response_width: int = 0
    columns: dict[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.tokens["input_ids"])

    @property
    def response_start(self) -> int:
        return self.tokens["input_ids"].size(1) - self.response_width

    @property
    def responses(self) -> Tensor:
        return self.tokens["input_ids"][:, self.response_start :]

    @property
    def response_mask(self) -> Tensor:
        return self.tokens["attention_mask"][:, self.response_start :].bool()

    @property
    def action_mask(self) -> Tensor:
        """True on as many of each row's first columns as the policy wrote tokens: the mask of `actions`."""
        return self.actions(self.response_mask)

    def actions(self, values: Tensor) -> Tensor:
        """Keep, of a value for each response token, those of the tokens that the policy wrote, moved to the left."""
        if WRITTEN not in self.tokens:
            return values
        is_foreign, order = (self.tokens[WRITTEN][:, self.response_start :] == 0).long().sort(dim=1, stable=True)
        return values.gather(1, order).masked_fill(is_foreign.bool(), 0)

    def unpadded(self) -> tuple[list[list[int]], list[list[int]]]:
        """Return the token ids of each prompt, and those of each response."""
        ids, mask = self.tokens["input_ids"].cpu(), self.tokens["attention_mask"].bool().cpu()
        start = self.response_start
        prompts = [row[:start][keep[:start]].tolist() for row, keep in zip(ids, mask, strict=True)]
        return prompts, [row[start:][keep[start:]].tolist() for row, keep in zip(ids, mask, strict=True)]

    def select(self, rows: Tensor) -> "Batch":
        """Return these rows, without the columns on the left that are padding in all of them."""
        start = int(self.tokens["attention_mask"][rows].any(0).int().argmax())
        extras: dict[str, tuple[Any, Tensor | None]] = {}
        for key, (value, owners) in self.extras.items():
            if owners is None:
                extras[key] = (value, None)
                continue
            new_owners, entries = (rows.cpu()[:, None] == owners).nonzero(as_tuple=True)
            if len(entries):
                own = value[entries] if isinstance(value, Tensor) else [value[entry] for entry in entries]
                extras[key] = own, new_owners
        return Batch({key: value[rows, start:] for key, value in self.tokens.items()}, extras, self.response_width)

    def with_responses(self, responses: Tensor, mask: Tensor) -> "Batch":
        """Append the responses, and carry on the other per-token inputs as `generate` does."""
        tails = {key: value[:, -1:].expand_as(responses) for key, value in self.tokens.items()}
        tails |= {"input_ids": responses, "attention_mask": mask, "mm_token_type_ids": torch.zeros_like(responses)}
        if "position_ids" in tails:
            tails["position_ids"] = tails["position_ids"] + mask.cumsum(1)
        tokens = {key: torch.cat([value, tails[key].to(value.dtype)], dim=1) for key, value in self.tokens.items()}
        return replace(self, tokens=tokens, response_width=responses.size(1))

    def inputs(self) -> dict[str, Any]:
        tokens = {key: value for key, value in self.tokens.items() if key != WRITTEN}
        return tokens | {key: value for key, (value, _) in self.extras.items()}

    def inputs_for(self, model: PreTrainedModel) -> dict[str, Any]:
        """The arguments of a forward pass through `model` or its backbone."""
        inputs: dict[str, Any] = self.inputs() | {"use_cache": False}
        inner = backbone_of(model)
        # Models with multimodal rotary positions work them out from the mask and the image grids
        if "position_ids" not in inputs and not hasattr(inner, "get_rope_index"):
            inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
        takes_any = any(p.kind is p.VAR_KEYWORD for p in inspect.signature(inner.forward).parameters.values())
        return {key: value for key, value in inputs.items() if takes_any or key in input_names(inner)}


def _media_owners(inputs: Mapping[str, Any], config: Any) -> dict[str, Tensor]:
    """Work out which row owns each patch or image of a tensor that lists those of all rows."""
    ids = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -1)
    rows: dict[str, list[int]] = {}
    for item in media_items(inputs, ids.cpu().numpy(), config):
        for key, part in item.parts.items():
            rows.setdefault(key, []).extend([item.row] * (part.stop - part.start))
    # A tensor with blank entries for the rows without media has one entry for each row
    return {key: torch.tensor(owners) for key, owners in rows.items() if len(owners) == len(inputs[key])}


def prompt_batch(inputs: Mapping[str, Any], config: Any) -> Batch:
    """Move the padding of the model's `inputs` to the left, wherever the collator put it."""
    mask = inputs["attention_mask"].long()
    order = mask.argsort(dim=1, stable=True)
    inputs = dict(inputs)
    image_rows = inputs.pop(IMAGE_ROWS, None)
    owners = _media_owners(inputs, config)
    if image_rows is not None and "image_sizes" in inputs:  # each image has an entry, and tokens of its own number
        owners |= dict.fromkeys(["pixel_values", "image_sizes"], torch.tensor(image_rows))
    tokens, extras = {}, {}
    for key, value in {**inputs, "attention_mask": mask}.items():
        if key in owners:
            extras[key] = (value, owners.get(key))
        elif isinstance(value, Tensor) and value.shape == mask.shape and key != "image_sizes":
            tokens[key] = value.gather(1, order)
        elif not isinstance(value, Tensor | list) or (isinstance(value, Tensor) and value.ndim == 0):
            extras[key] = (value, None)
        elif len(value) == len(mask):
            extras[key] = (value, torch.arange(len(mask)))
        else:
            raise ValueError(
                f"The collator's `{key}` has {len(value)} entries for {len(mask)} rows, so it cannot be split into "
                "minibatches. Give it one entry for each row."
            )
    # The pad id may be any number, such as an image token's or one that has no embedding
    tokens["input_ids"] = tokens["input_ids"].masked_fill(tokens["attention_mask"] == 0, 0)
    return Batch(tokens, extras)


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
