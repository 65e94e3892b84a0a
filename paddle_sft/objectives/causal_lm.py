"""Predicting the next token."""

from collections.abc import Callable

import numpy as np
import paddle

from paddle_sft.data.batch import Batch
from paddle_sft.models.attention import Layout, Segments
from paddle_sft.models.decoder import Scores
from paddle_sft.models.shared_prefixes import SharedPrefixes
from paddle_sft.objectives.losses import TokenLosses, with_balance


def model_inputs(batch: Batch, lean: bool = False) -> tuple[paddle.Tensor, Layout, paddle.Tensor, paddle.Tensor]:
    """`lean` leaves out the tokens that no loss depends on, and the repeats of those that rows start with."""
    targets = paddle.to_tensor(batch.targets)
    if not lean:
        return paddle.to_tensor(batch.input_ids), Segments(batch.lengths), paddle.to_tensor(batch.scored), targets
    starts, rows = np.cumsum([0, *batch.lengths[:-1]]), batch.segment_of_targets()
    positions, needed = batch.scored - starts[rows], np.ones(len(starts), np.int64)
    np.maximum.at(needed, rows, positions + 1)
    layout = SharedPrefixes([batch.input_ids[start:][:length] for start, length in zip(starts, needed, strict=True)])
    scored = layout.slots[(needed.cumsum() - needed)[rows] + positions]
    return paddle.to_tensor(layout.ids), layout, paddle.to_tensor(scored), targets


def token_losses(model: Callable[..., Scores], batch: Batch, lean: bool = False) -> TokenLosses:
    return with_balance(model(*model_inputs(batch, lean)), batch.lengths)
