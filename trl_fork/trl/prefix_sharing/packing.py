"""Turn the padded batch that a backbone gets into a packed row, and its outputs back into the padded shape."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from accelerate.logging import get_logger
from torch import Tensor, nn

from ..media.ownership import Item, media_items
from .attention import ARGUMENT, Chains
from .layout import Layout, Planner, lay_out
from .media import MEDIA_MODELS, TWO_WAY_MODELS, CannotPack, identities


logger = get_logger(__name__)

_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_PASSED_THROUGH = ("use_cache", "output_router_logits", "return_dict")
_LEAST_SAVING = 0.02  # of the batch's positions


def _spans(mask: np.ndarray) -> list[slice]:
    """The columns of each sequence."""
    starts, lengths = mask.argmax(1), mask.sum(1)
    ends = mask.shape[1] - mask[:, ::-1].argmax(1)
    if ((ends - starts != lengths) & (lengths > 0)).any():
        raise CannotPack("it has padding inside a sequence")
    if not lengths.any():
        raise CannotPack("it has no tokens")
    return [slice(start, start + length) for start, length in zip(starts, lengths, strict=True)]


def _unpacked(values: Tensor, places: Tensor) -> Tensor:
    """From `(tokens, size)` to `(batch, length, size)`. The place -1, which padding has, gets a row of zeros."""
    values = torch.cat([values, values.new_zeros(1, values.size(1))])
    return nn.functional.embedding(places.to(values.device) % len(values), values)


def _packed_media(items: list[Item], layout: Layout, spans: list[slice]) -> dict[str, Tensor]:
    own = [item for item in items if item.columns[0] - spans[item.row].start >= layout.shared[item.row]]
    own.sort(key=lambda item: (layout.order.index(item.row), item.columns[0]))
    names = {name for item in own for name in item.inputs}
    return {name: torch.cat([item.inputs[name] for item in own if name in item.inputs]) for name in names}


@dataclass
class PrefixSharing:
    """
    A pair of hooks on a backbone. They act on the calls that have `use_cache=False`, as those of training do.

    Whatever reads the hidden states (an LM head, a reward's or a critic's) gets them in the padded shape.

    Args:
        model ([`~transformers.PreTrainedModel`]):
            The backbone.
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
        get_rope_index = getattr(self.model, "get_rope_index", None)
        if has_media and get_rope_index is not None:
            parameters = inspect.signature(get_rope_index).parameters
            if "mm_token_type_ids" in parameters and "mm_token_type_ids" not in inputs:
                raise CannotPack("it lacks `mm_token_type_ids`")
            arguments = {key: torch.as_tensor(inputs[key]).cpu() for key in parameters if key in inputs}
            return get_rope_index(**arguments)[0].numpy()
        return np.arange(mask.shape[1]) - mask.argmax(1)[:, None] * self.is_rotary

    def _media_items(self, inputs: dict[str, Any], ids: np.ndarray) -> list[Item]:
        if self.model.config.model_type not in MEDIA_MODELS:
            return []
        try:
            return media_items(inputs, ids, self.model.config)
        except ValueError as error:
            raise CannotPack("its media tokens do not match its pixels") from error

    def packed(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """The backbone's arguments for one row that holds the whole batch."""
        if "input_ids" not in inputs or "attention_mask" not in inputs or inputs["attention_mask"].ndim != 2:
            raise CannotPack("it lacks `input_ids`, or an `attention_mask` of their shape")
        per_token = {key: inputs[key].cpu().numpy() for key in ("input_ids", *_TOKEN_TYPES) if key in inputs}
        ids, mask = per_token["input_ids"], inputs["attention_mask"].bool().cpu().numpy()
        spans = _spans(mask)
        real_ids = np.where(mask, ids, -1)
        items = self._media_items(inputs, real_ids)
        media_keys = {key for item in items for key in item.inputs}
        unknown = inputs.keys() - per_token.keys() - media_keys - {"attention_mask", "position_ids", *_PASSED_THROUGH}
        if unknown:
            raise CannotPack(f"it has inputs that cannot be packed: {sorted(unknown)}")
        if ids.shape[1] > self.fixed_length:
            raise CannotPack("it is so long that the model rescales its rotary positions to the padded length")
        per_token["position_ids"] = self._positions(inputs, mask, bool(items))

        planes = [value.reshape(-1, *ids.shape) for value in (*per_token.values(), identities(items, real_ids))]
        keys = np.concatenate(planes).transpose(1, 2, 0)
        layout = lay_out([keys[row, span] for row, span in enumerate(spans)], self.planner)
        places = np.full(ids.shape, -1)
        for row, span in enumerate(spans):
            places[row, span] = layout.paths[row]
        arrays = {
            key: layout.pack([value[..., row, span] for row, span in enumerate(spans)])[..., None, :]
            for key, value in per_token.items()
        }
        is_two_way = None
        if self.model.config.model_type in TWO_WAY_MODELS and "token_type_ids" in arrays:
            is_two_way = arrays["token_type_ids"][0] == 1

        device = inputs["input_ids"].device
        chains = Chains(layout, torch.from_numpy(places).to(device), is_two_way)
        chains.indices(device)
        result: dict[str, Any] = {key: torch.from_numpy(value).to(device) for key, value in arrays.items()}
        # A model takes a mask of four dimensions as ready-made, and so does not build one for the whole packed row
        result |= {"attention_mask": torch.zeros(1, 1, 1, 1, device=device), ARGUMENT: chains}
        result |= {key: inputs[key] for key in _PASSED_THROUGH if key in inputs}
        return result | _packed_media(items, layout, spans)

    def _packed_or_none(self, inputs: dict[str, Any]) -> dict[str, Any] | None:
        try:
            return self.packed({key: value for key, value in inputs.items() if value is not None})
        except CannotPack as reason:
            logger.warning_once(f"`prefix_sharing` is skipped for a batch, and for any like it, because {reason}.")
            return None

    def before(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
        if kwargs.get("use_cache") is not False or len(args) > 1:
            return None
        inputs = kwargs | ({"input_ids": args[0]} if args else {})
        packed = self._packed_or_none(inputs)
        if packed is None or packed["input_ids"].numel() > (1 - _LEAST_SAVING) * inputs["input_ids"].numel():
            return None
        return (), packed

    def after(self, module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
        if ARGUMENT not in kwargs:
            return output
        places = kwargs[ARGUMENT].places
        output["last_hidden_state"] = _unpacked(output["last_hidden_state"][0], places)
        if output.get("router_logits"):  # so a shared token counts once for each row that has it
            layers = (logits.reshape(-1, logits.size(-1)) for logits in output["router_logits"])
            output["router_logits"] = tuple(_unpacked(logits, places).flatten(0, 1) for logits in layers)
        return output

    def pack(self, inputs: dict[str, Any], labels: Tensor) -> Callable[[Any], Any] | None:
        """Return a function that scores a batch with a model that shares prefixes, or `None` if it cannot be packed."""
        if self._packed_or_none(inputs) is None:
            return None
        return lambda model: model(**inputs, labels=labels, fused_lm_head=True)
