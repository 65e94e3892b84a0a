import numpy as np
import pytest
from scipy import stats

from paddle_sft.evaluation.intervals import Ratio, estimate, paired_difference, share_interval


@pytest.mark.parametrize("groups", [8, 60])
def test_intervals_hold_the_truth_95_times_in_100(groups):
    """Rows differ in length and in how hard they are, and both models find the same rows hard."""
    random, hits, trials = np.random.default_rng(groups), np.zeros(2), 2000
    for _ in range(trials):
        tokens = random.integers(5, 200, groups)
        first = tokens * random.normal(3.0, 0.5, groups)
        second = first + tokens * random.normal(-0.1, 0.05, groups)
        own, paired = estimate(Ratio(first, tokens)), paired_difference(Ratio(second, tokens), Ratio(first, tokens))
        hits += [abs(own.value - 3.0) < own.margin, abs(paired.value + 0.1) < paired.margin]
    assert hits / trials == pytest.approx([0.95, 0.95], abs=0.02)


@pytest.mark.parametrize(("rows", "chance"), [(36, 0.9), (100, 0.95), (50, 0.5), (20, 0.02)])
def test_the_interval_of_a_share_holds_the_truth_also_near_the_ends(rows, chance):
    shares = (estimate(Ratio(1.0 * (np.arange(rows) < hits), np.ones(rows))) for hits in range(rows + 1))
    lows, highs = np.array([share_interval(share, rows) for share in shares]).T
    assert (np.diff(lows) > 0).all()
    assert 0.95 <= stats.binom.pmf(range(rows + 1), rows, chance) @ ((lows <= chance) & (chance <= highs)) < 0.997
