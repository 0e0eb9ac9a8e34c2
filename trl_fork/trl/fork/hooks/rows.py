"""Give a trainer its `RowPipeline`. Nothing here acts on a trainer that skipped trl's constructor."""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from transformers import Trainer, TrainingArguments

from ..data.layouts.storage import Data, each_dataset
from ..data.task import Task
from ..tokens.pipeline import RowPipeline
from ..tokens.render import Renderer
from ..tokens.upstream import UpstreamPreparation


if TYPE_CHECKING:
    from .offline import OfflineHooks


def pipeline_of(trainer: "OfflineHooks") -> RowPipeline:
    if trainer._trl_rows is None:
        raise ValueError(f"{type(trainer).__name__} skipped trl's constructor, so its rows cannot be prepared here.")
    return trainer._trl_rows


def renderer_of(trainer: "OfflineHooks", processing_class: object, args: TrainingArguments) -> Renderer:
    rows = pipeline_of(trainer)
    renderer = Renderer(processing_class, assistant_only=getattr(args, "assistant_only_loss", False))
    if rows.task is Task.SFT:
        trains_prompt = not trainer.completion_only_loss
        renderer = Renderer(processing_class, trainer.chat_template, trains_prompt, args.assistant_only_loss)
    return rows.renderer(renderer)


def collated_columns(trainer: "OfflineHooks") -> list[str]:
    return [] if trainer._trl_rows is None else trainer._trl_rows.collated_columns(trainer.args)


def named_datasets(trainer: Trainer) -> dict[str, Data]:
    evals = trainer.eval_dataset
    named = {f"eval_{name}": item for name, item in evals.items()} if isinstance(evals, dict) else {"eval": evals}
    return {name: item for name, item in {"train": trainer.train_dataset, **named}.items() if item is not None}


def _prepare(
    trainer: "OfflineHooks",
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
    trainer: "OfflineHooks", dataset: Data, processing_class: object, args: TrainingArguments, name: str
) -> Data:
    """Read and screen a dataset, or a dictionary of them, where the trainer prepares none because of images."""
    if not trainer._is_vision_dataset or trainer._trl_rows is None:
        return dataset
    return each_dataset(functools.partial(_prepare, trainer, processing_class, args), dataset, name)


def prepares_rows(prepare: Callable[..., Data]) -> Callable[..., Data]:
    """Decorates a trainer's `_prepare_dataset`, which is then left with what follows tokenizing."""

    @functools.wraps(prepare)
    def wrapper(self: "OfflineHooks", *positional: Any, **named: Any) -> Data:
        if self._trl_rows is None:
            return prepare(self, *positional, **named)
        given = inspect.signature(prepare).bind(self, *positional, **named).arguments
        upstream = UpstreamPreparation(prepare, given)
        return _prepare(
            self, given["processing_class"], given["args"], given["dataset"], given["dataset_name"], upstream
        )

    return wrapper
