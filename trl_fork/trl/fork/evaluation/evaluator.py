"""Generate for a dataset's questions, write the answers down, and score them."""

from statistics import fmean
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase, Trainer
from transformers.trainer_utils import EvalPrediction, PredictionOutput, denumpify_detensorize

from trl.trainer.utils import pad

from ..common.isolation import forked_rng, generating
from ..compute.passes.inference import inference_of
from ..tokens.render import Renderer
from .decoding import Answer, Decoder, generation_config
from .loop import Loop
from .measures import Measures
from .metrics import resolve_metrics
from .output import write_generations
from .questions import Question
from .results import text_scores


def _padded(rows: list[list[int]], value: int) -> np.ndarray:
    return pad([torch.tensor(row, dtype=torch.long) for row in rows], padding_value=value).numpy()


def _text_metrics(questions: list[Question], answers: list[Answer], entries: Any) -> dict[str, float]:
    metrics = {
        "generation_mean_length": fmean(len(answer.ids) for answer in answers),
        "generation_empty_share": fmean(not answer.text.strip() for answer in answers),
        "generation_limit_share": fmean(answer.hit_limit for answer in answers),
    }
    scored = [(item, answer) for item, answer in zip(questions, answers, strict=True) if item.reference is not None]
    if not scored:
        return metrics
    texts: Measures = {"prediction": [answer.text for _, answer in scored]}
    texts["reference"] = [item.reference for item, _ in scored]
    rows, origins = [item.columns for item, _ in scored], [item.origin for item, _ in scored]
    scores = text_scores(texts, rows, origins, resolve_metrics(entries), metrics)
    return metrics | {name: score.mean() for name, score in scores.items()}


def _label_ids(questions: list[Question], tokenizer: PreTrainedTokenizerBase) -> np.ndarray | None:
    if all(question.written is None for question in questions):
        return None
    written = {item.written for item in questions if item.written is not None}
    ids = {text: [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id] for text in written}
    return _padded([[] if item.written is None else ids[item.written] for item in questions], -100)


def evaluate_questions(trainer: Trainer, questions: list[Question], prefix: str) -> PredictionOutput:
    renderer = Renderer(trainer.processing_class)
    args, tokenizer = trainer.args, renderer.tokenizer
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    config = generation_config(model, tokenizer, args.generation_kwargs)
    size = args.per_device_eval_batch_size
    decoder = Decoder(model, renderer, config, inference_of(trainer), Loop.of(trainer), size)
    with generating(trainer, model, config), trainer.accelerator.autocast():
        answers = decoder.answers(questions)
    with forked_rng(args.device, args.seed):
        if args.should_save:
            write_generations(trainer, prefix, questions, answers)
        metrics = _text_metrics(questions, answers, args.generation_metrics)
        predictions = _padded([answer.ids for answer in answers], config.pad_token_id)
        labels = _label_ids(questions, tokenizer)
        if trainer.compute_metrics is not None and labels is not None:
            wants_inputs = "inputs" in args.include_for_metrics
            inputs = _padded([question.prompt.ids for question in questions], -100) if wants_inputs else None
            kwargs = {"compute_result": True} if args.batch_eval_metrics else {}
            metrics |= trainer.compute_metrics(EvalPrediction(predictions, labels, inputs), **kwargs)
    metrics = {f"{prefix}_{key.removeprefix(f'{prefix}_')}": value for key, value in metrics.items()}
    return PredictionOutput(predictions, labels, denumpify_detensorize(metrics))
