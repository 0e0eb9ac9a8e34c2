"""Turn what was measured of a model into scores, and compare two models."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np

from ..common.escaping import warn
from ..common.origins import Origin, listed
from ..data.dataset import Row
from .calling import REWARD
from .measures import Measures
from .metrics import Metric, bleu, call_scores, chrf, exact_match, rouge_l
from .questions import other_columns
from .rows import EvalRows
from .scores import Score, difference, interval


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


def _score(name: str, values: list[float | None], origins: list[Origin], weights: list[int] | None = None) -> Score:
    broken = {at for at, value in enumerate(values) if value is not None and math.isnan(value)}
    if broken:
        rows = listed([origins[at] for at in sorted(broken)])
        warn(f"The {name} is NaN in {rows}, which are left out of it. Check the weights and their precision.")
    return Score.of([None if at in broken else value for at, value in enumerate(values)], weights)


def _accuracy(name: str, margins: np.ndarray, rows: EvalRows) -> Score:
    if ties := [rows.origins[at] for at in np.flatnonzero(margins == 0)]:
        warn(f"For the {name}, the two answers tie in {listed(ties)}. Each tie counts as half right.")
    return _score(name, ((np.sign(margins) + 1) / 2).tolist(), rows.origins)


def _margins(result: Result) -> np.ndarray:
    chosen, rejected = (np.array(result.measures[name], dtype=float) for name in ("chosen_score", "rejected_score"))
    return chosen - rejected


def _metric_scores(metric: Metric, measures: Measures, rows: Iterable[Row], origins: list[Origin]) -> dict[str, Score]:
    predictions, references, count = measures["prediction"], measures["reference"], len(origins)
    is_built_in = metric.function in (exact_match, rouge_l, bleu, chrf)
    others = [{} if is_built_in else other_columns(row) for row in rows]

    @cache
    def results(places: tuple[int, ...]) -> dict[str, Any]:
        texts = [predictions[at] for at in places], [references[at] for at in places]
        return metric.results(*texts, [others[at] for at in places])

    def result(name: str, places: tuple[int, ...]) -> float:
        return results(places)[name]

    if is_built_in:
        name = metric.function.__name__
        values = [metric.function([text], [right]) for text, right in zip(predictions, references, strict=True)]
        each = Score.of(values)
        each.of_rows = partial(result, name) if metric.function in (bleu, chrf) else None  # these are no means
        return {name: each}
    scores = {}
    for name, value in results(tuple(range(count))).items():
        if isinstance(value, list) and len(value) != count:
            raise ValueError(f"The metric `{name}` gave {len(value)} numbers for {count} rows. Give one, or one each.")
        of_set = Score(np.full(count, np.nan), np.ones(count), partial(result, name))
        scores[name] = _score(name, value, origins) if isinstance(value, list) else of_set
    return scores


def text_scores(
    measures: Measures, rows: Iterable[Row], origins: list[Origin], metrics: list[Metric], taken: Collection[str]
) -> dict[str, Score]:
    """Score each `prediction` against its `reference`. Other scores have `taken` some names."""
    scores: dict[str, Score] = {}
    of_calls = call_scores(measures["prediction"], measures["reference"], any(row.get("tools") for row in rows))
    for metric in metrics:
        own = _metric_scores(metric, measures, rows, origins)
        if twice := own.keys() & {"loss", *taken, *scores, *of_calls}:
            raise ValueError(f"Two metrics are named {sorted(twice)}. Rename a function in `generation_metrics`.")
        scores |= own
    return scores | {name: Score.of(values) for name, values in of_calls.items()}


def add_scores(result: Result, rows: EvalRows, metrics: list[Metric]) -> None:
    measures, scores = result.measures, result.scores
    if "tokens" in measures:
        scores["loss"] = _score("loss", measures["loss"], rows.origins, measures["tokens"])
    if "chosen_score" in measures:
        scores["accuracy"] = _accuracy("accuracy", _margins(result), rows)
    for name, values in measures.items():
        if name in ("never_stopped", "length") or name.startswith(REWARD):
            scores[name] = _score(name, values, rows.origins)
    if "reference" in measures:
        scores |= text_scores(measures, rows, rows.origins, metrics, scores)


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
