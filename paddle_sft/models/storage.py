"""16-bit storage on a CPU. A frozen matrix or table keeps its file's type; everything that is computed is float32."""

import ctypes
import platform
from collections.abc import Callable, Iterable, Iterator
from typing import Literal

import paddle
from paddle import nn

from paddle_sft.models.modules.basic import Linear
from paddle_sft.models.shapes import TABLES
from paddle_sft.parallel.device import device_kind
from paddle_sft.parallel.sharding import flat_range

Which = Literal["frozen", "all"]


def hold_as_stored(model: nn.Layer, stored_type: Callable[[str], str | None], which: Which) -> None:
    """Before the parameters have memory. Nothing is rounded: a float32 file's weights stay float32."""
    for name, weight in _matrices(model):
        if (weight.stop_gradient or which == "all") and (dtype := stored_type(name)) in ("bfloat16", "float16"):
            _set_type(weight, dtype)


def _matrices(model: nn.Layer) -> Iterator[tuple[str, paddle.Tensor]]:
    """Those that are only ever looked up in or multiplied by, which can both widen as they go."""
    linears = {id(layer.weight) for layer in model.sublayers() if isinstance(layer, Linear) and not layer.in_float32}
    return ((name, weight) for name, weight in model.named_parameters() if name in TABLES or id(weight) in linears)


def _set_type(weight: paddle.Tensor, dtype: str) -> None:
    """Of a parameter without memory. It has the type of the last memory that it shared."""
    paddle.empty([1], dtype)._share_buffer_to(weight)
    weight._clear_data()


@paddle.no_grad()
def widen(weights: Iterable[paddle.Tensor]) -> None:
    """Before they change, since 16 bits would round most of a small update away. Only on a CPU."""
    for weight in weights if device_kind() == "cpu" else ():
        if weight.dtype == paddle.float32:
            continue
        if flat_range(weight):
            weight.fw_storage = weight.fw_storage.astype("float32")
            _set_type(weight, "float32")
        else:
            weight.astype("float32")._share_buffer_to(weight)


def return_freed_memory() -> None:
    """glibc keeps the pages of a freed tensor, and cannot put an aligned one of the same size there."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def widen_trained(model: nn.Layer) -> None:
    widen(weight for weight in model.parameters() if not weight.stop_gradient)
