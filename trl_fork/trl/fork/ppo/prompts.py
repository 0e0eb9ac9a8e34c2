"""Read PPO's prompts, in any layout, and collate them batch by batch."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from accelerate.logging import get_logger
from datasets import Dataset, IterableDataset
from transformers import DataCollatorWithPadding, PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments

from ..adapters.tokens import end_of_turn
from ..checks.labels.prompts import PromptRules
from ..common.findings import Findings, refuse
from ..common.isolation import stop_token_ids
from ..common.origins import Origin
from ..compute.sharing.parts import backbone_of, plain
from ..data.dataset import Data, each_dataset, is_readable
from ..data.example import Example, with_system
from ..data.layouts.known import as_passed
from ..data.layouts.reader import Reader
from ..data.media.scanning import refuse_media
from ..data.task import Task
from ..evaluation.responses import ResponseParser
from ..tokens.collate import TRAINED, Batcher
from ..tokens.encoder import Encoder
from ..tokens.render import ProcessingClass, Renderer
from ..tokens.screen import screened_prompts
from .batches import IMAGE_ROWS, input_names


logger = get_logger(__name__)


@dataclass
class PromptCollator:
    """
    Args:
        collator (`Callable`):
            The user's collator, or the default one. Only a plain `DataCollatorWithPadding` has columns kept from it,
            since it cannot pad text.
        tokenizer ([`~transformers.PreTrainedTokenizerBase`]):
            The policy's tokenizer.
        names (`set[str]`):
            The inputs that at least one of the models takes.
    """

    collator: Callable[[list[Any]], Any]
    tokenizer: PreTrainedTokenizerBase
    names: set[str]

    @classmethod
    def for_models(
        cls, collator: Any, tokenizer: PreTrainedTokenizerBase, policy: PreTrainedModel, *others: Any
    ) -> "PromptCollator":
        modules = [plain(policy), *(backbone_of(model) for model in (policy, *others) if model is not None)]
        return cls(collator, tokenizer, {"input_ids", "attention_mask"}.union(*map(input_names, modules)))

    @property
    def only_pads(self) -> bool:
        return type(self.collator).__call__ is DataCollatorWithPadding.__call__

    def _guess_mask(self, ids: torch.Tensor) -> torch.Tensor:
        """Take the runs of the pad token at either end for padding."""
        is_real = (ids != self.tokenizer.pad_token_id).long() if self.tokenizer.pad_token else torch.ones_like(ids)
        return is_real.cummax(-1).values * is_real.flip(-1).cummax(-1).values.flip(-1)

    def _paddable(self, row: Mapping[str, Any]) -> dict[str, Any]:
        if "input_ids" not in row:
            raise ValueError(f"A row has the columns {list(row)}, but no `input_ids`. Tokenize the prompts.")
        row = {key: value for key, value in row.items() if key in self.names}
        if "attention_mask" not in row and self.tokenizer.pad_token not in (
            self.tokenizer.eos_token,
            self.tokenizer.bos_token,
        ):
            row["attention_mask"] = self._guess_mask(torch.as_tensor(row["input_ids"])).tolist()
        return row

    def __call__(self, rows: list[Any]) -> dict[str, Any]:
        batch = self.collator([self._paddable(row) for row in rows] if self.only_pads else rows)
        ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
        if not isinstance(ids, torch.Tensor) or ids.ndim != 2 or len(ids) != len(rows):
            raise ValueError(
                "A PPO collator must return a dictionary with `input_ids` and `attention_mask`, as tensors of shape "
                "(rows, length) with the rows in the order given, and with any other inputs of the models."
            )
        columns = {*rows[0], "labels", "token_type_ids"} if isinstance(rows[0], Mapping) else set()
        if unused := [
            key for key in batch if key not in self.names | columns and isinstance(batch[key], torch.Tensor)
        ]:
            logger.warning_once(
                f"The collator returns {unused}, which no model takes as an input, so they are unused."
            )
        inputs = {key: value for key, value in batch.items() if key in self.names}
        if "attention_mask" not in inputs:
            inputs["attention_mask"] = self._guess_mask(ids)
            if self.tokenizer.pad_token == self.tokenizer.eos_token and not inputs["attention_mask"][:, -1].all():
                raise ValueError(
                    "The collator returns no `attention_mask`, and a prompt ends in EOS, which is also the pad token, "
                    "so its length is unknown. Return an `attention_mask`."
                )
        return inputs


@dataclass
class TokenizingCollator:
    """Encodes the rows that have only a `prompt`, images included, for a collator that only pads."""

    collator: Any
    renderer: Renderer
    takes_media: bool
    renders: bool = True  # unless a `rollout_func` gets the prompts as they are
    system_prompt: str | None = None

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.collator.tokenizer

    @cached_property
    def parser(self) -> ResponseParser:
        return ResponseParser(self.renderer)

    def rows(self, dataset: Data, indices: list[int]) -> list[Any]:
        """Return some rows as rewards and rollouts get them."""
        rows = (dataset[index] for index in indices)
        return [as_passed(with_system(row, self.system_prompt)) if isinstance(row, Mapping) else row for row in rows]

    def __call__(self, rows: list[Any]) -> dict[str, Any]:
        if not self.collator.only_pads or "input_ids" in rows[0] or "prompt" not in rows[0]:
            return self.collator(rows)
        rows = [with_system(row, self.system_prompt) for row in rows]
        examples = [Example.from_row(row, self.renderer.processing_class, Task.PPO) for row in rows]
        if not any(example.media for example in examples):
            ids = [prompt.sequences[0].ids for prompt in self.renderer.prompts(examples)]
            return self.collator([{"input_ids": row, "attention_mask": [1] * len(row)} for row in ids])
        renderer = replace(self.renderer, beside_media=True)
        inputs, media = Batcher(renderer, padding_side="left")(renderer.prompts(examples), list(map(Origin.of, rows)))
        del inputs[TRAINED]
        return (
            inputs | media | {IMAGE_ROWS: [row for row, example in enumerate(examples) for _ in example.media.images]}
        )


def _held(stream: IterableDataset, count: int | None) -> Dataset:
    """PPO shuffles its prompts and looks them up by number, so it holds those that it will use."""
    rows = list(stream if count is None else stream.take(count))
    return Dataset.from_list(rows, features=stream.features, on_mixed_types="use_json")


def read_prompts(dataset: Data, name: str, args: TrainingArguments, collator: TokenizingCollator) -> Data:
    """Return a dataset, or a dictionary of them, with a `prompt` column. A custom collator gets its rows as they are."""
    return each_dataset(partial(_read, args, collator), dataset, name)


def _read(args: TrainingArguments, collator: TokenizingCollator, dataset: Data, name: str) -> Data:
    if isinstance(dataset, IterableDataset):
        batch = (
            args.per_device_train_batch_size * args.gradient_accumulation_steps * args.distributed_state.num_processes
        )
        updates = args.max_steps if args.max_steps > 0 else math.ceil((args.total_episodes or 0) / batch)
        if name == "train" and not updates:
            raise ValueError("A stream has no length. Set `total_episodes` or `max_steps`.")
        dataset = _held(dataset, updates * batch if name == "train" else None)
    reader = Reader.of(Task.PPO, args, collator.renderer.processing_class)
    if not collator.collator.only_pads or not is_readable(dataset):
        return reader.renamed(dataset)
    findings, collator.system_prompt = Findings.of(args, name), args.system_prompt
    reading = reader(dataset, findings)
    dataset = reading.dataset
    if not reading.has_text:
        return dataset
    if not collator.takes_media:
        refuse_media(dataset, name, "Use a vision-language model with its processor, and no `rollout_func`.")
    if reading.is_chat and args.stop_token is None and args.stop_token_id is None:
        args.stop_token = "eos"  # or the policy would sample on past the end of its turn
    if collator.renders:
        encoder = Encoder(Task.PPO, collator.renderer, system_prompt=args.system_prompt)
        rules = None if args.check_dataset_labels is False else PromptRules(collator.renderer)
        dataset = screened_prompts(dataset, encoder, rules, findings)
    refuse(findings.items)
    return dataset


def end_of_answer(policy: PreTrainedModel, processing_class: ProcessingClass, row: Any) -> int:
    """EOS or, for conversations, the end of a turn if the policy was taught to stop there."""
    tokenizer = Renderer(processing_class).tokenizer
    is_chat = isinstance(row, Mapping) and isinstance(row.get("prompt"), list)
    end = end_of_turn(processing_class) if is_chat else None
    return end if end is not None and end in stop_token_ids(policy, tokenizer) else tokenizer.eos_token_id
