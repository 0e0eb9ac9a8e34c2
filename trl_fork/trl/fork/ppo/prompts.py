"""Read PPO's prompts, in any layout, and tokenize them batch by batch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from datasets import Dataset, IterableDataset
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments

from ..adapters.stops import end_of_turn
from ..common.escaping import warn
from ..common.isolation import stop_token_ids
from ..data.bad_rows import BadRows
from ..data.example import Example
from ..data.layouts.reader import Reader
from ..data.layouts.storage import Data, each_dataset, is_readable
from ..data.media.scanning import refuse_media
from ..data.task import Task
from ..tokens.collate import TRAINED, Batcher
from ..tokens.render import ProcessingClass, Renderer
from ..tokens.screen import screened_prompts
from .batches import IMAGE_ROWS


@dataclass
class TokenizingCollator:
    """Encodes the rows that have only a `prompt`, images included, for a collator that only pads."""

    collator: Any
    renderer: Renderer
    takes_media: bool
    renders: bool = True  # unless a `rollout_func` gets the prompts as they are

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.collator.tokenizer

    def __call__(self, rows: list[Any]) -> dict[str, Any]:
        if not self.collator.only_pads or "input_ids" in rows[0] or "prompt" not in rows[0]:
            return self.collator(rows)
        examples = [Example.from_row(row, self.renderer.processing_class, Task.PPO) for row in rows]
        if not any(example.media for example in examples):
            ids = [prompt.sequences[0].ids for prompt in self.renderer.prompts(examples)]
            return self.collator([{"input_ids": row, "attention_mask": [1] * len(row)} for row in ids])
        renderer = replace(self.renderer, beside_media=True)
        inputs, media = Batcher(renderer, padding_side="left")(renderer.prompts(examples), [None] * len(rows))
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
    reading = reader(dataset, name)
    dataset = reading.announced()
    if reading.layout is None:
        return dataset
    if not collator.takes_media:
        refuse_media(dataset, name, "Use a vision-language model with its processor, and no `rollout_func`.")
    if not reading.layout.is_chat:
        for index in (index for index, prompt in enumerate(dataset["prompt"]) if not prompt):
            raise ValueError(
                f"Row {index} of the {name} dataset has an empty `prompt`. Fill it in, or remove the row."
            )
    elif name == "train" and not args.stop_token and args.stop_token_id is None:
        warn(
            "The prompts are conversations, but there is no stop token, so the policy samples on past the end of its "
            'turn and is trained on that. Set `stop_token="eos"`, or `stop_token_id`.'
        )
    return screened_prompts(dataset, collator.renderer, name, BadRows.of(args)) if collator.renders else dataset


def end_of_answer(policy: PreTrainedModel, processing_class: ProcessingClass, row: Any) -> int:
    """EOS or, for conversations, the end of a turn if the policy was taught to stop there."""
    tokenizer = Renderer(processing_class).tokenizer
    is_chat = isinstance(row, Mapping) and isinstance(row.get("prompt"), list)
    end = end_of_turn(processing_class) if is_chat else None
    return end if end is not None and end in stop_token_ids(policy, tokenizer) else tokenizer.eos_token_id
