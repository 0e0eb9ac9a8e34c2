"""Equal models are called different about once in twenty, at every number of rows."""

import numpy as np
import pytest
from scipy import stats

from trl.fork.evaluation.scores import Score, difference, interval


def ratio_of_sums(rng, size):
    """A score that is no mean of the rows, like BLEU."""
    above, below = rng.normal(5, 1, size), rng.normal(10, 1, size)
    return Score(above, np.ones(size), lambda rows: above[list(rows)].sum() / below[list(rows)].sum())


KINDS = {
    "mean": lambda rng, size: Score.of(rng.normal(size=size).tolist()),
    "weighted": lambda rng, size: Score.of(rng.normal(size=size).tolist(), rng.integers(5, 20, size).tolist()),
    "share": lambda rng, size: Score.of(rng.integers(2, size=size).tolist()),
    "count": lambda rng, size: Score.of(rng.integers(3, 7, size).tolist()),
    "set": ratio_of_sums,
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [1, 2, 3, 8, 50])
def test_false_alarms(kind, size):
    rng = np.random.default_rng(0)
    gaps = [difference(KINDS[kind](rng, size), KINDS[kind](rng, size)) for _ in range(600)]
    alarms = np.mean([gap["low"] > 0 or gap["high"] < 0 for gap in gaps])
    # A few whole numbers have too few outcomes for any test to reach 5%
    is_coarse = size == 1 or (kind in ("share", "count") and size < 50)
    assert (0 if is_coarse else 0.025) <= alarms <= 0.075


def test_a_mean_gets_the_t_interval():
    first, second = np.random.default_rng(0).normal(size=(2, 7))
    gap = difference(Score.of(first.tolist()), Score.of(second.tolist()))
    assert (gap["low"], gap["high"]) == pytest.approx(stats.ttest_rel(first, second).confidence_interval())
    assert tuple(interval(Score.of(first.tolist())).values()) == pytest.approx(
        stats.ttest_1samp(first, 0).confidence_interval()
    )


@pytest.mark.parametrize("size", [3, 8, 50])
def test_a_shares_interval_covers_the_truth(size):
    ends = [interval(Score.of([1] * hits + [0] * (size - hits))) for hits in range(size + 1)]
    covered = sum(
        stats.binom.pmf(hits, size, 0.8) for hits, end in enumerate(ends) if end["low"] <= 0.8 <= end["high"]
    )
    assert 0.89 < covered < 0.98
