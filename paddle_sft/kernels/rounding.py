"""The quantizer's loops, in float32. On a CPU, Paddle broadcasts ten times slower than a plain loop.

Values are `[groups, size, width]`. Scales, and the `low` and `high` ends of the levels, are `[groups, width]`.
The levels are the whole numbers between those ends, or else the 16 rising values of a `table`.
"""

from collections.abc import Callable

import paddle
from paddle import Tensor

from paddle_sft.kernels.compiled import call
from paddle_sft.kernels.operator import Operator

_ROWS_AT_ONCE = 128


def _nearest(values: Tensor, low: Tensor, high: Tensor, table: Tensor | None) -> Tensor:
    if table is None:
        return values.round().maximum(low).minimum(high)
    places = paddle.bucketize(values.flatten(), (table[1:] + table[:-1]) / 2)
    return table.index_select(places).reshape(values.shape)


def _round_groups(
    values: Tensor, scales: Tensor, low: Tensor, high: Tensor, as_gaps: bool, table: Tensor | None = None
) -> Tensor:
    """The nearest levels, or with `as_gaps` what rounding adds to each value."""
    levels = _nearest(values / scales.unsqueeze(1), low.unsqueeze(1), high.unsqueeze(1), table)
    return levels * scales.unsqueeze(1) - values if as_gaps else levels


def _round_in_turn(
    values: Tensor,
    pull: Tensor,
    coupling: Tensor,
    groups: Tensor,
    scales: Tensor,
    low: Tensor,
    high: Tensor,
    table: Tensor | None = None,
) -> Tensor:
    """Row j of `values` `[rows, width]` is in group `groups[j]`, and gets the level nearest to

    `values[j] + (pull[j] + Σ coupling[k, j] * (values[k] - rounded[k]) over k < j) / coupling[j, j]`.
    """
    pivots, levels = coupling.diagonal().unsqueeze(1), []
    later = pull + values * pivots
    for start in range(0, len(values), _ROWS_AT_ONCE):
        stop = min(start + _ROWS_AT_ONCE, len(values))
        steps, lows, highs = (tensor.index_select(groups[start:stop]) for tensor in (scales, low, high))
        columns = values[start:stop], steps, steps * pivots[start:stop], lows, highs, coupling[start:stop, start:stop]
        near, gaps = later[: stop - start], []
        # Eight operators a row, none of which waits for the device.
        for row, parts in enumerate(zip(*(tensor.unsqueeze(1).unbind() for tensor in columns), strict=True)):
            value, step, unit, lowest, highest, shares = parts
            levels.append(_nearest(near[row : row + 1] / unit, lowest, highest, table))
            gaps.append(value - levels[-1] * step)
            near = paddle.addmm(near, shares.reshape([-1, 1]), gaps[-1])
        if stop < len(values):
            shares = coupling[start:stop, stop:]
            later = later[stop - start :] + paddle.matmul(shares, paddle.concat(gaps), transpose_x=True)
    return paddle.concat(levels)


def _for_c(*tensors: Tensor | None) -> list[Tensor | int]:
    return [0 if tensor is None else tensor.contiguous() for tensor in tensors]


def _compiled_round_groups(
    values: Tensor, scales: Tensor, low: Tensor, high: Tensor, as_gaps: bool, table: Tensor | None = None
) -> Tensor:
    given, result = _for_c(values, scales, low, high, table), paddle.empty(values.shape, "float32")
    call("round_groups", *given, result, *values.shape, int(as_gaps))
    return result


def _compiled_scale_groups(values: Tensor, scales: Tensor) -> Tensor:
    result = paddle.empty(values.shape, "float32")
    call("scale_groups", values.contiguous(), scales.contiguous(), result, *values.shape)
    return result


def _compiled_reduction(name: str) -> Callable[[Tensor, Tensor], Tensor]:
    def reduce(values: Tensor, others: Tensor) -> Tensor:
        result = paddle.zeros([len(values), values.shape[2]], "float32")
        call(name, values.contiguous(), others.contiguous(), result, *values.shape)
        return result

    return reduce


def _compiled_round_in_turn(values: Tensor, pull: Tensor, *rest: Tensor | None) -> Tensor:
    given, levels = _for_c(values, *rest, None)[:7], pull.contiguous().clone()
    call("round_in_turn", *given, levels, paddle.empty(values.shape, "float32"), *values.shape)
    return levels


def _example(tensor: Callable[..., Tensor], *shapes: tuple[int, ...]) -> list[Tensor]:
    return [tensor(*shape, trained=False) for shape in shapes]


def _example_grid(tensor: Callable[..., Tensor]) -> list[Tensor]:
    scales = tensor(2, 19, trained=False).abs() + 0.1
    return [scales, paddle.full_like(scales, -4), paddle.full_like(scales, 3)]


def _example_turns(tensor: Callable[..., Tensor]) -> list[Tensor]:
    values, pull, coupling = _example(tensor, (34, 19), (34, 19), (34, 34))
    return [values, pull, coupling + 9 * paddle.eye(34), paddle.arange(34) % 2, *_example_grid(tensor)]


def _example_table() -> Tensor:
    return paddle.arange(-8, 8, dtype="float32") ** 3 / 99


round_groups = Operator(
    "rounding",
    _round_groups,
    lambda tensor: (*_example(tensor, (2, 3, 19)), *_example_grid(tensor), False),
    lambda tensor: (*_example(tensor, (2, 3, 19)), *_example_grid(tensor), True),
    lambda tensor: (*_example(tensor, (2, 3, 19)), *_example_grid(tensor), False, _example_table()),
    cpu=_compiled_round_groups,
)
round_in_turn = Operator(
    "rounding in turn",
    _round_in_turn,
    _example_turns,
    lambda tensor: (*_example_turns(tensor), _example_table()),
    cpu=_compiled_round_in_turn,
)
scale_groups = Operator(
    "group scales",
    lambda values, scales: values * scales.unsqueeze(1),
    lambda tensor: _example(tensor, (2, 3, 19), (2, 19)),
    cpu=_compiled_scale_groups,
)
group_dots = Operator(
    "group sums",
    lambda left, right: (left * right).sum(1),
    lambda tensor: _example(tensor, (2, 3, 19), (2, 3, 19)),
    cpu=_compiled_reduction("group_dots"),
)
# The factors are `[groups, size]`.
scaled_peaks = Operator(
    "group peaks",
    lambda values, factors: (values * factors.unsqueeze(2)).abs().max(1),
    lambda tensor: _example(tensor, (2, 3, 19), (2, 3)),
    cpu=_compiled_reduction("scaled_peaks"),
)
ROUNDING_OPERATORS = (round_groups, round_in_turn, scale_groups, group_dots, scaled_peaks)
