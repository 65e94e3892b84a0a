"""A mixture of experts. Tokens are sorted by expert on the device, and the host reads only how many each has."""

from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.autograd import PyLayer, PyLayerContext

from paddle_sft.models.modules.basic import add_part
from paddle_sft.models.modules.mlp import GatedMLP
from paddle_sft.models.modules.router import Routing, route
from paddle_sft.models.spec import ExpertsSpec, Weighted
from paddle_sft.parallel.wrappers import gradient_of


class Dispatch(NamedTuple):
    # The places in the flattened `Routing.experts`, sorted by expert, and how many of them each expert has.
    order: paddle.Tensor
    counts: list[int]


class MixtureOfExperts(nn.Layer):
    def __init__(self, spec: ExpertsSpec) -> None:
        super().__init__()
        self.spec, experts = spec, nn.LayerList(GatedMLP(spec.expert) for _ in range(spec.count))
        for part in spec.parts():
            if isinstance(part, Weighted):
                add_part(self, part)
            else:
                self.add_sublayer(*(part.name, GatedMLP(part)) if part is spec.shared else (spec.expert.name, experts))
        self.sharding_stage = 0

    @property
    def runs_idle_experts(self) -> bool:
        """Shards exchange each weight or gradient as a pass reaches it, so all must take the same way."""
        return self.sharding_stage >= (2 if self.training else 3)

    def forward(
        self, hidden: paddle.Tensor, kept: list[Dispatch] | None = None, routing: Routing | None = None
    ) -> tuple[paddle.Tensor, paddle.Tensor]:
        """The output `[tokens, hidden_size]`, and the router's statistics.

        The dispatch is left in `kept`, from where a recomputation takes it without waiting for the device.
        `routing` is for a router that reads another input than the experts do.
        """
        routing, kept = routing or self.routing(hidden), [] if kept is None else kept
        if not kept:
            kept.append(self._dispatch(routing))
        order, counts = kept[0]
        experts = list(zip(self._sub_layers[self.spec.expert.name], counts, strict=True))
        rows, weights = order // self.spec.per_token, routing.weights.flatten()
        if self.runs_idle_experts:
            rows, weights = (
                rows.clip(max=len(hidden) - 1),
                paddle.concat([weights, paddle.zeros([len(counts)], "float32")]),
            )
        elif paddle.is_grad_enabled():
            weights = _with_zero_gradients(weights, (expert for expert, count in experts if not count))

        busy = [expert for expert, count in experts if count]
        inputs = hidden.index_select(rows).split([count for count in counts if count])
        outputs = paddle.concat([expert(own) for expert, own in zip(busy, inputs, strict=True)])
        outputs = outputs.astype("float32") * weights.index_select(order).unsqueeze(1)
        mixed = paddle.index_add(paddle.zeros(hidden.shape, "float32"), rows, 0, outputs)
        if self.spec.shared:
            mixed = mixed + self._shared(hidden, self.spec.shared.name)
        return mixed.astype(hidden.dtype), routing.statistics

    def routing(self, hidden: paddle.Tensor) -> Routing:
        router = self.spec.router
        choice_bias = attrgetter(router.choice_bias.name)(self) if router.choice_bias else None
        return route(self._sub_layers[router.name](hidden), self.spec, choice_bias)

    def _shared(self, hidden: paddle.Tensor, name: str) -> paddle.Tensor:
        output, gate = self._sub_layers[name](hidden).astype("float32"), self.spec.shared_gate
        return output * F.sigmoid(self._sub_layers[gate](hidden).astype("float32")) if gate else output

    def _dispatch(self, routing: Routing) -> Dispatch:
        experts, counts = routing.experts.flatten(), routing.chosen.sum(0).astype("int64")
        if self.runs_idle_experts:
            # One more place for each expert, which `forward` fills with the last token at weight 0.
            experts, counts = paddle.concat([experts, paddle.arange(self.spec.count)]), counts + 1
        return Dispatch(experts.argsort(stable=True), counts.tolist())


def _with_zero_gradients(tensor: paddle.Tensor, idle: Iterable[nn.Layer]) -> paddle.Tensor:
    """`tensor`, whose backward pass gives zeros to those weights of `idle` that have no gradient yet.

    An optimizer passes over a weight with no gradient, and data ranks must all have the same ones.
    """
    waiting = [weight for expert in idle for weight in _trained_weights(expert) if not _has_gradient(weight)]
    return _ZeroGradients.apply(tensor, *waiting) if waiting else tensor


def _trained_weights(layer: nn.Layer) -> Iterator[paddle.Tensor]:
    """`Layer.parameters` takes about as long as running a small expert."""
    yield from (weight for weight in layer._parameters.values() if weight is not None and not weight.stop_gradient)
    for part in layer._sub_layers.values():
        yield from _trained_weights(part)


def _has_gradient(weight: paddle.Tensor) -> bool:
    gradient = gradient_of(weight)
    return gradient is not None and gradient._is_initialized()


class _ZeroGradients(PyLayer):
    @staticmethod
    def forward(ctx: PyLayerContext, tensor: paddle.Tensor, *weights: paddle.Tensor) -> paddle.Tensor:
        ctx.trains_tensor, ctx.kinds = not tensor.stop_gradient, [(weight.shape, weight.dtype) for weight in weights]
        return tensor.clone()

    @staticmethod
    def backward(ctx: PyLayerContext, grad: paddle.Tensor) -> tuple[paddle.Tensor | None, ...]:
        return grad if ctx.trains_tensor else None, *(paddle.zeros(*kind) for kind in ctx.kinds)
