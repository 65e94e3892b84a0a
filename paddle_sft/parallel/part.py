"""Statistics of a whole tensor, from the parts of it that the ranks hold. All ranks must make each call together."""

import math

import paddle

from paddle_sft.parallel.placement import Placement
from paddle_sft.parallel.topology import Topology


def sum_of_squares(tensor: paddle.Tensor) -> paddle.Tensor:
    """With no copy of a float32 tensor."""
    return paddle._C_ops.squared_l2_norm(tensor.astype("float32"))


class Part:
    """This rank's part of a weight, or of any tensor that is placed like it. Padding must hold zeros."""

    def __init__(self, placement: Placement, topology: Topology) -> None:
        self.placement = placement
        self.is_matrix = len(placement.whole_shape) == 2
        is_split = placement.block_shape != placement.whole_shape
        self._groups = [topology.tensor] * is_split + [topology.shards] * (placement.flat is not None)

    def root_mean_squares(self, *tensors: paddle.Tensor) -> list[paddle.Tensor]:
        sums = self._sum(paddle.concat([sum_of_squares(tensor).flatten() for tensor in tensors]))
        return (sums / float(math.prod(self.placement.whole_shape))).sqrt().unbind()

    def row_and_column_means(self, values: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
        (height, width), rows = self.placement.whole_shape, self._as_rows(values)
        own = [self._in_whole(rows.sum(1) / width, 0), self._in_whole(rows.sum(0) / height, 1)]
        row_means, column_means = self._sum(paddle.concat(own)).split([height, width])
        return row_means, column_means

    def scaled(self, values: paddle.Tensor, by_row: paddle.Tensor, by_column: paddle.Tensor) -> paddle.Tensor:
        """Times a factor for each row and each column of the whole. `values` may be overwritten."""
        rows = self._as_rows(values)
        rows.multiply_(self._of_whole(by_row, 0, rows.shape[0]).unsqueeze(1))
        rows.multiply_(self._of_whole(by_column, 1, rows.shape[1]))
        return rows if self.placement.flat is None else _window(rows.flatten(), self._offset(), len(values))

    def _sum(self, tensor: paddle.Tensor) -> paddle.Tensor:
        for group in self._groups:
            group.sum_(tensor)
        return tensor

    def _as_rows(self, values: paddle.Tensor) -> paddle.Tensor:
        """A slice of stage 3 starts and ends anywhere, so it is filled up to whole rows."""
        if self.placement.flat is None:
            return values
        width, offset = self.placement.block_shape[1], self._offset()
        return _window(values, -offset, math.ceil((offset + len(values)) / width) * width).reshape([-1, width])

    def _offset(self) -> int:
        return (self.placement.flat or (0, 0))[0] % self.placement.block_shape[1]

    def _in_whole(self, vector: paddle.Tensor, axis: int) -> paddle.Tensor:
        """From a value for each row or column of `_as_rows` to one for each of the whole."""
        return _rearranged(vector, self._runs(axis, len(vector)), self.placement.whole_shape[axis])

    def _of_whole(self, vector: paddle.Tensor, axis: int, length: int) -> paddle.Tensor:
        """The way back."""
        return _rearranged(vector, [(whole, own) for own, whole in self._runs(axis, length)], length)

    def _runs(self, axis: int, length: int) -> list[tuple[slice, slice]]:
        placement = self.placement
        first = (placement.flat or (0, 0))[0] // placement.block_shape[1] if axis == 0 else 0
        return list(placement.runs(axis, range(first, first + length)))


def _window(vector: paddle.Tensor, start: int, length: int) -> paddle.Tensor:
    """`length` values from `start` on. Whatever lies outside the vector is zero."""
    low, high = max(0, start), min(len(vector), start + length)
    return _rearranged(vector, [(slice(low, high), slice(low - start, high - start))] if low < high else [], length)


def _rearranged(vector: paddle.Tensor, moves: list[tuple[slice, slice]], length: int) -> paddle.Tensor:
    """`length` values: zeros, but for the runs that `moves` takes from the first slice to the second."""
    if length == len(vector) and moves == [(slice(0, length), slice(0, length))]:
        return vector
    result = paddle.zeros([length], vector.dtype)
    for source, target in moves:
        result[target] = vector[source]
    return result
