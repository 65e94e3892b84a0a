"""GPTQ (Frantar et al. 2022), and the two steps that `gptq_refine` adds: `corrected` before it, `refined` after.

Weights and levels are `[inputs, outputs]`.
The Hessian is `XᵀX` of a layer's inputs X, `[inputs, inputs]`, times any factor.
"""

from dataclasses import replace
from typing import NamedTuple

import paddle
from paddle import Tensor

from paddle_sft.kernels.rounding import group_dots, round_in_turn, scale_groups
from paddle_sft.quantization.grid import Grid, diagonal_blocks

_DAMPING = 0.01
_MORE_DAMPINGS = 8
_REFINEMENTS = 2
# Of 0.3, 1 and 3, this left SmolLM2-135M the least KL on other text.
_SHRINKAGE = 3

# As shares of the Hessian's mean diagonal.
RIDGES = (0.05, 0.4, 3.0)


def output_errors(gap: Tensor, hessian: Tensor) -> Tensor:
    """`[outputs]`: each output's squared change, summed over the tokens, if the weight changes by `gap`."""
    return _column_dots(gap, hessian @ gap).clip(min=0)


def damped(hessian: Tensor, share: float = _DAMPING) -> Tensor:
    """Adds a little to the diagonal, so that the matrix can be factored and unseen directions keep their weights."""
    return _with_ridge(hessian, share * (float(hessian.diagonal().mean()) or 1))


def shrunk(hessian: Tensor, tokens: int) -> Tensor:
    """Adds weight to the diagonal: the more, the fewer tokens there were for each input.

    Few tokens show correlations that other text lacks, and GPTQ would count on them to cancel its errors.
    """
    return hessian + paddle.diag(hessian.diagonal() * (_SHRINKAGE * len(hessian) / max(tokens, 1)))


def is_singular(hessian: Tensor) -> bool:
    """Whether it is singular even without the input channels that are always 0."""
    diagonal = hessian.diagonal()
    factor = _cholesky(hessian + paddle.diag((diagonal == 0).astype("float32")))
    return factor is None or bool((factor.diagonal().square() < 1e-6 * diagonal).any())


def gptq_levels(weight: Tensor, hessian: Tensor, grid: Grid) -> Tensor:
    """The level of each weight. Inputs are rounded one by one, and the later ones make up for each error.

    The most active inputs go first. Groups keep their places, so the files need no permutation.
    """
    order = paddle.argsort(-hessian.diagonal(), stable=True)
    # With H = M Mᵀ and M upper triangular, the error is a sum of squares that each input in turn can make least.
    # That is GPTQ's update, without inverting H.
    backwards = order.flip(0)
    factor = _damped_cholesky(hessian.index_select(backwards).gather(backwards, axis=1)).flip([0, 1])
    levels = _sweep(grid.centred(weight).index_select(order), paddle.zeros_like(weight), factor, order, grid)
    return levels.index_select(paddle.argsort(order))


def refined(weight: Tensor, hessian: Tensor, grid: Grid, levels: Tensor) -> tuple[Grid, Tensor]:
    """Refits the scales and chooses the levels again, in turn. Neither can raise the error."""
    weight = grid.centred(weight)
    for _ in range(_REFINEMENTS):
        grid = _refitted(weight, hessian, grid, levels)
        values = grid.values(levels)
        levels = _sweep(values, hessian @ (weight - values), hessian, paddle.arange(len(weight)), grid)
    return _refitted(weight, hessian, grid, levels), levels


def _column_dots(left: Tensor, right: Tensor) -> Tensor:
    return group_dots(left.unsqueeze(0), right.unsqueeze(0)).squeeze(0)


def _with_ridge(hessian: Tensor, ridge: float) -> Tensor:
    return hessian + paddle.diag(paddle.full([len(hessian)], ridge, "float32"))


def _cholesky(matrix: Tensor) -> Tensor | None:
    """The lower factor, or None if the matrix is not positive definite."""
    try:
        factor = paddle.linalg.cholesky(matrix)
    except (ValueError, RuntimeError):  # Which of them depends on the device.
        return None
    return factor if bool((factor.diagonal() > 0).all()) else None


