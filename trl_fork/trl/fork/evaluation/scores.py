"""
A score of a set of rows, and its 95% interval.

A share of rows gets Wilson's interval, and a difference of two shares that of Bonett and Price (2012). Anything else gets
Student's interval on the jackknife's standard error, which for a plain mean is the usual t interval.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import scipy  # which loads `stats` when it is first used


_GROUPS = 40  # that are left out in turn, for a score of the whole set
_FEWEST_EQUAL = 6  # rows that must all give the same value before that is unlikely to be chance
_Z = NormalDist().inv_cdf(0.975)

Interval = tuple[float, float]
_UNKNOWN = math.nan, math.nan


@dataclass
class Score:
    """
    Args:
        values, weights (`np.ndarray`):
            A value for each row, and its weight in the mean. A row of weight 0 has no value.
        of_rows (`Callable`, *optional*):
            For a score that is no mean, such as BLEU: takes the numbers of some rows, and returns their score.
    """

    values: np.ndarray
    weights: np.ndarray
    of_rows: Callable[[tuple[int, ...]], float] | None = None

    @classmethod
    def of(cls, values: Sequence[float | None], weights: Sequence[int] | None = None) -> "Score":
        known = np.array([value is not None for value in values])
        return cls(np.array([value or 0.0 for value in values], dtype=float), known * np.array(weights or 1))

    @property
    def is_share(self) -> bool:
        return self.of_rows is None and bool(np.isin([self.weights, self.values], (0, 1)).all())

    def by(self, groups: np.ndarray) -> "Score":
        """The same score with a value for each group of rows, since the rows of one are not independent."""
        if groups[-1] == len(groups) - 1:
            return self
        weights = np.bincount(groups, self.weights)
        values = np.bincount(groups, self.values * self.weights) / np.maximum(weights, 1)
        if self.is_share and np.isin(self.mean(), (0, 1)):  # the jackknife would find no spread
            return Score(values, np.sign(weights))
        if (of_rows := self.of_rows) is None:
            return Score(values, weights)
        return Score(values, weights, lambda taken: of_rows(tuple(np.flatnonzero(np.isin(groups, taken)).tolist())))

    def mean(self) -> float:
        if self.of_rows is not None:
            return self.of_rows(tuple(range(len(self.values))))
        total = self.weights.sum()
        return float(self.values @ self.weights / total) if total else math.nan

    def replicates(self, rows: np.ndarray) -> np.ndarray:
        """Return the score without each of `rows` in turn or, if it is no mean, without each group of them."""
        if self.of_rows is not None:
            groups = np.random.default_rng(0).permutation(len(rows)) % _GROUPS
            return np.array([self.of_rows(tuple(rows[groups != group].tolist())) for group in np.unique(groups)])
        with np.errstate(invalid="ignore", divide="ignore"):
            return (self.values @ self.weights - self.values * self.weights)[rows] / (
                self.weights.sum() - self.weights
            )[rows]


def _jackknife(value: float, replicates: np.ndarray) -> Interval:
    count = len(replicates)
    error = math.sqrt((count - 1) * replicates.var())
    if count < _FEWEST_EQUAL and error <= 1e-9 * abs(value):
        return _UNKNOWN
    margin = float(scipy.stats.t.ppf(0.975, count - 1)) * error
    return value - margin, value + margin


def _of_two_shares(differences: np.ndarray) -> Interval:
    count = len(differences) + 2
    wins, losses = ((differences > 0).sum() + 1) / count, ((differences < 0).sum() + 1) / count
    margin = _Z * math.sqrt((wins + losses - (wins - losses) ** 2) / count)
    return float(max(wins - losses - margin, -1)), float(min(wins - losses + margin, 1))


def interval(score: Score) -> dict[str, float]:
    """The ends are NaN if there are too few rows to tell."""
    rows = np.flatnonzero(score.weights)
    if score.is_share and len(rows):
        low, high = scipy.stats.binomtest(int(score.values.sum()), len(rows)).proportion_ci(method="wilson")
    else:
        low, high = _jackknife(score.mean(), score.replicates(rows)) if len(rows) > 1 else _UNKNOWN
    return {"low": float(low), "high": float(high)}


def difference(score: Score, baseline: Score) -> dict[str, float]:
    """Return the difference of two scores of the same rows, and its interval."""
    value = score.mean() - baseline.mean()
    rows = np.flatnonzero(score.weights + baseline.weights)
    if score.is_share and baseline.is_share and (score.weights == baseline.weights).all():
        low, high = _of_two_shares((score.values - baseline.values)[rows])
    else:
        low, high = (
            _jackknife(value, score.replicates(rows) - baseline.replicates(rows)) if len(rows) > 1 else _UNKNOWN
        )
    return {"value": value, "low": low, "high": high}
