"""Add generation to `SFTTrainer.evaluate` and `predict`."""

import functools
from collections.abc import Callable
from statistics import fmean
from typing import Any

import numpy as np
import torch
from transformers.trainer_utils import EvalLoopOutput, EvalPrediction, PredictionOutput, denumpify_detensorize

from ..trainer.isolation import forked_rng, restored_modes
from ..trainer.utils import pad
from .decoding import Answer, generate_answers, generation_config
from .examples import Example, build_examples
from .metrics import resolve_metrics
from .output import write_generations


def _padded(rows: list[list[int]], value: int) -> np.ndarray:
    return pad([torch.tensor(row, dtype=torch.long) for row in rows], padding_value=value).numpy()


class GenerationEvaluator:
    """
    Holds the prompts of the trainer's eval datasets. They come from the raw rows, because preparation drops,
    truncates, shuffles and packs.

    Args:
        trainer ([`SFTTrainer`]):
            The constructed trainer.
        raw_eval_dataset:
            Its `eval_dataset` as the user passed it.
    """

    def __init__(self, trainer: Any, raw_eval_dataset: Any) -> None:
        self.trainer, args = trainer, trainer.args
        if args.generation_max_samples is not None and args.generation_max_samples < 1:
            raise ValueError(f"`generation_max_samples` must be at least 1, got {args.generation_max_samples}.")
        if trainer.preprocess_logits_for_metrics is not None:
            raise ValueError(
                "With `predict_with_generate=True`, `compute_metrics` gets token ids and there are no logits. Remove "
                "`preprocess_logits_for_metrics`."
            )
        args.generation_metrics = resolve_metrics(args.generation_metrics)
        generation_config(trainer)  # refuses bad settings now rather than at the first evaluation
        raw, prepared = raw_eval_dataset, trainer.eval_dataset
        if not isinstance(raw, dict):
            raw, prepared = ({} if raw is None else {"eval": raw}), {"eval": prepared}
        self._known = [(prepared[name], self._build(dataset, name)) for name, dataset in raw.items()]
        self.current: list[Example] | None = None

    def _build(self, dataset: Any, name: str) -> list[Example]:
        with forked_rng(self.trainer.args.device):
            return build_examples(self.trainer, dataset, name, True, self.trainer.args.generation_max_samples)

    def examples(self, dataset: Any) -> list[Example]:
        known = next((examples for prepared, examples in self._known if prepared is dataset), None)
        return known or self._build(dataset, "eval")

    def _text_metrics(self, examples: list[Example], answers: list[Answer]) -> dict[str, float]:
        metrics = {
            "generation_mean_length": fmean(len(answer.ids) for answer in answers),
            "generation_empty_share": fmean(not answer.text.strip() for answer in answers),
            "generation_limit_share": fmean(answer.hit_limit for answer in answers),
        }
        scored = [(item, answer) for item, answer in zip(examples, answers, strict=True) if item.reference is not None]
        names = dict.fromkeys(name for example in examples for name in example.columns)
        columns = {name: [example.columns.get(name) for example, _ in scored] for name in names}
        predictions, references = [answer.text for _, answer in scored], [str(item.reference) for item, _ in scored]
        for metric in resolve_metrics(self.trainer.args.generation_metrics) if scored else ():
            scores = metric.score(predictions, references, columns)
            if taken := scores.keys() & {*metrics, "loss"}:
                raise ValueError(f"Two metrics are named {sorted(taken)}. Rename a function in `generation_metrics`.")
            metrics |= scores
        return metrics

    def run(self, examples: list[Example], prefix: str) -> PredictionOutput:
        trainer, args, tokenizer = self.trainer, self.trainer.args, self.trainer._tokenizer
        with forked_rng(args.device, args.seed + args.process_index // trainer._tp_size):
            answers = generate_answers(trainer, examples)
            if args.should_save:
                write_generations(args.output_dir, prefix, trainer.state.global_step, examples, answers)
            metrics = self._text_metrics(examples, answers)
            pad_token_id, labels = generation_config(trainer).pad_token_id, None
            predictions = _padded([answer.ids for answer in answers], pad_token_id)
            if any(example.reference is not None for example in examples):
                encode = functools.partial(tokenizer.encode, add_special_tokens=False)
                ids = [
                    [] if item.reference is None else [*encode(item.reference), tokenizer.eos_token_id]
                    for item in examples
                ]
                labels = _padded(ids, -100)
            if trainer.compute_metrics is not None and labels is not None:
                wants_inputs = "inputs" in args.include_for_metrics
                inputs = _padded([example.prompt_ids for example in examples], -100) if wants_inputs else None
                kwargs = {"compute_result": True} if args.batch_eval_metrics else {}
                metrics |= trainer.compute_metrics(EvalPrediction(predictions, labels, inputs), **kwargs)
        metrics = {f"{prefix}_{key.removeprefix(f'{prefix}_')}": value for key, value in metrics.items()}
        return PredictionOutput(predictions, labels, denumpify_detensorize(metrics))

    def evaluation_loop(self, loop: Callable[[], EvalLoopOutput], prefix: str) -> EvalLoopOutput:
        """Run the trainer's own `loop` for the loss alone, then generate."""
        trainer = self.trainer
        compute_metrics, trainer.compute_metrics = trainer.compute_metrics, None
        try:
            output = loop()
        finally:
            trainer.compute_metrics = compute_metrics
        if self.current is None:
            return output
        result = self.run(self.current, prefix)
        return EvalLoopOutput(
            result.predictions, result.label_ids, output.metrics | result.metrics, output.num_samples
        )

    def predict(self, dataset: Any, prefix: str) -> PredictionOutput:
        """Generate for every row: `generation_max_samples` only bounds evaluation."""
        trainer = self.trainer
        if (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled) and not trainer.accelerator._models:
            raise ValueError(
                "With DeepSpeed or FSDP, call `train` or `evaluate` before `predict`: they shard the model."
            )
        with forked_rng(trainer.args.device):
            examples = build_examples(trainer, dataset, prefix, False, None)
        output = self.run(examples, prefix)
        trainer.control = trainer.callback_handler.on_predict(
            trainer.args, trainer.state, trainer.control, output.metrics
        )
        return output


def with_generation(evaluate: Callable[..., dict[str, float]]) -> Callable[..., dict[str, float]]:
    """Wrap `SFTTrainer.evaluate`, to take each dataset's prompts before the dataset is prepared."""

    @functools.wraps(evaluate)
    def wrapper(
        self: Any, eval_dataset: Any = None, ignore_keys: list[str] | None = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        evaluator = self._generation_evaluator
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if evaluator is None or dataset is None:
            return evaluate(self, eval_dataset, ignore_keys, metric_key_prefix)
        if isinstance(dataset, dict):
            metrics: dict[str, float] = {}
            for name, item in dataset.items():
                item = name if dataset is self.eval_dataset else item
                metrics |= wrapper(self, item, ignore_keys, f"{metric_key_prefix}_{name}")
            return metrics
        evaluator.current = evaluator.examples(self.eval_dataset[dataset] if isinstance(dataset, str) else dataset)
        try:
            with restored_modes(self.model):
                return evaluate(
                    self, None if dataset is self.eval_dataset else dataset, ignore_keys, metric_key_prefix
                )
        finally:
            evaluator.current = None

    return wrapper
