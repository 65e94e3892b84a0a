"""The matmuls of the linear layers and the head. Off a CPU they are Paddle's own."""

import paddle
import paddle.nn.functional as F
from paddle.autograd import PyLayer, PyLayerContext

from paddle_sft.kernels.bfloat16 import bfloat16_matmul
from paddle_sft.kernels.compiled import call
from paddle_sft.kernels.narrow import narrow_matmul
from paddle_sft.kernels.operator import Operator

# Up to here, reading the weights takes the time, and rounding them first would only add to it.
FEW_ROWS = 32


def _compiled_few_rows(rows: paddle.Tensor, weight: paddle.Tensor, transposed: bool) -> paddle.Tensor:
    (count, inputs), (weight_inputs, outputs) = rows.shape, weight.shape[:: -1 if transposed else 1]
    if inputs != weight_inputs or weight.dtype != rows.dtype:
        raise ValueError(f"cannot multiply {rows.dtype} {rows.shape} by {weight.dtype} {weight.shape}")
    output, name = paddle.empty([count, outputs], rows.dtype), "few_rows_transposed" if transposed else "few_rows"
    if call(name, rows.contiguous(), weight.contiguous(), output, count, inputs, outputs):
        raise MemoryError
    return output


few_rows_matmul = Operator(
    "matmuls of few rows",
    lambda rows, weight, transposed: paddle.matmul(rows, weight, transpose_y=transposed),
    lambda tensor: (tensor(3, 43, trained=False), tensor(43, 71, trained=False), False),
    lambda tensor: (tensor(3, 43, trained=False), tensor(71, 43, trained=False), True),
    cpu=_compiled_few_rows,
)


def multiply(
    left: paddle.Tensor,
    right: paddle.Tensor,
    transpose_left: bool = False,
    transpose_right: bool = False,
    in_bfloat16: bool = False,
) -> paddle.Tensor:
    """Of two matrices, with no gradient. `in_bfloat16` is for a CPU, where `right` may also be in 16 bits."""
    if left.place.is_cpu_place() and left.dtype == paddle.float32 != right.dtype:
        if transpose_left:
            right = right.astype("float32")
        elif not (in_bfloat16 and right.dtype == paddle.bfloat16 and left.shape[0] > FEW_ROWS):
            return narrow_matmul(left, right, transpose_right)
    if not transpose_left and left.shape[0] <= FEW_ROWS:
        return few_rows_matmul(left, right, transpose_right)
    return (bfloat16_matmul if in_bfloat16 else paddle.matmul)(left, right, transpose_left, transpose_right)


def linear(
    hidden: paddle.Tensor,
    weight: paddle.Tensor,
    bias: paddle.Tensor | None = None,
    name: str | None = None,
    in_bfloat16: bool = False,
) -> paddle.Tensor:
    """In the place of `F.linear`. A `hidden` with a `recipe` is not kept for the backward pass, but made again."""
    if hidden.place.is_cpu_place() and hidden.ndim != 2 and weight.dtype != hidden.dtype:
        flat = linear(hidden.reshape([-1, hidden.shape[-1]]), weight, bias, name, in_bfloat16)
        return flat.reshape([*hidden.shape[:-1], weight.shape[1]])
    if not hidden.place.is_cpu_place() or hidden.ndim != 2:
        # An adapter stays float32 on a 16-bit base.
        return F.linear(hidden, weight if hidden.dtype == paddle.float32 else weight.astype(hidden.dtype), bias, name)
    if not paddle.is_grad_enabled():
        output = multiply(hidden, weight, in_bfloat16=in_bfloat16)
    elif in_bfloat16 or hasattr(hidden, "recipe") or weight.dtype != hidden.dtype:
        output = _Linear.apply(hidden, weight, in_bfloat16)
    else:
        output = paddle.matmul(hidden, weight)
    return output if bias is None else output + bias


class _Linear(PyLayer):
    @staticmethod
    def forward(ctx: PyLayerContext, hidden: paddle.Tensor, weight: paddle.Tensor, in_bfloat16: bool) -> paddle.Tensor:
        ctx.trains_hidden, ctx.in_bfloat16 = not hidden.stop_gradient, in_bfloat16
        # A hook may have changed it in place.
        recipe = None if hidden.inplace_version else getattr(hidden, "recipe", None)
        ctx.make_hidden, *ingredients = recipe or (lambda kept: kept, hidden)
        ctx.save_for_backward(weight, *([] if weight.stop_gradient else ingredients))
        return multiply(hidden, weight, in_bfloat16=in_bfloat16)

    @staticmethod
    def backward(ctx: PyLayerContext, grad: paddle.Tensor) -> tuple[paddle.Tensor | None, paddle.Tensor | None]:
        weight, *ingredients = ctx.saved_tensor()
        return (
            multiply(grad, weight, False, True, ctx.in_bfloat16) if ctx.trains_hidden else None,
            multiply(ctx.make_hidden(*ingredients), grad, True, False, ctx.in_bfloat16) if ingredients else None,
        )
