"""Add generation to a trainer's `evaluate` and `predict`."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from datasets import IterableDataset

from ..common.escaping import warn
from ..common.findings import Findings
from ..common.isolation import forked_rng, restored_modes, swapped
from ..common.wrapping import Function, around
from ..data.dataset import Data, Datasets, by_name, undecoded
from ..data.example import with_system
from ..data.layouts.reader import Reader
from ..data.media.scanning import first_media_row
from ..data.task import Task
from ..evaluation.decoding import generation_config
from ..evaluation.metrics import resolve_metrics
from ..evaluation.questions import Question, QuestionBuilder, plain_rows, scored_turns
from ..tokens.render import Renderer
from .rows import pipeline_of


if TYPE_CHECKING:
    from .offline import OfflineHooks


@dataclass
class Questions:
    """
    The prompts of the eval datasets. They come from the raw rows, which preparation drops, cuts and packs.

    `known` has those of each prepared dataset, and `current` those of the one that is being evaluated.
    """

    known: list[tuple[Data, list[Question]]]
    current: list[Question] | None = None


def set_up_generation(trainer: "OfflineHooks", raw_eval_dataset: Datasets) -> None:
    args = trainer.args
    if not args.predict_with_generate:
        names = ("generation_metrics", "generation_kwargs", "generation_max_samples")
        if unused := [name for name in names if getattr(args, name) is not None]:
            warn(f"{unused} will have no effect, since nothing is generated. Set `predict_with_generate=True`.")
        return
    if args.generation_max_samples is not None and args.generation_max_samples < 1:
        raise ValueError(f"`generation_max_samples` must be at least 1, got {args.generation_max_samples}.")
    if trainer.preprocess_logits_for_metrics is not None:
        raise ValueError(
            "With `predict_with_generate=True`, `compute_metrics` gets token ids and there are no logits. Remove "
            "`preprocess_logits_for_metrics`."
        )
    args.generation_metrics = resolve_metrics(args.generation_metrics)
    tokenizer = Renderer(trainer.processing_class).tokenizer
    generation_config(trainer.model, tokenizer, args.generation_kwargs)  # refuses bad settings at once
    raw, prepared = raw_eval_dataset, trainer.eval_dataset
    if raw is None:
        warn(
            "`predict_with_generate=True`, but there is no eval dataset, so nothing is generated in training. Pass "
            "`eval_dataset`, or on the command line --dataset_eval_file or --eval_strategy."
        )
    known = [(by_name(prepared)[name], questions_of(trainer, rows, name)) for name, rows in by_name(raw).items()]
    trainer._trl_questions = Questions(known)


def _read_for_generation(trainer: "OfflineHooks", dataset: Data, name: str) -> Data:
    rows = pipeline_of(trainer)
    try:
        return rows.read(dataset, name, trainer.args)[0].dataset
    except ValueError:  # it has no answers, or not in every row
        renamed = rows.reader.renamed(dataset)
        names = set(getattr(renamed, "column_names", None) or ["prompt"])
        if names & {"prompt", "messages", "prompt_ids"}:
            return renamed
        return Reader(Task.PPO, joins_text=rows.reader.joins_text)(renamed, Findings(name)).dataset


def questions_of(trainer: "OfflineHooks", dataset: Data, name: str, to_evaluate: bool = True) -> list[Question]:
    args, renderer = trainer.args, Renderer(trainer.processing_class)
    with forked_rng(args.device):
        read = undecoded(_read_for_generation(trainer, dataset, name))
        may_have_media = isinstance(read, IterableDataset) or first_media_row(read) is not None
        renderer.beside_media = renderer.is_vlm and may_have_media
        rows: Iterable[Any] = islice(plain_rows(read), args.generation_max_samples if to_evaluate else None)
        rows = (with_system(row, args.system_prompt) for row in rows)
        builder = QuestionBuilder(renderer, pipeline_of(trainer).task, to_evaluate)
        return builder.of_rows(chain.from_iterable(map(scored_turns, rows)) if to_evaluate else rows, name)


@around
def with_generation(
    evaluate: Function,
    trainer: "OfflineHooks",
    eval_dataset: Datasets | str = None,
    ignore_keys: list[str] | None = None,
    metric_key_prefix: str = "eval",
) -> dict[str, float]:
    """Wrap a trainer's `evaluate`, to take each dataset's prompts before the dataset is prepared."""
    dataset = trainer.eval_dataset if eval_dataset is None else eval_dataset
    if trainer._trl_questions is None or dataset is None:
        return evaluate(trainer, eval_dataset, ignore_keys, metric_key_prefix)
    if dataset is trainer.eval_dataset and isinstance(dataset, dict):  # `Trainer` comes back with each name
        return evaluate(trainer, None, ignore_keys, metric_key_prefix)
    if isinstance(dataset, dict):
        metrics: dict[str, float] = {}
        for name, item in dataset.items():
            metrics |= with_generation(evaluate)(trainer, item, ignore_keys, f"{metric_key_prefix}_{name}")
        return metrics
    rows = trainer.eval_dataset[dataset] if isinstance(dataset, str) else dataset
    known = next((questions for prepared, questions in trainer._trl_questions.known if prepared is rows), None)
    given = None if dataset is trainer.eval_dataset else dataset
    with (
        swapped(trainer._trl_questions, current=known or questions_of(trainer, rows, "eval")),
        restored_modes(trainer.model),
    ):
        return evaluate(trainer, given, ignore_keys, metric_key_prefix)
