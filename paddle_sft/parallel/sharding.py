"""fleet's sharding (ZeRO): stage 3 (FSDP) without ever holding the whole model, and which rank updates what."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.base.framework import EagerParamBase
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage3 import GroupShardedStage3, _release_param

from paddle_sft.parallel.device import device_kind
from paddle_sft.parallel.topology import Topology

# Smaller parameters stay whole. fleet's own limit of 2**20 would leave most of a small model whole.
LARGEST_WHOLE_PARAMETER = 2**15
_SLICE_PREFIX = "slice@"


class SlicedModel(GroupShardedStage3):
    """Stage 3 around a model that has no memory yet. fleet's class wants whole weights and the optimizer first."""

    def __init__(self, model: nn.Layer, topology: Topology) -> None:
        for parameter in model.parameters():
            if parameter.size <= LARGEST_WHOLE_PARAMETER:
                parameter.initialize()
        super().__init__(
            model,
            paddle.optimizer.AdamW(parameters=model.parameters()),
            group=topology.shards.handle,
            dp_group=topology.replicas.handle,
            device=device_kind(),
            segment_size=LARGEST_WHOLE_PARAMETER,
            pretrain_sync_models=False,
            # fleet fetches ahead in the order in which layers end, which leaves stale copies if they nest, or
            # if the backward pass stops short of them.
            sync_comm=model.adapter is not None or any(weight.stop_gradient for weight in model.parameters()),
        )
        self._topology = topology
        # Autocast looks rows up in float32, and rounds every other matrix.
        tables = {id(table.weight) for name, table in model.model.named_children() if name.startswith("embed_")}
        self._rounded = [
            p for p in model.parameters() if flat_range(p) and p.dtype == paddle.float32 and id(p) not in tables
        ]
        # The run's autocast. All ranks must gather in one type, whatever a user's `training_step` does.
        self.autocast: Callable[[], AbstractContextManager[None]] = nullcontext

    @contextmanager
    def training_pass(self) -> Iterator[None]:
        """Under autocast fleet is handed 16-bit slices. It sends half the bytes, and no whole weight is cast."""
        self._restore_slices()
        with self.autocast():
            for weight in self._rounded if paddle.is_autocast_enabled() else ():
                weight.master_weight = weight.fw_storage
                weight.fw_storage = weight.master_weight.detach().astype(paddle.get_autocast_dtype())
            yield

    def _restore_slices(self) -> None:
        for weight in self._rounded:
            if weight.master_weight is not None:
                weight.fw_storage, weight.master_weight = weight.master_weight, None
                # A weight has the type of the last memory that it shared.
                weight.fw_storage._share_buffer_to(weight)
                weight._clear_data()
                weight.status, weight.use_count = "part", 0
                self._task_flow.full_param.pop(weight.name, None)

    def end_pass(self) -> None:
        """After a backward pass, which leaves the frozen weights whole in layers whose input has no gradient."""
        self._free_frozen(self._layer.parameters())
        self._restore_slices()

    def _get_allreduce_fn(self, param: EagerParamBase) -> Callable[..., None]:
        """fleet sums the whole gradient on every rank, though each keeps only its slice."""
        free_weight = super()._get_allreduce_fn(param)

        @paddle.no_grad()
        def keep_slice(*_: object) -> None:
            if param.name in self._task_flow.full_grad:
                own = self._mean_of_slice(self._task_flow.full_grad.pop(param.name), param)
                param.bw_storage = own if param.bw_storage is None else param.bw_storage.add_(own)
                param.clear_gradient(False)
            free_weight()

        return keep_slice

    def _mean_of_slice(self, gradient: paddle.Tensor, weight: EagerParamBase) -> paddle.Tensor:
        """Over the data ranks. `gradient` is overwritten."""
        (start, stop), shards, replicas = weight.flat_range, self._topology.shards, self._topology.replicas
        # Divided first, so that the sum cannot overflow in float16.
        gradient.scale_(1 / shards.size)
        if gradient.place.is_cpu_place():
            # Paddle's gloo groups have no reduce-scatter.
            own = shards.sum_(gradient)._slice(start, stop).clone()
        else:
            own = paddle.empty([stop - start], gradient.dtype)
            dist.stream.reduce_scatter(own, gradient, group=shards.handle)
        own = own.astype("float32")
        return own if replicas.size == 1 else replicas.sum_(own.scale_(1 / replicas.size))

    def _register_forward_all_hooks(self, layer: nn.Layer, task_flow: object) -> None:
        """fleet gathers each weight for the backward pass, but frees only those that get a gradient."""
        super()._register_forward_all_hooks(layer, task_flow)
        weights = self._trainable_params[id(layer)]

        def watch_input(_: nn.Layer, inputs: tuple[paddle.Tensor, ...]) -> None:
            # Once the input has its gradient, the backward pass is through this layer.
            if not inputs[0].stop_gradient and any(weight.stop_gradient for weight in weights):
                inputs[0].register_hook(lambda _: self._free_frozen(weights))

        layer.register_forward_pre_hook(watch_input)

    def _free_frozen(self, weights: Iterable[paddle.Tensor]) -> None:
        for weight in weights:
            if weight.stop_gradient and flat_range(weight) and weight.status == "all":
                weight.use_count = 1
                _release_param([weight], self._param2buffer, self._rank, self._task_flow)

    def _param_storage(self, param: EagerParamBase, buffer_size: int) -> None:
        start, stop = param.flat_range = self._param2buffer[param.name][self._rank]
        param.fw_storage, param.status = paddle.zeros([stop - start], param.dtype), "part"


