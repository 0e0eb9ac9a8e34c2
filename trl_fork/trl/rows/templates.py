"""Keep a chat template from stripping the reasoning that a dataset was made to teach."""

import copy
from dataclasses import replace
from itertools import islice
from typing import Any

from datasets import Dataset
from jinja2 import TemplateError

from ..chat_template_utils import get_training_chat_template
from .encoding import Encoder
from .reading import warn
from .storage import may_hold


_ANSWERS = ("completion", "chosen", "rejected", "messages")
_THOUGHT = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "<think>\nzqzq\n</think>\n\nYes."}]


def _strips_reasoning(encoder: Encoder) -> bool:
    try:
        return "zqzq" not in encoder.render(_THOUGHT)
    except (TemplateError, ValueError):
        return False


def _has_reasoning(dataset: Any) -> bool:
    if isinstance(dataset, Dataset):
        return may_hold(dataset, _ANSWERS, r"<\\?/think>")
    return any("</think>" in str(row.get(name)) for row in islice(dataset, 1) for name in _ANSWERS)


def keeping_reasoning(encoder: Encoder, dataset: Any, name: str) -> Encoder:
    """Return `encoder`, or one with trl's training template if its own would strip the answers' reasoning."""
    if not _strips_reasoning(encoder) or not _has_reasoning(dataset):
        return encoder
    problem = f"The chat template strips the `<think>` blocks that the answers of the {name} dataset have"
    processing_class = copy.copy(encoder.processing_class)  # the checkpoint keeps the template of inference
    try:
        template = get_training_chat_template(processing_class, require_prefix_preservation=False)
    except ValueError:
        template = None
    processing_class.chat_template = template or processing_class.chat_template
    replaced = replace(encoder, processing_class=processing_class)
    if _strips_reasoning(replaced):
        warn(f"{problem}, so no reasoning is trained. Give the tokenizer a template that keeps them.")
        return encoder
    warn(f"{problem}, so trl's training template for this model is used in its place.")
    return replaced
