"""Work out, with no weights and on the host, the one row that holds a padded batch."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...data.media.ownership import Item, media_items
from .chains import ARGUMENT, Chains
from .host import original
from .layout import Layout, lay_out
from .media import MEDIA_MODELS, TWO_WAY_MODELS, CannotPack, identities


_PER_TOKEN = ("input_ids", "token_type_ids", "mm_token_type_ids")
_IMAGES = ("pixel_values", "pixel_attention_mask", "image_grid_thw")
MEDIA = (*_IMAGES, "pixel_values_videos", "video_grid_thw", "second_per_grid_ts")
PIXELS = ("pixel_values", "pixel_attention_mask", "pixel_values_videos")
_PACKED = (*_PER_TOKEN, *MEDIA, "attention_mask", "position_ids")
_PASSED_THROUGH = ("use_cache", "output_router_logits", "return_dict", "margin")


def packable(batch: Mapping[str, Any]) -> dict[str, Any]:
    """The part of a batch that a plan is made from, without its labels and such."""
    return {key: batch[key] for key in _PACKED if batch.get(key) is not None}


def _spans(mask: np.ndarray) -> list[slice]:
    """The columns of each sequence."""
    starts, lengths = mask.argmax(1), mask.sum(1)
    ends = mask.shape[1] - mask[:, ::-1].argmax(1)
    if ((ends - starts != lengths) & (lengths > 0)).any():
        raise CannotPack("it has padding inside a sequence")
    if not lengths.any():
        raise CannotPack("it has no tokens")
    return [slice(start, start + length) for start, length in zip(starts, lengths, strict=True)]


def _own_media(items: list[Item], layout: Layout, spans: list[slice]) -> dict[str, list[slice]]:
    own = [item for item in items if item.columns[0] - spans[item.row].start >= layout.shared[item.row]]
    own.sort(key=lambda item: (layout.order.index(item.row), item.columns[0]))
    names = {name for item in own for name in item.parts}
    return {name: [item.parts[name] for item in own if name in item.parts] for name in names}


@dataclass
class Sequences:
    """
    What the rows of a batch hold.

    Args:
        per_token (`dict[str, np.ndarray]`):
            The inputs that have a value for each token: `(..., batch, length)`.
        spans (`list[slice]`):
            The columns of each row that are not padding.
        items (`list[Item]`):
            The images and videos.
        keys (`list[np.ndarray]`):
            For each row, `(tokens, k)`. Two rows can share for as long as their keys are equal.
    """

    per_token: dict[str, np.ndarray]
    spans: list[slice]
    items: list[Item]
    keys: list[np.ndarray]


@dataclass
class Plan:
    """
    Args:
        tokens (`dict[str, np.ndarray]`):
            The inputs that have a value for each token, packed: `(1, tokens)`.
        media (`dict[str, list[slice]]`):
            The parts of each other input that the packed row needs, in its order.
        layout, places, is_two_way:
            See `Chains`.
    """

    tokens: dict[str, np.ndarray]
    media: dict[str, list[slice]]
    layout: Layout
    places: np.ndarray
    is_two_way: np.ndarray | None

    @property
    def size(self) -> int:
        return self.tokens["input_ids"].size

    def arguments(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The backbone's arguments for the packed row."""
        device = inputs["input_ids"].device
        result: dict[str, Any] = {key: inputs[key] for key in _PASSED_THROUGH if key in inputs}
        for name, parts in self.media.items():
            result[name] = torch.cat([torch.as_tensor(inputs[name])[part] for part in parts])
        for name, values in self.tokens.items():
            result[name] = torch.from_numpy(values).to(device, non_blocking=True)
            torch._dynamo.maybe_mark_dynamic(result[name], values.ndim - 1)  # or the first length gets its own graph
        # A model takes a mask of four dimensions as ready-made, and so does not build one for the whole packed row
        result["attention_mask"] = torch.zeros(1, 1, 1, 1, device=device)
        return result | {ARGUMENT: Chains(self.layout, self.places, self.is_two_way, device)}


