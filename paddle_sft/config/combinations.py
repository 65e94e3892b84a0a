"""Whether a launch can honour the parallel settings, and the table of combinations that are refused."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from paddle_sft.config.problems import SettingError, refuse
from paddle_sft.config.settings import SFTConfig


class Degrees(NamedTuple):
    """Their product is the number of ranks. Replicas and shards both see rows of their own."""

    replicas: int = 1
    shards: int = 1
    pipeline: int = 1
    tensor: int = 1
    # 0 when there is one shard.
    sharding_stage: int = 0


# The key to blame, when, and why.
_REFUSED: list[tuple[str, Callable[[SFTConfig, Degrees], bool], str]] = [
    (
        "gradient_accumulation_steps",
        lambda config, degrees: _fuses(config) and config.gradient_accumulation_steps > 1,
        "does not work with optim lomo or adalomo, which keep no gradient to add to; "
        "set it to 1, and raise per_device_train_batch_size, with recompute if memory is short",
    ),
    (
        "retain_kl_weight",
        lambda config, degrees: _fuses(config) and bool(config.retain_kl_weight and config.retain_dataset),
        "does not work with optim lomo or adalomo, where a step is one pass; use max_forgetting, or optim adamw",
    ),
    (
        "max_tokens_per_pass",
        lambda config, degrees: _fuses(config) and config.max_tokens_per_pass is not None,
        "does not work with optim lomo or adalomo, where a step is one pass; "
        "remove it, and set recompute or a lower per_device_train_batch_size",
    ),
    (
        "pipeline_parallel_degree",
        lambda config, degrees: _fuses(config) and degrees.pipeline > 1,
        "does not work with optim lomo or adalomo, since a pipeline adds up the gradients of several passes; "
        "use tensor_parallel_degree or sharding stage3",
    ),
    (
        "sharding",
        lambda config, degrees: _fuses(config) and degrees.sharding_stage in (1, 2),
        "stage1 and stage2 divide the optimizer's state and the gradients, which optim lomo and adalomo do not keep; "
        "use stage3, or remove the key",
    ),
    (
        "sharding",
        lambda config, degrees: degrees.pipeline > 1 and degrees.sharding_stage > 1,
        "stage2 and stage3 do not work with pipeline_parallel_degree, since they reduce gradients after each pass "
        "while a pipeline has several in flight; use stage1",
    ),
    (
        "fp16_opt_level",
        lambda config, degrees: _has_master_weights(config) and degrees.sharding_stage == 3,
        "O2 does not work with sharding stage3, whose slices are the float32 master weights; use O1",
    ),
    (
        "fp16_opt_level",
        lambda config, degrees: _has_master_weights(config) and degrees.sharding_stage == 2 and degrees.replicas > 1,
        "O2 does not work with sharding stage2 over only some data ranks, where fleet does not sum float32 gradients; "
        "use O1, or remove sharding_parallel_degree",
    ),
]


def degrees_for(config: SFTConfig, ranks: int) -> Degrees:
    refuse(list(_problems(config, ranks)))
    return _degrees(config, ranks)


def check_whole_on_each_rank(config: SFTConfig, ranks: int) -> None:
    degrees = degrees_for(config, ranks)
    splits = {
        "tensor_parallel_degree": degrees.tensor > 1,
        "pipeline_parallel_degree": degrees.pipeline > 1,
        "sharding": degrees.sharding_stage == 3,
    }
    for name in (name for name, is_split in splits.items() if is_split):
        raise SettingError(name, "splits the model, and this command needs it whole on each rank; remove the key")


def launch_problems(command: str, config: SFTConfig, ranks: int) -> Iterator[SettingError]:
    """`inspect` has none, since it describes a launch other than its own."""
    if command == "inspect":
        return
    if config.ranks not in (None, ranks):
        yield SettingError("ranks", f"is {config.ranks}, but this run has {ranks}; the launcher decides that")
    yield from _problems(config if command == "train" else config.replace(do_train=False), ranks)


def _problems(config: SFTConfig, ranks: int) -> Iterator[SettingError]:
    if config.sharding_parallel_degree not in (None, 1) and not config.sharding:
        yield SettingError("sharding_parallel_degree", "has no effect without sharding; set that to a stage")
    named = {
        "tensor_parallel_degree": config.tensor_parallel_degree,
        "pipeline_parallel_degree": config.pipeline_parallel_degree,
        "sharding_parallel_degree": (config.sharding and config.sharding_parallel_degree) or 1,
    }
    needed = math.prod(named.values())
    if ranks % needed:
        yield SettingError(
            " x ".join(name for name, degree in named.items() if degree > 1),
            f"needs a multiple of {needed} ranks, and this run has {ranks}; start it with "
            f"`python -m paddle.distributed.launch --nproc_per_node {needed} tools/run_sft.py CONFIG`",
        )
    degrees = _degrees(config, needed if ranks % needed else ranks)
    yield from (SettingError(name, problem) for name, applies, problem in _REFUSED if applies(config, degrees))


def _degrees(config: SFTConfig, ranks: int) -> Degrees:
    tensor, pipeline = config.tensor_parallel_degree, config.pipeline_parallel_degree
    data_ranks = ranks // (tensor * pipeline)
    shards = (config.sharding_parallel_degree or data_ranks) if config.sharding else 1
    stage = int(config.sharding[-1]) if config.sharding and shards > 1 else 0
    return Degrees(data_ranks // shards, shards, pipeline, tensor, stage)


def _has_master_weights(config: SFTConfig) -> bool:
    is_16_bit = (config.bf16 or config.fp16) and config.fp16_opt_level == "O2"
    return config.do_train and is_16_bit and not config.fuses_update


def _fuses(config: SFTConfig) -> bool:
    return config.do_train and config.fuses_update
