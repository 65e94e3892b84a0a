"""Choosing the scales of GGUF's types, so that the quantizer's integers go into the file as they are."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import paddle
from paddle import Tensor

from paddle_sft.formats.gguf_blocks import BlockType, BlockWeight
from paddle_sft.formats.quantized_config import Scheme
from paddle_sft.kernels.rounding import scale_groups
from paddle_sft.quantization.grid import Grid, best_of, best_range, ends, full_range, storable

# Of a group's range. Beyond 1, the levels may happen to lie nearer to the weights.
_SHARES = np.linspace(1.05, 0.77, 8).tolist()
_SHARES_OF_ENDS = (1.0, 1.0), (1.0, 0.92), (0.92, 1.0), (0.92, 0.92), (1.05, 1.05)
_VALUES_AT_ONCE = 2**20


@dataclass(frozen=True)
class BlockGrid(Grid):
    """A weight is its scale times its level, less its offset. The new fields are laid out as the scales are."""

    scheme: BlockType
    offsets: Tensor | None = None
    # What the scales and the offsets are whole multiples of, in the types with blocks of several groups.
    units: Tensor | None = None
    offset_units: Tensor | None = None

    @property
    def table(self) -> Tensor | None:
        return paddle.to_tensor(self.scheme.table, "float32") if self.scheme.table else None

    def centred(self, weight: Tensor) -> Tensor:
        if self.offsets is None:
            return weight
        return scale_groups(self.grouped(paddle.ones_like(weight)), self.offsets).reshape(weight.shape).add_(weight)

    def _storable_sizes(self, groups: slice, sizes: Tensor) -> Tensor:
        if self.units is None:
            return storable(sizes, self.dtype)
        return self.units[groups] * (sizes / self.units[groups]).round().clip(1, self.scheme.most_steps)

    def integers(self, levels: Tensor, input_scale: float | None = None) -> BlockWeight:
        def steps(values: Tensor | None, units: Tensor | None) -> np.ndarray | None:
            return None if values is None or units is None else (values / units).round().astype("int8").numpy()

        return BlockWeight(
            **vars(super().integers(levels)),
            steps=steps(self.scales, self.units),
            offsets=None if self.offsets is None else self.offsets.numpy(),
            offset_steps=steps(self.offsets, self.offset_units),
        )


def covering_grid(weight: Tensor, scheme: Scheme, dtype: str) -> Grid:
    """`full_range`, for any scheme."""
    if not isinstance(scheme, BlockType):
        return full_range(weight, scheme, dtype)
    return _in_units(_spanning(*ends(weight, scheme), scheme))


def searched_grid(weight: Tensor, hessian: Tensor, scheme: Scheme, dtype: str) -> Grid:
    """`best_range`, for any scheme."""
    if not isinstance(scheme, BlockType):
        return best_range(weight, hessian, scheme, dtype)
    # Outputs have no bearing on each other, and a few of them fit the cache.
    width = max(32, _VALUES_AT_ONCE // len(weight)) if weight.place.is_cpu_place() else weight.shape[1]
    starts = range(0, weight.shape[1], width)
    parts = [_searched(weight[:, start : start + width].contiguous(), hessian, scheme) for start in starts]
    names = [name for name, value in vars(parts[0]).items() if isinstance(value, Tensor)]
    joined = {name: paddle.concat([getattr(part, name) for part in parts], axis=1) for name in names}
    return _in_units(replace(parts[0], **joined))


def rounded_rows(rows: np.ndarray, kind: BlockType) -> np.ndarray:
    """The bytes of floats `[outputs, inputs]`, rounded with no calibration."""

    def encoded(part: np.ndarray) -> np.ndarray:
        weight = paddle.to_tensor(np.ascontiguousarray(part.T, np.float32))
        grid = searched_grid(weight, paddle.ones([len(weight)], "float32"), kind, "float16")
        assert isinstance(grid, BlockGrid)
        return grid.integers(grid.nearest_levels(weight)).encoded()

    count = max(32, _VALUES_AT_ONCE // rows.shape[1])
    return np.concatenate([encoded(rows[start : start + count]) for start in range(0, len(rows), count)])


def _searched(weight: Tensor, hessian: Tensor, kind: BlockType) -> BlockGrid:
    low, high = ends(weight, kind)
    importance = hessian if hessian.ndim == 1 else hessian.diagonal().contiguous()
    if kind.symmetric:
        # With many levels, cutting a weight off costs more than the finer steps gain.
        shares = _SHARES if kind.table or kind.highest < 8 else np.linspace(1.06, 0.97, 4).tolist()
        grids = [_spanning(low * share, high * share, kind, side) for share in shares for side in (False, True)]
    else:
        grids = [_fitted(weight, importance, _spanning(low * a, high * b, kind)) for a, b in _SHARES_OF_ENDS]
        # Equal weights have no fit.
        grids.append(_spanning(low, high, kind))
    best = best_of(grids, weight, hessian)
    return best_of([best, _fitted(weight, importance, best)], weight, hessian)


def _spanning(low: Tensor, high: Tensor, kind: BlockType, is_mirrored: bool = False) -> BlockGrid:
    """The largest weight gets the lowest level, which lies furthest from 0; or if mirrored, the highest."""
    if not kind.symmetric:
        offsets = (-low).clip(min=0)
        scales = storable((high + offsets).clip(min=0) / (kind.highest - kind.lowest), "float32")
        return BlockGrid(kind, "float16", scales, paddle.full_like(low, kind.lowest), offsets)
    scales = paddle.where(high > -low, high, low) / (kind.highest if is_mirrored else kind.lowest)
    return BlockGrid(kind, "float16", storable(scales, "float32"), paddle.zeros_like(low))


def _fitted(weight: Tensor, importance: Tensor, grid: BlockGrid) -> BlockGrid:
    """The scales and offsets with the least error at the present levels."""
    values, levels = grid.grouped(weight), grid.grouped(grid.nearest_levels(weight))
    shares = importance.reshape([len(values), 1, -1])
    mean = partial(_weighted_sum, shares / shares.sum(-1, keepdim=True).clip(min=1e-30))
    along, squares = mean(levels * values), mean(levels * levels)
    if grid.offsets is None:
        return replace(grid, scales=storable(along / squares.clip(min=1e-30), "float32"))
    level, value = mean(levels), mean(values)
    scales = storable(((along - level * value) / (squares - level * level).clip(min=1e-3)).clip(min=0), "float32")
    return replace(grid, scales=scales, offsets=(scales * level - value).clip(min=0))


def _weighted_sum(shares: Tensor, grouped: Tensor) -> Tensor:
    return paddle.bmm(shares, grouped).squeeze(1)


def _in_units(grid: BlockGrid) -> BlockGrid:
    """Rounds the scales and the offsets to what the file holds."""
    kind, (groups, outputs) = grid.scheme, grid.scales.shape

    def units_of(values: Tensor) -> Tensor:
        blocks = values.abs().reshape([-1, kind.block // (kind.group_size or 1), outputs])
        units = storable(blocks.max(1, keepdim=True) / kind.most_steps, grid.dtype)
        return units.expand(blocks.shape).reshape([groups, outputs]).contiguous()

    if kind.most_steps > 1:
        grid = replace(grid, units=units_of(grid.scales))
    if grid.offsets is not None:
        units = units_of(grid.offsets)
        grid = replace(
            grid, offsets=(grid.offsets / units).round().clip(max=kind.most_steps) * units, offset_units=units
        )
    return replace(grid, scales=grid.moved_scales(slice(None), grid.scales))
