"""The gate of the MLP: silu(gate) * up."""

from dataclasses import dataclass

import paddle
import paddle.nn.functional as F
from paddle.autograd import PyLayer, PyLayerContext

from paddle_sft.kernels.bfloat16 import rounded
from paddle_sft.kernels.compiled import call
from paddle_sft.kernels.operator import Operator


def _values(gate: paddle.Tensor, up: paddle.Tensor) -> paddle.Tensor:
    gate, up = gate.astype("float32"), up.astype("float32")
    call("swiglu", gate.contiguous(), up.contiguous(), output := paddle.empty_like(gate), int(gate.size))
    return output


@dataclass(frozen=True)
class _Kept:
    """For the backward pass."""

    gate: paddle.Tensor
    up: paddle.Tensor


class _Compiled(PyLayer):
    @staticmethod
    def forward(ctx: PyLayerContext, gate: paddle.Tensor, up: paddle.Tensor, kept: _Kept) -> paddle.Tensor:
        ctx.trains = not gate.stop_gradient, not up.stop_gradient
        ctx.save_for_backward(kept.gate, kept.up)
        return _values(gate, up)

    @staticmethod
    def backward(ctx: PyLayerContext, grad: paddle.Tensor) -> tuple[paddle.Tensor | None, ...]:
        gate, up = (tensor.astype("float32").contiguous() for tensor in ctx.saved_tensor())
        grads = paddle.empty_like(gate), paddle.empty_like(up)
        call("swiglu_backward", gate, up, grad.contiguous(), *grads, int(gate.size))
        return tuple(grad if is_trained else None for grad, is_trained in zip(grads, ctx.trains, strict=True))


def _compiled(gate: paddle.Tensor, up: paddle.Tensor, is_lean: bool = False) -> paddle.Tensor:
    if not paddle.is_grad_enabled():
        return _values(gate, up)
    kept = _Kept(rounded(gate), rounded(up)) if is_lean else _Kept(gate, up)
    output = _Compiled.apply(gate, up, kept)
    # For `linear`. These two are kept anyway, and the output would add a fifth to a pass's memory.
    output.recipe = _values, kept.gate, kept.up
    return output


swiglu = Operator(
    "SwiGLU",
    lambda gate, up: F.silu(gate) * up,
    lambda tensor: (tensor(5, 72), tensor(5, 72)),
    cpu=_compiled,
    accelerator=lambda gate, up: F.swiglu(gate, up),
)


def lean_swiglu(gate: paddle.Tensor, up: paddle.Tensor) -> paddle.Tensor:
    """The same output. On a CPU, the backward pass gets its inputs rounded to bfloat16."""
    return _compiled(gate, up, is_lean=True) if swiglu.form_for(gate) is _compiled else swiglu(gate, up)
