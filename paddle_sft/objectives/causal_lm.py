"""The cross-entropy of the next token."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import paddle

from paddle_sft.data.batch import Batch
from paddle_sft.models.layouts import Layout, Segments, SharedPrefixes
from paddle_sft.objectives.criterion import Criterion, Forward, Losses


class CrossEntropy(Criterion):
    def loss_of(self, batch: Batch) -> Callable[[Forward], Losses]:
        return lambda forward: token_losses(forward, batch, self.model.may_skip_tokens)


class Tokens(NamedTuple):
    """The first three arguments of a forward pass."""

    ids: paddle.Tensor
    layout: Layout
    scored: paddle.Tensor


def token_losses(forward: Forward, batch: Batch, lean: bool = False) -> Losses:
    return Losses.of_tokens(forward(*tokens_of(batch, lean), paddle.to_tensor(batch.targets)), batch)


def tokens_of(batch: Batch, lean: bool) -> Tokens:
    """`lean` leaves out the tokens that no loss depends on, and the repeats of those that rows start with."""
    if not lean:
        return Tokens(paddle.to_tensor(batch.input_ids), Segments(batch.lengths), paddle.to_tensor(batch.scored))
    starts, rows = np.cumsum([0, *batch.lengths[:-1]]), batch.segment_of_targets()
    positions, needed = batch.scored - starts[rows], np.ones(len(starts), np.int64)
    np.maximum.at(needed, rows, positions + 1)
    layout = SharedPrefixes([batch.input_ids[start:][:length] for start, length in zip(starts, needed, strict=True)])
    scored = layout.slots[(needed.cumsum() - needed)[rows] + positions]
    return Tokens(paddle.to_tensor(layout.ids), layout, paddle.to_tensor(scored))
