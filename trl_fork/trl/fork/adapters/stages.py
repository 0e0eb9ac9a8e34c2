"""Load what a stage of training saved, be it a model or an adapter."""

from typing import Any

from transformers import (
    AutoModelForSequenceClassification,
    AutoProcessor,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)

from trl.trainer.utils import create_model_from_path, get_config_model_id, model_accepts_images

from .loading import has_file, hub_options


def load_stage(path: str, is_reward_model: bool, **options: Any) -> PreTrainedModel:
    if is_reward_model:
        return create_model_from_path(path, AutoModelForSequenceClassification, **options | {"num_labels": 1})
    return create_model_from_path(path, **options)


def load_processor(model: PreTrainedModel, path: str, **options: Any) -> PreTrainedTokenizerBase | ProcessorMixin:
    """Load the processor at `path` if `model` reads images, and otherwise the tokenizer."""
    kind = AutoProcessor if model_accepts_images(model) else AutoTokenizer
    return kind.from_pretrained(path, **options)


def saved_processor(model: PreTrainedModel, **options: Any) -> PreTrainedTokenizerBase | ProcessorMixin | None:
    """Load the tokenizer or processor that was saved with `model`, if there is one."""
    path = get_config_model_id(getattr(model, "config", None))
    if not path or not has_file(path, "tokenizer_config.json", **hub_options(options)):
        return None
    return load_processor(model, path, **options)
