"""Who the ranks are. One process is the same code with groups of one."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import paddle.distributed as dist
from paddle.distributed import fleet
from paddle.distributed.fleet.base import topology as fleet_topology

from paddle_sft.config.combinations import Degrees, degrees_for
from paddle_sft.config.settings import SFTConfig
from paddle_sft.errors import InputError, RunError, StoppedError
from paddle_sft.parallel.cpu_backend import adapt_fleet_to_cpu
from paddle_sft.parallel.device import device_kind, select_device
from paddle_sft.parallel.gloo import wait_for_slow_ranks
from paddle_sft.parallel.group import Group

T = TypeVar("T")
_ALONE = Group()
_ONE_PROCESS = Degrees()

SAME_SETTINGS_EVERYWHERE = (
    "the parallel settings differ from those that the ranks were set up with; "
    "give load_model and SFTTrainer the same SFTConfig"
)


@dataclass(frozen=True)
class Topology:
    degrees: Degrees = _ONE_PROCESS
    world: Group = _ALONE
    # The ranks that hold the same part of the model and see different rows.
    data: Group = _ALONE
    # The data ranks that divide one copy of the training state, and those that hold the same share of it.
    shards: Group = _ALONE
    replicas: Group = _ALONE
    tensor: Group = _ALONE
    pipeline: Group = _ALONE
    # The first and the last stage, which both hold a tied embedding.
    pipeline_ends: Group = _ALONE

    @property
    def is_main(self) -> bool:
        return self.world.rank == 0

    def on_main(self, work: Callable[[], T]) -> T:
        """Run `work` on the first rank while the others wait. All get its result, or its complaint."""
        if self.world.size == 1:
            return work()
        outcome: Any = None
        if self.is_main:
            try:
                outcome = work()
            except StoppedError:
                raise
            except (InputError, RunError) as error:
                outcome = error
        outcome = self.world.from_first(outcome)
        if isinstance(outcome, InputError | RunError):
            raise outcome
        return outcome


def join_ranks(config: SFTConfig) -> Topology:
    """Select the device and meet the other launched ranks, if there are any. It is safe to call again."""
    select_device(config)
    degrees = degrees_for(config, dist.get_world_size())
    if dist.get_world_size() == 1:
        return Topology()
    if fleet_topology._HYBRID_PARALLEL_GROUP is None:
        _start_fleet(degrees)
    return _topology(fleet.get_hybrid_communicate_group(), degrees)


def _start_fleet(degrees: Degrees) -> None:
    on_cpu = device_kind() == "cpu"
    if on_cpu:
        adapt_fleet_to_cpu()
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {
        "dp_degree": degrees.replicas,
        "sharding_degree": degrees.shards,
        "pp_degree": degrees.pipeline,
        "mp_degree": degrees.tensor,
        "order": ["dp", "pp", "sharding", "sep", "mp"],
        # Every rank makes its batches itself, from the same plan.
        "mp_configs": {"need_broadcast_data": False},
        # No two passes have the same number of tokens. gloo cannot batch its sends.
        "pp_configs": {"enable_dynamic_shape": True, "use_batch_p2p_comm": not on_cpu},
    }
    strategy.pipeline_configs = {"p2p_cache_shape": False, "enable_partial_send_recv": False}
    strategy.tensor_parallel_configs = {"tensor_init_seed": 1}
    is_first_start = not dist.is_initialized()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Current global rank .* is not in group")
        fleet.init(is_collective=True, strategy=strategy, log_level="WARNING")
    if on_cpu and is_first_start:
        wait_for_slow_ranks(0, dist.get_rank(), dist.get_world_size())


@cache
def _topology(mesh: fleet_topology.HybridCommunicateGroup, degrees: Degrees) -> Topology:
    replicas, shards = Group.of(mesh.get_data_parallel_group()), Group.of(mesh.get_sharding_parallel_group())
    pipeline, tensor = Group.of(mesh.get_pipe_parallel_group()), Group.of(mesh.get_model_parallel_group())
    if (replicas.size, shards.size, pipeline.size, tensor.size) != degrees[:4]:
        raise InputError(SAME_SETTINGS_EVERYWHERE)
    ends = [sorted({ranks[0], ranks[-1]}) for ranks in mesh.topology().get_comm_list("pipe")]
    data = _own_group(mesh.topology().get_fused_ranks(["data", "sharding"]))
    world = Group.of(dist.get_group())
    return Topology(degrees, world, data, shards, replicas, tensor, pipeline, _own_group(ends))


def _own_group(partition: list[list[int]]) -> Group:
    """Every rank must take part in making every group."""
    handles = [dist.new_group(ranks) for ranks in partition if len(ranks) > 1]
    return next((Group.of(handle) for handle in handles if dist.get_rank() in handle.ranks), _ALONE)
