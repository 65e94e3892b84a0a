"""Which matmul a model uses. With `bf16` on a CPU, activations stay float32 and only the large matmuls are rounded."""

import logging
from functools import cache, partial

from paddle import nn

from paddle_sft.config.settings import SFTConfig
from paddle_sft.kernels.matmul import linear
from paddle_sft.kernels.selection import why_no_bfloat16_on_cpu
from paddle_sft.models.modules.head import Head
from paddle_sft.parallel.device import device_kind

logger = logging.getLogger(__name__)


def set_matmuls(model: nn.Layer, in_bfloat16: bool = False) -> None:
    """`in_bfloat16` is for a CPU. An adapter's matmuls are so narrow that rounding would slow them down."""
    for name, layer in model.named_sublayers():
        if isinstance(layer, Head):
            layer.in_bfloat16 = in_bfloat16
        elif hasattr(layer, "linear"):
            layer.linear = partial(linear, in_bfloat16=in_bfloat16 and ".lora_" not in name)


def use_bfloat16_if_asked(model: nn.Layer, config: SFTConfig) -> None:
    if config.bf16 and device_kind() == "cpu" and _has_bfloat16_matmul():
        set_matmuls(model, in_bfloat16=True)


@cache
def _has_bfloat16_matmul() -> bool:
    if problem := why_no_bfloat16_on_cpu():
        logger.warning("bf16: %s; computing in float32, from frozen weights as their files have them", problem)
    else:
        logger.info("bf16: matmuls run in bfloat16 through oneDNN; trained weights and activations stay float32")
    return not problem
