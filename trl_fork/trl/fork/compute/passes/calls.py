"""
Stand in for a model in a trainer's loss, so that its rows can be run in other batches than those it asks for.

The loss is first computed on zeros, to note what it asks of the model. It is computed again when there are answers.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PretrainedConfig

from ...data.media.ownership import Item, media_items
from ..sharing.host import original
from ..sharing.parts import plain
from ..sharing.planning import MEDIA
from .cutting import Cutter


_PER_TOKEN = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1", "label_mask")
_OF_WHOLE_BATCH = ("output_router_logits", "output_hidden_states", "output_attentions", "score_ids", "shift_labels")


class CannotSplit(Exception):
    """The rows of a batch cannot be run apart."""


@dataclass
class OnHost:
    """Pixels that wait on the host for their pass. It is no tensor, so a trainer does not move it to the device."""

    pixels: Tensor


def on_host(value: Any) -> Any:
    return value.pixels if isinstance(value, OnHost) else original(value)


@dataclass(eq=False)
class Call:
    """One call of a model, from the loss of the micro-batch number `batch`, and as much of the answer as is known."""

    inputs: dict[str, Any]
    batch: int = 0
    needs_grad: bool = False
    outputs: dict[str, Tensor] = field(init=False)

    def __post_init__(self) -> None:
        # Reward training hands its `margin` to the model too, which does not read it
        self.inputs = {key: value for key, value in self.inputs.items() if value is not None and key != "margin"}
        if not isinstance(ids := self.inputs.get("input_ids"), Tensor):
            raise CannotSplit("it has no `input_ids`")
        if not self.inputs.get("fused_lm_head"):
            self.outputs = {"logits": torch.zeros_like(ids[:, :1], dtype=torch.float32)}
        elif "labels" in self.inputs:
            self.outputs = dict.fromkeys(_PER_TOKEN, torch.zeros_like(ids[:, 1:], dtype=torch.float32))
            self.outputs["is_top1"] = torch.zeros_like(ids[:, 1:], dtype=torch.bool)
            self.outputs["label_mask"] = self.inputs["labels"][:, 1:] != -100
        else:
            raise CannotSplit("it has no `labels`")

    def __len__(self) -> int:
        return len(self.inputs["input_ids"])

    def fill(self, rows: list[int], outputs: Any, places: list[int]) -> None:
        """Take the rows `places` of a pass's outputs as the answers to `rows`."""
        for name, known in self.outputs.items():
            if outputs.get(name) is not None:
                values = outputs[name][places]
                if name in _PER_TOKEN:  # the pass has a padded length of its own
                    values = F.pad(values, (0, known.size(1) - values.size(1)))
                known = known.to(values).expand(-1, values.size(1))
                self.outputs[name] = known.index_put((torch.tensor(rows, device=values.device),), values)

    def detach(self) -> None:
        self.outputs = {name: values.detach() for name, values in self.outputs.items()}


class Recorder:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.batch = 0

    def __call__(self, **inputs: Any) -> SimpleNamespace:
        self.calls.append(Call(inputs, self.batch, torch.is_grad_enabled()))
        return SimpleNamespace(**self.calls[-1].outputs)


class Replayer:
    def __init__(self, calls: Iterable[Call]) -> None:
        self.calls = iter(calls)

    def __call__(self, **inputs: Any) -> SimpleNamespace:
        return SimpleNamespace(**next(self.calls).outputs)


def _joined(parts: list[Tensor], padding: int = 0) -> Tensor:
    """Put tensors one below the other, with padding after those that are smaller in another dimension."""
    shape = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
    result = parts[0].new_full((sum(map(len, parts)), *shape), padding)
    for part, rows in zip(parts, result.split(list(map(len, parts))), strict=True):
        rows[tuple(map(slice, part.shape))] = part
    return result


