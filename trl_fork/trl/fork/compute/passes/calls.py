"""
Stand in for a model in a trainer's loss, so that its rows can be run in other batches than those it asks for.

The loss is first computed on zeros, to note what it asks of the model. It is computed again when there are answers.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PretrainedConfig

from trl.trainer.utils import pad

from ...data.media.ownership import Item, media_items
from ..sharing.host import moved, original
from ..sharing.media import Pixels, media_inputs, tensor_digest
from ..sharing.parts import plain
from ..sharing.planning import MEDIA
from ..sharing.support import sharing_of
from .cutting import Cutter


_PER_TOKEN = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
_OF_WHOLE_BATCH = ("output_router_logits", "output_hidden_states", "output_attentions", "score_ids", "shift_labels")


class CannotSplit(Exception):
    """The rows of a batch cannot be run apart."""


@dataclass
class OnHost:
    """Pixels that wait on the host for their pass. It is no tensor, so a trainer does not move it to the device."""

    pixels: Tensor


@dataclass(eq=False)
class Call:
    """One call of a model, from the loss of the micro-batch number `batch`."""

    inputs: dict[str, Any]
    batch: int = 0
    needs_grad: bool = False

    def __post_init__(self) -> None:
        # Reward training hands its `margin` to the model too, which does not read it
        self.inputs = {key: value for key, value in self.inputs.items() if value is not None and key != "margin"}
        if not isinstance(self.inputs.get("input_ids"), Tensor):
            raise CannotSplit("it has no `input_ids`")
        if self.inputs.get("fused_lm_head") and "labels" not in self.inputs:
            raise CannotSplit("it has no `labels`")

    def __len__(self) -> int:
        return len(self.inputs["input_ids"])

    @cached_property
    def blank(self) -> dict[str, Tensor]:
        """Outputs of the right shapes."""
        ids = self.inputs["input_ids"]
        if not self.inputs.get("fused_lm_head"):
            return {"logits": torch.zeros_like(ids[:, :1], dtype=torch.float32)}
        zeros = torch.zeros_like(ids[:, 1:], dtype=torch.float32)
        masks = {"is_top1": zeros.bool(), "label_mask": self.inputs["labels"][:, 1:] != -100}
        return dict.fromkeys(_PER_TOKEN, zeros) | masks


class Recorder:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.batch = 0

    def __call__(self, **inputs: Any) -> SimpleNamespace:
        self.calls.append(Call(inputs, self.batch, torch.is_grad_enabled()))
        return SimpleNamespace(**self.calls[-1].blank)


class Replayer:
    def __init__(self, rows: "CallRows", calls: Iterable[Call]) -> None:
        self.rows, self.calls = rows, iter(calls)

    def __call__(self, **inputs: Any) -> SimpleNamespace:
        return SimpleNamespace(**self.rows.answer(next(self.calls)))


def _on_host(calls: list[Call]) -> list[dict[str, Any]]:
    """Return each call's inputs. Tokens that were made on the device are read back, and media stay where they are."""
    tensors: dict[int, Any] = {}
    for call in calls:
        for name, value in call.inputs.items():
            if id(value) not in tensors:
                held = value.pixels if isinstance(value, OnHost) else original(value)
                tensors[id(value)] = held.cpu() if isinstance(held, Tensor) and name not in MEDIA else held
    return [{name: tensors[id(value)] for name, value in call.inputs.items()} for call in calls]


def _media_of(inputs: dict[str, Any], config: PretrainedConfig) -> list[Item]:
    """Return a batch's images and videos, or raise `CannotSplit` if some input does not belong to single rows."""
    ids, mask = inputs["input_ids"], inputs.get("attention_mask")
    if "position_ids" in inputs or not isinstance(mask, Tensor) or mask.shape != ids.shape:
        raise CannotSplit("it has `position_ids` of its own, or no `attention_mask`")
    try:
        has_media = any(name in inputs for name in MEDIA)
        items = media_items(inputs, ids.masked_fill(mask == 0, -1).numpy(), config) if has_media else []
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
    is_used = inputs["attention_mask"].bool()
    if "labels" in inputs:
        is_used = is_used | (inputs["labels"] != -100)
    return (is_used.size(1) - is_used.flip(1).int().argmax(1)).tolist()


