"""A cap on logits. The passes of a cross-entropy and of a KL over `[positions, vocabulary]`, with no gradient."""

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


def _portable_divergence(logits: paddle.Tensor, reference: paddle.Tensor) -> paddle.Tensor:
    own_peaks, peaks = logits.max(-1), reference.max(-1)
    gaps = (reference - logits).subtract_((peaks - own_peaks).unsqueeze(1))
    own_totals, totals = _portable_exponentiate(logits, own_peaks), _portable_exponentiate(reference, peaks)
    logits.divide_(own_totals.unsqueeze(1)).subtract_(reference.divide_(totals.unsqueeze(1)))
    return gaps.multiply_(reference).sum(-1) + (own_totals / totals).log()


def _compiled_divergence(logits: paddle.Tensor, reference: paddle.Tensor) -> paddle.Tensor:
    if not (logits.is_contiguous() and reference.is_contiguous()):
        return _portable_divergence(logits, reference)
    call("row_divergence", logits, reference, result := paddle.empty([len(logits)], "float32"), *logits.shape)
    return result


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
# Each row's KL(reference, own). In place, the logits become its gradient, and the reference its probabilities.
row_divergence = Operator(
    "KL",
    _portable_divergence,
    lambda tensor: (tensor(5, 300, trained=False), tensor(5, 300, trained=False)),
    cpu=_compiled_divergence,
)
