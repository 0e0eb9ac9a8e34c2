"""Turn a padded batch into a packed row, and the model's per-token outputs back into the padded shape."""

import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from accelerate.logging import get_logger
from torch import Tensor

from ..media.ownership import Item, media_items
from ..trainer.utils import FusedCausalLMOutput
from .attention import ARGUMENT, Chains
from .layout import Layout, Planner, lay_out
from .media import GRID_MODELS, ROW_MODELS, CannotPack, identities


logger = get_logger(__name__)

_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_PASSED_THROUGH = {"attention_mask", "position_ids", "use_cache"}
_OUTPUTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


@dataclass
class PackedBatch:
    """
    Call it on a model with a fused LM head, to get what the model would return for the padded batch.

    Args:
        inputs (`dict[str, Any]`):
            The model's arguments, for one row.
        places (`Tensor` of shape `(batch, length - 1)`):
            The place in that row that predicts each label.
        label_mask (`Tensor` of shape `(batch, length - 1)`):
            Whether the label is scored.
    """

    inputs: dict[str, Any]
    places: Tensor
    label_mask: Tensor

    def __call__(self, model: Any) -> FusedCausalLMOutput:
        output = model(**self.inputs, fused_lm_head=True)
        places, mask = (item.to(output.log_probs.device) for item in (self.places, self.label_mask))
        fields = {name: output[name][0][places].masked_fill(~mask, 0) for name in _OUTPUTS if name in output}
        return FusedCausalLMOutput(**fields, label_mask=mask)


def _spans(mask: np.ndarray, scored: np.ndarray) -> list[slice]:
    """The columns of each sequence that are run: all but the last, which predicts nothing."""
    starts, lengths = mask.argmax(1), mask.sum(1)
    ends = mask.shape[1] - mask[:, ::-1].argmax(1)
    if ((ends - starts != lengths) & (lengths > 0)).any() or (scored & ~mask[:, :-1]).any():
        raise CannotPack("it has padding inside a sequence, or just before a scored token")
    if lengths.max() < 2:
        raise CannotPack("it has nothing to predict")
    return [slice(start, start + max(length - 1, 0)) for start, length in zip(starts, lengths, strict=True)]


def _packed_media(items: list[Item], layout: Layout, spans: list[slice]) -> dict[str, Tensor]:
    own = [item for item in items if item.columns[0] - spans[item.row].start >= layout.shared[item.row]]
    if any(item.columns[-1] >= spans[item.row].stop for item in items):
        raise CannotPack("a sequence ends in an image")
    own.sort(key=lambda item: (layout.order.index(item.row), item.columns[0]))
    names = {name for item in own for name in item.inputs}
    return {name: torch.cat([item.inputs[name] for item in own if name in item.inputs]) for name in names}


@dataclass
class PrefixSharing:
    """
    Args:
        model ([`~transformers.PreTrainedModel`]):
            The policy, without wrappers, whose config and rotary positions are used.
        planner (`Planner`):
            Decides which sequences share.
        is_rotary (`bool`):
            Whether only the distances between positions matter, so that padding on the left can be left out.
        fixed_length (`float`):
            The length beyond which the rotary frequencies depend on the batch's padded length.
    """

    model: Any
    planner: Planner
    is_rotary: bool
    fixed_length: float

    def _positions(self, inputs: dict[str, Any], mask: np.ndarray, has_media: bool) -> np.ndarray:
        """Return the position of each token, `(batch, length)`, with a leading axis of 3 for multimodal rotation."""
        if "position_ids" in inputs:
            positions = inputs["position_ids"].cpu().numpy()
            return np.broadcast_to(positions, (*positions.shape[:-2], *mask.shape))
        get_rope_index = getattr(getattr(self.model, "model", None), "get_rope_index", None)
        if has_media and get_rope_index is not None:
            parameters = inspect.signature(get_rope_index).parameters
            if "mm_token_type_ids" in parameters and "mm_token_type_ids" not in inputs:
                raise CannotPack("it lacks `mm_token_type_ids`")
            return get_rope_index(**{key: torch.as_tensor(inputs[key]).cpu() for key in parameters if key in inputs})[
                0
            ].numpy()
        return np.arange(mask.shape[1]) - mask.argmax(1)[:, None] * self.is_rotary

    def _media_items(self, inputs: dict[str, Any], ids: np.ndarray) -> list[Item]:
        if self.model.config.model_type not in (*GRID_MODELS, *ROW_MODELS):
            return []
        try:
            return media_items(inputs, ids, self.model.config)
        except ValueError as error:
            raise CannotPack("its media tokens do not match its pixels") from error

    def _pack(self, inputs: dict[str, Any], labels: Tensor) -> PackedBatch:
        per_token = {key: inputs[key].cpu().numpy() for key in ("input_ids", *_TOKEN_TYPES) if key in inputs}
        ids, mask = per_token["input_ids"], inputs["attention_mask"].bool().cpu().numpy()
        label_mask = labels[:, 1:] != -100
        scored = label_mask.cpu().numpy()
        spans = _spans(mask, scored)
        real_ids = np.where(mask, ids, -1)
        items = self._media_items(inputs, real_ids)
        media_keys = {key for item in items for key in item.inputs}
        unknown = inputs.keys() - per_token.keys() - media_keys - _PASSED_THROUGH
        if unknown:
            raise CannotPack(f"it has inputs that cannot be packed: {sorted(unknown)}")
        if ids.shape[1] > self.fixed_length:
            raise CannotPack("it is so long that the model rescales its rotary positions to the padded length")
        per_token["position_ids"] = self._positions(inputs, mask, bool(items))

        # The next token is part of a token's key. Sequences then part one token early, and each place has one label.
        next_ids = np.roll(ids, -1, axis=1)
        planes = [
            value.reshape(-1, *ids.shape) for value in (*per_token.values(), next_ids, identities(items, real_ids))
        ]
        keys = np.concatenate(planes).transpose(1, 2, 0)
        layout = lay_out([keys[row, span] for row, span in enumerate(spans)], self.planner)

        def packed(value: np.ndarray) -> np.ndarray:
            return layout.pack([value[..., row, span] for row, span in enumerate(spans)])[..., None, :]

        places = np.zeros(scored.shape, dtype=np.int64)
        for row, span in enumerate(spans):
            places[row, span] = layout.paths[row]
        arrays = {key: packed(value) for key, value in per_token.items()}
        arrays["shift_labels"] = np.full_like(arrays["input_ids"], -100)
        arrays["shift_labels"][0, places[scored]] = ids[:, 1:][scored]

        device = labels.device
        result: dict[str, Any] = {key: torch.from_numpy(value).to(device) for key, value in arrays.items()}
        # A model takes a mask of four dimensions as ready-made, and so does not build one for the whole packed row
        result |= {"attention_mask": torch.zeros(1, 1, 1, 1, device=device), ARGUMENT: Chains(layout)}
        result[ARGUMENT].indices(device)
        return PackedBatch(
            result | _packed_media(items, layout, spans), torch.from_numpy(places).to(device), label_mask
        )

    def pack(self, inputs: dict[str, Any], labels: Tensor) -> PackedBatch | None:
        """Pack a batch. If that would change its result, warn and return `None`: it must then run as it is."""
        try:
            return self._pack(inputs, labels)
        except CannotPack as reason:
            logger.warning_once(f"`prefix_sharing` is skipped for a batch, and for any like it, because {reason}.")
            return None
