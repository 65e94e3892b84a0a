"""Paddle's weight-only operators, which multiply 16-bit rows by int4 or int8 weights on a GPU.

`weight_quantize` would round the weights anew, and to -7 at the lowest. So its layout is made here, from our codes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import paddle
from paddle import Tensor
from paddle.autograd import PyLayer, PyLayerContext
from paddle.nn.quant import weight_only_linear

from paddle_sft.kernels.operator import Example, Operator

# The compute capabilities that share this layout and have bfloat16. 89 has no operator for the gradient.
_ARCHITECTURES, _WITH_GRADIENT = (80, 86, 89, 90), (80, 86, 90)
_TILE, _GROUP_SIZES = 64, (64, 128)
# From [tiles, blocks, n, 8, outputs / n, n], where n codes fill 16 bits.
_ORDER = [4, 0, 5, 1, 3, 2]


@dataclass(frozen=True)
class WeightOnlyWeight:
    """The weight `(codes - zeros) * scales`."""

    bits: int
    # int8, [outputs * bits / 8, inputs], raised to start at 0 and in the order of the tensor cores.
    codes: Tensor
    # float32 and int8, [groups, outputs].
    scales: Tensor
    zeros: Tensor | None
    # In the type of the rows. The operator has no zero points, so `offsets` is what they take away.
    half_scales: Tensor
    offsets: Tensor | None

    @staticmethod
    def fits(inputs: int, outputs: int, group_size: int | None) -> bool:
        return inputs % _TILE == outputs % _TILE == 0 and group_size in (None, inputs, *_GROUP_SIZES)

    @classmethod
    def of(cls, bits: int, codes: Tensor, scales: Tensor, zeros: Tensor | None, dtype: str) -> "WeightOnlyWeight":
        """From int8 `[inputs, outputs]`."""
        inputs, outputs = codes.shape
        raised = codes.astype("int32").reshape(_split(bits, inputs, outputs)).transpose(_ORDER) + 2 ** (bits - 1)
        if bits == 4:
            low, high = raised.reshape([-1, 2]).unbind(1)
            raised = low + 16 * high
        held = raised.astype("int8").reshape([-1, inputs]).contiguous()
        offsets = None if zeros is None else (zeros.astype("float32") * scales).astype(dtype)
        return cls(bits, held, scales, zeros, (scales if len(scales) > 1 else scales[0]).astype(dtype), offsets)

    @property
    def shape(self) -> list[int]:
        return [self.codes.shape[1], self.scales.shape[1]]

    @property
    def dtype(self) -> paddle.dtype:
        """That of the rows."""
        return self.half_scales.dtype

    def group_scales(self) -> Tensor:
        return self.scales

    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        return self._plain_codes().numpy(), self.scales.numpy(), None if self.zeros is None else self.zeros.numpy()

    def astype(self, dtype: str | paddle.dtype) -> Tensor:
        """`[inputs, outputs]`."""
        values = self._plain_codes().astype("float32").reshape([len(self.scales), -1, self.shape[1]])
        if self.zeros is not None:
            values.subtract_(self.zeros.astype("float32").unsqueeze(1))
        return values.multiply_(self.scales.unsqueeze(1)).reshape(self.shape).astype(dtype)

    def _plain_codes(self) -> Tensor:
        # Turning the top bit of each code takes the raise away.
        codes = self.codes ^ paddle.full([], -0x80 if self.bits == 8 else -0x78, "int8")
        if self.bits == 4:
            four = paddle.full([], 4, "int8")
            codes = paddle.stack([codes << four >> four, codes >> four], axis=-1)
        split = _split(self.bits, *self.shape)
        return (
            codes.reshape([split[axis] for axis in _ORDER]).transpose(np.argsort(_ORDER).tolist()).reshape(self.shape)
        )


def _split(bits: int, inputs: int, outputs: int) -> list[int]:
    count = 16 // bits
    return [inputs // _TILE, _TILE // (8 * count), count, 8, outputs // count, count]


@cache
def _architecture() -> int:
    """Another maker's device is offered the layout of 80, and the start-up check decides."""
    if not paddle.is_compiled_with_cuda():
        return 80
    major, minor = paddle.device.cuda.get_device_capability()
    if (found := int(10 * major + minor)) not in _ARCHITECTURES:
        raise RuntimeError(f"compute capability {major}.{minor} is not within 8.0 to 9.0")
    return found


def _product(rows: Tensor, weight: WeightOnlyWeight) -> Tensor:
    groups = len(weight.scales)
    size = weight.shape[0] // groups
    given = weight.half_scales, f"int{weight.bits}", _architecture(), size if groups > 1 else -1
    output = weight_only_linear(rows.contiguous(), weight.codes, None, *given)
    if weight.offsets is None:
        return output
    return output - paddle.matmul(rows.reshape([-1, groups, size]).sum(2), weight.offsets)


class _UnpacksForGradient(PyLayer):
    @staticmethod
    def forward(ctx: PyLayerContext, rows: Tensor, weight: WeightOnlyWeight) -> Tensor:
        ctx.weight = weight
        return _product(rows, weight)

    @staticmethod
    def backward(ctx: PyLayerContext, grad: Tensor) -> Tensor:
        return paddle.matmul(grad, ctx.weight.astype(grad.dtype), transpose_y=True)


def _fused(rows: Tensor, weight: WeightOnlyWeight) -> Tensor:
    """Paddle's own gradient takes only one scale for each output."""
    has_gradient = len(weight.scales) == 1 and _architecture() in _WITH_GRADIENT
    return _product(rows, weight) if has_gradient else _UnpacksForGradient.apply(rows, weight)


def _example(rows: int, bits: int, groups: int) -> Example:
    def arguments(tensor: Callable[..., Tensor]) -> tuple[Tensor, WeightOnlyWeight]:
        left, random, bound = tensor(rows, 256), np.random.default_rng(0), 2 ** (bits - 1)
        codes, zeros = (paddle.to_tensor(random.integers(-bound, bound, (n, 128), np.int8)) for n in (256, groups))
        scales = paddle.to_tensor((2 * random.random((groups, 128), np.float32) - 1) / bound)
        return left, WeightOnlyWeight.of(bits, codes, scales, zeros if bits == 4 else None, left.dtype)

    return arguments


# Up to 3 rows take another kernel than more do.
weight_only_matmul = Operator(
    "weight-only matmul",
    lambda rows, weight: paddle.matmul(rows, weight.astype(rows.dtype)),
    *(_example(rows, bits, groups) for rows in (1, 5) for bits in (4, 8) for groups in (1, 2, 4)),
    accelerator=_fused,
)


def is_approved(dtype: str) -> bool:
    """Whether the operators have passed the start-up check in this type, on the current device."""
    return dtype != "float32" and weight_only_matmul.form_for(paddle.zeros([1]).astype(dtype)) is _fused
