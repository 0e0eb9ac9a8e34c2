"""Give the reward model each prompt and answer as `RewardTrainer` gave them to it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from trl.trainer.utils import model_accepts_images, pad

from ..data.example import Example
from ..data.media.rows import Row
from ..data.task import Task
from ..tokens.render import ProcessingClass, Renderer
from .batches import Batch, plain_model


def has_raw_prompt(row: Any) -> bool:
    return isinstance(row, Mapping) and "prompt" in row and "input_ids" not in row


class RewardReader:
    """
    Args:
        model:
            The reward model.
        processing_class:
            Its tokenizer.
        tokenizer:
            The policy's tokenizer.
    """

    def __init__(
        self, model: PreTrainedModel, processing_class: ProcessingClass, tokenizer: PreTrainedTokenizerBase
    ) -> None:
        self.renderer, self.policy_tokenizer = Renderer(processing_class), tokenizer
        inner, own = plain_model(model), self.renderer.tokenizer
        # A module that has only a backbone and a `score`, as 1.12.0 allowed, cannot be called on text
        self.reads_text = isinstance(inner, PreTrainedModel) and "SequenceClassification" in type(inner).__name__
        self.sees_images = isinstance(inner, PreTrainedModel) and model_accepts_images(inner)
        vocabulary = own.get_vocab() if own is not tokenizer else None
        is_same = vocabulary is None or all(
            vocabulary.get(word, index) == index for word, index in tokenizer.get_vocab().items()
        )
        # A pad token that was added after all the others is masked, and needs no row
        needed = len(tokenizer) - (tokenizer.pad_token_id == len(tokenizer) - 1)
        is_large = not self.reads_text or inner.config.get_text_config().vocab_size >= needed
        self.reads_tokens = hasattr(inner, "score") and is_same and is_large and len(own) >= tokenizer.vocab_size
        if self.reads_text:
            config = inner.config.get_text_config()
            if config.pad_token_id is None:
                config.pad_token_id = own.eos_token_id if own.pad_token_id is None else own.pad_token_id
            self.pad_id = config.pad_token_id

    def check(self, row: Any, has_media: bool) -> None:
        """Raise if the reward model cannot score a dataset of rows like this one."""
        if has_media and not (self.sees_images and self.reads_tokens):
            raise ValueError(
                "The prompts have images or videos, which the reward model would never see. Use one of the policy's "
                "family, or `reward_funcs`."
            )
        if not (has_raw_prompt(row) and self.reads_text):
            if not self.reads_tokens:
                raise ValueError(
                    "The reward model has another vocabulary than the policy, or no `score` head, so it cannot read rows "
                    "of `input_ids`. Give the rows a `prompt` in their place."
                )
        elif isinstance(row["prompt"], list) and self.renderer.processing_class.chat_template is None:
            raise ValueError(
                "The prompts are conversations, but the reward model's tokenizer has no chat template. Pass, as "
                "`reward_processing_class`, the tokenizer and template that it was trained with."
            )

    def _ids(self, row: Row, answer: str) -> list[int]:
        return self.renderer(Example.from_text(row, Task.PPO).answered(answer)).sequences[0].ids

    def __call__(self, model: PreTrainedModel, batch: Batch, rows: list[Row]) -> Tensor:
        """The score of each row's response: `(rows,)`."""
        answers = self.policy_tokenizer.batch_decode(batch.unpadded()[1], skip_special_tokens=True)
        ids = [torch.tensor(self._ids(row, answer)) for row, answer in zip(rows, answers, strict=True)]
        inputs = {"input_ids": pad(ids, self.pad_id), "attention_mask": pad([torch.ones_like(row) for row in ids])}
        logits = model(**{key: value.to(batch.responses.device) for key, value in inputs.items()}).logits
        if logits.size(-1) != 1:
            raise ValueError(
                f"A value or reward model must give one number, not {logits.size(-1)}. Use `num_labels=1`."
            )
        return logits[:, 0].float()
