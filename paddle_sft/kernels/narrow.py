"""Products of float32 rows with a weight of 16-bit floats or of integers. The compiled forms make no float copy."""

import ctypes
from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import numpy as np
import paddle

from paddle_sft.kernels.compiled import call
from paddle_sft.kernels.operator import Example, Operator
from paddle_sft.kernels.packed_weight import PackedWeight

Weight: TypeAlias = paddle.Tensor | PackedWeight

# As in `shared.h`.
_FLOAT_KINDS = {paddle.float32: 0, paddle.bfloat16: 1, paddle.float16: 2}
_INTEGER_KINDS = {8: 3, 4: 4}


def weight_fields(weight: Weight) -> list[int]:
    """The C struct `Weight`, as int64. It holds the addresses of contiguous tensors."""
    if not isinstance(weight, PackedWeight):
        return [weight.data_ptr(), 0, 0, _FLOAT_KINDS[weight.dtype], 0]
    addresses = [0 if part is None else part.data_ptr() for part in (weight.codes, weight.scales, weight.zeros)]
    return [*addresses, _INTEGER_KINDS[weight.bits], weight.shape[0] // weight.scales.shape[1]]


def _portable(rows: paddle.Tensor, weight: Weight, transposed: bool) -> paddle.Tensor:
    return paddle.matmul(rows, weight.astype(rows.dtype), transpose_y=transposed)


def _compiled(rows: paddle.Tensor, weight: Weight, transposed: bool) -> paddle.Tensor:
    if rows.ndim != 2:
        return _compiled(rows.reshape([-1, rows.shape[-1]]), weight, transposed).reshape([*rows.shape[:-1], -1])
    (count, inputs), (weight_inputs, outputs) = rows.shape, weight.shape[:: -1 if transposed else 1]
    if inputs != weight_inputs:
        raise ValueError(f"cannot multiply {rows.shape} by {weight.shape}")
    if not count * inputs * outputs:
        return paddle.zeros([count, outputs], rows.dtype)
    weight = weight if isinstance(weight, PackedWeight) else weight.contiguous()
    struct, output = (ctypes.c_int64 * 5)(*weight_fields(weight)), paddle.empty([count, outputs], rows.dtype)
    if call("narrow_product", rows.contiguous(), ctypes.addressof(struct), output, count, inputs, outputs, transposed):
        raise MemoryError
    return output


def _example(rows: int, kind: str | int, transposed: bool) -> Example:
    def arguments(tensor: Callable[..., paddle.Tensor]) -> tuple[paddle.Tensor, Weight, bool]:
        left = tensor(rows, 71 if transposed else 42, trained=False)
        if isinstance(kind, str):
            return left, tensor(42, 71, trained=False).astype(kind), transposed
        random, bound = np.random.default_rng(0), 2 ** (kind - 1)
        codes, zeros = (random.integers(-bound, bound, (length, 71)) for length in (42, 2))
        return left, PackedWeight.of(kind, codes, random.random((2, 71)), zeros), transposed

    return arguments


narrow_matmul = Operator(
    "matmuls of 16-bit and packed weights",
    _portable,
    *(
        _example(rows, kind, transposed)
        for kind in ("bfloat16", "float16", 8, 4)
        for rows, transposed in ((4, False), (100, False), (1, True))
    ),
    cpu=_compiled,
)


def _portable_scale_gradient(grad: paddle.Tensor, weight: PackedWeight) -> paddle.Tensor:
    """From the gradient of the float weight, `[inputs, outputs]`, to that of `weight.scales`."""
    tiles, groups, tile = weight.scales.shape
    levels = replace(weight, scales=paddle.ones_like(weight.scales)).astype("float32")
    sums = (grad.astype("float32") * levels).reshape([groups, -1, weight.outputs]).sum(1)
    if missing := tiles * tile - weight.outputs:
        sums = paddle.concat([sums, paddle.zeros([groups, missing], "float32")], axis=1)
    return sums.reshape([groups, tiles, tile]).transpose([1, 0, 2]).contiguous()


def _compiled_scale_gradient(grad: paddle.Tensor, weight: PackedWeight) -> paddle.Tensor:
    struct, output = (ctypes.c_int64 * 5)(*weight_fields(weight)), paddle.empty_like(weight.scales)
    call("scale_gradient", grad.contiguous(), ctypes.addressof(struct), output, *weight.shape)
    return output


scale_gradient = Operator(
    "gradients of scales",
    _portable_scale_gradient,
    lambda tensor: _example(42, 4, True)(tensor)[:2],
    lambda tensor: _example(42, 8, True)(tensor)[:2],
    cpu=_compiled_scale_gradient,
)
