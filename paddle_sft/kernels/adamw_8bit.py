"""AdamW's update of one weight whose moments take a byte a value, in place.

The state is the root of the second moment, and the direction: the first moment over that root. Since the first moment
is read back as their product, no rounding of a root can make a step larger. Each block of values has a float32 scale,
its largest size. A root is `scale * ((code + 1) / 256) ** 4`, which is never zero and spans 19 powers of ten of the
second moment. A direction is `scale * x * |x|`, with `x = code / 127 - 1`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import paddle

from paddle_sft.kernels.adamw import AdamWNumbers
from paddle_sft.kernels.compiled import call
from paddle_sft.kernels.operator import Operator

BLOCK = 256
# The portable form widens this many blocks at a time: 16 MiB for each float32 tensor.
_BLOCKS_AT_ONCE = 2**14
_TINY = 1e-30


class CodedMoments(NamedTuple):
    """Codes are uint8 `[blocks, BLOCK]`, over the flattened weight, and scales float32 `[blocks, 1]`."""

    direction: paddle.Tensor
    direction_scales: paddle.Tensor
    root: paddle.Tensor
    root_scales: paddle.Tensor

    def decoded(self) -> tuple[paddle.Tensor, paddle.Tensor]:
        """The direction and the root."""
        signed, level = (self.direction.astype("float32") - 127) / 127, (self.root.astype("float32") + 1) / 256
        return signed * signed.abs() * self.direction_scales, level.square().square() * self.root_scales

    def store(self, direction: paddle.Tensor, root: paddle.Tensor, shifts: tuple[float, float] | None = None) -> None:
        """Rounds by the thresholds of `shifts`, or else to the nearest code."""
        first, second = map(_thresholds, shifts) if shifts else (0.5, 0.5)
        scales = direction.abs().max(1, keepdim=True), root.max(1, keepdim=True)
        signed = (direction.abs() / scales[0].clip(min=_TINY)).sqrt() * direction.sign()
        level = (root / scales[1].clip(min=_TINY)).sqrt().sqrt()
        codes = (signed * 127 + first + 127).clip(0, 254), (level * 256 + second - 1).clip(0, 255)
        for held, values in zip(self, (codes[0].floor(), scales[0], codes[1].floor(), scales[1]), strict=True):
            held.copy_(values.astype(held.dtype), False)


def block_count(values: int) -> int:
    return math.ceil(values / BLOCK)


def in_blocks(values: paddle.Tensor) -> paddle.Tensor:
    flat = values.flatten()
    if missing := -flat.shape[0] % BLOCK:
        flat = paddle.concat([flat, paddle.zeros([missing], flat.dtype)])
    return flat.reshape([-1, BLOCK])


def rounding_shifts(update_number: int) -> tuple[float, float]:
    """An update moves a second moment by far less than one code, so rounding to the nearest would hold it still.

    The point at which a value rounds up therefore moves with each update, evenly over [0, 1), with no random state.
    """
    return update_number * 27145 % 2**16 / 2**16, update_number * 40503 % 2**16 / 2**16


def _thresholds(shift: float) -> paddle.Tensor:
    """For each place in a block. They are exact in float32."""
    turns = paddle.arange(BLOCK, dtype="float32") * (167 / BLOCK) + shift
    return turns - turns.floor()


def _portable(
    weight: paddle.Tensor,
    grad: paddle.Tensor,
    moments: CodedMoments,
    numbers: AdamWNumbers,
    shifts: tuple[float, float],
) -> paddle.Tensor:
    values, grads = weight.detach().flatten(), grad.contiguous().flatten()
    size, blocks = values.shape[0], moments.root.shape[0]
    for first in range(0, blocks, _BLOCKS_AT_ONCE):
        last = min(blocks, first + _BLOCKS_AT_ONCE)
        start, stop = first * BLOCK, min(size, last * BLOCK)
        # `_slice` shares memory on every device.
        own = CodedMoments(*(tensor._slice(first, last) for tensor in moments))
        (direction, root), newest = own.decoded(), in_blocks(grads._slice(start, stop))
        mean = direction * root * numbers.beta1 + newest * (1 - numbers.beta1)
        root = (root * root * numbers.beta2 + newest * newest * (1 - numbers.beta2)).sqrt()
        change = (mean / (root + numbers.epsilon) * -numbers.rate).flatten()
        values._slice(start, stop).scale_(numbers.kept).add_(change._slice(0, stop - start))
        # A gradient can be so small that its square is zero.
        own.store(mean / root.clip(min=_TINY) * root.sign(), root, shifts)
    return weight


def _compiled(
    weight: paddle.Tensor,
    grad: paddle.Tensor,
    moments: CodedMoments,
    numbers: AdamWNumbers,
    shifts: tuple[float, float],
) -> paddle.Tensor:
    call("adamw_8bit", weight, grad.contiguous(), *moments, int(weight.size), *map(float, numbers), *shifts)
    return weight


def _on_tensors(form: Callable[..., paddle.Tensor]) -> Callable[..., paddle.Tensor]:
    """The start-up check compares the tensors among the arguments, so those of the moments stand there one by one."""
    return lambda weight, grad, *rest: form(weight, grad, CodedMoments(*rest[:4]), *rest[4:])


def _example(tensor: Callable[..., paddle.Tensor]) -> tuple[object, ...]:
    weight, grad = (tensor(3, 90, trained=False) for _ in range(2))
    codes = [(tensor(2, BLOCK, trained=False) * 40 + 127).clip(0, 254).astype("uint8") for _ in range(2)]
    scales = [tensor(2, 1, trained=False).abs() for _ in range(2)]
    numbers = AdamWNumbers(0.9, 0.95, 0.1, 1e-3, 0.98)
    # At this update no value is near the edge between two codes, where right forms may differ.
    return weight, grad, codes[0], scales[0], codes[1], scales[1], numbers, rounding_shifts(138)


adamw_8bit_step = Operator("8-bit AdamW", _on_tensors(_portable), _example, cpu=_on_tensors(_compiled))