def _damped_cholesky(hessian: Tensor) -> Tensor:
    """In float32, a wide layer may need more than the usual damping."""
    for _ in range(_MORE_DAMPINGS):
        if (factor := _cholesky(hessian)) is not None:
            return factor
        hessian = damped(hessian, 10 * _DAMPING)
    return paddle.linalg.cholesky(hessian)


def _sweep(values: Tensor, pull: Tensor, coupling: Tensor, inputs: Tensor, grid: Grid) -> Tensor:
    """`inputs` says which input each row is."""
    groups = inputs // (len(inputs) // len(grid.scales))
    return round_in_turn(values, pull, coupling, groups, grid.scales, *grid.limits, grid.table)


def _refitted(weight: Tensor, hessian: Tensor, grid: Grid, levels: Tensor) -> Grid:
    """With the levels fixed, finds the scales with the least output error, by least squares, one group at a time."""
    grouped, gap, scales = grid.grouped(levels), weight - grid.values(levels), []
    groups, size, _ = grouped.shape
    curvatures = group_dots(grouped, paddle.bmm(diagonal_blocks(hessian, groups), grouped))
    curvatures = paddle.where(curvatures > 0, curvatures, paddle.full_like(curvatures, float("inf")))
    for group in range(groups):
        own, inputs = slice(group, group + 1), slice(group * size, (group + 1) * size)
        own_levels, scale = grouped[own], grid.scales[own]
        slope = group_dots(own_levels, (hessian[inputs] @ gap).unsqueeze(0))
        scales.append(grid.moved_scales(own, scale + slope / curvatures[own]))
        if group + 1 < groups:
            gap[inputs] = weight[inputs] - scale_groups(own_levels, scales[-1]).squeeze(0)
    return replace(grid, scales=paddle.concat(scales))


class Half(NamedTuple):
    """The sums of a regression over half of the calibration rows, with inputs X and wanted outputs Y."""

    hessian: Tensor
    # Xᵀ(Y - XW), `[inputs, outputs]`.
    shortfall: Tensor


class Trial(NamedTuple):
    """How much a ridge lowers the error of the rows that it was not fitted on, when `strength` of it is applied."""

    gain: float
    ridge: float
    strength: float


def try_ridge(fitting: Half, checking: Half, share: float) -> Trial:
    ridge = share * float(fitting.hessian.diagonal().mean())
    change = _solve(fitting, ridge)
    slope = float(_column_dots(change, checking.shortfall).sum())
    curvature = float(output_errors(change, checking.hessian).sum())
    strength = min(1.0, slope / curvature) if slope > 0 and curvature > 0 else 0.0
    return Trial(strength * (2 * slope - strength * curvature), ridge, strength)


def corrected(weight: Tensor, halves: list[Half], trials: list[Trial]) -> Tensor:
    """The weight that is to be rounded.

    Earlier layers are already quantized, so this layer's inputs are slightly wrong. A ridge regression adjusts its
    weights to give the float model's outputs from those inputs. Plain least squares would also fit the noise of the
    calibration rows. So each ridge is fitted on one half, and the other half picks the best and how much to apply.
    """
    best = max((trial for trial in trials if trial.gain > 0), key=lambda trial: trial.gain, default=None)
    if best is None:
        return weight
    both = Half(*(first + second for first, second in zip(*halves, strict=True)))
    return weight + best.strength * _solve(both, best.ridge)


def _solve(rows: Half, ridge: float) -> Tensor:
    factor = _cholesky(_with_ridge(rows.hessian, ridge))
    if factor is None:  # These rows never reached the layer.
        return paddle.zeros_like(rows.shortfall)
    # On a CPU, `cholesky_solve` takes over a hundred times as long as these two.
    halfway = paddle.linalg.triangular_solve(factor, rows.shortfall, upper=False)
    return paddle.linalg.triangular_solve(factor, halfway, upper=False, transpose=True)
