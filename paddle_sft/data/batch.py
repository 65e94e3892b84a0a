"""A batch is one flat run of tokens plus the lengths of its segments. Labels are shifted here and nowhere else."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from paddle_sft.data.examples import Example
from paddle_sft.data.packing import pack_best_fit


@dataclass(frozen=True)
class Batch:
    """The examples of one forward pass, end to end with no padding. Each is a segment that sees only itself."""

    # `[tokens]`, int64.
    input_ids: np.ndarray
    # `[segments]`. Their sum is the number of tokens.
    lengths: tuple[int, ...]
    # Both `[trained tokens]`. The output at `scored[i]` should predict the token `targets[i]`.
    scored: np.ndarray
    targets: np.ndarray
    # The set that each segment comes from.
    sources: tuple[str, ...] = ()
    # The `file:line` of each segment.
    places: tuple[str, ...] = ()
    # `Example.tail` of each segment.
    tails: tuple[int, ...] = ()
    # For each of `targets`, what its loss is multiplied by, as float32. None if no row is weighted.
    weights: np.ndarray | None = None

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "Batch":
        ids = np.concatenate([example.ids for example in examples]).astype(np.int64)
        trained = np.flatnonzero(np.concatenate([example.trained for example in examples]))
        scored = trained - 1
        if any(example.copied for example in examples):
            scored += np.concatenate([np.arange(len(example)) < example.copied for example in examples])[trained]
        sources, places = tuple(e.source for e in examples), tuple(f"{e.file}:{e.line}" for e in examples)
        lengths, tails, weights = tuple(map(len, examples)), tuple(e.tail for e in examples), None
        if any(example.weight != 1 for example in examples):
            weights = np.repeat(np.array([example.weight for example in examples], np.float32), lengths)[trained]
        return cls(ids, lengths, scored, ids[trained], sources, places, tails, weights)

    def segment_of_targets(self) -> np.ndarray:
        """For each of `targets`, the index of its segment."""
        return np.searchsorted(np.cumsum(self.lengths), self.scored, side="right")

    def weight_of_targets(self) -> float:
        return len(self.targets) if self.weights is None else float(self.weights.sum(dtype=np.float64))

    def select(self, segments: Sequence[int]) -> "Batch":
        """A batch of these segments alone, in the order that they have here."""
        is_chosen = np.isin(np.arange(len(self.lengths)), segments)
        is_kept, is_scored = np.repeat(is_chosen, self.lengths), is_chosen[self.segment_of_targets()]
        parts: list[tuple[Any, ...]] = [self.lengths, self.sources, self.places, self.tails]
        lengths, sources, places, tails = (tuple(compress(part, is_chosen)) for part in parts)
        scored, weights = (np.cumsum(is_kept) - 1)[self.scored[is_scored]], self.weights
        weights = None if weights is None else weights[is_scored]
        return Batch(self.input_ids[is_kept], lengths, scored, self.targets[is_scored], sources, places, tails, weights)


def filler_batch() -> Batch:
    """For a rank with nothing to do while the others work: it must still run, and counts for nothing."""
    return Batch(np.zeros(2, np.int64), (2,), np.zeros(1, np.int64), np.zeros(1, np.int64), ("",), tails=(0,))


def slice_by_tokens(examples: Sequence[Example], max_tokens: int) -> list[list[int]]:
    """Indices of the examples of each forward pass. An example longer than `max_tokens` has a pass to itself."""
    return pack_best_fit([min(len(example), max_tokens) for example in examples], max_tokens)
