"""A cap on logits, and the two passes of a cross-entropy over `[positions, vocabulary]`, which have no gradient."""

import math

import paddle

from paddle_sft.kernels.compiled import call
from paddle_sft.kernels.operator import Operator


def soft_capped(logits: paddle.Tensor, cap: float | None) -> paddle.Tensor:
    return paddle.tanh(logits / cap) * cap if cap else logits


def _compiled_argmax(logits: paddle.Tensor) -> paddle.Tensor:
    call("row_argmax", logits.contiguous(), best := paddle.empty([len(logits)], "int64"), *logits.shape)
    return best


def _portable_exponentiate(logits: paddle.Tensor, peaks: paddle.Tensor) -> paddle.Tensor:
    # One long float32 sum loses the many tiny terms that come after a large one, and the loss reads too low.
    blocks = logits.subtract_(peaks.unsqueeze(1)).exp_().reshape([len(logits), -1, math.gcd(logits.shape[1], 32)])
    # An accelerator sums in a tree, which keeps them, and may have no float64.
    return blocks.sum(-1).sum(-1, dtype="float64" if logits.place.is_cpu_place() else "float32").astype("float32")


def _compiled_exponentiate(logits: paddle.Tensor, peaks: paddle.Tensor) -> paddle.Tensor:
    if not logits.is_contiguous():
        return _portable_exponentiate(logits, peaks)
    call("exponentiate_rows", logits, peaks.contiguous(), totals := paddle.empty_like(peaks), *logits.shape)
    return totals


row_argmax = Operator(
    "argmax", lambda logits: logits.argmax(-1), lambda tensor: [tensor(5, 300, trained=False)], cpu=_compiled_argmax
)
# Turns the logits into exp(logits - peaks), in place, and gives each row's sum.
exponentiate_rows = Operator(
    "cross-entropy",
    _portable_exponentiate,
    lambda tensor: (tensor(5, 300, trained=False), tensor(5, trained=False)),
    cpu=_compiled_exponentiate,
)
