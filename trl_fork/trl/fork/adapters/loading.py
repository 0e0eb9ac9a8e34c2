"""Tell an adapter's folder from a model's, and load it as its base with the adapter on it, ready to train."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from transformers import AutoModelForSequenceClassification, AutoTokenizer, GenerationConfig, PreTrainedModel
from transformers.utils import cached_file, is_peft_available

from ..common.wrapping import Function, around
from .saving import MAGNITUDE


_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


def hub_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those of `from_pretrained`'s arguments that say where a file comes from."""
    return {name: kwargs[name] for name in ("revision", "token", "cache_dir") if kwargs.get(name) is not None}


def has_file(folder: str, name: str, revision: str | None = None, **options: Any) -> bool:
    """Whether a local folder, or a repository on the Hub, has a file."""
    if os.path.isdir(folder):
        return os.path.isfile(os.path.join(folder, name))
    try:
        return cached_file(folder, name, revision=revision, **options) is not None
    except (OSError, ValueError):
        return False


def is_adapter_folder(folder: str, revision: str | None = None, **options: Any) -> bool:
    """Raise a `ValueError` if it holds a whole model too."""
    if not has_file(folder, "adapter_config.json", revision, **options):
        return False
    if has_file(folder, "config.json", revision, **options):
        for name in (name for name in _WEIGHTS if has_file(folder, name, revision, **options)):
            raise ValueError(
                f"{folder} holds both a model ({name}) and an adapter (adapter_config.json), so it is not clear which "
                "is meant. Move one of the two to a folder of its own."
            )
    return True


def _vocabulary_size(config: Any, weights: dict[str, Any], base: PreTrainedModel) -> int:
    """The number of rows that the embedding had when the adapter was trained."""
    embedding = next(name for name, module in base.named_modules() if module is base.get_input_embeddings())
    for key, weight in weights.items():
        if f".{embedding}." in key and key.endswith(".weight"):
            return len(weight)
    indices = getattr(config, "trainable_token_indices", None) or []
    indices = sum(indices.values(), []) if isinstance(indices, dict) else indices
    return max(base.config.get_text_config().vocab_size, max(indices, default=0) + 1)


def _with_adapter(base: PreTrainedModel, config: Any, weights: dict[str, Any], needs_head: bool) -> Any:
    import peft

    config.inference_mode = False
    if needs_head:
        config.task_type = "SEQ_CLS"
        config.modules_to_save = [name for name in config.modules_to_save or () if name != "lm_head"] or None
        weights = {name: weight for name, weight in weights.items() if ".lm_head." not in name}
    model = peft.get_peft_model(base, config)
    own = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    missing = [name for name in own if name not in weights and not (needs_head and "lora_" not in name)]
    if missing:
        raise ValueError(f"The adapter does not fit {type(base).__name__}: it lacks {missing[:3]}.")
    peft.set_peft_model_state_dict(model, own | weights)
    return model


def load_adapter_folder(folder: str, architecture: Any, load_base: Callable[..., Any], **kwargs: Any) -> Any:
    """
    Args:
        architecture:
            The class to load the base as, or `None` for its own. As a sequence classifier, the adapter of a language
            model gets a new head.
        load_base (`Callable`):
            Takes the base's path, `architecture` and `kwargs`.
    """
    if not is_peft_available():
        raise ImportError(f"{folder} holds an adapter, which needs PEFT. Run `pip install peft`.")
    import peft

    hub = hub_options(kwargs)
    config = peft.PeftConfig.from_pretrained(folder, **hub)
    is_classifier = architecture is AutoModelForSequenceClassification
    if config.task_type == "SEQ_CLS" and not is_classifier:
        raise ValueError(
            f"{folder} holds the adapter of a reward model, which cannot generate. Give a language model."
        )
    base_path = config.base_model_name_or_path
    if not base_path or not has_file(base_path, "config.json", **hub | {"revision": config.revision}):
        raise ValueError(
            f"{folder} holds an adapter for {base_path!r}, which is not found. Correct `base_model_name_or_path` in its "
            "adapter_config.json or, if the base is gated or private, give a token that has access."
        )
    from trl.trainer.reward_trainer import suppress_seqcls_warning

    with suppress_seqcls_warning() if is_classifier else nullcontext():  # the head comes with the adapter
        base = load_base(base_path, architecture, **kwargs | {"revision": config.revision})

    has_tokenizer = has_file(folder, "tokenizer_config.json", **hub)
    if has_tokenizer:
        trust = kwargs.get("trust_remote_code", False)
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust, **hub)
        if is_classifier and tokenizer.pad_token_id is not None:  # it is how the model finds a row's last token
            base.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    weights = peft.load_peft_weights(folder, device="cpu", **hub)
    weights = {name.replace(f"{MAGNITUDE}.weight", MAGNITUDE): weight for name, weight in weights.items()}
    if not is_classifier and has_file(folder, "generation_config.json", **hub):  # it may have gained a stop token
        base.generation_config = GenerationConfig.from_pretrained(folder, **hub)
    if (size := _vocabulary_size(config, weights, base)) != base.config.get_text_config().vocab_size:
        base.resize_token_embeddings(size, mean_resizing=False)
    model = _with_adapter(base, config, weights, is_classifier and config.task_type != "SEQ_CLS")
    if has_tokenizer:  # trainers look for the tokenizer there, and the stage may have changed its template
        base.config._name_or_path = folder
    return model


@around
def takes_adapter_folders(create: Function, model_id: str, architecture: Any = None, **kwargs: Any) -> Any:
    """Decorates the function that loads a model from a path."""
    if is_adapter_folder(model_id, **hub_options(kwargs)):
        return load_adapter_folder(model_id, architecture, takes_adapter_folders(create), **kwargs)
    model = create(model_id, architecture, **kwargs)
    if kwargs.get("revision") not in (None, "main"):
        model.base_revision = kwargs["revision"]  # for an adapter on it to name
    return model
