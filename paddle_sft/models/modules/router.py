"""A router's choice: from its scores to each token's experts, and their weights."""

from typing import NamedTuple

import paddle
import paddle.nn.functional as F

from paddle_sft.models.spec import ExpertsSpec


class Routing(NamedTuple):
    # `[tokens, per_token]`: each token's experts, and the share of its output that each gives.
    experts: paddle.Tensor
    weights: paddle.Tensor
    # `[tokens, count]`: 1 where a token goes to an expert.
    chosen: paddle.Tensor
    # `[tokens, 2 * count]`, for the auxiliary loss: the probabilities, then `chosen`.
    statistics: paddle.Tensor


def route(logits: paddle.Tensor, spec: ExpertsSpec) -> Routing:
    """A softmax over `[tokens, count]`, of which the largest are kept and made to add up to 1."""
    probabilities = F.softmax(logits.astype("float32"))
    weights, experts = probabilities.topk(spec.per_token)
    experts = experts.detach()
    chosen = F.one_hot(experts, spec.count).sum(1)
    statistics = paddle.concat([probabilities, chosen], axis=1)
    return Routing(experts, weights / weights.sum(-1, keepdim=True), chosen, statistics)
