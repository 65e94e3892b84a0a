"""Perplexity and bits per byte of a corpus, and the paired comparison of two models on it.

The 95% intervals are by the jackknife. Tokens that share a context are not independent, so it leaves out whole groups.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np
from paddle import nn
from scipy.special import stdtrit
from tqdm import tqdm

from paddle_sft.config.settings import SFTConfig
from paddle_sft.data.batch import Batch, slice_by_tokens
from paddle_sft.errors import InputError
from paddle_sft.evaluation.corpus import Corpus
from paddle_sft.evaluation.divergence import Predictions
from paddle_sft.evaluation.loss import perplexity
from paddle_sft.objectives.causal_lm import token_losses
from paddle_sft.parallel.device import tokens_per_pass
from paddle_sft.parallel.topology import Topology
from paddle_sft.results import Comparison, Interval, PerplexityMetrics

# Enough to fill the passes well, and few enough that overlapping windows never pile up.
_EXAMPLES_AT_ONCE = 64
# Float32 sums in another order differ by less than this share of the loss.
_ROUNDING = 1e-6


class Estimate(NamedTuple):
    value: float
    # Half the width of the interval. One group says nothing about spread, and gives None.
    margin: float | None

    @property
    def interval(self) -> Interval:
        return None if self.margin is None else [self.value - self.margin, self.value + self.margin]


class Ratio(NamedTuple):
    """A total over a total, such as loss over tokens, with one entry a group in each array."""

    amounts: np.ndarray
    sizes: np.ndarray

    @property
    def value(self) -> float:
        return float(self.amounts.sum() / self.sizes.sum())

    def of_groups(self, chosen: np.ndarray) -> "Ratio":
        return Ratio(self.amounts[chosen], self.sizes[chosen])

    def without_each_group(self) -> np.ndarray:
        with np.errstate(divide="ignore", invalid="ignore"):
            return (self.amounts.sum() - self.amounts) / (self.sizes.sum() - self.sizes)


def estimate(ratio: Ratio) -> Estimate:
    return Estimate(ratio.value, _margin(ratio.without_each_group()))


def paired_difference(ratio: Ratio, baseline: Ratio) -> Estimate:
    """Both leave out the same group at a time, so how hard a group is cancels out."""
    with np.errstate(invalid="ignore"):
        return Estimate(
            ratio.value - baseline.value, _margin(ratio.without_each_group() - baseline.without_each_group())
        )


def _margin(left_out: np.ndarray) -> float | None:
    freedom = len(left_out) - 1
    if not freedom or not np.isfinite(left_out).all():
        return None
    return float(stdtrit(freedom, 0.975) * np.sqrt(freedom * left_out.var()))


@dataclass(frozen=True)
class Measurement:
    """One model on one file."""

    corpus: Corpus
    # The summed loss in nats, `[groups]`.
    loss_by_group: np.ndarray

    @property
    def _has_tokens(self) -> np.ndarray:
        return self.corpus.scored_by_group > 0

    @property
    def _loss(self) -> Ratio:
        return Ratio(self.loss_by_group, self.corpus.scored_by_group)

    @property
    def _bits_per_byte(self) -> Ratio:
        return Ratio(self.loss_by_group / math.log(2), self.corpus.bytes_by_group)

    def metrics(self) -> PerplexityMetrics:
        loss = estimate(self._loss.of_groups(self._has_tokens))
        scored_bytes = int(self.corpus.bytes_by_group.sum())
        bits = estimate(self._bits_per_byte.of_groups(self._has_tokens)) if scored_bytes else None
        metrics: PerplexityMetrics = {
            "ppl": perplexity(loss.value),
            "ppl_ci95": _each_end(loss, lambda end: perplexity(max(end, 0.0))),
            "loss": loss.value,
            "bits_per_byte": bits.value if bits else None,
            "bits_per_byte_ci95": _each_end(bits, lambda end: max(end, 0.0)) if bits else None,
            "scored_tokens": int(self.corpus.scored_by_group.sum()),
            "scored_bytes": scored_bytes,
            "groups": int(self._has_tokens.sum()),
        }
        return cast(
            PerplexityMetrics,
            {**metrics, **{f"{fate}_rows": len(places) for fate, places in self.corpus.changed_rows.items()}},
        )

    def compared_with(self, baseline: "Measurement") -> Comparison | None:
        """On the groups that both models scored. None if those hold nothing to compare."""
        shared = np.intersect1d(np.flatnonzero(self._has_tokens), np.flatnonzero(baseline._has_tokens))
        # A loss per token means the same for both only if they predicted the same tokens.
        by_loss = self.corpus.fingerprint == baseline.corpus.fingerprint
        ours, theirs = ((each._loss if by_loss else each._bits_per_byte).of_groups(shared) for each in (self, baseline))
        if not (ours.sizes.sum() and theirs.sizes.sum()):
            return None
        difference = paired_difference(ours, theirs)
        comparison: Comparison = {
            "metric": "loss" if by_loss else "bits_per_byte",
            "difference": difference.value,
            "difference_ci95": difference.interval,
            "groups": len(shared),
            "verdict": _verdict(difference, _ROUNDING * theirs.value),
        }
        if by_loss:
            comparison["ppl_ratio"] = perplexity(difference.value)
            comparison["ppl_ratio_ci95"] = _each_end(difference, perplexity)
        return comparison


def measure(
    model: nn.Layer, corpus: Corpus, config: SFTConfig, topology: Topology, what: str, into: Predictions | None = None
) -> Measurement:
    """All ranks call it together, and the data ranks share the examples. `what` names the loss in a complaint."""
    ranks, limit, groups_of = topology.data, tokens_per_pass(config), corpus.group_finder()
    own, sums = range(ranks.rank, len(corpus.examples), ranks.size), np.zeros(len(corpus.scored_by_group))
    tokens = int(corpus.scored_by_example[ranks.rank :: ranks.size].sum())
    is_hidden = config.disable_tqdm or not topology.is_main
    with tqdm(total=tokens, unit="token", leave=False, disable=is_hidden or None) as bar, model.evaluating():
        for start in range(0, len(own), _EXAMPLES_AT_ONCE):
            indices = own[start : start + _EXAMPLES_AT_ONCE]
            examples = [corpus.examples[index] for index in indices]
            for members in slice_by_tokens(examples, limit):
                with into.recording(model, [indices[member] for member in members]) if into else nullcontext():
                    losses = token_losses(model, Batch.of([examples[member] for member in members])).losses.numpy()
                np.add.at(sums, np.concatenate([groups_of(indices[member]) for member in members]), losses)
                bar.update(len(losses))
    sums = np.sum(ranks.gather(sums), axis=0)
    if not np.isfinite(sums).all():
        remedy = "remove fp16" if config.fp16 else "its weights are broken, as after a run that diverged"
        raise InputError(f"{what} is not a number; {remedy}")
    return Measurement(corpus, sums)


def _each_end(of: Estimate, convert: Callable[[float], float]) -> Interval:
    return of.interval and [convert(end) for end in of.interval]


def _verdict(difference: Estimate, rounding: float) -> str:
    if difference.margin is None:
        return "too little data"
    if abs(difference.value) <= difference.margin + rounding:
        return "no clear difference"
    return "better" if difference.value < 0 else "worse"
