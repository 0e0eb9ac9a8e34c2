"""Add generation to a trainer's `evaluate` and `predict`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader
from transformers.trainer_utils import EvalLoopOutput, PredictionOutput

from ...escaping import warn
from ...generation_eval.decoding import generation_config
from ...generation_eval.evaluator import evaluate_questions
from ...generation_eval.metrics import resolve_metrics
from ...generation_eval.questions import Question, build_questions
from ...rows import Reader, Renderer, Task
from ...rows.reading.storage import Data, Datasets, by_name
from ..isolation import forked_rng, restored_modes
from .rows import RowHooks, pipeline_of


@dataclass
class Questions:
    """
    The prompts of the eval datasets. They come from the raw rows, which preparation drops, cuts and packs.

    `known` has those of each prepared dataset, and `current` those of the one that is being evaluated.
    """

    known: list[tuple[Data, list[Question]]]
    current: list[Question] | None = None


def set_up_generation(trainer: "GenerationHooks", raw_eval_dataset: Datasets) -> None:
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
    generation_config(trainer, Renderer(trainer.processing_class).tokenizer)  # refuses bad settings at once
    raw, prepared = raw_eval_dataset, trainer.eval_dataset
    if raw is None:
        warn(
            "`predict_with_generate=True`, but there is no eval dataset, so nothing is generated in training. Pass "
            "`eval_dataset`, or on the command line --dataset_eval_file or --eval_strategy."
        )
    known = [(by_name(prepared)[name], _ask(trainer, rows, name)) for name, rows in by_name(raw).items()]
    trainer._trl_questions = Questions(known)


def _read_for_generation(trainer: "GenerationHooks", dataset: Data, name: str) -> Data:
    rows, is_formatted = pipeline_of(trainer), getattr(trainer, "_formatting_func", None) is not None
    reader = rows.reader(trainer.processing_class, trainer.args)
    try:
        return rows.read(dataset, name, reader, is_formatted).dataset
    except ValueError:  # it has no answers, or not in every row
        renamed = reader.renamed(dataset)
        names = set(getattr(renamed, "column_names", None) or ["prompt"])
        if names & {"prompt", "messages", "prompt_ids"}:
            return renamed
        return Reader(Task.PPO, joins_text=reader.joins_text)(renamed, name).announced()


def _ask(trainer: "GenerationHooks", dataset: Data, name: str, to_evaluate: bool = True) -> list[Question]:
    limit = trainer.args.generation_max_samples if to_evaluate else None
    with forked_rng(trainer.args.device):
        read = _read_for_generation(trainer, dataset, name)
        return build_questions(
            read, name, Renderer(trainer.processing_class), pipeline_of(trainer).task, to_evaluate, limit
        )


class GenerationHooks(RowHooks):
    _trl_questions: Questions | None = None

    def evaluation_loop(
        self,
        dataloader: DataLoader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        if self._trl_questions is None:
            return super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        compute_metrics: Any = self.compute_metrics
        self.compute_metrics: Any = None
        try:
            output = super().evaluation_loop(dataloader, description, True, ignore_keys, metric_key_prefix)
        finally:
            self.compute_metrics = compute_metrics
        if self._trl_questions.current is None:
            return output
        result = evaluate_questions(
            self, Renderer(self.processing_class), self._trl_questions.current, metric_key_prefix
        )
        return EvalLoopOutput(
            result.predictions, result.label_ids, output.metrics | result.metrics, output.num_samples
        )

    def predict(
        self, test_dataset: Data, ignore_keys: list[str] | None = None, metric_key_prefix: str = "test"
    ) -> PredictionOutput:
        if self._trl_questions is None:
            return super().predict(test_dataset, ignore_keys, metric_key_prefix)
        if (self.is_deepspeed_enabled or self.is_fsdp_enabled) and not self.accelerator._models:
            raise ValueError(
                "With DeepSpeed or FSDP, call `train` or `evaluate` before `predict`: they shard the model."
            )
        questions = _ask(self, test_dataset, metric_key_prefix, to_evaluate=False)
        output = evaluate_questions(self, Renderer(self.processing_class), questions, metric_key_prefix)
        self.control: Any = self.callback_handler.on_predict(self.args, self.state, self.control, output.metrics)
        return output


def with_generation(evaluate: Callable[..., dict[str, float]]) -> Callable[..., dict[str, float]]:
    """Wrap a trainer's `evaluate`, to take each dataset's prompts before the dataset is prepared."""

    @functools.wraps(evaluate)
    def wrapper(
        self: GenerationHooks,
        eval_dataset: Datasets | str = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> dict[str, float]:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if self._trl_questions is None or dataset is None:
            return evaluate(self, eval_dataset, ignore_keys, metric_key_prefix)
        if isinstance(dataset, dict):
            metrics: dict[str, float] = {}
            for name, item in dataset.items():
                item = name if dataset is self.eval_dataset else item
                metrics |= wrapper(self, item, ignore_keys, f"{metric_key_prefix}_{name}")
            return metrics
        rows = self.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        known = next((questions for prepared, questions in self._trl_questions.known if prepared is rows), None)
        self._trl_questions.current = known or _ask(self, rows, "eval")
        try:
            with restored_modes(self.model):
                return evaluate(
                    self, None if dataset is self.eval_dataset else dataset, ignore_keys, metric_key_prefix
                )
        finally:
            self._trl_questions.current = None

    return wrapper
