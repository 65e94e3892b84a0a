"""`Criterion`: the half of an objective that runs the model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import paddle

from paddle_sft.data.batch import Batch
from paddle_sft.models.decoder import Scores
from paddle_sft.models.parallelize import ParallelDecoder

# A training step's number, or a kind of evaluation: of held-out rows, or of a question's options.
Occasion = int | Literal["held-out", "choice"]
# The trained model as fleet has wrapped it, or this rank's pipeline stage. It is called as `Decoder.forward` is.
Forward = Callable[..., Scores]


@dataclass(frozen=True)
class Losses:
    """Each field is `[units]`, where a unit is what the objective counts, such as a trained token or a pair.

    Nothing is averaged. Only the caller divides, since only it knows the whole step or the whole set.
    """

    losses: paddle.Tensor
    # The index of its example in the batch.
    examples: np.ndarray
    # It counts as correct where these two are equal.
    predictions: paddle.Tensor
    targets: np.ndarray
    # From `weight_field`. None if no row is weighted.
    weights: np.ndarray | None = None
    # More values, whose means are logged under these names.
    metrics: Mapping[str, paddle.Tensor] = field(default_factory=dict)
    # Of a mixture of experts, `[examples]`: each one's auxiliary loss times its tokens.
    aux_losses: paddle.Tensor | None = None

    @classmethod
    def of_tokens(cls, scores: Scores, batch: Batch) -> "Losses":
        aux = None if scores.routing is None else _load_balance(scores.routing, batch.lengths)
        return cls(scores.losses, batch.segment_of_targets(), scores.predictions, batch.targets, batch.weights, {}, aux)


class Criterion(ABC):
    # Whether `loss_of` runs a frozen model. Under stage 3, all shards must then make the same passes.
    has_reference = False
    # Whether it gives a loss for each example, and not for each trained token.
    counts_examples = False

    def __init__(self, model: ParallelDecoder) -> None:
        self.model = model
        self.occasion: Occasion | None = None
        # What a user's hook last had it compute in an evaluation. The hook itself gives only one number.
        self.behind_hook: Losses | None = None

    def begin(self, occasion: Occasion) -> None:
        """All ranks call this together, before each step and each evaluation: the weights may have changed."""
        self.occasion = occasion

    @abstractmethod
    def loss_of(self, batch: Batch) -> Callable[[Forward], Losses]:
        """Frozen models run in this call. The function that it gives calls the trained model, once.

        A pipeline takes all of a step's functions first, and then runs them on each stage as far as that call.
        """


def _load_balance(routing: paddle.Tensor, lengths: tuple[int, ...]) -> paddle.Tensor:
    """A row's term is experts * sum(share of tokens that chose an expert * its mean probability), over all layers."""
    row_of_token = paddle.to_tensor(np.repeat(np.arange(len(lengths)), lengths))
    sums = paddle.index_add(paddle.zeros([len(lengths), routing.shape[1]], "float32"), row_of_token, 0, routing)
    probabilities, choices = sums.split(2, axis=1)
    return choices.shape[1] * (probabilities * choices).sum(1) / paddle.to_tensor(lengths, "float32")
