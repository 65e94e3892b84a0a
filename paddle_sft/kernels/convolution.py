"""A short causal convolution of each channel by itself, over a flat run of tokens. Zeros lie ahead of each row."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import paddle
from paddle.autograd import PyLayer, PyLayerContext

from paddle_sft.kernels.compiled import call
from paddle_sft.kernels.operator import Operator


class Neighbours:
    """Finds the tokens around each token in its own row. It keeps what all layers of a pass share."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self._ends = np.repeat(np.cumsum(lengths), lengths)
        self._starts = self._ends - np.repeat(lengths, lengths)
        self._indices: dict[int, paddle.Tensor] = {}

    @cached_property
    def positions(self) -> paddle.Tensor:
        return paddle.to_tensor(np.arange(len(self._starts), dtype=np.int64) - self._starts)

    def shifted(self, flat: paddle.Tensor, offsets: range) -> Iterator[paddle.Tensor]:
        """For each offset, `flat` `[tokens, channels]` as it is that far from each token, or zeros outside the row."""
        with_zeros = paddle.concat([flat, paddle.zeros([1, flat.shape[1]], flat.dtype)])
        for offset in offsets:
            yield paddle.gather(with_zeros, self._index(offset)) if offset else flat

    def last_windows(self, flat: paddle.Tensor, width: int) -> paddle.Tensor:
        """`[rows, width, channels]`: the end of each row, from which `convolve_step` goes on."""
        tokens = np.unique(self._ends)[:, None] + np.arange(-width, 0)
        is_in_row = tokens >= np.unique(self._starts)[:, None]
        windows = paddle.gather(flat, paddle.to_tensor((tokens * is_in_row).ravel())).reshape([*tokens.shape, -1])
        return windows.astype("float32") * paddle.to_tensor(is_in_row[:, :, None].astype(np.float32))

    def _index(self, offset: int) -> paddle.Tensor:
        if offset not in self._indices:
            tokens = np.arange(len(self._ends)) + offset
            is_in_row = (self._starts <= tokens) & (tokens < self._ends)
            self._indices[offset] = paddle.to_tensor(np.where(is_in_row, tokens, len(tokens)))
        return self._indices[offset]


def convolve_step(
    newest: paddle.Tensor, taps: paddle.Tensor, windows: paddle.Tensor
) -> tuple[paddle.Tensor, paddle.Tensor]:
    """For one token of each row: its output, and the windows that end with it."""
    with paddle.amp.auto_cast(enable=False):
        windows = paddle.concat([windows, newest.astype("float32").unsqueeze(1)], axis=1)[:, 1:]
        return (windows * taps).sum(1), windows


class _Portable(PyLayer):
    """Autograd would keep a copy of the input for each tap."""

    @staticmethod
    def forward(ctx: PyLayerContext, flat: paddle.Tensor, taps: paddle.Tensor, neighbours: Neighbours) -> paddle.Tensor:
        ctx.neighbours, ctx.trains_input, ctx.trains_taps = neighbours, not flat.stop_gradient, not taps.stop_gradient
        ctx.save_for_backward(flat, taps)
        with paddle.amp.auto_cast(enable=False):
            return _weighted(neighbours.shifted(flat.astype("float32"), range(1 - len(taps), 1)), taps)

    @staticmethod
    def backward(ctx: PyLayerContext, grad: paddle.Tensor) -> tuple[paddle.Tensor | None, paddle.Tensor | None]:
        flat, taps = ctx.saved_tensor()
        input_grad = taps_grad = None
        with paddle.amp.auto_cast(enable=False):
            if ctx.trains_input:
                later = ctx.neighbours.shifted(grad, range(len(taps) - 1, -1, -1))
                input_grad = _weighted(later, taps).astype(flat.dtype)
            if ctx.trains_taps:
                earlier = ctx.neighbours.shifted(flat.astype("float32"), range(1 - len(taps), 1))
                taps_grad = paddle.stack([(inputs * grad).sum(0) for inputs in earlier])
        return input_grad, taps_grad


def _weighted(shifted: Iterator[paddle.Tensor], taps: paddle.Tensor) -> paddle.Tensor:
    total = next(shifted) * taps[0]
    for tap, inputs in enumerate(shifted, 1):
        total.add_(inputs * taps[tap])
    return total


class _Compiled(PyLayer):
    @staticmethod
    def forward(ctx: PyLayerContext, flat: paddle.Tensor, taps: paddle.Tensor, neighbours: Neighbours) -> paddle.Tensor:
        ctx.layout = neighbours.positions, *flat.shape, len(taps)
        ctx.trains = not flat.stop_gradient, not taps.stop_gradient
        ctx.save_for_backward(flat, taps)
        call("convolution", flat.contiguous(), taps.contiguous(), output := paddle.empty_like(flat), *ctx.layout)
        return output

    @staticmethod
    def backward(ctx: PyLayerContext, grad: paddle.Tensor) -> tuple[paddle.Tensor | None, ...]:
        flat, taps = (tensor.contiguous() for tensor in ctx.saved_tensor())
        grads = paddle.empty_like(flat), paddle.zeros_like(taps)
        call("convolution_backward", flat, taps, grad.contiguous(), *grads, *ctx.layout)
        return tuple(grad if is_trained else None for grad, is_trained in zip(grads, ctx.trains, strict=True))


# Takes `[tokens, channels]`, and float32 taps `[width, channels]`, whose last is for the token itself. Gives float32.
convolve = Operator(
    "convolution",
    _Portable.apply,
    lambda tensor: (tensor(9, 520), tensor(4, 520), Neighbours([2, 6, 1])),
    cpu=_Compiled.apply,
)
