"""Keep a chat template from stripping the reasoning that a dataset was made to teach."""

from dataclasses import replace
from itertools import islice

from datasets import Dataset
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from trl.chat_template_utils import get_training_chat_template

from ..common.escaping import warn
from ..data.layouts.storage import Data, may_hold
from ..data.layouts.turns import Message
from .render import Renderer


_ANSWERS = ("completion", "chosen", "rejected", "messages")
_THOUGHT: list[Message] = [
    {"role": "user", "content": "?"},
    {"role": "assistant", "content": "<think>\nzqzq\n</think>\n\nYes."},
]


def _strips_reasoning(renderer: Renderer) -> bool:
    try:
        return "zqzq" not in renderer.render(_THOUGHT)
    except (TemplateError, ValueError):
        return False


def _has_reasoning(dataset: Data) -> bool:
    if isinstance(dataset, Dataset):
        return may_hold(dataset, _ANSWERS, r"<\\?/think>")
    return any("</think>" in str(row.get(name)) for row in islice(dataset, 1) for name in _ANSWERS)


def training_template(processing_class: PreTrainedTokenizerBase | ProcessorMixin) -> str | None:
    """A template that marks its answers: the model's own, or else the one that trl ships for it, if any."""
    try:
        template = get_training_chat_template(processing_class, require_prefix_preservation=False)
    except (TypeError, ValueError):
        return None
    return template or processing_class.chat_template


def keeping_reasoning(renderer: Renderer, dataset: Data, name: str, is_saved: bool) -> Renderer:
    """
    Return `renderer`, or one with trl's training template if its own would strip the answers' reasoning.

    If that `is_saved` with the model, as a reward model's must be, the train dataset decides for all.
    """
    if (is_saved and name != "train") or not _strips_reasoning(renderer) or not _has_reasoning(dataset):
        return renderer
    problem = f"The chat template strips the `<think>` blocks that the answers of the {name} dataset have"
    replaced = replace(renderer, chat_template=training_template(renderer.processing_class))
    if _strips_reasoning(replaced):
        warn(f"{problem}, so no reasoning is trained. Give the tokenizer a template that keeps them.")
        return renderer
    warn(f"{problem}, so trl's training template for this model is used in its place.")
    if is_saved:
        renderer.processing_class.chat_template = replaced.chat_template
    return replaced