class CallRows:
    """
    The rows of some calls of `model`, numbered through, and as much of the outputs as is known.

    Raises `CannotSplit` if the rows cannot be run apart.
    """

    def __init__(self, calls: list[Call], model: nn.Module) -> None:
        config = plain(model).config
        self.pad_id = max(getattr(config.get_text_config(), "pad_token_id", None) or 0, 0)
        self.rows = [(call, row) for call in calls for row in range(len(call))]
        self.starts = dict(zip(calls, accumulate(map(len, calls), initial=0), strict=False))
        self.inputs = dict(zip(calls, _on_host(calls), strict=True))
        self.media: list[list[Pixels]] = [[] for _ in self.rows]
        for call, inputs in self.inputs.items():
            for item in _media_of(inputs, config):
                self.media[self.starts[call] + item.row].append(Pixels.of(item, inputs))
        self.widths = [width for inputs in self.inputs.values() for width in _widths(inputs)]
        self.cutter = Cutter.of(list(self.inputs.values()), model)
        self.packer = getattr(sharing_of(model), "packer", None)
        self.outputs: dict[str, Tensor] = {}
        self.unknown_log_prob = 0.0

    def __len__(self) -> int:
        return len(self.rows)

    def numbers(self, calls: Iterable[Call]) -> list[int]:
        return [self.starts[call] + row for call in calls for row in range(len(call))]

    def key(self, number: int) -> tuple[int, ...]:
        """A hash of all that a model gets of a row."""
        tokens = self._tokens([number], torch.device("cpu")).values()
        media = (pixels.digest for pixels in self.media[number])
        return tensor_digest(value for value in tokens if isinstance(value, Tensor)), *media

    def _tokens(self, numbers: list[int], device: torch.device) -> dict[str, Any]:
        rows = [self.rows[number] for number in numbers]
        given = {name: value for call, _ in rows for name, value in self.inputs[call].items() if name not in MEDIA}
        paddings = {"labels": -100, "support_ids": -1, "input_ids": self.pad_id}
        width = max(self.widths[number] for number in numbers)
        for name, value in given.items():
            if isinstance(value, Tensor):
                # A batch with no image may lack the types of its tokens, which are then all 0
                parts = [
                    self.inputs[call][name][row, :width] if name in call.inputs else value[0, :0] for call, row in rows
                ]
                given[name] = pad(parts, paddings.get(name, 0))
        return moved(given, device)

    def batch(self, numbers: list[int], device: torch.device) -> dict[str, Any]:
        """Return a model's inputs for some rows."""
        media = (pixels for number in numbers for pixels in self.media[number])
        return self._tokens(numbers, device) | media_inputs(media, device)

    def run(
        self, numbers: list[int], model: nn.Module, forward: Callable[..., Any], device: torch.device, room: int
    ) -> Any:
        """Call the `forward` of `model` on some rows, keep the outputs, and return them. With no rows, run a short one."""
        index = torch.tensor(numbers, dtype=torch.long).to(device, non_blocking=True)
        running = numbers or [self.widths.index(min(self.widths))]
        sharing, sequences = sharing_of(model), self.cutter.sequences
        if sharing is None or sequences is None or sharing.packer != self.packer:
            outputs = forward(**self.batch(running, device))
        else:
            with sharing.expecting([sequences[number] for number in running], room):
                outputs = forward(**self._tokens(running, device) | {"use_cache": False})
        for name in (*_PER_TOKEN, "logits"):
            if outputs.get(name) is not None:
                self.keep(name, index, outputs[name][: len(numbers)])
        return outputs

    def keep(self, name: str, index: Tensor, values: Tensor) -> None:
        if name in _PER_TOKEN:  # the pass has a padded length of its own
            width = max(inputs["input_ids"].size(1) for inputs in self.inputs.values()) - 1
            values = F.pad(values, (0, width - values.size(1)))
        if name not in self.outputs:
            unknown = self.unknown_log_prob if name == "log_probs" else 0
            self.outputs[name] = values.new_full((len(self), values.size(1)), unknown)
        known = self.outputs[name].detach()  # earlier passes have had their backward pass
        self.outputs[name] = known.index_copy(0, index.to(known.device), values.to(known))

    def answer(self, call: Call) -> dict[str, Tensor]:
        own = slice(self.starts[call], self.starts[call] + len(call))
        width = call.inputs["input_ids"].size(1) - 1 if call.inputs.get("fused_lm_head") else None
        known = {name: values[own, :width] for name, values in self.outputs.items()}
        return {name: value.to(known.get("log_probs", value).device) for name, value in call.blank.items()} | known
