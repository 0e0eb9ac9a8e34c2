"""Give a trainer its `RowPipeline`. Nothing here acts on a trainer that skipped trl's constructor."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

from transformers import Trainer, TrainingArguments

from ...media import Row
from ...rows import Renderer, Task
from ...rows.positions import position_limit, refuse_long_rows
from ...rows.prepared import Mode, Prepared, cut_at_end
from ...rows.reading.storage import Data
from ..row_pipeline import Collation, RowPipeline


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


def renderer_of(trainer: Any, processing_class: object, args: TrainingArguments) -> Renderer:
    renderer = Renderer(processing_class, assistant_only=getattr(args, "assistant_only_loss", False))
    if trainer._trl_rows.task is Task.SFT:
        trains_prompt = not trainer.completion_only_loss
        renderer = Renderer(processing_class, trainer.chat_template, trains_prompt, args.assistant_only_loss)
    return trainer._trl_rows.renderer(renderer)


def collated_columns(trainer: RowHooks) -> list[str]:
    return [] if trainer._trl_rows is None else trainer._trl_rows.collated_columns(trainer.args)


def named_datasets(trainer: Trainer) -> dict[str, Data]:
    evals = trainer.eval_dataset
    named = {f"eval_{name}": item for name, item in evals.items()} if isinstance(evals, dict) else {"eval": evals}
    return {name: item for name, item in {"train": trainer.train_dataset, **named}.items() if item is not None}


def _prepare(
    trainer: Any, dataset: Data, processing_class: object, args: TrainingArguments, name: str, *more: Any
) -> Prepared:
    rows = trainer._trl_rows
    if hasattr(trainer, "train_dataset"):  # after construction, keep only what the trainer still holds
        held = [id(item) for item in named_datasets(trainer).values()]
        rows.preparations = [item for item in rows.preparations if id(item.final) in held]
    return rows.prepare(dataset, name, renderer_of(trainer, processing_class, args), args, *more)


def prepare_media(
    trainer: RowHooks, dataset: Any, processing_class: object, args: TrainingArguments, name: str
) -> Any:
    """Read and screen a dataset, or a dictionary of them, where the trainer prepares none because of images."""
    if not trainer._is_vision_dataset or trainer._trl_rows is None or dataset is None or isinstance(dataset, str):
        return dataset
    if isinstance(dataset, dict):
        return {key: prepare_media(trainer, item, processing_class, args, key) for key, item in dataset.items()}
    return _prepare(trainer, dataset, processing_class, args, name).final


def prepares_rows(prepare: Callable[..., Data]) -> Callable[..., Data]:
    """Decorates a trainer's `_prepare_dataset`, which is then left with what follows tokenizing."""

    @functools.wraps(prepare)
    def wrapper(self: RowHooks, *positional: Any, **named: Any) -> Data:
        if self._trl_rows is None:
            return prepare(self, *positional, **named)
        given = inspect.signature(prepare).bind(self, *positional, **named).arguments

        def upstream(dataset: Data, cuts: bool) -> Data:
            arguments = given | {"dataset": dataset, "args": copy.copy(given["args"])}
            if not cuts:
                arguments["args"].max_length, arguments["args"].shuffle_dataset = None, False
            elif given.get("packing") is False and (cut := cut_at_end(dataset, given["args"])) is not None:
                arguments["dataset"], arguments["args"].max_length = cut, None
            if "packing" in given:
                arguments |= {"formatting_func": None} if cuts else {"packing": False}
            return prepare(**arguments)

        options = given["processing_class"], given["args"], given["dataset_name"], upstream
        prepared = _prepare(self, given["dataset"], *options, given.get("formatting_func") is not None)
        prepared.is_packed = prepared.mode is Mode.TOKENIZED and given.get("packing", False)
        return prepared.final

    return wrapper
