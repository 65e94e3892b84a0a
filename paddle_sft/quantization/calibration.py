"""The calibration passes that a rank holds, and sums over those of all ranks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import paddle

from paddle_sft.data.batch import Batch
from paddle_sft.parallel.device import widest_dtype
from paddle_sft.parallel.group import Group

T = TypeVar("T")
R = TypeVar("R")


class EndOfPass(Exception):
    """A hook raises this to tell `ptq_loop` that it needs no more of the current forward pass."""


@dataclass(frozen=True)
class CalibrationPass:
    """One row, window or pack. It is the same pass on any number of ranks, so its statistics are too."""

    batch: Batch
    # Its place among the passes of all ranks, and the number of its batch.
    index: int
    step: int


@dataclass(frozen=True)
class Calibration:
    """Its methods take a value for each of this rank's passes. All ranks must call them together."""

    passes: Sequence[CalibrationPass]
    ranks: Group

    def within(self, steps: int, values: Iterable[T], half: int | None = None) -> Iterator[T]:
        """The values of the first `steps` batches; with `half` 0 or 1, only those of every other pass."""
        pairs = zip(self.passes, values, strict=True)
        return (value for one, value in pairs if one.step < steps and half in (None, one.index % 2))

    def total(self, parts: Iterable[paddle.Tensor], shape: Sequence[int]) -> paddle.Tensor:
        """Summed in float64 and then rounded. In float32, the number of ranks changes some of the integers."""
        total = paddle.zeros(shape, widest_dtype())
        for part in parts:
            total.add_(part.astype(total.dtype))
        return self.ranks.sum_(total).astype("float32")

    def sum_of(self, values: paddle.Tensor) -> float:
        """Of all values of all ranks."""
        return float(self.total([values.astype(widest_dtype()).sum().reshape([1])], [1])[0])

    def hessian(self, steps: int, inputs: Sequence[paddle.Tensor], width: int) -> paddle.Tensor:
        """`XᵀX`, `[width, width]`, over the first `steps` batches. Each input is `[tokens, width]`."""
        return self.total((sum_of_outer_products(x, x) for x in self.within(steps, inputs)), [width, width])

    def tokens(self, steps: int, inputs: Sequence[paddle.Tensor]) -> int:
        """How many tokens that Hessian is a sum over."""
        return sum(self.ranks.gather(sum(map(len, self.within(steps, inputs)))))

    def largest(self, parts: Iterable[paddle.Tensor], shape: Sequence[int]) -> np.ndarray:
        own = paddle.zeros(shape, "float32")
        for part in parts:
            own = own.maximum(part)
        return np.max(self.ranks.gather(own.numpy()), axis=0)

    def shared(self, work: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """The small result of each item, which only one rank works out."""
        size = self.ranks.size
        parts = self.ranks.gather([work(item) for item in items[self.ranks.rank :: size]])
        return [parts[index % size][index // size] for index in range(len(items))]


def sum_of_outer_products(left: paddle.Tensor, right: paddle.Tensor) -> paddle.Tensor:
    """`leftᵀ right`, `[a, b]`, of `[tokens, a]` and `[tokens, b]`. There may be no tokens."""
    if not len(left):
        return paddle.zeros([left.shape[1], right.shape[1]], "float32")
    return paddle.matmul(left.astype("float32"), right.astype("float32"), transpose_x=True)
