"""Turn an example into the tokens that the model gets for it at inference, and say which of them are trained."""

import functools
import os
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import groupby
from typing import Any

import numpy as np
from jinja2 import TemplateError
from transformers import ProcessorMixin

from ..data_utils import common_prefix_length, parse_tool_arguments
from .example import Content, Example
from .reading import warn
from .turns import Message, is_masked


_MARK = "\ue000zq\ue001"  # stands in for a turn, to find where the template puts it
_EXCHANGE = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}]


@dataclass
class Tokens:
    """A text, its `ids`, in which an image or a video is one placeholder, and for each id whether it is `trained`."""

    text: str
    ids: list[int]
    trained: np.ndarray


@dataclass
class Encoded:
    """An example with one sequence for each answer. They have their first `prompt_length` tokens in common."""

    example: Example
    sequences: list[Tokens]
    prompt_length: int


def carried(mask: np.ndarray, ids: list[int], other_ids: list[int]) -> np.ndarray:
    """Carry a mask over to another tokenization of the text. It is false on the tokens that only `other_ids` has."""
    start = common_prefix_length(ids, other_ids)
    end = common_prefix_length(ids[start:][::-1], other_ids[start:][::-1])
    matcher = SequenceMatcher(None, ids[start : len(ids) - end], other_ids[start : len(other_ids) - end], False)
    blocks = [(0, 0, start), (len(ids) - end, len(other_ids) - end, end)]
    blocks += [(start + old, start + new, size) for old, new, size in matcher.get_matching_blocks()]
    result = np.zeros(len(other_ids), dtype=bool)
    for old, new, size in blocks:
        result[new : new + size] = mask[old : old + size]
    return result


