"""Turn what was measured of a model into scores, and compare two models."""

import math
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np

from ..common.escaping import warn
from ..common.origins import listed
from .measures import Measures
from .metrics import Metric, call_scores
from .output import REWARD
from .questions import other_columns
from .rows import EvalRows
from .scores import Score, difference, interval


_ROW_MEANS = ("exact_match", "rouge_l")
_CORPUS_SCORES = ("bleu", "chrf")


@dataclass
class Result:
    """
    Args:
        vocabulary (`str`, *optional*):
            A hash of the tokenizer's, if it is known.
        is_policy (`bool`):
            Whether the model is known to be a language model, whose scores of pairs are log-probabilities.
    """

    model: str
    measures: Measures
    vocabulary: str | None
    is_policy: bool
    scores: dict[str, Score] = field(default_factory=dict)


def _is_number(value: float | None) -> bool:
    return value is not None and not math.isnan(value)


def _without_nan(name: str, values: list[float | None], rows: EvalRows) -> list[float | None]:
    pairs = zip(rows.origins, values, strict=True)
    if broken := [origin for origin, value in pairs if value is not None and math.isnan(value)]:
        warn(f"The {name} is NaN in {listed(broken)}, which are left out of it. Check the weights and --dtype.")
    return [value if _is_number(value) else None for value in values]


def _accuracy(name: str, margins: np.ndarray, rows: EvalRows) -> Score:
    if ties := [rows.origins[at] for at in np.flatnonzero(margins == 0)]:
        warn(f"For the {name}, the two answers tie in {listed(ties)}. Each tie counts as half right.")
    return Score.of(_without_nan(name, ((np.sign(margins) + 1) / 2).tolist(), rows))


def _margins(result: Result) -> np.ndarray:
    chosen, rejected = (np.array(result.measures[name], dtype=float) for name in ("chosen_score", "rejected_score"))
    return chosen - rejected


def _metric_scores(metric: Metric, measures: Measures, rows: EvalRows) -> dict[str, Score]:
    predictions, references = measures["prediction"], list(map(str, measures["reference"]))
    others = [{} if metric in (*_ROW_MEANS, *_CORPUS_SCORES) else other_columns(row) for row in rows]

    @cache
    def results(places: tuple[int, ...]) -> dict[str, Any]:
        texts = [predictions[at] for at in places], [references[at] for at in places]
        return metric.results(*texts, [others[at] for at in places])

    def result(name: str, places: tuple[int, ...]) -> float:
        return results(places)[name]

    if metric in (*_ROW_MEANS, *_CORPUS_SCORES):
        each = Score.of(
            [metric.function([text], [right]) for text, right in zip(predictions, references, strict=True)]
        )
        each.of_rows = partial(result, metric) if metric in _CORPUS_SCORES else None
        return {str(metric): each}
    scores = {}
    for name, value in results(tuple(range(len(rows)))).items():
        if isinstance(value, list) and len(value) != len(rows):
            raise ValueError(
                f"The metric `{name}` gave {len(value)} numbers for {len(rows)} rows. Give one, or one each."
            )
        of_set = Score(np.full(len(rows), np.nan), np.ones(len(rows)), partial(result, name))
        scores[name] = Score.of(_without_nan(name, value, rows)) if isinstance(value, list) else of_set
    return scores


def add_scores(result: Result, rows: EvalRows, metrics: list[Metric]) -> None:
    measures, scores = result.measures, result.scores
    if "tokens" in measures:
        scores["loss"] = Score.of(_without_nan("loss", measures["loss"], rows), measures["tokens"])
    if "chosen_score" in measures:
        scores["accuracy"] = _accuracy("accuracy", _margins(result), rows)
    for name, values in measures.items():
        if name in ("never_stopped", "length") or name.startswith(REWARD):
            scores[name] = Score.of(_without_nan(name, values, rows))
    if "reference" not in measures:
        return
    for metric in metrics:
        scores |= _metric_scores(metric, measures, rows)
    of_calls = call_scores(measures["prediction"], measures["reference"], any(row.get("tools") for row in rows))
    scores |= {name: Score.of(values) for name, values in of_calls.items()}


def _per_byte(result: Result) -> Score:
    loss, sizes = result.scores["loss"], np.array(result.measures["bytes"])
    return Score(loss.values * loss.weights / np.maximum(sizes, 1), sizes * (loss.weights > 0))


def _interval(score: Score, rows: EvalRows) -> dict[str, float]:
    ends = interval(score.by(rows.conversations))
    return {name: float(np.clip(end, 0, 1)) for name, end in ends.items()} if score.is_share else ends


def summary_of(result: Result, rows: EvalRows) -> dict[str, Any]:
    return {
        "model": result.model,
        "metrics": {name: score.mean() for name, score in result.scores.items()},
        "intervals": {name: _interval(score, rows) for name, score in result.scores.items()},
    }


def compare(result: Result, baseline: Result, rows: EvalRows) -> dict[str, dict[str, float]]:
    """Return the differences that mean something. The scores that only a comparison has are added to the results."""
    per_token = []
    if baseline.vocabulary not in (None, result.vocabulary):
        per_token = [name for name in ("loss", "length") if name in result.scores]
    if per_token:
        warn(f"The two models have different tokenizers, so what counts tokens is not compared: {per_token}.")
    if "loss" in per_token and "loss" in baseline.scores:
        result.scores["loss_per_byte"], baseline.scores["loss_per_byte"] = _per_byte(result), _per_byte(baseline)
    if "chosen_score" in result.measures and result.is_policy and baseline.is_policy:
        result.scores["dpo_accuracy"] = _accuracy("dpo_accuracy", _margins(result) - _margins(baseline), rows)
        baseline.scores["dpo_accuracy"] = Score.of([0.5] * len(rows))  # against itself, every pair is a tie
    if lacking := [name for name in result.scores if name not in baseline.scores]:
        warn(f"The baseline's saved rows have no {lacking}. To compare that, give the model itself as --baseline.")
    names = [name for name in result.scores if name not in (*per_token, *lacking)]
    groups = rows.conversations
    return {name: difference(result.scores[name].by(groups), baseline.scores[name].by(groups)) for name in names}
