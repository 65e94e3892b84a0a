"""Which product the linear layers and the head of a model use."""

from functools import partial

from paddle import nn

from paddle_sft.kernels.product import linear
from paddle_sft.models.head import Head


def set_products(model: nn.Layer, in_bfloat16: bool = False) -> None:
    """`in_bfloat16` is for a CPU. An adapter's products are so narrow that rounding would slow them down."""
    for name, layer in model.named_sublayers():
        if isinstance(layer, Head):
            layer.in_bfloat16 = in_bfloat16
        elif hasattr(layer, "linear"):
            layer.linear = partial(linear, in_bfloat16=in_bfloat16 and ".lora_" not in name)