def _media_of(inputs: dict[str, Any], config: PretrainedConfig) -> list[Item]:
    """Return a batch's images and videos, or raise `CannotSplit` if some input does not belong to single rows."""
    ids, mask = inputs["input_ids"], inputs.get("attention_mask")
    if "position_ids" in inputs or not isinstance(mask, Tensor) or mask.shape != ids.shape:
        raise CannotSplit("it has `position_ids` of its own, or no `attention_mask`")
    try:
        has_media = any(name in inputs for name in MEDIA)
        items = media_items(inputs, ids.masked_fill(mask == 0, -1).cpu().numpy(), config) if has_media else []
    except ValueError as error:
        raise CannotSplit("its media tokens do not match its pixels") from error
    owned = {name for item in items for name in item.parts}
    for name, value in inputs.items():
        is_per_token = isinstance(value, Tensor) and value.shape[:2] == ids.shape and name not in MEDIA
        is_known = name in owned or is_per_token or not isinstance(value, Tensor | list)
        if not is_known or (name in _OF_WHOLE_BATCH and value is not False):
            raise CannotSplit(f"its `{name}` cannot be divided among its rows")
    return items


def _widths(inputs: dict[str, Any]) -> list[int]:
    """For each row, the number of columns up to its last token or label."""
    is_used = inputs["attention_mask"].bool().cpu()
    if "labels" in inputs:
        is_used = is_used | (inputs["labels"] != -100).cpu()
    return (is_used.size(1) - is_used.flip(1).int().argmax(1)).tolist()


class CallRows:
    """The rows of some calls of `model`, numbered through. Raises `CannotSplit` if they cannot be run apart."""

    def __init__(self, calls: list[Call], model: nn.Module) -> None:
        config = plain(model).config
        self.pad_id = max(getattr(config.get_text_config(), "pad_token_id", None) or 0, 0)
        self.rows = [(call, row) for call in calls for row in range(len(call))]
        self.inputs = {call: {name: on_host(value) for name, value in call.inputs.items()} for call in calls}
        self.items: dict[tuple[Call, int], list[Item]] = {row: [] for row in self.rows}
        for call, inputs in self.inputs.items():
            for item in _media_of(inputs, config):
                self.items[call, item.row].append(item)
        self.widths = {call: _widths(inputs) for call, inputs in self.inputs.items()}
        self.cutter = Cutter.of(list(self.inputs.values()), model)

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, numbers: Iterable[int]) -> dict[str, Any]:
        """Return a model's inputs for some rows, on the host as far as they are there."""
        rows = [self.rows[number] for number in numbers]
        given = {name: value for call, _ in rows for name, value in self.inputs[call].items()}
        paddings = {"labels": -100, "support_ids": -1, "input_ids": self.pad_id}
        width = max(self.widths[call][row] for call, row in rows)
        result: dict[str, Any] = {}
        for name, value in given.items():
            if name in MEDIA:
                owned = [(call, item) for call, row in rows for item in self.items[call, row] if name in item.parts]
                parts = [torch.as_tensor(self.inputs[call][name])[item.parts[name]] for call, item in owned]
                result |= {name: _joined(parts)} if parts else {}
            elif isinstance(value, Tensor):
                # A batch with no image may lack the types of its tokens, which are then all 0
                lacking = torch.zeros_like(value[:1, :1])
                parts = [
                    self.inputs[call][name][row, None, :width] if name in call.inputs else lacking
                    for call, row in rows
                ]
                result[name] = _joined(parts, paddings.get(name, 0))
            else:
                result[name] = value
        return result

    def fill(self, numbers: list[int], outputs: Any) -> None:
        """Hand the outputs for `self.batch(numbers)` to the calls that asked for them."""
        places: dict[Call, list[int]] = {}
        for place, number in enumerate(numbers):
            places.setdefault(self.rows[number][0], []).append(place)
        for call, own in places.items():
            call.fill([self.rows[numbers[place]][1] for place in own], outputs, own)
