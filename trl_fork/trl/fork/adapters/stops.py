"""Make a model stop where its conversations' turns end."""

from contextlib import suppress

from jinja2 import TemplateError
from transformers import PreTrainedModel

from trl.chat_template_utils import get_chat_template_end_of_turn_token_id

from ..tokens.render import ProcessingClass


def end_of_turn(processing_class: ProcessingClass) -> int | None:
    with suppress(TemplateError, ValueError):
        return get_chat_template_end_of_turn_token_id(processing_class)
    return None


def add_stop_token(model: PreTrainedModel, token_id: int | None) -> None:
    """Make the saved model stop there, as well as where it stopped before."""
    known = model.generation_config.eos_token_id
    known = [] if known is None else [known] if isinstance(known, int) else list(known)
    if token_id is not None and token_id not in known:
        model.generation_config.eos_token_id = [*known, token_id]
