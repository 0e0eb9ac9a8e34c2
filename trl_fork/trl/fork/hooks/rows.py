"""Give a trainer its `RowPipeline`. Nothing here acts on a trainer that skipped trl's constructor."""

import functools
import inspect
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from transformers import Trainer, TrainingArguments

from ..common.wrapping import Function, around
from ..data.dataset import Data, each_dataset
from ..data.task import Task
from ..tokens.encoder import Encoder
from ..tokens.pipeline import RowPipeline, UpstreamPreparation
from ..tokens.render import Renderer


if TYPE_CHECKING:
    from .offline import OfflineHooks


def pipeline_of(trainer: "OfflineHooks") -> RowPipeline:
    if trainer._trl_rows is None:
        raise ValueError(f"{type(trainer).__name__} skipped trl's constructor, so its rows cannot be prepared here.")
    return trainer._trl_rows


def _splits_turns(trainer: "OfflineHooks", args: TrainingArguments, is_packed: bool) -> bool | None:
    rows = pipeline_of(trainer)
    clashes = {
        "a `data_collator`": not rows.collation.is_default,
        "`formatting_func`": rows.is_formatted,
        "`skip_prepare_dataset`": rows.collation.is_skipped,
        "`packing`": is_packed,
        "`truncation_mode='keep_end'`": args.truncation_mode != "keep_start",
    }
    clash = next(filter(clashes.get, clashes), None)
    if args.train_each_turn and clash:
        raise ValueError(f"`train_each_turn` makes several sequences of a row, so it does not go with {clash}.")
    is_stocks = args.assistant_only_loss is not None or args.completion_only_loss is False
    return False if args.train_each_turn is None and (clash or is_stocks) else args.train_each_turn


def encoder_of(
    trainer: "OfflineHooks", processing_class: object, args: TrainingArguments, is_packed: bool = False
) -> Encoder:
    task, assistant_only = pipeline_of(trainer).task, getattr(args, "assistant_only_loss", False)
    if task is not Task.SFT:
        return Encoder(
            task, Renderer(processing_class, assistant_only=assistant_only), system_prompt=args.system_prompt
        )
    if assistant_only is None and args.completion_only_loss is False:
        assistant_only = False
    renderer = Renderer(processing_class, trainer.chat_template, not trainer.completion_only_loss, assistant_only)
    if args.train_each_turn:
        renderer = replace(renderer, chat_template=None, assistant_only=True)
    return Encoder(
        task, renderer, args.dataset_text_field, args.system_prompt, _splits_turns(trainer, args, is_packed)
    )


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
    encoder = encoder_of(trainer, processing_class, args, upstream is not None and upstream.is_packed)
    return rows.prepare(dataset, name, encoder, args, upstream).final


def prepare_media(
    trainer: "OfflineHooks", dataset: Data, processing_class: object, args: TrainingArguments, name: str
) -> Data:
    """Read and screen a dataset, or a dictionary of them, where the trainer prepares none because of images."""
    if not trainer._is_vision_dataset or trainer._trl_rows is None:
        return dataset
    return each_dataset(functools.partial(_prepare, trainer, processing_class, args), dataset, name)


@around
def prepares_rows(prepare: Function, trainer: "OfflineHooks", *positional: Any, **named: Any) -> Data:
    """Decorates a trainer's `_prepare_dataset`, which is then left with what follows tokenizing."""
    if trainer._trl_rows is None:
        return prepare(trainer, *positional, **named)
    given = inspect.signature(prepare).bind(trainer, *positional, **named).arguments
    upstream = UpstreamPreparation(prepare, given)
    return _prepare(
        trainer, given["processing_class"], given["args"], given["dataset"], given["dataset_name"], upstream
    )
