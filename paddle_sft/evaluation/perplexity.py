"""Perplexity and bits per byte of a corpus, and the paired comparison of two models on it."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import cast

import numpy as np
from paddle import nn
from tqdm import tqdm

from paddle_sft.config.settings import SFTConfig
from paddle_sft.data.batch import Batch, slice_by_tokens
from paddle_sft.errors import InputError
from paddle_sft.evaluation.corpus import Corpus
from paddle_sft.evaluation.divergence import Predictions
from paddle_sft.evaluation.intervals import Estimate, Ratio, estimate, paired_difference, verdict
from paddle_sft.evaluation.loss import perplexity
from paddle_sft.objectives.causal_lm import token_losses
from paddle_sft.parallel.device import tokens_per_pass
from paddle_sft.parallel.topology import Topology
from paddle_sft.results import Comparison, Interval, PerplexityMetrics

# Enough to fill the passes well, and few enough that overlapping windows never pile up.
_EXAMPLES_AT_ONCE = 64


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
            "verdict": verdict(difference, theirs.value, lower_is_better=True),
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
