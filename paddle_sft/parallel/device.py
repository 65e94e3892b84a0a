"""Choosing the device, and finding out which precision it can compute in."""

import logging
import sys
from functools import cache
from importlib import import_module

import paddle

from paddle_sft.config.settings import SettingError, SFTConfig
from paddle_sft.parallel.group import Group

logger = logging.getLogger(__name__)


def select_device(config: SFTConfig) -> None:
    """`auto` keeps Paddle's own choice, which is this rank's accelerator if there is one."""
    if config.device == "auto":
        return
    if ":" in config.device and paddle.distributed.get_world_size() > 1 and config.device != paddle.get_device():
        problem = f"{config.device} is not this rank's card; remove the key, and give the launcher --devices"
        raise SettingError("device", problem)
    try:
        paddle.set_device(config.device)
    except (ValueError, RuntimeError, OSError):
        raise SettingError(
            "device", f"this Paddle build finds no {config.device}; use auto, or install the Paddle build for it"
        ) from None


def device_kind() -> str:
    return str(paddle.get_device()).split(":")[0]


def is_alone_on_cpu(world: Group) -> bool:
    """There, tensors come straight from the C heap, and no wrapper of fleet's holds the gradients."""
    return world.size == 1 and device_kind() == "cpu"


def compute_dtype(config: SFTConfig) -> str:
    """That of tensors. On a CPU, `bf16` concerns only the insides of matmuls."""
    if not (config.fp16 or (config.bf16 and device_kind() != "cpu")):
        return "float32"
    return _working_dtype(paddle.get_device(), "bfloat16" if config.bf16 else "float16")


def training_tokens_per_pass(config: SFTConfig) -> int:
    """A fused update leaves nowhere to add up the gradients of several passes."""
    return sys.maxsize if config.fuses_update else config.pass_limit(on_cpu=device_kind() == "cpu")


def tokens_per_pass(config: SFTConfig) -> int:
    """Of a pass without gradients."""
    return config.pass_limit(on_cpu=device_kind() == "cpu", trains=False)


def can_multiply(dtype: str) -> bool:
    try:
        ones = paddle.ones([8, 8]).astype(dtype)
        return float(paddle.matmul(ones, ones).astype("float32").mean()) == 8
    except (RuntimeError, ValueError, OSError):
        return False


def widest_dtype() -> str:
    """Some accelerators have no float64."""
    return _widest_dtype(paddle.get_device())


@cache
def _widest_dtype(device: str) -> str:
    return "float64" if can_multiply("float64") else "float32"


@cache
def _working_dtype(device: str, dtype: str) -> str:
    if can_multiply(dtype):
        if dtype == "bfloat16":
            # Autocast knows four plug-in devices by name, and would stay off on another that has just shown it can.
            vars(import_module("paddle.amp.auto_cast"))["_is_custom_device_bfloat16_supported"] = lambda: True
        return dtype
    logger.warning("Paddle cannot multiply %s matrices on %s: computing in float32", dtype, device)
    return "float32"
