"""95% intervals by the jackknife, for one model and for the difference of two. `ppl` and `eval` share them.

Tokens or answers that share a context are not independent, so the jackknife leaves out whole groups, such as rows.
"""

from typing import NamedTuple

import numpy as np

from paddle_sft.results import Interval

# Float32 sums in another order differ by less than this share.
ROUNDING = 1e-6
TOO_LITTLE = "too little data"


class Estimate(NamedTuple):
    value: float
    # Half the width of the interval. One group says nothing about spread, and gives None.
    margin: float | None

    @property
    def interval(self) -> Interval:
        return None if self.margin is None else [self.value - self.margin, self.value + self.margin]


class Ratio(NamedTuple):
    """A total over a total, such as loss over tokens. Both arrays are `[groups]`.

    With `[groups, parts]` it is the mean of the parts' ratios, as a macro F1 is. A part of size 0 does not count.
    """

    amounts: np.ndarray
    sizes: np.ndarray

    @property
    def value(self) -> float:
        return float(_mean_ratio(self.amounts.sum(0, keepdims=True), self.sizes.sum(0, keepdims=True))[0])

    @property
    def counts(self) -> np.ndarray:
        """A mask of the groups that add to it."""
        return self.sizes.reshape(len(self.sizes), -1).any(1)

    def of_groups(self, chosen: np.ndarray) -> "Ratio":
        return Ratio(self.amounts[chosen], self.sizes[chosen])

    def without_each_group(self) -> np.ndarray:
        return _mean_ratio(self.amounts.sum(0) - self.amounts, self.sizes.sum(0) - self.sizes)


def estimate(ratio: Ratio) -> Estimate:
    return Estimate(ratio.value, _margin(ratio.without_each_group()))


def paired_difference(ratio: Ratio, baseline: Ratio) -> Estimate:
    """Both leave out the same group at a time, so how hard a group is cancels out."""
    with np.errstate(invalid="ignore"):
        return Estimate(
            ratio.value - baseline.value, _margin(ratio.without_each_group() - baseline.without_each_group())
        )


def share_interval(share: Estimate, groups: int) -> Interval:
    """Clopper and Pearson's, for as many coin tosses as have the jackknife's spread (Korn and Graubard 1998).

    A symmetric interval is too narrow near 0 and 1, where tuned models often are.
    """
    from scipy.special import betaincinv

    value = min(max(share.value, 0.0), 1.0)
    if share.margin is None:
        return None
    if value in (0, 1):
        return [1 - unseen_share(groups), 1.0] if value else [0.0, unseen_share(groups)]
    if share.margin <= ROUNDING:
        return [value, value]
    tosses = value * (1 - value) * (1.96 / share.margin) ** 2
    hits, misses = value * tosses, (1 - value) * tosses
    return [float(betaincinv(hits, misses + 1, 0.025)), float(betaincinv(hits + 1, misses, 0.975))]


def unseen_share(groups: int) -> float:
    """The upper bound of how common a thing may be that none of so many groups has shown."""
    return 1 - 0.025 ** (1 / groups)


def verdict(difference: Estimate, baseline: float, lower_is_better: bool) -> str:
    if difference.margin is None:
        return TOO_LITTLE
    if abs(difference.value) <= difference.margin + ROUNDING * baseline:
        return "no clear difference"
    return "better" if (difference.value < 0) == lower_is_better else "worse"


def _mean_ratio(amounts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore", invalid="ignore"):
        if amounts.ndim == 1:
            return amounts / sizes
        return np.where(sizes > 0, amounts / sizes, 0).sum(1) / (sizes > 0).sum(1)


def _margin(left_out: np.ndarray) -> float | None:
    # Late, since checking a run's data imports this module, and should not wait for SciPy.
    from scipy.special import stdtrit

    freedom = len(left_out) - 1
    if not freedom or not np.isfinite(left_out).all():
        return None
    return float(stdtrit(freedom, 0.975) * np.sqrt(freedom * left_out.var()))