@dataclass
class Encoder:
    """
    Args:
        processing_class:
            The model's tokenizer or processor.
        chat_template (`str`, *optional*):
            A template to use in place of its own.
        trains_prompt (`bool`):
            Whether the prompt's tokens are trained too.
        assistant_only (`bool`):
            Whether only the assistant's turns are trained. With one answer, the template must mark them.
        beside_media (`bool`):
            Whether other rows may have media, so that a text row must not hold their placeholder token.
        is_quiet (`bool`):
            Whether to say nothing of a prompt whose tokens change when an answer follows. That is said once.
    """

    processing_class: Any
    chat_template: str | None = None
    trains_prompt: bool = False
    assistant_only: bool = False
    beside_media: bool = False
    is_quiet: bool = False

    @property
    def is_vlm(self) -> bool:
        return isinstance(self.processing_class, ProcessorMixin)

    @property
    def tokenizer(self) -> Any:
        return self.processing_class.tokenizer if self.is_vlm else self.processing_class

    @functools.cached_property
    def media_ids(self) -> list[int]:
        """The tokens that stand for an image or a video."""
        owners = (self.processing_class, self.tokenizer) if self.is_vlm else ()
        tokens = {str(getattr(owner, f"{kind}_token", None)) for owner in owners for kind in ("image", "video")}
        added = self.tokenizer.get_added_vocab() if tokens else {}
        return [added[token] for token in sorted(tokens) if token in added]

    @functools.cached_property
    def text_inputs(self) -> dict[str, Any]:
        """What the processor gives for a short text."""
        return dict(self.processing_class(text=["a"], return_tensors="pt"))

    @functools.cached_property
    def closing(self) -> str:
        """What the template writes after the last answer, or nothing if there is no template."""
        try:
            return self.render(_EXCHANGE).partition(_MARK)[2]
        except (TemplateError, ValueError):
            return ""

    def _templated(self, messages: list[Message]) -> list[Message]:
        messages = parse_tool_arguments({"messages": messages}, self.processing_class, self.chat_template)["messages"]
        if not self.is_vlm:
            return messages
        return [
            turn | {"content": [{"type": "text", "text": turn["content"]}]}
            if isinstance(turn.get("content"), str)
            else turn
            for turn in messages
        ]

    def render(self, messages: list[Message], **kwargs: Any) -> str:
        kwargs = {"chat_template": self.chat_template, "tokenize": False} | kwargs
        return self.processing_class.apply_chat_template(self._templated(messages), **kwargs)

    def adds_special_tokens(self, text: str, is_chat: bool) -> bool:
        """A tokenizer leaves them to the chat template. A processor adds them, unless the text starts with BOS."""
        if not self.is_vlm:
            return not is_chat
        bos = self.tokenizer.bos_token
        is_longer = self.text_inputs["input_ids"].size(1) > len(self.tokenizer.encode("a", add_special_tokens=False))
        return is_longer and not (bos and text.startswith(bos))

    def _tokenize(self, text: str, is_chat: bool, **kwargs: Any) -> Any:
        return self.tokenizer(text, add_special_tokens=self.adds_special_tokens(text, is_chat), **kwargs)

    def _closed(self, text: str) -> str:
        """End a plain answer with EOS, unless it has one or, for a processor, was rendered with the template."""
        eos = self.tokenizer.eos_token
        if eos is None:
            return text
        if self.is_vlm and text.rstrip().endswith((eos, self.closing.strip() or eos)):
            return text
        return text if text.endswith(eos) else text + eos

    def _prompt(self, example: Example) -> Tokens:
        text = example.prompt
        if example.is_chat:
            text = self.render(text, **{"add_generation_prompt": True} | example.template_kwargs)
        ids = self._tokenize(text, example.is_chat)["input_ids"]
        if ids[-1:] == [self.tokenizer.eos_token_id] and not text.endswith(self.tokenizer.eos_token):
            ids = ids[:-1]  # the tokenizer closes every text with EOS
        return Tokens(text, ids, np.zeros(len(ids), dtype=bool))

    def _span(self, example: Example, turns: list[Message], index: int, text: str) -> tuple[int, int]:
        """Where in `text` a turn's content starts, and where the turn ends."""
        marked = {"role": turns[index]["role"], "content": _MARK}
        try:
            other = self.render([*turns[:index], marked, *turns[index + 1 :]], **example.template_kwargs)
        except TemplateError:  # the tool's answer that follows needs a call
            marked["tool_calls"] = [{"type": "function", "function": {"name": _MARK, "arguments": {_MARK: _MARK}}}]
            other = self.render([*turns[:index], marked, *turns[index + 1 :]], **example.template_kwargs)
        start = len(os.path.commonprefix([other.partition(_MARK)[0], text]))
        after = os.path.commonprefix([other.rpartition(_MARK)[2][::-1], text[start:][::-1]])[::-1]
        return start, len(text) - len(after) + len(os.path.commonprefix([after, self.closing]))

    def _outside(self, example: Example, turns: list[Message], skipped: list[bool], text: str) -> np.ndarray:
        """For each token of `text`, whether it lies outside the skipped turns and the headers around them."""
        offsets = np.array(self._tokenize(text, True, return_offsets_mapping=True)["offset_mapping"])
        result = np.ones(len(offsets), dtype=bool)
        for is_skipped, group in groupby(range(len(turns)), skipped.__getitem__):
            run = list(group)
            if not is_skipped:
                continue
            first, last = run[0], run[-1]
            follows_answer = first > 0 and turns[first - 1]["role"] == "assistant"
            precedes_answer = last + 1 < len(turns) and turns[last + 1]["role"] == "assistant"
            start = self._span(example, turns, first - follows_answer, text)[follows_answer]
            end = self._span(example, turns, last + precedes_answer, text)[not precedes_answer]
            end = len(text) if last + 1 == len(turns) else end
            # A token that reaches into the next answer belongs to that answer
            reaches_on = precedes_answer & (offsets[:, 1] > end)
            result &= ~((offsets[:, 1] > start) & (offsets[:, 0] < end) & ~reaches_on)
        return result

    def _marked_by_template(self, example: Example, turns: list[Message], ids: list[int]) -> np.ndarray:
        kwargs = {"chat_template": self.chat_template or self.processing_class.chat_template} | example.template_kwargs
        output = self.tokenizer.apply_chat_template(
            self._templated(turns), tokenize=True, return_dict=True, return_assistant_tokens_mask=True, **kwargs
        )
        if not any(output["assistant_masks"]):
            raise ValueError(
                "`assistant_only_loss=True` leaves nothing of it to train on. Give it an assistant turn, and check that "
                "the chat template has `{% generation %}` blocks."
            )
        return carried(np.array(output["assistant_masks"], dtype=bool), output["input_ids"], ids)

    def _sequence(self, example: Example, answer: Content) -> Tokens:
        if isinstance(answer, str):
            text = example.prompt + self._closed(answer)
            ids = self._tokenize(text, False)["input_ids"]
            return Tokens(text, ids, np.ones(len(ids), dtype=bool))
        turns = example.prompt + answer
        text = self.render(turns, **example.template_kwargs)
        ids = self._tokenize(text, True)["input_ids"]
        trained = np.ones(len(ids), dtype=bool)
        is_pair = len(example.answers) == 2
        if self.assistant_only and not is_pair:
            trained &= self._marked_by_template(example, turns, ids)
        start = 0 if self.trains_prompt else len(example.prompt)
        skips_others = self.assistant_only and is_pair
        skipped = [
            index >= start and (is_masked(turn) or (skips_others and turn["role"] != "assistant"))
            for index, turn in enumerate(turns)
        ]
        if any(skipped):
            trained &= self._outside(example, turns, skipped, text)
        return Tokens(text, ids, trained)

    def _spelt_out(self, tokens: Tokens) -> Tokens:
        """Write each placeholder token as ordinary text, since no image stands behind it."""
        pieces = [[token] for token in tokens.ids]
        for index in np.flatnonzero(np.isin(tokens.ids, self.media_ids)):
            word = self.tokenizer.convert_ids_to_tokens(tokens.ids[index])
            pieces[index] = sum(self.tokenizer([word[:1], word[1:]], add_special_tokens=False)["input_ids"], [])
        ids = [token for piece in pieces for token in piece]
        return Tokens(tokens.text, ids, tokens.trained.repeat([len(piece) for piece in pieces]))

    def _fitted(self, example: Example, tokens: Tokens) -> Tokens:
        if not example.media:
            has_placeholder = self.beside_media and not set(self.media_ids).isdisjoint(tokens.ids)
            return self._spelt_out(tokens) if has_placeholder else tokens
        for kind, sources in (("image", example.media.images), ("video", example.media.videos)):
            token = getattr(self.processing_class, f"{kind}_token", None)
            if sources and token is not None and (count := tokens.text.count(str(token))) != len(sources):
                raise ValueError(
                    f"it has {len(sources)} {kind}(s), but {count} of `{token}` once the chat template is applied. Remove "
                    f"that token from its text, and keep each {kind} in a turn whose {kind}s the template writes."
                )
        return tokens

    def prompt(self, example: Example) -> Encoded:
        """Encode the prompt alone, ready to generate from."""
        tokens = self._fitted(example, self._prompt(example))
        return Encoded(example, [tokens], len(tokens.ids))

    def __call__(self, example: Example) -> Encoded:
        """Encode each answer with its prompt. It starts where its tokens part from those of the prompt alone."""
        sequences = [self._fitted(example, self._sequence(example, answer)) for answer in example.answers]
        if not sequences:
            raise ValueError("it has no answer. Add one, or remove the row.")
        length = 0
        if example.prompt or (len(sequences) == 2 and not example.is_chat):
            prompt = self._prompt(example)
            prompt = prompt if example.media else self._fitted(example, prompt)
            length = min(common_prefix_length(prompt.ids, sequence.ids) for sequence in sequences)
            if length < len(prompt.ids) and not self.is_quiet:
                self.is_quiet = True
                warn(
                    f"A prompt ends in {self.tokenizer.decode(prompt.ids[length:])!r} at inference, but not before its "
                    "answer, so the answer is trained from where they part. To avoid that, use a chat template that "
                    "writes the prompt the same way in both, or end the prompt on a token boundary."
                )
        for sequence in sequences if not self.trains_prompt else ():
            sequence.trained[:length] = False
        return Encoded(example, sequences, length)