@dataclass
class Packer:
    """
    Makes the plans for one kind of model.

    Args:
        is_rotary (`bool`):
            Whether only the distances between positions matter, so that padding on the left can be left out.
        fixed_length (`float`):
            The length beyond which the rotary frequencies depend on the batch's padded length.
        model_class (`type`):
            The backbone's class.
        config ([`~transformers.PretrainedConfig`]):
            The backbone's config.
    """

    is_rotary: bool
    fixed_length: float
    model_class: Any
    config: Any

    def _rope_index(self) -> Callable[..., Any]:
        """The model's own way to number image tokens, which reads its config and no weight."""
        model = self.model_class.__new__(self.model_class)
        torch.nn.Module.__init__(model)
        model.config = self.config
        return model.get_rope_index

    def _positions(self, inputs: Mapping[str, Any], mask: np.ndarray, has_media: bool) -> np.ndarray:
        """Return the position of each token, `(batch, length)`, with a leading axis of 3 for multimodal rotation."""
        if "position_ids" in inputs:
            positions = inputs["position_ids"].cpu().numpy()
            return np.broadcast_to(positions, (*positions.shape[:-2], *mask.shape))
        if has_media and hasattr(self.model_class, "get_rope_index"):
            get_rope_index = self._rope_index()
            parameters = inspect.signature(get_rope_index).parameters
            if "mm_token_type_ids" in parameters and "mm_token_type_ids" not in inputs:
                raise CannotPack("it lacks `mm_token_type_ids`")
            arguments = {key: torch.as_tensor(inputs[key]).cpu() for key in parameters if key in inputs}
            return get_rope_index(**arguments)[0].numpy()
        return np.arange(mask.shape[1]) - mask.argmax(1)[:, None] * self.is_rotary

    def _media_items(self, inputs: Mapping[str, Any], ids: np.ndarray) -> list[Item]:
        if self.config.model_type not in MEDIA_MODELS:
            return []
        try:
            return media_items(inputs, ids, self.config)
        except ValueError as error:
            raise CannotPack("its media tokens do not match its pixels") from error

    def read(self, inputs: Mapping[str, Any]) -> Sequences:
        """Read a backbone's inputs, or raise `CannotPack`. If they are only on a device, this waits for it."""
        inputs = {key: original(value) for key, value in inputs.items()}
        has_tokens = all(isinstance(inputs.get(key), Tensor) for key in ("input_ids", "attention_mask"))
        if not has_tokens or inputs["attention_mask"].shape != inputs["input_ids"].shape:
            raise CannotPack("it lacks `input_ids`, or an `attention_mask` of their shape")
        per_token = {key: inputs[key].cpu().numpy() for key in _PER_TOKEN if key in inputs}
        ids, mask = per_token["input_ids"], inputs["attention_mask"].bool().cpu().numpy()
        spans = _spans(mask)
        real_ids = np.where(mask, ids, -1)
        items = self._media_items(inputs, real_ids)
        media_keys = {key for item in items for key in item.parts}
        unknown = inputs.keys() - per_token.keys() - media_keys - {"attention_mask", "position_ids", *_PASSED_THROUGH}
        if unknown:
            raise CannotPack(f"it has inputs that cannot be packed: {sorted(unknown)}")
        if ids.shape[1] > self.fixed_length:
            raise CannotPack("it is so long that the model rescales its rotary positions to the padded length")
        per_token["position_ids"] = self._positions(inputs, mask, bool(items))

        media = identities(items, inputs, real_ids)
        planes = [value.reshape(-1, *ids.shape) for value in (*per_token.values(), media)]
        keys = np.concatenate(planes).transpose(1, 2, 0)
        return Sequences(per_token, spans, items, [keys[row, span] for row, span in enumerate(spans)])

    def plan(self, inputs: Mapping[str, Any]) -> Plan:
        rows = self.read(inputs)
        layout = lay_out(rows.keys)
        places = np.full(inputs["input_ids"].shape, -1)
        for row, span in enumerate(rows.spans):
            places[row, span] = layout.paths[row]
        tokens = {
            key: layout.pack([value[..., row, span] for row, span in enumerate(rows.spans)])[..., None, :]
            for key, value in rows.per_token.items()
        }
        is_two_way = None
        if self.config.model_type in TWO_WAY_MODELS and "token_type_ids" in tokens:
            is_two_way = tokens["token_type_ids"][0] == 1
        return Plan(tokens, _own_media(rows.items, layout, rows.spans), layout, places, is_two_way)

    def plan_batch(self, batch: Mapping[str, Any]) -> Plan:
        return self.plan(packable(batch))
