"""A pair's loss is -log sigmoid(the chosen answer's reward - the rejected one's).

An answer's reward is beta times its gain over the reference in summed log-probability.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import paddle
import paddle.nn.functional as F

from paddle_sft.data.batch import Batch
from paddle_sft.errors import InputError
from paddle_sft.models.layouts import SharedPrefixes
from paddle_sft.models.parallelize import ParallelDecoder
from paddle_sft.objectives.causal_lm import token_losses
from paddle_sft.objectives.criterion import Criterion, Forward, Losses
from paddle_sft.objectives.reference import Reference


class PreferenceLoss(Criterion):
    has_reference = counts_examples = True

    def __init__(self, model: ParallelDecoder, reference: Reference, beta: float) -> None:
        super().__init__(model)
        self._reference, self._beta = reference, beta

    def loss_of(self, batch: Batch) -> Callable[[Forward], Losses]:
        if not batch.tails:
            raise InputError("stage: dpo needs the batches that it has made of the rows; leave input_ids as they are")
        pairs = len(batch.lengths)
        lengths = np.column_stack([np.subtract(batch.lengths, batch.tails), batch.tails]).ravel()
        side_of_target = paddle.to_tensor(replace(batch, lengths=tuple(lengths)).segment_of_targets())
        # A filler has no second side.
        rows = replace(batch, lengths=tuple(lengths[lengths > 0].tolist()))
        with self._reference.running():
            before = _side_losses(self._reference.model, self._reference.model, rows).losses

        def by_side(values: paddle.Tensor) -> list[paddle.Tensor]:
            sums = paddle.index_add(paddle.zeros([2 * pairs], "float32"), side_of_target, 0, values)
            return sums.reshape([pairs, 2]).unbind(1)

        def losses(forward: Forward) -> Losses:
            own = _side_losses(self.model, forward, rows)
            # Token by token, since the sums are large beside their difference.
            chosen, rejected = by_side((before - own.losses) * self._beta)
            margins, log_probabilities = chosen - rejected, by_side(-own.losses.detach())
            is_won = margins > 0
            metrics = {
                "rewards/chosen": chosen,
                "rewards/rejected": rejected,
                "rewards/margins": margins,
                "rewards/accuracies": is_won.astype("float32"),
                "logps/chosen": log_probabilities[0],
                "logps/rejected": log_probabilities[1],
            }
            weights = None if batch.weights is None else _weight_of_each(batch)
            wins = is_won.astype("int64"), np.ones(pairs, np.int64)
            return Losses(-F.log_sigmoid(margins), np.arange(pairs), *wins, weights, metrics, own.aux_losses)

        return losses


def _side_losses(model: ParallelDecoder, forward: Forward, rows: Batch) -> Losses:
    """A prompt is computed once, also with dropout and experts, unless a row's length has a bearing on it."""
    depends_on_length = model.architecture.longest_short_row or (model.neftune_alpha and model.training)
    if model.may_skip_tokens or depends_on_length:
        return token_losses(forward, rows, model.may_skip_tokens)
    layout = SharedPrefixes(np.split(rows.input_ids, np.cumsum(rows.lengths)[:-1]))
    ids, scored, targets = map(paddle.to_tensor, (layout.ids, layout.slots[rows.scored], rows.targets))
    scores = forward(ids, layout, scored, targets)
    if scores.routing is not None:
        scores = scores._replace(routing=paddle.gather(scores.routing, paddle.to_tensor(layout.slots)))
    return Losses.of_tokens(scores, rows)


def _weight_of_each(batch: Batch) -> np.ndarray:
    weights = np.zeros(len(batch.lengths), np.float32)
    weights[batch.segment_of_targets()] = batch.weights
    return weights
