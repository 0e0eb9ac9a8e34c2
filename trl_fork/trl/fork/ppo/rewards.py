"""Score responses: with a reward model as `RewardTrainer` read them, and with functions as `GRPOTrainer` calls them."""

from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean
from typing import TYPE_CHECKING, Any

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from trl.trainer.utils import model_accepts_images, pad

from ..compute.sharing.parts import plain
from ..data.dataset import Data, Row
from ..data.example import Example
from ..data.task import Task
from ..evaluation.calling import RewardFunction, by_unique_name, call_reward_function, reward_arguments
from ..tokens.render import ProcessingClass, Renderer
from .batches import Batch


if TYPE_CHECKING:
    from trl.experimental.ppo.ppo_trainer import PPOTrainer


def has_raw_prompt(row: Any) -> bool:
    return isinstance(row, Mapping) and "prompt" in row and "input_ids" not in row


class RewardReader:
    """`processing_class` is the reward model's, and `tokenizer` the policy's."""

    def __init__(
        self, model: PreTrainedModel, processing_class: ProcessingClass, tokenizer: PreTrainedTokenizerBase
    ) -> None:
        self.renderer, self.policy_tokenizer = Renderer(processing_class), tokenizer
        inner, own = plain(model), self.renderer.tokenizer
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


class RewardFunctions:
    """Sums the user's functions, each times its weight. One that returns `None` for a row does not apply to it."""

    def __init__(
        self,
        functions: RewardFunction | list[RewardFunction] | None,
        has_reward_model: bool,
        weights: list[float] | None,
    ) -> None:
        functions = [] if functions is None else functions if isinstance(functions, list | tuple) else [functions]
        if any(isinstance(function, nn.Module) or not callable(function) for function in functions):
            raise TypeError("`reward_funcs` takes functions. Pass a model as `reward_model`.")
        if not functions and not has_reward_model:
            raise ValueError("There is no reward. Pass `reward_model`, `reward_funcs`, or both.")
        count = has_reward_model + len(functions)
        weights = [1.0] * count if weights is None else weights
        if len(weights) != count:
            raise ValueError(
                f"`reward_weights` has {len(weights)} numbers for {count} rewards. Give one for the reward model, if "
                "there is one, and then one for each function."
            )
        self.has_reward_model = has_reward_model
        self.model_weight, self.weights = weights[0], weights[has_reward_model:]
        self.functions = by_unique_name(functions)
        self._logged: defaultdict[str, list[float]] = defaultdict(list)

    def _arguments(self, trainer: "PPOTrainer", batch: Batch, rows: list[Any]) -> dict[str, Any]:
        rows = [row if isinstance(row, Mapping) else {} for row in rows]
        arguments = reward_arguments(trainer.prompt_collator.parser, rows, *batch.unpadded())
        return arguments | batch.columns | {"trainer_state": trainer.state, "log_metric": self._log_metric}

    def _log_metric(self, name: str, value: float) -> None:
        self._logged[name].append(float(value))

    def __call__(self, trainer: "PPOTrainer", batch: Batch, indices: list[int], dataset: Data) -> Tensor:
        """Return each row's sum. It is NaN if a function says so, or if nothing scores the row."""
        self._logged.clear()
        totals, is_scored = [0.0] * len(batch), [self.has_reward_model] * len(batch)
        kwargs = (
            self._arguments(trainer, batch, trainer.prompt_collator.rows(dataset, indices)) if self.functions else {}
        )
        for (name, function), weight in zip(self.functions.items(), self.weights, strict=True):
            for row, reward in enumerate(call_reward_function(function, kwargs)):
                if reward is not None:
                    totals[row], is_scored[row] = totals[row] + weight * float(reward), True
                    self._logged[f"rewards/{name}/mean"].append(float(reward))
        totals = [total if scored else float("nan") for total, scored in zip(totals, is_scored, strict=True)]
        return torch.tensor(totals, device=batch.responses.device)

    def metrics(self) -> dict[str, float]:
        """The mean of each function in the last call, and of what it logged, over all processes."""
        merged: defaultdict[str, list[float]] = defaultdict(list)
        for name, values in gather_object(list(self._logged.items())) if self.functions else ():
            merged[name] += values
        return {name: fmean(values) for name, values in merged.items()}
