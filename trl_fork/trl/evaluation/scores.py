"""A score for each row, and what they add up to."""

from dataclasses import dataclass

import numpy as np


_RESAMPLES = 2000


@dataclass
class Score:
    """A value for each row, and the weight of each in the mean. A row of weight 0 has no value."""

    values: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, values: list[float | None], weights: list[int] | None = None) -> "Score":
        known = np.array([value is not None for value in values])
        return cls(np.array([value or 0.0 for value in values], dtype=float), known * np.array(weights or 1))

    def mean(self, rows: np.ndarray | slice = slice(None)) -> float:
        total = self.weights[rows].sum()
        return float(self.values[rows] @ self.weights[rows] / total) if total else float("nan")


def difference(score: Score, baseline: Score) -> dict[str, float]:
    """The difference of the means, and its 95% interval from resampling the rows in pairs."""
    rng, count = np.random.default_rng(0), len(score.values)
    samples = (rng.integers(count, size=count) for _ in range(_RESAMPLES))
    low, high = np.nanpercentile([score.mean(rows) - baseline.mean(rows) for rows in samples], [2.5, 97.5])
    return {"value": score.mean() - baseline.mean(), "low": float(low), "high": float(high)}
