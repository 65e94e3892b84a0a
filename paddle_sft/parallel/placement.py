"""Which part of a whole tensor a rank holds: reading just that part, and putting the parts together again."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import paddle
import paddle.nn.functional as F

from paddle_sft.arrays import copy_into
from paddle_sft.parallel.group import Group
from paddle_sft.parallel.transfer import to_device, to_host

Index = tuple[slice, ...]


class Piece(NamedTuple):
    """A rectangle of real values: where it lies in a box, and where in the whole."""

    within: Index
    place: Index


class Box(NamedTuple):
    """A run of a part's flattened values, from `start` on, that makes a rectangle of the block."""

    start: int
    shape: tuple[int, ...]
    # One for each section that it touches. Padding is in none.
    pieces: list[Piece]


@dataclass(frozen=True)
class Placement:
    whole_shape: tuple[int, ...]
    # Tensor parallelism: a block that begins at `start` along `axis`. It may reach past the end, as padding.
    block_shape: tuple[int, ...]
    axis: int = 0
    start: int = 0
    # Sharding stage 3: only this range of the flattened block. It too may reach past the end.
    flat: tuple[int, int] | None = None
    # Of a fused tensor: the widths of its parts along `axis`. Block n is then the nth share of each, in order.
    sections: tuple[int, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.block_shape if self.flat is None else (self.flat[1] - self.flat[0],)

    def cut(self, read: Callable[[Index], np.ndarray]) -> paddle.Tensor:
        """This part, on the device, reading no more of the whole than the rows that it touches."""
        row_size = math.prod(self.block_shape[1:])
        first, stop = self.flat or (0, math.prod(self.block_shape))
        rows = range(first // row_size, math.ceil(stop / row_size))
        if not (pieces := self._pieces([rows, *map(range, self.block_shape[1:])])):
            return paddle.zeros(self.shape, "float32")
        values, shape = [to_device(read(piece.place)) for piece in pieces], (len(rows), *self.block_shape[1:])
        block = values[0] if len(values) == 1 else paddle.concat([v.astype("float32") for v in values], self.axis)
        if shape != tuple(block.shape):
            padding = [side for size, real in zip(shape, block.shape, strict=True) for side in (0, size - real)]
            block = F.pad(block.astype("float32"), padding)
        offset = first - rows.start * row_size
        return block if self.flat is None else block.flatten()[offset : offset + stop - first].clone()

    def fill(self, part: np.ndarray, read: Callable[[Index], np.ndarray], rows_at_once: int | None = None) -> None:
        """As `cut`, but straight into the flattened `part`. Its padding is left as it is."""
        for box in self.boxes():
            values = part[box.start : box.start + math.prod(box.shape)].reshape(box.shape)
            for within, (rows, *others) in box.pieces:
                step = rows_at_once or rows.stop - rows.start
                for first in range(rows.start, rows.stop, step):
                    block = read((slice(first, min(first + step, rows.stop)), *others))
                    copy_into(values[within][first - rows.start :][:step], block)

    def boxes(self) -> Iterator[Box]:
        """Together they hold each real value of the part once."""
        size, start = math.prod(self.block_shape), 0
        first, stop = self.flat or (0, size)
        for spans in _rectangles(self.block_shape, first, min(stop, size)):
            box = Box(start, tuple(map(len, spans)), self._pieces(spans))
            start += math.prod(box.shape)
            if box.pieces:
                yield box

    def runs(self, axis: int, span: range) -> Iterator[tuple[slice, slice]]:
        """The real values of a span of the block along one axis: where they lie in the span, and in the whole."""
        for first, length, in_whole in self._shares(axis):
            low = max(span.start, first)
            high = min(span.stop, first + min(length, self.whole_shape[axis] - in_whole))
            if low < high:
                yield slice(low - span.start, high - span.start), slice(low - first + in_whole, high - first + in_whole)

    def _shares(self, axis: int) -> Iterator[tuple[int, int, int]]:
        """Of each section's: its start in the block, its length, and its start in the whole."""
        block = self.block_shape[axis]
        if axis != self.axis or not self.sections:
            yield 0, block, self.start if axis == self.axis else 0
            return
        rank, ranks, before = self.start // block, self.whole_shape[axis] // block, 0
        for width in self.sections:
            yield before // ranks, width // ranks, before + rank * width // ranks
            before += width

    def _pieces(self, spans: list[range]) -> list[Piece]:
        """Of a rectangle of the block."""
        by_axis = (self.runs(axis, span) for axis, span in enumerate(spans))
        return [Piece(*zip(*runs, strict=True)) for runs in itertools.product(*by_axis)]


# Name -> which part of that tensor a rank has, and its values.
Held = Mapping[str, tuple[Placement, paddle.Tensor]]


def shape_of(index: Index) -> tuple[int, ...]:
    return tuple(span.stop - span.start for span in index)


def _rectangles(shape: tuple[int, ...], first: int, stop: int) -> Iterator[list[range]]:
    """Of a range of flattened values. In a matrix: the end of one row, some whole rows, and the start of another."""
    row_size = math.prod(shape[1:])
    while first < stop:
        row, offset = divmod(first, row_size)
        if not offset and (count := (stop - first) // row_size):
            yield [range(row, row + count), *map(range, shape[1:])]
            first += count * row_size
        else:
            first = min(stop, (row + 1) * row_size)
            for spans in _rectangles(shape[1:], offset, first - row * row_size):
                yield [range(row, row + 1), *spans]


def holders_of(held: Held, world: Group) -> dict[str, dict[Placement, list[int]]]:
    """For each tensor that any rank holds: its distinct parts, and the ranks that have each."""
    holders: dict[str, dict[Placement, list[int]]] = defaultdict(dict)
    for rank, of_rank in enumerate(world.gather({name: placement for name, (placement, _) in held.items()})):
        for name, placement in of_rank.items():
            holders[name].setdefault(placement, []).append(rank)
    return holders


def collect(
    holders: Mapping[Placement, list[int]], own: paddle.Tensor | None, world: Group, transposed: bool
) -> np.ndarray:
    """The whole tensor on the first rank, and an empty array on the others. All must call this together."""
    if not world.is_first:
        if own is not None and any(ranks[0] == world.rank for ranks in holders.values()):
            world.send(own.detach().astype("float32"), 0)
        return np.empty(0, np.float32)
    parts = (
        (placement, world.receive(placement.shape, "float32", ranks[0]) if ranks[0] else own)
        for placement, ranks in holders.items()
    )
    return assemble(next(iter(holders)).whole_shape, parts, transposed)


def assemble(shape: tuple[int, ...], parts: Iterator[tuple[Placement, paddle.Tensor]], transposed: bool) -> np.ndarray:
    """On the host. The device holds one part at a time, and transposes it."""
    order = -1 if transposed else 1
    whole = np.empty(shape[::order], np.float32)
    for placement, part in parts:
        if placement.flat is None and placement.block_shape == shape:
            return to_host(part, transposed)
        flat = part.detach().flatten()
        for box in placement.boxes():
            values = to_host(flat[box.start : box.start + math.prod(box.shape)].reshape(box.shape), transposed)
            for piece in box.pieces:
                whole[piece.place[::order]] = values[piece.within[::order]]
    return whole
