"""The special tokens with which a chat template marks turns, found in text where they do not belong."""

from collections.abc import Iterator
from contextlib import suppress

from jinja2 import TemplateError

from ...common.codes import Fault
from ...data.layouts.turns import Message, text_of
from ...tokens.render import Renderer


_CHAT: list[Message] = [{"role": role, "content": "?"} for role in ("user", "assistant", "user", "assistant")]


def turn_markers(renderer: Renderer) -> list[str]:
    with suppress(TemplateError, ValueError):
        text = renderer.render(_CHAT)
        added = renderer.tokenizer.added_tokens_decoder.items()
        special = [token.content for number, token in added if token.special and number not in renderer.media_ids]
        return [token for token in special if token in text and "think" not in token.lower()]
    return []


def markers_in(messages: list[Message], markers: list[str], renderer: Renderer) -> Iterator[Fault]:
    if getattr(renderer.tokenizer, "sanitize_control_tokens", False):
        return
    for index, message in enumerate(messages):
        text = text_of(message)
        if message["role"] == "assistant":  # one at its end is `duplicate_special_token`
            text = text.rstrip().removesuffix(renderer.tokenizer.eos_token or "")
        for marker in (marker for marker in markers if marker in text):
            remedy = "Remove it or, if it is meant as text, set the tokenizer's `sanitize_control_tokens`."
            yield Fault("marker_in_text", f"message {index} has {marker}. {remedy}", text)
            return
