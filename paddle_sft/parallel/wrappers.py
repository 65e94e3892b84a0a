"""A model and its optimizer inside fleet's wrappers, behind the three calls that an update needs."""

from collections.abc import Sequence

import paddle
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer import DygraphShardingOptimizer
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer, MixPrecisionOptimizer
from paddle.distributed.sharding import group_sharded_parallel
from paddle.optimizer import Optimizer

from paddle_sft.parallel.group import Group
from paddle_sft.parallel.sharding import SlicedModel, as_slice, unsliced_name
from paddle_sft.parallel.topology import Topology

# Smaller gradients share one exchange, so that their number does not set the time.
_BUCKET_VALUES = 2**22


class Replicated:
    """Plain data parallelism: every data rank holds, and updates, all of its part of the model."""

    def __init__(self, model: nn.Layer, optimizer: Optimizer, topology: Topology) -> None:
        # What a forward pass and the update are to call.
        self.model, self._optimizer = model, optimizer
        self._topology, self._parameters = topology, optimized_parameters(optimizer)
        # fleet averages over some ranks. Gradients times this are sums over all data ranks again.
        self.to_sum = 1
        if half := next((p.dtype for p in self._parameters if p.dtype != paddle.float32), None):
            # Gradients would otherwise be added up over the passes in 16 bits.
            MixPrecisionLayer(model, dtype=str(half).removeprefix("paddle."))
            self._optimizer = MixPrecisionOptimizer(optimizer)

    def updated_here(self, parameter: paddle.Tensor) -> paddle.Tensor | None:
        """What this rank's optimizer keeps state for, in place of `parameter`; None if another rank does."""
        return parameter

    def reduce_gradients(self) -> dict[str, paddle.Tensor]:
        """After a step's last backward pass. Gives the gradients that this rank will apply, by parameter name."""
        gradients = self._own_gradients(self._parameters)
        _sum_in_place(list(gradients.values()), self._topology.replicas)
        return gradients

    def step(self) -> None:
        self._optimizer.step()

    def clear_gradients(self) -> None:
        self._optimizer.clear_grad(set_to_zero=False)

    def _own_gradients(self, parameters: Sequence[paddle.Tensor]) -> dict[str, paddle.Tensor]:
        own = {unsliced_name(p.name): gradient_of(p) for p in parameters if self.updated_here(p) is not None}
        return {name: gradient for name, gradient in own.items() if gradient is not None}


class Idle(Replicated):
    """A pipeline stage that trains nothing. Neither Paddle's optimizers nor fleet's can step with no weights."""

    def step(self) -> None:
        pass

    def clear_gradients(self) -> None:
        pass


class Stage1(Replicated):
    """ZeRO 1: each weight is updated by one shard, which then sends it to the others."""

    def __init__(self, model: nn.Layer, optimizer: Optimizer, topology: Topology) -> None:
        super().__init__(model, optimizer, topology)
        self._mesh, self.to_sum = fleet.get_hybrid_communicate_group(), topology.shards.size
        self._optimizer = DygraphShardingOptimizer(self._optimizer, self._mesh)

    def updated_here(self, parameter: paddle.Tensor) -> paddle.Tensor | None:
        return parameter if self._optimizer._param2rank[parameter.name] == self._topology.shards.rank else None

    def reduce_gradients(self) -> dict[str, paddle.Tensor]:
        self._optimizer.reduce_gradients(self._parameters, self._mesh)
        return super().reduce_gradients()


class Stage2(Replicated):
    """ZeRO 2: also, each backward pass sends a gradient to the shard that updates its weight, and frees it."""

    def __init__(self, model: nn.Layer, optimizer: Optimizer, topology: Topology) -> None:
        super().__init__(model, optimizer, topology)
        self.to_sum = topology.data.size
        self.model, self._optimizer, _ = group_sharded_parallel(
            model, self._optimizer, "os_g", group=topology.shards.handle, dp_group=topology.replicas.handle
        )

    def updated_here(self, parameter: paddle.Tensor) -> paddle.Tensor | None:
        return parameter if self._optimizer.param2rank[parameter.name] == self._topology.shards.rank else None

    def reduce_gradients(self) -> dict[str, paddle.Tensor]:
        # These two and `_step` are fleet's `step`, taken apart so that the gradients can be clipped in between.
        self.model._grad_scale()
        self.model._dp_allreduce()
        return self._own_gradients(self._parameters)

    def step(self) -> None:
        self._optimizer._step()

    def clear_gradients(self) -> None:
        self.model._clear_gradients()


class Stage3(Replicated):
    """ZeRO 3, or FSDP: the weights are sliced too. That happened as the model loaded."""

    def __init__(self, model: nn.Layer, optimizer: Optimizer, topology: Topology) -> None:
        super().__init__(model, optimizer, topology)
        self.model: SlicedModel = model.sliced
        self.model._optim, self.to_sum = optimizer, topology.data.size

    def updated_here(self, parameter: paddle.Tensor) -> paddle.Tensor | None:
        return as_slice(parameter)

    def reduce_gradients(self) -> dict[str, paddle.Tensor]:
        self.model._update_params_slice()
        return self._own_gradients(optimized_parameters(self._optimizer))

    def clear_gradients(self) -> None:
        self.model._clear_gradients()


def wrap(model: nn.Layer, optimizer: Optimizer, topology: Topology) -> Replicated:
    if not optimized_parameters(optimizer):
        return Idle(model, optimizer, topology)
    return (Replicated, Stage1, Stage2, Stage3)[topology.degrees.sharding_stage](model, optimizer, topology)


def optimized_parameters(optimizer: Optimizer) -> list[paddle.Tensor]:
    listed = optimizer._parameter_list
    parameters = [p for entry in listed for p in (entry["params"] if isinstance(entry, dict) else [entry])]
    return [parameter for parameter in parameters if not parameter.stop_gradient]


def gradient_of(parameter: paddle.Tensor) -> paddle.Tensor | None:
    """A 16-bit weight has its gradient in a float32 tensor beside it."""
    return parameter.main_grad if hasattr(parameter, "main_grad") else parameter._grad_ivar()


@paddle.no_grad()
def _sum_in_place(gradients: list[paddle.Tensor], ranks: Group) -> None:
    """No second copy of the gradients is made, but for one bucket."""
    if ranks.size == 1:
        return
    buckets: list[list[paddle.Tensor]] = []
    room = 0
    for gradient in gradients:
        if int(gradient.size) > room:
            buckets.append([])
            room = _BUCKET_VALUES
        buckets[-1].append(gradient)
        room -= int(gradient.size)
    for bucket in buckets:
        if len(bucket) == 1 and bucket[0].is_contiguous():
            ranks.sum_(bucket[0])
            continue
        sums = ranks.sum_(paddle.concat([gradient.flatten() for gradient in bucket]))
        for gradient, part in zip(bucket, sums.split([int(gradient.size) for gradient in bucket]), strict=True):
            gradient.copy_(part.reshape(gradient.shape), False)
