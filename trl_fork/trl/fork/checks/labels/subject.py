"""What the check knows of a trainer."""

from collections.abc import Callable
from dataclasses import dataclass

from transformers import DataCollator, PreTrainedTokenizerBase, TrainingArguments

from ...data.task import Task
from ...tokens.render import Renderer


@dataclass
class Subject:
    """
    Args:
        args:
            The trainer's config.
        renderer (`Renderer`):
            Its tokenizer or processor, with the chat template that it trains with.
        collator (`Callable`):
            Its data collator.
        is_builtin (`bool`):
            Whether that is one of trl's own, which keep no state and leave their rows alone.
        columns (`list[str]`, *optional*):
            The columns that the collator gets, or `None` for all.
        vocab_size (`int`):
            The size of the model's vocabulary.
        stop_ids, media_ids (`list[int]`):
            The tokens that end generation, and those that stand for media.
        masks_prompt (`bool`):
            Whether SFT was asked for a loss on answers alone.
        formatting_func (`Callable`, *optional*):
            SFT's formatting function.
    """

    task: Task
    args: TrainingArguments
    renderer: Renderer
    collator: DataCollator
    is_builtin: bool
    columns: list[str] | None
    vocab_size: int
    stop_ids: list[int]
    media_ids: list[int]
    masks_prompt: bool = False
    formatting_func: Callable[..., str] | None = None

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.renderer.tokenizer

    @property
    def answers(self) -> tuple[str, ...]:
        """What each of a row's sequences is called."""
        return ("",) if self.task is Task.SFT else ("chosen", "rejected")

    @property
    def trains_each_turn(self) -> bool:
        return getattr(self.args, "train_each_turn", False)

    @property
    def keeps_end(self) -> bool:
        return self.task is not Task.REWARD and self.args.truncation_mode == "keep_end"
