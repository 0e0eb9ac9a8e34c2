"""What the check knows of a trainer's model and config."""

from dataclasses import dataclass
from typing import Self

from transformers import PreTrainedModel, TrainingArguments

from ...common.isolation import stop_token_ids
from ...data.task import Task
from ...tokens.render import ProcessingClass, Renderer


_MEDIA_ATTRIBUTES = [f"{kind}_token_{name}" for kind in ("image", "video", "audio") for name in ("id", "index")]


@dataclass(frozen=True)
class Subject:
    """
    Args:
        stop_ids, media_ids (`list[int]`):
            The tokens that end generation, and those that stand for media.
        completion_only_loss (`bool`, *optional*), masks_prompt (`bool`):
            SFT's option, and whether the user has asked in any way for a loss on answers alone.
    """

    task: Task
    vocab_size: int
    stop_ids: list[int]
    media_ids: list[int]
    max_length: int | None = None
    keeps_end: bool = False
    completion_only_loss: bool | None = None
    masks_prompt: bool = False

    @classmethod
    def of(cls, task: Task, model: PreTrainedModel, processor: ProcessingClass, args: TrainingArguments) -> Self:
        tokenizer = Renderer(processor).tokenizer
        stop_ids = [tokenizer.eos_token_id] if task is Task.REWARD else stop_token_ids(model, tokenizer)
        media = {getattr(owner, name, None) for owner in (model.config, processor) for name in _MEDIA_ATTRIBUTES}
        media_ids = sorted(token for token in media if isinstance(token, int))
        keeps_end = getattr(args, "truncation_mode", None) == "keep_end"
        only = args.completion_only_loss if task is Task.SFT else None
        masks_prompt = task is Task.SFT and bool(only or args.assistant_only_loss)
        size = model.config.get_text_config().vocab_size
        return cls(task, size, stop_ids, media_ids, args.max_length, keeps_end, only, masks_prompt)
