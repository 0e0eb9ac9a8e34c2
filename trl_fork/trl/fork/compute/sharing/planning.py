"""Work out, with no weights and on the host, the one row that holds a padded batch."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from ...data.media.ownership import Item, media_items
from .chains import ARGUMENT, Chains
from .host import original
from .layout import Layout, lay_out
from .media import MEDIA_MODELS, TWO_WAY_MODELS, CannotPack, Pixels, media_inputs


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


def refuse_unknown(inputs: Mapping[str, Any], known: Iterable[str] = ()) -> None:
    if unknown := inputs.keys() - {*_PER_TOKEN, *_PASSED_THROUGH, "attention_mask", "position_ids", *known}:
        raise CannotPack(f"it has inputs that cannot be packed: {sorted(unknown)}")


@dataclass
class Sequence:
    """
    One row of a batch, without its padding.

    Args:
        span (`slice`):
            Its columns in the batch.
        per_token (`dict[str, np.ndarray]`):
            The inputs that have a value for each token: `(..., tokens)`.
        keys (`np.ndarray` of shape `(tokens, k)`):
            Two rows can share for as long as their keys are equal. A key starts with the token's id.
    """

    span: slice
    per_token: dict[str, np.ndarray]
    media: list[Pixels]
    keys: np.ndarray


@dataclass
class Plan:
    """
    Args:
        tokens (`dict[str, np.ndarray]`):
            The inputs that have a value for each token, packed: `(1, tokens)`.
        media (`list[Pixels]`):
            Those that the packed row needs, in its order.
        layout, places, is_two_way:
            See `Chains`.
    """

    tokens: dict[str, np.ndarray]
    media: list[Pixels]
    layout: Layout
    places: np.ndarray
    is_two_way: np.ndarray | None

    @property
    def size(self) -> int:
        return self.tokens["input_ids"].size

    def arguments(self, inputs: Mapping[str, Any], room: int = 0) -> dict[str, Any]:
        """The backbone's arguments for the packed row. `room` is the number of tokens that are known to fit."""
        device = inputs["input_ids"].device
        result: dict[str, Any] = {key: inputs[key] for key in _PASSED_THROUGH if key in inputs}
        result |= media_inputs(self.media, device)
        for name, values in self.tokens.items():
            result[name] = torch.from_numpy(values).to(device, non_blocking=True)
            torch._dynamo.maybe_mark_dynamic(result[name], values.ndim - 1)  # or the first length gets its own graph
        # A model takes a mask of four dimensions as ready-made, and so does not build one for the whole packed row
        result["attention_mask"] = torch.zeros(1, 1, 1, 1, device=device)
        return result | {ARGUMENT: Chains(self.layout, self.places, self.is_two_way, device, room)}


def _packed(name: str, sequences: list[Sequence], layout: Layout) -> np.ndarray:
    """A row from a batch with no image may lack token types, which are then 0, and has one axis of positions."""
    values = [row.per_token.get(name, np.zeros(len(row.keys), dtype=np.int64)) for row in sequences]
    axes = np.broadcast_shapes(*(value.shape[:-1] for value in values))
    return layout.pack([np.broadcast_to(value, (*axes, value.shape[-1])) for value in values])[..., None, :]


def _keys(per_token: dict[str, np.ndarray], marks: np.ndarray) -> np.ndarray:
    """Return `(batch, length, k)`, with the same `k` for batches with and without images."""
    positions = per_token["position_ids"].reshape(-1, *marks.shape)
    positions = np.broadcast_to(positions, (3, *marks.shape)) if len(positions) == 1 else positions
    return np.stack([*(per_token.get(name, np.zeros_like(marks)) for name in _PER_TOKEN), marks, *positions], axis=-1)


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
    config: Any = field(compare=False)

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

    def read(self, inputs: Mapping[str, Any]) -> list[Sequence]:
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
        refuse_unknown(inputs, [key for item in items for key in item.parts])
        if ids.shape[1] > self.fixed_length:
            raise CannotPack("it is so long that the model rescales its rotary positions to the padded length")
        per_token["position_ids"] = self._positions(inputs, mask, bool(items))

        media: list[list[Pixels]] = [[] for _ in spans]
        marks = np.zeros_like(ids)
        for item in sorted(items, key=lambda item: item.columns[0]):
            pixels = Pixels.of(item, inputs)
            media[item.row].append(pixels)
            # Sequences that share an item's first placeholder must share all of them, and the token after them
            tokens = real_ids[item.row, pixels.column : item.columns[-1] + 2]
            marks[item.row, pixels.column] = xxhash.xxh3_64_intdigest(tokens.tobytes(), seed=pixels.digest) // 2
        keys = _keys(per_token, marks)
        return [
            Sequence(span, {name: value[..., row, span] for name, value in per_token.items()}, own, keys[row, span])
            for row, (span, own) in enumerate(zip(spans, media, strict=True))
        ]

    def plan(self, inputs: Mapping[str, Any], sequences: list[Sequence] | None = None) -> Plan:
        """`sequences` are the rows of `inputs`, if they have been read already."""
        rows = self.read(inputs) if sequences is None else sequences
        layout = lay_out([row.keys for row in rows])
        places = np.full(inputs["input_ids"].shape, -1)
        for number, row in enumerate(rows):
            places[number, row.span] = layout.paths[number]
        names = dict.fromkeys(name for row in rows for name in row.per_token)
        tokens = {name: _packed(name, rows, layout) for name in names}
        media = []
        for number in layout.order:
            first_own = rows[number].span.start + layout.shared[number]
            media += [pixels for pixels in rows[number].media if pixels.column >= first_own]
        is_two_way = None
        if self.config.model_type in TWO_WAY_MODELS and "token_type_ids" in tokens:
            is_two_way = tokens["token_type_ids"][0] == 1
        return Plan(tokens, media, layout, places, is_two_way)
