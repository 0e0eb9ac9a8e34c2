"""
Stand in for a model in a trainer's loss, so that its rows can be run in other batches than those it asks for.

The loss is first computed on zeros, to note what it asks of the model. It is computed again when there are answers.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..media.ownership import Item
from .host import original
from .media import CannotPack
from .planning import MEDIA, Packer


_FOR_THE_HEAD = ("labels", "support_ids", "fused_lm_head")
_PER_TOKEN = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1", "label_mask")


@dataclass(eq=False)
class Call:
    """One call of a model, from the loss of the micro-batch number `batch`, and as much of the answer as is known."""

    inputs: dict[str, Any]
    batch: int
    needs_grad: bool
    outputs: dict[str, Tensor] = field(init=False)

    def __post_init__(self) -> None:
        ids = self.inputs["input_ids"]
        if self.inputs.get("fused_lm_head"):
            self.outputs = dict.fromkeys(_PER_TOKEN, torch.zeros_like(ids[:, 1:], dtype=torch.float32))
            self.outputs["is_top1"] = torch.zeros_like(ids[:, 1:], dtype=torch.bool)
            self.outputs["label_mask"] = self.inputs["labels"][:, 1:] != -100
        else:
            self.outputs = {"logits": torch.zeros_like(ids[:, :1], dtype=torch.float32)}

    def __len__(self) -> int:
        return len(self.inputs["input_ids"])

    def fill(self, rows: list[int], outputs: Any, places: list[int]) -> None:
        """Take the rows `places` of a pass's outputs as the answers to `rows`."""
        for name, known in self.outputs.items():
            if outputs.get(name) is not None:
                values = outputs[name][places, : known.size(1)]
                self.outputs[name] = known.to(values).index_put((torch.tensor(rows, device=values.device),), values)

    def detach(self) -> None:
        self.outputs = {name: values.detach() for name, values in self.outputs.items()}


class Recorder:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.batch = 0

    def __call__(self, **inputs: Any) -> SimpleNamespace:
        inputs = {key: value for key, value in inputs.items() if value is not None and key != "margin"}  # of the loss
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


class Rows:
    """The rows of some calls, numbered through. Raises `CannotPack` if they cannot be put into other batches."""

    def __init__(self, calls: list[Call], packer: Packer) -> None:
        self.packer = packer
        self.rows = [(call, row) for call in calls for row in range(len(call))]
        self.items: dict[tuple[Call, int], list[Item]] = {row: [] for row in self.rows}
        for call in calls:
            if "position_ids" in call.inputs:
                raise CannotPack("it has `position_ids` of its own")
            for item in packer.read(_for_the_backbone(call.inputs)).items:
                self.items[call, item.row].append(item)
        self.keys = packer.read(_for_the_backbone(self.batch(range(len(self.rows))))).keys

    def batch(self, numbers: Iterable[int]) -> dict[str, Any]:
        """A model's inputs for some rows, on the host as far as they are there."""
        rows = [self.rows[number] for number in numbers]
        given = {name: value for call, _ in rows for name, value in call.inputs.items()}
        pad_id = self.packer.config.get_text_config().pad_token_id
        paddings = {"labels": -100, "support_ids": -1, "input_ids": max(pad_id or 0, 0)}
        result: dict[str, Any] = {}
        for name, value in given.items():
            if name in MEDIA:
                owned = [(call, item) for call, row in rows for item in self.items[call, row] if name in item.parts]
                parts = [torch.as_tensor(original(call.inputs[name]))[item.parts[name]] for call, item in owned]
                result |= {name: _joined(parts)} if parts else {}
            elif isinstance(value, Tensor):
                # A batch with no image may lack the types of its tokens, which are then all 0
                lacking = torch.zeros_like(original(value)[:1, :1])
                parts = [
                    original(call.inputs[name])[row, None] if name in call.inputs else lacking for call, row in rows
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


def _for_the_backbone(inputs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name not in _FOR_THE_HEAD}
