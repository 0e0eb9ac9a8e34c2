"""Give a trainer its `RowPipeline`. Nothing here acts on a trainer that skipped trl's constructor."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from transformers import Trainer, TrainingArguments

from ...media import Row
from ...rows import Renderer, Task
from ...rows.positions import position_limit, refuse_long_rows
from ...rows.reading.storage import Data, each_dataset
from ..row_pipeline import Collation, RowPipeline
from ..upstream_preparation import UpstreamPreparation


class RowHooks(Trainer):
    _trl_rows: RowPipeline | None = None
    _is_vision_dataset = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for prepared in self._trl_rows.preparations if self._trl_rows else ():
            refuse_long_rows(prepared.whole, prepared.name, position_limit(self.model), self.args.max_length)


def survey(
    trainer: RowHooks,
    task: str,
    dataset: Data,
    processing_class: object,
    args: TrainingArguments,
    collator: object = None,
    media_collator: type | None = None,
    formatting_func: object = None,
) -> Row:
    """Make the trainer's pipeline, and return the first row of the train dataset as it will be read."""
    rows = trainer._trl_rows = RowPipeline(Task(task), Collation.of(collator, media_collator, processing_class, args))
    first = rows.survey(dataset, processing_class, args, media_collator is not None, formatting_func is not None)
    trainer._is_vision_dataset = rows.has_media
    return first


def pipeline_of(trainer: RowHooks) -> RowPipeline:
    if trainer._trl_rows is None:
        raise ValueError(f"{type(trainer).__name__} skipped trl's constructor, so its rows cannot be prepared here.")
    return trainer._trl_rows


def renderer_of(trainer: RowHooks, processing_class: object, args: TrainingArguments) -> Renderer:
    rows = pipeline_of(trainer)
    renderer = Renderer(processing_class, assistant_only=getattr(args, "assistant_only_loss", False))
    if rows.task is Task.SFT:
        trains_prompt = not trainer.completion_only_loss
        renderer = Renderer(processing_class, trainer.chat_template, trains_prompt, args.assistant_only_loss)
    return rows.renderer(renderer)


def collated_columns(trainer: RowHooks) -> list[str]:
    return [] if trainer._trl_rows is None else trainer._trl_rows.collated_columns(trainer.args)


def named_datasets(trainer: Trainer) -> dict[str, Data]:
    evals = trainer.eval_dataset
    named = {f"eval_{name}": item for name, item in evals.items()} if isinstance(evals, dict) else {"eval": evals}
    return {name: item for name, item in {"train": trainer.train_dataset, **named}.items() if item is not None}


def _prepare(
    trainer: RowHooks,
    processing_class: object,
    args: TrainingArguments,
    dataset: Data,
    name: str,
    upstream: UpstreamPreparation | None = None,
) -> Data:
    rows = pipeline_of(trainer)
    if hasattr(trainer, "train_dataset"):  # after construction, keep only what the trainer still holds
        held = [id(item) for item in named_datasets(trainer).values()]
        rows.preparations = [item for item in rows.preparations if id(item.final) in held]
    return rows.prepare(dataset, name, renderer_of(trainer, processing_class, args), args, upstream).final


def prepare_media(
    trainer: RowHooks, dataset: Data, processing_class: object, args: TrainingArguments, name: str
) -> Data:
    """Read and screen a dataset, or a dictionary of them, where the trainer prepares none because of images."""
    if not trainer._is_vision_dataset or trainer._trl_rows is None:
        return dataset
    return each_dataset(functools.partial(_prepare, trainer, processing_class, args), dataset, name)


def prepares_rows(prepare: Callable[..., Data]) -> Callable[..., Data]:
    """Decorates a trainer's `_prepare_dataset`, which is then left with what follows tokenizing."""

    @functools.wraps(prepare)
    def wrapper(self: RowHooks, *positional: Any, **named: Any) -> Data:
        if self._trl_rows is None:
            return prepare(self, *positional, **named)
        given = inspect.signature(prepare).bind(self, *positional, **named).arguments
        upstream = UpstreamPreparation(prepare, given)
        return _prepare(
            self, given["processing_class"], given["args"], given["dataset"], given["dataset_name"], upstream
        )

    return wrapper
