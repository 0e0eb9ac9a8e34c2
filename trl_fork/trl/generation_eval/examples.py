"""Cut raw rows into the prompt that inference would use and the reference answer."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
from datasets import Dataset, IterableDataset

from ..data_utils import _tokenize, common_prefix_length, maybe_convert_to_chatml, prepare_multimodal_messages
from ..media import MEDIA_COLUMNS, MediaRow, has_media, image_size, naming_row, split_media, undecoded


_CONSUMED = {"prompt", "completion", "messages", "conversations", *MEDIA_COLUMNS}
_CONSUMED |= {"input_ids", "labels", "attention_mask", "completion_mask", "assistant_masks"}


@dataclass
class Example:
    """
    One row, ready to generate from.

    Args:
        prompt (`str`):
            The text that the model is given, with the chat template applied.
        prompt_ids (`list[int]`):
            Its tokens. Each image or video is still one placeholder.
        reference (`str`, *optional*):
            The expected answer.
        columns (`dict[str, Any]`):
            The row's other columns.
        media (`MediaRow`, *optional*):
            Its images and videos, not yet decoded.
        pixels (`int`):
            The area of its images, by which rows of similar length are batched together.
    """

    prompt: str
    prompt_ids: list[int]
    reference: str | None
    columns: dict[str, Any] = field(default_factory=dict)
    media: MediaRow | None = None
    pixels: int = 0


def is_plain(value: Any) -> bool:
    """Whether `value` can be written as strict JSON."""
    if isinstance(value, list):
        return all(map(is_plain, value))
    if isinstance(value, dict):
        return all(map(is_plain, value.values()))
    return math.isfinite(value) if isinstance(value, float) else value is None or isinstance(value, str | int)


def _content(message: Mapping[str, Any]) -> str | None:
    content = message.get("content")
    return "".join(part.get("text") or "" for part in content) if isinstance(content, list) else content


class ExampleBuilder:
    def __init__(self, trainer: Any) -> None:
        self.processor, self.tokenizer, self.is_vlm = trainer.processing_class, trainer._tokenizer, trainer._is_vlm

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]

    def _media(self, row: Mapping[str, Any], prompt: Any) -> MediaRow | None:
        row = {key: row[key] for key in MEDIA_COLUMNS if key in row} | {"prompt": prompt}
        if not has_media(row):
            return None
        if not self.is_vlm:
            raise ValueError("it has an image or a video, but the model takes only text.")
        return split_media(row, "prompt", self.processor)

    def _from_chat(self, row: Mapping[str, Any], prompt: list[Any], answer: Any) -> Example:
        tools = row.get("tools")
        kwargs = {"tools": (json.loads(tools) if isinstance(tools, str) else tools) or None, "tokenize": False}
        kwargs |= row.get("chat_template_kwargs") or {}
        media = self._media(row, prompt)
        structured = prepare_multimodal_messages if self.is_vlm else list
        messages = media.content if media else structured(prompt)
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True, **kwargs)
        if isinstance(answer, list) and answer and answer[0].get("tool_calls"):  # only the template can spell these
            whole = self._encode(self.processor.apply_chat_template(messages + structured(answer[:1]), **kwargs))
            start = common_prefix_length(self._encode(text), whole)
            answer = self.tokenizer.decode(whole[start:], skip_special_tokens=True).strip()
        elif isinstance(answer, list):
            answer = _content(answer[0]) if answer else None
        return Example(text, self._encode(text), answer, media=media)

    def _from_text(self, row: Mapping[str, Any], prompt: str, answer: Any) -> Example:
        if answer is not None and not isinstance(answer, str):
            raise ValueError("its `prompt` is a string, but its `completion` is not. Give both the same form.")
        answer = answer and answer.removesuffix(self.tokenizer.eos_token or "")
        if media := self._media(row, prompt):
            return Example(media.content, self._encode(media.content), answer, media=media)
        ids = _tokenize(self.processor, prompt)["input_ids"]
        if ids[-1:] == [self.tokenizer.eos_token_id] and not prompt.endswith(self.tokenizer.eos_token):
            ids = ids[:-1]  # the tokenizer closes every text with EOS
        return Example(prompt, ids, answer)

    def _from_tokens(self, row: Mapping[str, Any], needs_reference: bool) -> Example | None:
        ids = np.asarray(row["input_ids"])
        masks = [np.asarray(row[key]) != 0 for key in ("completion_mask", "assistant_masks") if key in row]
        masks += [np.asarray(row["labels"]) != -100] if "labels" in row else []
        if "seq_lengths" in row or any(mask.shape != ids.shape for mask in masks):
            return None
        real = np.asarray(row.get("attention_mask", np.ones_like(ids))) != 0
        ids, trained = ids[real], np.logical_and.reduce([real, *masks])[real]
        starts = np.flatnonzero(trained[1:] & ~trained[:-1]) + 1
        if len(starts):
            answer = ids[starts[-1] :][trained[starts[-1] :]].tolist()
            if self.tokenizer.eos_token_id in answer:
                answer = answer[: answer.index(self.tokenizer.eos_token_id)]
            prompt, reference = ids[: starts[-1]].tolist(), self.tokenizer.decode(answer, skip_special_tokens=True)
            return Example(self.tokenizer.decode(prompt), prompt, reference)
        return None if needs_reference or masks else Example(self.tokenizer.decode(ids), ids.tolist(), None)

    def __call__(self, row: Any, needs_reference: bool) -> Example:
        row = dict(row) if isinstance(row, Mapping) else {}
        if row.get("conversations"):
            turns = [dict(turn) for turn in row.pop("conversations")]
            roles = {"human": "user", "gpt": "assistant"}
            messages = maybe_convert_to_chatml({"conversations": turns})["messages"]
            row["messages"] = [turn | {"role": roles.get(turn["role"], turn["role"])} for turn in messages]
        prompt, answer, example = row.get("prompt"), row.get("completion"), None
        if answer is None and (messages := row.get("messages")):
            answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
            has_answer = answers and (needs_reference or answers[-1] == len(messages) - 1)
            prompt, answer = (messages[: answers[-1]], messages[answers[-1] :]) if has_answer else (messages, None)
        if isinstance(prompt, list) and prompt:
            example = self._from_chat(row, prompt, answer)
        elif isinstance(prompt, str):
            example = self._from_text(row, prompt, answer)
        elif "input_ids" in row:
            example = self._from_tokens(row, needs_reference)

        if example is None or not example.prompt_ids:
            raise ValueError(
                f"it has no prompt to generate from (its columns: {list(row)}). `predict_with_generate` needs `prompt` "
                "and `completion`, `messages` with a turn before the answer, or `labels` that are -100 on the prompt."
            )
        if needs_reference and example.reference is None:
            raise ValueError(
                "it has no answer to compare with. Add a `completion` or an assistant turn, or use `predict`."
            )
        example.columns = {key: value for key, value in row.items() if key not in _CONSUMED}
        example.pixels = sum(math.prod(image_size(item)) for item in example.media.images) if example.media else 0
        return example


def build_examples(trainer: Any, dataset: Any, name: str, needs_reference: bool, limit: int | None) -> list[Example]:
    """Return an example for each of the first `limit` rows, or raise an error that names the first unusable row."""
    rows = undecoded(dataset)
    if isinstance(rows, IterableDataset) or (isinstance(rows, Dataset) and rows.format["type"] != "custom"):
        rows = rows.with_format(None)
    elif hasattr(rows, "__len__"):
        rows = map(rows.__getitem__, range(len(rows)))
    builder, examples = ExampleBuilder(trainer), []
    for index, row in enumerate(islice(rows, limit)):
        with naming_row(index, name):
            examples.append(builder(row, needs_reference))
    if not examples:
        raise ValueError(f"The {name} dataset is empty, so there is nothing to generate from.")
    return examples
