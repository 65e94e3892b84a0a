"""A router's choice: from its scores to each token's experts, and their weights."""

from typing import NamedTuple

import paddle
import paddle.nn.functional as F

from paddle_sft.models.spec import ExpertsSpec, RouterSpec


class Routing(NamedTuple):
    # `[tokens, per_token]`: each token's experts, and the share of its output that each gives.
    experts: paddle.Tensor
    weights: paddle.Tensor
    # `[tokens, count]`: 1 where a token goes to an expert.
    chosen: paddle.Tensor
    # `[tokens, 2 * count]`, for the auxiliary loss: the probabilities, then `chosen`.
    statistics: paddle.Tensor


def route(logits: paddle.Tensor, spec: ExpertsSpec, choice_bias: paddle.Tensor | None = None) -> Routing:
    """`logits` is `[tokens, count]`."""
    router, logits = spec.router, logits.astype("float32")
    scores = F.softmax(logits) if router.scores == "softmax" else F.sigmoid(logits)
    ranks = scores.detach() if choice_bias is None else scores.detach() + choice_bias.flatten()
    if router.groups_per_token < router.groups:
        ranks = _within_best_groups(ranks, router)
    experts = ranks.topk(spec.per_token)[1]
    weights = scores.index_sample(experts)
    if router.renormalizes:
        total = weights.sum(-1, keepdim=True)
        weights = weights / (total.clip(min=router.least_sum) if router.least_sum else total)
    chosen = _marked(experts, spec.count)
    probabilities = scores if router.scores == "softmax" else scores / scores.sum(-1, keepdim=True).clip(min=1e-20)
    statistics = paddle.concat([probabilities, chosen], axis=1)
    return Routing(experts, weights if router.factor == 1 else weights * router.factor, chosen, statistics)


def _within_best_groups(ranks: paddle.Tensor, router: RouterSpec) -> paddle.Tensor:
    by_group = ranks.reshape([len(ranks), router.groups, -1])
    best = by_group.topk(2)[0].sum(-1).topk(router.groups_per_token)[1]
    # The logarithm is 0 for the best groups, and minus infinity for the others.
    return (by_group + _marked(best, router.groups).log().unsqueeze(2)).flatten(1)


def _marked(indices: paddle.Tensor, count: int) -> paddle.Tensor:
    """`[tokens, count]`, with 1 at each token's `indices`."""
    return F.one_hot(indices, count).sum(1)
