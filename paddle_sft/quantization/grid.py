"""The values that each group of weights may take, and choosing their range. Weights are `[inputs, outputs]`."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import paddle
from paddle import Tensor

from paddle_sft.formats.integer_weight import IntegerWeight
from paddle_sft.formats.quantized_config import Scheme
from paddle_sft.kernels.rounding import group_dots, round_groups, scale_groups

_SHARES_OF_RANGE = np.linspace(1, 0.55, 10, dtype=np.float32).tolist()
# The smallest scale that float16 holds, rounded up.
_SMALLEST_SCALE = 2.0**-24


@dataclass(frozen=True)
class Grid:
    """A weight is its group's scale times a whole number, its *level*. Scales and zeros are `[groups, outputs]`."""

    scheme: Scheme
    # What the scales are stored as. They are rounded to it before any level is chosen.
    dtype: str
    scales: Tensor
    zeros: Tensor

    @property
    def limits(self) -> tuple[Tensor, Tensor]:
        return self.scheme.lowest - self.zeros, self.scheme.highest - self.zeros

    @property
    def table(self) -> Tensor | None:
        """The levels, if they are not whole numbers in a row."""
        return None

    def grouped(self, weight: Tensor) -> Tensor:
        """As `[groups, inputs of a group, outputs]`."""
        return weight.reshape([len(self.scales), -1, weight.shape[1]])

    def centred(self, weight: Tensor) -> Tensor:
        """What `values` should come near."""
        return weight

    def nearest_levels(self, weight: Tensor) -> Tensor:
        return self._rounded(weight, as_gaps=False)

    def gaps(self, weight: Tensor) -> Tensor:
        """What rounding to the nearest level adds to each weight."""
        return self._rounded(weight, as_gaps=True)

    def values(self, levels: Tensor) -> Tensor:
        return scale_groups(self.grouped(levels), self.scales).reshape(levels.shape)

    def moved_scales(self, groups: slice, wanted: Tensor) -> Tensor:
        """The scales nearest to `wanted` that these groups can have. None shrinks to less than half."""
        signs = self.scales[groups].sign()
        return signs * self._storable_sizes(groups, (wanted * signs).maximum(self.scales[groups].abs() / 2))

    def integers(self, levels: Tensor, input_scale: float | None = None) -> IntegerWeight:
        codes, zeros = levels, None
        if not self.scheme.symmetric:
            codes, zeros = self.grouped(levels) + self.zeros.unsqueeze(1), self.zeros.astype("int8").numpy()
        codes = codes.reshape(levels.shape).astype("int8").numpy()
        return IntegerWeight(self.scheme, codes, self.scales.numpy(), zeros, input_scale)

    def _storable_sizes(self, groups: slice, sizes: Tensor) -> Tensor:
        return storable(sizes, self.dtype)

    def _rounded(self, weight: Tensor, as_gaps: bool) -> Tensor:
        grouped = self.grouped(self.centred(weight))
        return round_groups(grouped, self.scales, *self.limits, as_gaps, self.table).reshape(weight.shape)


G = TypeVar("G", bound=Grid)


def storable(scales: Tensor, dtype: str) -> Tensor:
    """Rounded to what a file of `dtype` can hold, and never 0."""
    sizes = scales.abs().clip(min=_SMALLEST_SCALE).astype(dtype).astype("float32")
    return paddle.where(scales < 0, -sizes, sizes)


def full_range(weight: Tensor, scheme: Scheme, dtype: str) -> Grid:
    """The grid that just covers each group's weights."""
    return _spanning(*ends(weight, scheme), scheme, dtype)


def best_range(weight: Tensor, hessian: Tensor, scheme: Scheme, dtype: str) -> Grid:
    """Narrows each group's range to where its share of the output has the least squared error.

    `hessian` may be only the diagonal, which is quicker and takes the inputs as independent.
    """
    low, high = ends(weight, scheme)
    grids = [_spanning(low * share, high * share, scheme, dtype) for share in _SHARES_OF_RANGE]
    if scheme.symmetric and scheme.bits == 4:
        # A negative scale puts the level that has no opposite, -8, on the other side.
        grids += [replace(grid, scales=-grid.scales) for grid in grids]
    return best_of(grids, weight, hessian)


def best_of(grids: Iterable[G], weight: Tensor, hessian: Tensor) -> G:
    """Each group takes the first of the grids with its least error."""
    best, least, blocks, is_diagonal = None, None, None, hessian.ndim == 1
    for grid in grids:
        gap = grid.grouped(grid.gaps(weight))
        if blocks is None:
            blocks = hessian.reshape([len(gap), 1, -1]) if is_diagonal else diagonal_blocks(hessian, len(gap))
        error = paddle.bmm(blocks, gap.square()).squeeze(1) if is_diagonal else group_dots(gap, paddle.bmm(blocks, gap))
        if best is None or least is None:
            best, least = grid, error
            continue
        wins, tensors = error < least, {name: own for name, own in vars(grid).items() if isinstance(own, Tensor)}
        best = replace(best, **{name: paddle.where(wins, own, getattr(best, name)) for name, own in tensors.items()})
        least = least.minimum(error)
    assert best
    return best


def diagonal_blocks(hessian: Tensor, groups: int) -> Tensor:
    """`[groups, size, size]`: the Hessian of each group's own inputs."""
    size = len(hessian) // groups
    if groups == 1:
        return hessian.unsqueeze(0)
    rows = paddle.arange(len(hessian))
    return hessian.reshape([-1, size]).index_select(rows * groups + rows // size).reshape([groups, size, size])


def ends(weight: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    groups = weight.reshape([scheme.groups(len(weight)), -1, weight.shape[1]])
    return groups.min(1), groups.max(1)


def _spanning(low: Tensor, high: Tensor, scheme: Scheme, dtype: str) -> Grid:
    # Paddle would multiply by the reciprocal of a plain number, which rounds twice.
    if scheme.symmetric:
        # 4 bits give the levels -8 to 7. Dividing by 7.5 lets the lowest one be used too.
        steps = paddle.full_like(low, 7.5 if scheme.bits == 4 else scheme.highest)
        return Grid(scheme, dtype, storable(high.maximum(-low) / steps, dtype), paddle.zeros_like(low))
    low, high = low.clip(max=0), high.clip(min=0)
    scales = storable((high - low) / paddle.full_like(low, scheme.highest - scheme.lowest), dtype)
    return Grid(scheme, dtype, scales, (scheme.lowest - low / scales).round().clip(scheme.lowest, scheme.highest))
