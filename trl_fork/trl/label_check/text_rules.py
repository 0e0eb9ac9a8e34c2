"""Faults that show in a row's text: what it says, against what the trainer makes of it."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from jinja2 import TemplateError

from ..data_utils import prepare_multimodal_messages
from .token_rules import Fault


def _text(message: Mapping[str, Any]) -> str | None:
    content = message.get("content")
    if isinstance(content, list):
        return "".join(part.get("text") or "" for part in content if isinstance(part, dict))
    return None if content is None else str(content)


def _marked(message: Mapping[str, Any], index: int) -> dict[str, Any]:
    mark = f"zq{index}qz"
    return {
        **message,
        "content": [{"type": "text", "text": mark}] if isinstance(message.get("content"), list) else mark,
    }


class TextRules:
    def __init__(self, trainer: Any, renders: bool) -> None:
        """`renders` says whether it is the trainer that turns these rows into tokens."""
        self.trainer, self.renders = trainer, renders
        self.eos = trainer._tokenizer.eos_token or ""
        self._lost: dict[Any, list[int]] = {}

    def _lost_turns(self, row: Mapping[str, Any], messages: list[Any]) -> list[int]:
        """
        Find the turns that the chat template leaves out, by rendering a marker in place of each.

        Searching for the real text would raise false alarms, as templates trim it and drop earlier reasoning.
        """
        key = tuple((m.get("role"), type(m.get("content")), bool(m.get("tool_calls"))) for m in messages)
        if key not in self._lost:
            marked = [_marked(message, index) for index, message in enumerate(messages)]
            tools = row.get("tools")
            kwargs = {"tools": (json.loads(tools) if isinstance(tools, str) else tools) or None, "tokenize": False}
            kwargs |= {"chat_template": self.trainer.chat_template, **(row.get("chat_template_kwargs") or {})}
            try:
                marked = prepare_multimodal_messages(marked) if self.trainer._is_vlm else marked
                text = self.trainer.processing_class.apply_chat_template(marked, **kwargs)
                lost = [index for index in range(len(messages)) if f"zq{index}qz" not in text]
            except TemplateError:  # it wants a real answer, such as JSON, so it does read the content
                lost = []
            if len(self._lost) > 4096:
                self._lost.clear()
            self._lost[key] = lost
        return self._lost[key]

    def _conversation(self, row: Mapping[str, Any], messages: list[Any]) -> Iterator[Fault]:
        for index, message in enumerate(messages):
            if message.get("content") is None and not message.get("tool_calls"):
                yield Fault(
                    "content_lost",
                    f"message {index} has no `content`, which templates write as nothing or as 'None'. Fill it in.",
                    text=str(message),
                )
                return
        for index in self._lost_turns(row, messages) if self.renders else ():
            if (_text(messages[index]) or "").strip():
                yield Fault(
                    "content_lost",
                    f"the chat template leaves out message {index}, whose role is {messages[index].get('role')!r}. Use "
                    "the roles that it knows (usually system, user, assistant and tool) and the form of `content` that "
                    "it reads (a string, or a list of parts), or another template.",
                    text=str(messages[index]),
                )
                return

    def _formatting(self, row: Mapping[str, Any], ids: Any) -> Iterator[Fault]:
        trainer = self.trainer
        is_applied = self.renders and not trainer._skip_prepare_dataset
        if is_applied and trainer.args.dataset_text_field == "text" and not {"prompt", "messages"} & row.keys():
            return
        if is_applied:
            text = row["text"].removesuffix(self.eos).strip()
            if text in trainer._tokenizer.decode(row.get("input_ids", ids), clean_up_tokenization_spaces=False):
                return
        yield Fault(
            "content_lost",
            "`formatting_func` is ignored. It only applies to rows without `prompt`, `messages`, `input_ids` or images, "
            "with the default `dataset_text_field`. Apply it with `dataset.map`, and remove the other columns.",
        )

    def __call__(self, row: Mapping[str, Any], ids: Any) -> Iterator[Fault]:
        answer = row.get("completion") if "prompt" in row else row.get("messages")
        if self.trainer._formatting_func is not None:
            yield from self._formatting(row, ids)
        if isinstance(answer, list) and answer and isinstance(answer[-1], dict):
            prompt = row.get("prompt")
            yield from self._conversation(row, [*prompt, *answer] if isinstance(prompt, list) else answer)
            last = answer[-1]
            has_more = any(value for key, value in last.items() if key not in ("role", "content", "name"))
            answer = _text(last) if last.get("role") == "assistant" and not has_more else None
        if isinstance(answer, str) and not answer.removesuffix(self.eos).strip():
            yield Fault("empty_completion", "the answer has no text. Fill it in, or remove the row.")