def flat_range(parameter: paddle.Tensor) -> tuple[int, int] | None:
    """This rank's slice of the flattened parameter, if stage 3 has sliced it."""
    return getattr(parameter, "flat_range", None)


def held_values(parameter: paddle.Tensor) -> paddle.Tensor:
    if not flat_range(parameter):
        return parameter
    return parameter.fw_storage if parameter.master_weight is None else parameter.master_weight


def unsliced_values(parameter: paddle.Tensor, topology: Topology) -> paddle.Tensor:
    """All shards must call this together."""
    if not flat_range(parameter):
        return parameter
    whole = paddle.concat(topology.shards.gather_tensors(held_values(parameter)))
    return whole[: math.prod(parameter.shape)].reshape(parameter.shape)


def summed_gradient(parameter: paddle.Tensor, topology: Topology) -> paddle.Tensor | None:
    """Of `held_values`, in float32 and over all data ranks, as soon as the backward pass is done with the parameter."""
    grad = parameter.bw_storage if flat_range(parameter) else parameter._grad_ivar()
    if grad is None or not grad._is_initialized():
        return None
    grad = grad.astype("float32")
    if topology.data.size == 1:
        return grad
    # Stage 3 has already averaged a slice's.
    return grad.scale_(topology.data.size) if flat_range(parameter) else topology.data.sum_(grad.contiguous())


def free_gradient(parameter: paddle.Tensor) -> None:
    if flat_range(parameter):
        parameter.bw_storage = None
    else:
        parameter.clear_gradient(False)


def unsliced_name(name: str) -> str:
    """Stage 3 shows the optimizer each slice under a name of its own."""
    return name.removeprefix(_SLICE_PREFIX)


def as_slice(parameter: paddle.Tensor) -> paddle.Tensor:
    """Under stage 3, what the optimizer keeps state for in place of `parameter`."""
    if not flat_range(parameter):
        return parameter
    return EagerParamBase(parameter.fw_storage.shape, parameter.dtype, name=_SLICE_PREFIX + parameter.name)


def ranks_with_same_gradient(parameter: paddle.Tensor, topology: Topology, is_tied: bool) -> int:
    """How many ranks hand their optimizer the same gradient. A norm must count it once."""
    whole_in_stage_3 = topology.degrees.sharding_stage == 3 and not flat_range(parameter)
    return (
        topology.replicas.size
        * (topology.shards.size if whole_in_stage_3 else 1)
        * (1 if parameter.is_distributed else topology.tensor.size)
        * (topology.pipeline_ends.size if is_tied else 1)
    )
