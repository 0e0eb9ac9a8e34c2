"""Turn examples into the tokens that the model gets for them at inference, and say which of them are trained."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import groupby, pairwise
from typing import Any, TypeAlias

import numpy as np
from jinja2 import TemplateError
from tokenizers import Encoding
from transformers import BatchEncoding, PreTrainedTokenizerBase, ProcessorMixin

from trl.data_utils import parse_tool_arguments

from ..data.example import Content, Example
from ..data.layouts.turns import Message, fitted_to
from .masks import Mask, asks_for_prompt
from .spans import TURN_KEY, Spans, marked_template


ProcessingClass: TypeAlias = PreTrainedTokenizerBase | ProcessorMixin

_STAND_IN = "\ue000zq\ue001"  # for the text of a turn, to find what the template puts around it
_HEADER_TOKENS = 16
_WINDOW, _CONTEXT = 4_000_000, 1000  # characters
_WORD_END = re.compile(r"\S(?= )")
_EXCHANGE: list[Message] = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _STAND_IN}]


@dataclass
class Tokens:
    """
    A text and its `ids`, in which an image or a video is one placeholder.

    For each id, `trained` says whether it is. `given_labels` are the user's own, which may not line up.
    """

    text: str
    ids: list[int]
    trained: np.ndarray
    given_labels: np.ndarray | None = None

    @property
    def labels(self) -> np.ndarray:
        return np.where(self.trained, self.ids, -100) if self.given_labels is None else self.given_labels


@dataclass
class Encoded:
    """
    An example with one sequence for each answer, which have their first `prompt_length` tokens in common.

    `lost_prompt` are the tokens that end the prompt at inference, but not before an answer.
    """

    example: Example
    sequences: list[Tokens]
    prompt_length: int
    lost_prompt: list[int] = field(default_factory=list)


@dataclass
class _Draft:
    """A text that is yet to be tokenized, and the conversation that it was rendered from, if any."""

    example: Example
    text: str
    messages: list[Message] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)
    spans: Spans | None = None
    mask: Mask | None = None
    encoding: Encoding | None = None


@dataclass
class Renderer:
    """
    Args:
        processing_class:
            The model's tokenizer or processor.
        chat_template (`str`, *optional*):
            A template to use in place of its own.
        trains_prompt (`bool`):
            Whether the prompt's tokens are trained too.
        assistant_only (`bool`, *optional*):
            Whether only the assistant's turns are trained, as they are in any conversation with marks.
        beside_media (`bool`):
            Whether other rows may have media, so that a text row must not hold their placeholder token.
    """

    processing_class: PreTrainedTokenizerBase | ProcessorMixin
    chat_template: str | None = None
    trains_prompt: bool = False
    assistant_only: bool | None = False
    beside_media: bool = False
    _headers: dict[str, str] = field(default_factory=dict, init=False, repr=False, compare=False)
    _tails: dict[str, list[int]] = field(default_factory=dict, init=False, repr=False, compare=False)

    @cached_property
    def is_vlm(self) -> bool:
        return isinstance(self.processing_class, ProcessorMixin)

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.processing_class.tokenizer if self.is_vlm else self.processing_class

    @cached_property
    def media_ids(self) -> list[int]:
        """The tokens that stand for an image or a video."""
        owners = (self.processing_class, self.tokenizer) if self.is_vlm else ()
        tokens = {str(getattr(owner, f"{kind}_token", None)) for owner in owners for kind in ("image", "video")}
        added = self.tokenizer.get_added_vocab() if tokens else {}
        return [added[token] for token in sorted(tokens) if token in added]

    @cached_property
    def _added_ids(self) -> frozenset[int]:
        return frozenset(self.tokenizer.get_added_vocab().values())

    @cached_property
    def _sanitizes(self) -> bool:
        return getattr(self.tokenizer, "sanitize_control_tokens", False)

    @cached_property
    def text_inputs(self) -> BatchEncoding:
        """What the processor gives for a short text."""
        return self.processing_class(text=["a"], return_tensors="pt")

    @cached_property
    def closing(self) -> str:
        """What the template writes after the last answer, or nothing if there is no template."""
        try:
            return self.render(_EXCHANGE).partition(_STAND_IN)[2]
        except (TemplateError, ValueError):
            return ""

    def fingerprint(self) -> object:
        """All that decides the tokens. `datasets` would take seconds to hash a large tokenizer itself."""
        tokenizer = self.tokenizer
        if not hasattr(tokenizer, "backend_tokenizer"):
            return self
        settings = {name: value for name, value in vars(tokenizer).items() if isinstance(value, str | int)}
        templates = self.chat_template, self.processing_class.chat_template, tokenizer.special_tokens_map
        kinds = type(self), type(self.processing_class), self.trains_prompt, self.assistant_only, self.beside_media
        return tokenizer.backend_tokenizer.to_str(), settings, templates, kinds

    def header(self, template_kwargs: dict[str, Any]) -> str:
        """What the template writes to prompt for an answer."""
        kwargs = {key: value for key, value in template_kwargs.items() if key != "tools"}
        if repr(kwargs) not in self._headers:
            prompt = self.spans(_EXCHANGE[:1], kwargs | {"add_generation_prompt": True})
            shared = len(os.path.commonprefix([prompt.text, self.render(_EXCHANGE[:1], **kwargs)]))
            _, end = prompt.extents().get(0, (0, shared))
            self._headers[repr(kwargs)] = prompt.text[min(shared, end) :]
        return self._headers[repr(kwargs)]

    @cached_property
    def _template_text(self) -> str:
        return str(self.chat_template or self.processing_class.chat_template)

    def _templated(self, messages: list[Message]) -> list[Message]:
        messages = [fitted_to(self._template_text, turn) for turn in messages]
        if any("tool_calls" in turn for turn in messages):
            row = parse_tool_arguments({"messages": messages}, self.processing_class, self.chat_template)
            messages = row["messages"]
        return list(map(_with_parts, messages)) if self.is_vlm else messages

    def refuse_no_template(self) -> None:
        is_own = type(self.tokenizer).__name__.startswith("MistralCommon")  # it needs none
        if self.chat_template is None and self.processing_class.chat_template is None and not is_own:
            raise ValueError(
                "it is a conversation, but the model has no chat template. Set `chat_template_path`, in SFT or reward "
                "training, to a chat model or a `.jinja` file, or start from a model that has one."
            )

    def _apply(self, conversations: object, kwargs: dict[str, Any]) -> Any:
        self.refuse_no_template()
        kwargs = {"chat_template": self.chat_template, "tokenize": False} | kwargs
        return self.processing_class.apply_chat_template(conversations, **kwargs)

    def render(self, messages: list[Message], **kwargs: Any) -> Any:
        """Apply the chat template."""
        return self._apply(self._templated(messages), kwargs)

    def _write(self, drafts: list[_Draft]) -> None:
        """Render the conversations that have no text yet, in one call for each run with the same arguments."""
        has_offsets = hasattr(self.tokenizer, "backend_tokenizer")
        waiting = (draft for draft in drafts if not draft.text and draft.messages)
        for (kwargs, has_mask), group in groupby(waiting, lambda draft: (draft.kwargs, draft.mask is not None)):
            run = list(group)
            if has_mask and has_offsets:
                for draft, spans in zip(run, self._all_spans([item.messages for item in run], kwargs), strict=True):
                    spans.settle(draft.messages, self.header(kwargs), self.closing)
                    draft.text, draft.spans = spans.text, spans
                continue
            conversations = [self._templated(draft.messages) for draft in run]
            for draft, text in zip(run, self._apply(conversations, kwargs), strict=True):
                draft.text = text

    def _all_spans(self, conversations: list[list[Message]], kwargs: dict[str, Any]) -> Iterator[Spans]:
        self.refuse_no_template()
        template = self.chat_template or self.processing_class.chat_template
        if not isinstance(template, str):  # it has several by name, or none
            template = (
                template["default"] if self.is_vlm else self.tokenizer.get_chat_template(None, kwargs.get("tools"))
            )
        numbered: Any = [[turn | {TURN_KEY: at} for at, turn in enumerate(messages)] for messages in conversations]
        texts = self._apply(
            list(map(self._templated, numbered)), kwargs | {"chat_template": marked_template(template)}
        )
        for messages, spans in zip(conversations, map(Spans.parse, texts), strict=True):
            # A template may write whole messages out
            yield Spans.parse(self.render(messages, **kwargs)) if TURN_KEY in spans.text else spans

    def spans(self, messages: list[Message], kwargs: dict[str, Any]) -> Spans:
        return next(self._all_spans([messages], kwargs))

    def adds_special_tokens(self, text: str, is_chat: bool) -> bool:
        """
        Whether to tokenize `text` with special tokens.

        A tokenizer leaves them to the chat template, and a processor does not. Neither adds a second BOS.
        """
        bos = self.tokenizer.bos_token
        if bos and text.startswith(bos):
            return False
        if not self.is_vlm:
            return not is_chat
        return self.text_inputs["input_ids"].size(1) > len(self.tokenizer.encode("a", add_special_tokens=False))

    def _closed(self, text: str) -> str:
        """End a plain answer with EOS, unless it has one or was rendered with the template."""
        eos = self.tokenizer.eos_token
        if eos is None or text.rstrip().endswith((eos, self.closing.strip() or eos) if self.is_vlm else eos):
            return text
        return text + eos

    def _prompt_draft(self, example: Example) -> _Draft:
        if not example.is_chat:
            return _Draft(example, example.prompt)
        kwargs = {"add_generation_prompt": True} | example.template_kwargs
        return _Draft(example, "", example.prompt, kwargs)

    def _draft(self, example: Example, answer: Content) -> _Draft:
        if not example.is_chat:
            return _Draft(example, example.prompt + self._closed(answer))
        messages, kwargs = example.prompt + answer, example.template_kwargs
        mask = Mask.of(example, messages, self.assistant_only, self.trains_prompt)
        return _Draft(example, "", messages, kwargs, mask=mask)

    def _ids_of(self, messages: list[Message], kwargs: dict[str, Any]) -> list[int]:
        if not self.is_vlm:
            return self.render(messages, **kwargs, tokenize=True, return_dict=False)
        text = self.render(messages, **kwargs)
        return self.tokenizer.encode(text, add_special_tokens=self.adds_special_tokens(text, True))

    def _by_prefixes(self, draft: _Draft, mask: Mask, ids: list[int]) -> np.ndarray:
        """Where a turn cannot be found otherwise, an answer is what it adds to its prompt's tokens."""
        trained = np.zeros(len(ids), dtype=bool)
        for index in np.flatnonzero(mask.trained):
            prompt = self._ids_of(draft.messages[:index], draft.kwargs | {"add_generation_prompt": True})
            answered = self._ids_of(draft.messages[: index + 1], draft.kwargs)
            if ids[: len(prompt)] != prompt or draft.messages[index]["role"] != "assistant":
                raise ValueError(
                    f"message {index} is to be trained, but it is not found in what the chat template writes. Use a "
                    "template with `{% generation %}` blocks or, to train every turn, set `assistant_only_loss=False`."
                )
            trained[len(prompt) : len(answered)] = True
        return trained

    def _tokens(self, draft: _Draft, ids: list[int], encoding: Encoding | None) -> Tokens:
        # Such a tokenizer may make other tokens of a conversation than of its text
        if (self._sanitizes or encoding is None) and draft.messages and not self.is_vlm:
            own = self._ids_of(draft.messages, draft.kwargs)
            ids, encoding = own, encoding if own == ids else None
        draft.encoding = encoding
        tokens = Tokens(draft.text, ids, np.ones(len(ids), dtype=bool))
        if draft.spans and draft.mask and encoding is not None and draft.mask.is_found_in(draft.spans):
            offsets = np.array(encoding.offsets, dtype=int).reshape(-1, 2)
            tokens.trained = draft.mask(draft.spans, draft.spans.of_tokens(offsets, draft.messages), offsets)
        elif draft.mask is not None:
            tokens.trained = self._by_prefixes(draft, draft.mask, ids)
        return self._fitted(draft.example, tokens)

    def _in_windows(self, draft: _Draft, adds_special_tokens: bool) -> list[int]:
        """A tokenizer takes hundreds of bytes for each character. Each window is read after the words before it."""
        text, encode = draft.text, partial(self.tokenizer.encode, verbose=False)
        if draft.messages:
            raise ValueError(f"it has {len(text):,} characters, and a conversation may have {_WINDOW:,}. Shorten it.")
        spaces = (_WORD_END.search(text, start, start + _CONTEXT) or start for start in range(0, len(text), _WINDOW))
        _, *cuts = (space if isinstance(space, int) else space.end() for space in spaces)
        ids = encode(text[: cuts[0]], add_special_tokens=adds_special_tokens)
        for start, end in pairwise([*cuts, len(text)]):
            known = len(encode(text[start - _CONTEXT : start], add_special_tokens=False))
            ids += encode(text[start - _CONTEXT : end], add_special_tokens=False)[known:]
        return ids

    def _tokenize(self, drafts: list[_Draft]) -> list[Tokens]:
        self._write(drafts)
        groups: dict[tuple[bool, int], list[int]] = {}
        tokens, characters = {}, 0
        for place, draft in enumerate(drafts):
            adds = self.adds_special_tokens(draft.text, draft.example.is_chat)
            if len(draft.text) > _WINDOW:
                tokens[place] = self._tokens(draft, self._in_windows(draft, adds), None)
            else:
                characters += len(draft.text)
                groups.setdefault((adds, characters // _WINDOW), []).append(place)
        for (adds, _), places in groups.items():
            texts = [drafts[place].text for place in places]
            output = self.tokenizer(texts, add_special_tokens=adds, return_attention_mask=False, verbose=False)
            encodings = output.encodings or [None] * len(texts)
            for place, ids, encoding in zip(places, output["input_ids"], encodings, strict=True):
                tokens[place] = self._tokens(drafts[place], ids, encoding)
        return [tokens[place] for place in range(len(drafts))]

    def _spelt_out(self, tokens: Tokens) -> Tokens:
        """Write each placeholder token as ordinary text, since no image stands behind it."""
        pieces = [[token] for token in tokens.ids]
        for index in np.flatnonzero(np.isin(tokens.ids, self.media_ids)):
            word = self.tokenizer.convert_ids_to_tokens(tokens.ids[index])
            pieces[index] = sum(self.tokenizer([word[:1], word[1:]], add_special_tokens=False)["input_ids"], [])
        ids = [token for piece in pieces for token in piece]
        counts = [len(piece) for piece in pieces]
        return Tokens(tokens.text, ids, tokens.trained.repeat(counts))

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

    def _prompt_ids(self, drafts: list[_Draft]) -> list[list[int]]:
        result, eos = [], self.tokenizer.eos_token
        for tokens in self._tokenize(drafts):
            is_closed = tokens.ids[-1:] == [self.tokenizer.eos_token_id] and not tokens.text.endswith(eos)
            result.append(tokens.ids[:-1] if is_closed else tokens.ids)  # some tokenizers close every text with EOS
        return result

    def _known_prompt_ids(self, prompt: _Draft, whole: _Draft, ids: list[int]) -> list[int] | None:
        """Read a prompt's ids off a sequence that starts with it. No token reaches across an added one."""
        is_start = bool(prompt.messages) and whole.text.startswith(prompt.text)
        if whole.encoding is None or not is_start or self.beside_media:
            return None
        last = whole.encoding.char_to_token(len(prompt.text) - 1) or 0
        for place in range(last, max(last - _HEADER_TOKENS, 0), -1):
            if ids[place] in self._added_ids and (span := whole.encoding.token_to_chars(place)):
                tail = prompt.text[span[0] :]
                if tail not in self._tails:
                    self._tails[tail] = self.tokenizer.encode(tail, add_special_tokens=False)
                return ids[:place] + self._tails[tail] if self._tails[tail][:1] == [ids[place]] else None
        return None

    def prompts(self, examples: list[Example]) -> list[Encoded]:
        """Encode the prompts alone, ready to generate from."""
        drafts = list(map(self._prompt_draft, examples))
        return [
            Encoded(draft.example, [Tokens(draft.text, ids, np.zeros(len(ids), dtype=bool))], len(ids))
            for draft, ids in zip(drafts, self._prompt_ids(drafts), strict=True)
        ]

    def encode(self, examples: list[Example]) -> list[Encoded]:
        """Encode each answer with its prompt. It starts where its tokens part from those of the prompt alone."""
        if not all(example.answers for example in examples):
            raise ValueError("it has no answer. Add one, or remove the row.")
        drafts = [[self._draft(example, answer) for answer in example.answers] for example in examples]
        sequences = iter(self._tokenize([draft for row in drafts for draft in row]))
        rows = [Encoded(example, [next(sequences) for _ in example.answers], 0) for example in examples]

        prompts = {
            at: self._prompt_draft(_before_answers(item)) for at, item in enumerate(examples) if _has_prompt(item)
        }
        self._write(list(prompts.values()))
        known = {at: self._known_prompt_ids(prompts[at], drafts[at][0], rows[at].sequences[0].ids) for at in prompts}
        others = iter(self._prompt_ids([prompts[at] for at in prompts if known[at] is None]))
        for at in prompts:
            row, ids = rows[at], known[at] or next(others)
            row.prompt_length = min(_shared_length(ids, sequence.ids) for sequence in row.sequences)
            row.lost_prompt = ids[row.prompt_length :]
            if not self.trains_prompt and not asks_for_prompt(row.example):
                for sequence in row.sequences:
                    sequence.trained[: row.prompt_length] = False
        return rows

    def prompt(self, example: Example) -> Encoded:
        return self.prompts([example])[0]

    def __call__(self, example: Example) -> Encoded:
        return self.encode([example])[0]


def _with_parts(turn: Message) -> Message:
    content = turn.get("content")
    return turn | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else turn


def _has_prompt(example: Example) -> bool:
    """Whether an example has a prompt. In a pair of plain texts an empty one counts, since it may have BOS."""
    return bool(example.prompt) or (len(example.answers) == 2 and not example.is_chat)


def _before_answers(example: Example) -> Example:
    return example.at_turn(len(example.prompt)) if example.media and example.is_chat else example


def _shared_length(prompt: list[int], ids: list[int]) -> int:
    return len(prompt) if ids[: len(prompt)] == prompt else len(os.path.commonprefix([prompt, ids]))
