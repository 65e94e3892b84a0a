"""Rotating each head's two halves by its token's angles. The gradient is the rotation back, so nothing is kept."""

from collections.abc import Callable
from functools import partial

import numpy as np
import paddle
from paddle.autograd import PyLayer, PyLayerContext

from paddle_sft.kernels.compiled import call
from paddle_sft.kernels.operator import Operator


class Angles:
    """`[tokens, head_dim / 2]`. Its tables are built once and shared by all layers."""

    def __init__(self, angles: np.ndarray, factor: float = 1.0) -> None:
        self.cos, self.sin = (paddle.to_tensor(function(angles) * factor) for function in (np.cos, np.sin))
        self._whole: dict[tuple[int, float, paddle.dtype], list[paddle.Tensor]] = {}

    def doubled(self, dtype: paddle.dtype) -> list[paddle.Tensor]:
        """The cosines and the sines, `[tokens, head_dim]`."""
        if (key := (0, 1.0, dtype)) not in self._whole:
            self._whole[key] = [paddle.concat([table, table], -1).astype(dtype) for table in (self.cos, self.sin)]
        return self._whole[key]

    def shaped_like(self, heads: paddle.Tensor, scale: float) -> list[paddle.Tensor]:
        """At full size: on a CPU, broadcasting over the middle axis takes four times as long."""
        key = heads.shape[1], scale, heads.dtype
        if key not in self._whole:
            tables = paddle.concat([self.cos, self.cos], -1), paddle.concat([-self.sin, self.sin], -1)
            self._whole[key] = [(t * scale).unsqueeze(1).tile([1, key[0], 1]).astype(heads.dtype) for t in tables]
        return self._whole[key]


Turn = Callable[[paddle.Tensor, Angles, float, float], paddle.Tensor]


class _Rotate(PyLayer):
    @staticmethod
    def forward(ctx: PyLayerContext, turn: Turn, heads: paddle.Tensor, angles: Angles, scale: float) -> paddle.Tensor:
        ctx.back = lambda grad: turn(grad, angles, scale, -1.0)
        return turn(heads, angles, scale, 1.0)

    @staticmethod
    def backward(ctx: PyLayerContext, grad: paddle.Tensor) -> paddle.Tensor:
        return ctx.back(grad)


def _portable(heads: paddle.Tensor, angles: Angles, scale: float, sign: float) -> paddle.Tensor:
    cos, sin = angles.shaped_like(heads, scale)
    across = paddle.concat(heads.split(2, axis=-1)[::-1], axis=-1).multiply_(sin)
    return (heads * cos).add_(across) if sign > 0 else (heads * cos).subtract_(across)


def _compiled(heads: paddle.Tensor, angles: Angles, scale: float, sign: float) -> paddle.Tensor:
    (tokens, count, width), output = heads.shape, paddle.empty_like(heads)
    call("rotate", heads.contiguous(), angles.cos, angles.sin, output, tokens, count, width // 2, scale, sign)
    return output


def _fused(heads: paddle.Tensor, angles: Angles, scale: float) -> paddle.Tensor:
    cos, sin = angles.doubled(heads.dtype)
    fused = paddle.incubate.nn.functional.fused_rotary_position_embedding
    # To Paddle, the "neox" style pairs neighbours, not halves.
    return fused(heads.unsqueeze(0), sin=sin, cos=cos, use_neox_rotary_style=False)[0].squeeze(0) * scale


# Takes `[tokens, heads, head_dim]`, the angles, and a factor.
rotate = Operator(
    "rotary",
    partial(_Rotate.apply, _portable),
    lambda tensor: (tensor(5, 3, 32), Angles(np.arange(80, dtype=np.float32).reshape(5, 16)), 0.5),
    cpu=partial(_Rotate.apply, _compiled),
    accelerator=_fused,
)
