"""Rounding a weight on the host, with no calibration.

Each group tries several ranges and zero points, fits its scale to the levels of each by least squares, and keeps the
best. The compiled and the portable form give the same bits, so an adapter meets the same base on every machine.
"""

import ctypes
import os
from collections.abc import Callable
from functools import cache

import numpy as np
from numpy import float32

from paddle_sft.kernels import compiled

# Of the range of a group's weights. At 8 bits, a narrower one gains nothing.
_SHARES = {4: np.linspace(1.08, 0.72, 10, dtype=float32), 8: np.ones(1, float32)}
_SMALLEST = float32(2.0**-24)
_ROWS_AT_ONCE = 256

# int8 codes `[inputs, outputs]`; float32 scales and int8 zero points `[groups, outputs]`.
Rounded = tuple[np.ndarray, np.ndarray, np.ndarray]
Form = Callable[[np.ndarray, np.ndarray, int, bool, Rounded], None]


def round_by_search(
    weight: np.ndarray, importance: np.ndarray, bits: int, groups: int, symmetric: bool, form: Form | None = None
) -> Rounded:
    """`weight` is `[outputs, inputs]`, in any float type. `importance` weighs each input's squared error."""
    form, (outputs, inputs) = form or _chosen_form(), weight.shape
    codes, zeros = np.empty((inputs, outputs), np.int8), np.empty((groups, outputs), np.int8)
    scales, importance = np.empty((groups, outputs), float32), np.ascontiguousarray(importance, float32)
    for start in range(0, outputs, _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        rows = np.ascontiguousarray(weight[part], float32)
        if not np.isfinite(rows).all():
            raise FloatingPointError("some weights are not finite")
        form(rows, importance, bits, symmetric, (codes[:, part], scales[:, part], zeros[:, part]))
    return codes, scales, zeros


def portable_form(rows: np.ndarray, importance: np.ndarray, bits: int, symmetric: bool, into: Rounded) -> None:
    codes, scales, zeros = into
    top, lowest, half = float32(2**bits - 1), float32(-(2 ** (bits - 1))), float32(0.5)
    # [size, groups, outputs]
    x = np.ascontiguousarray(rows.reshape(len(rows), len(scales), -1).T)
    weights = importance.reshape(len(scales), -1).T[:, :, None]
    low, high = np.minimum(x.min(0), 0), np.maximum(x.max(0), 0)
    whole_range = 2 * np.maximum(high, -low) if symmetric else high - low
    best, scale, first = np.full_like(low, -1), np.zeros_like(low), np.zeros_like(low)
    for share in _SHARES[bits]:
        inverse = top / np.maximum(whole_range * share, _SMALLEST)
        centred = np.rint((low + high) * half * inverse + lowest)
        for start in [lowest] if symmetric else [np.clip(centred + side, -top, 0) for side in (0, 1)]:
            along, squares = np.zeros_like(low), np.zeros_like(low)
            for values, weight in zip(x, weights, strict=True):
                levels = np.clip(np.rint(values * inverse), start, start + top)
                along += levels * weight * values
                squares += levels * weight * levels
            fitted = along / np.maximum(squares, float32(2.0**-100))
            wins = fitted * along > best
            best = np.where(wins, fitted * along, best)
            scale, first = np.where(wins, fitted, scale), np.where(wins, start, first)
    # The nearest bfloat16.
    scales[:] = ((np.maximum(scale, _SMALLEST).view(np.uint32) + 0x8000) & np.uint32(0xFFFF0000)).view(float32)
    zeros[:] = lowest - first
    codes[:] = (np.clip(np.rint(x / scales) - first, 0, top) + lowest).swapaxes(0, 1).reshape(codes.shape)


def compiled_form(rows: np.ndarray, importance: np.ndarray, bits: int, symmetric: bool, into: Rounded) -> None:
    (codes, scales, _), shares = into, _SHARES[bits]
    arrays = (ctypes.c_void_p(array.ctypes.data) for array in (rows, importance, shares, *into))
    counts = *rows.shape, len(codes) // len(scales), codes.strides[0], len(shares), bits, symmetric
    if compiled.library().round_by_search(*arrays, *map(ctypes.c_int64, counts)):
        raise MemoryError


@cache
def _chosen_form() -> Form:
    if os.environ.get("PADDLE_SFT_PORTABLE"):
        return portable_form
    weight = np.random.default_rng(0).standard_normal((37, 64), float32)
    try:
        ours, theirs = (round_by_search(weight, weight[0] ** 2, 4, 2, False, f) for f in (portable_form, compiled_form))
    except compiled.UnavailableError:
        return portable_form
    return compiled_form if all(map(np.array_equal, ours, theirs)) else portable_form
