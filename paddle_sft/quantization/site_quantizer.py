"""Turning the linear layers that share one input into integers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import numpy as np
import paddle
from paddle import nn

from paddle_sft.errors import InputError
from paddle_sft.formats.gguf_blocks import BlockType
from paddle_sft.formats.integer_weight import IntegerWeight
from paddle_sft.formats.quantized_config import Scheme
from paddle_sft.models.packed_linear import layer_in, replace_with_packed, rounded_activations
from paddle_sft.quantization.block_grid import covering_grid, searched_grid
from paddle_sft.quantization.calibration import Calibration, sum_of_outer_products
from paddle_sft.quantization.folding import side_by_side
from paddle_sft.quantization.gptq import (
    RIDGES,
    Half,
    corrected,
    damped,
    gptq_levels,
    is_singular,
    output_errors,
    refined,
    shrunk,
    try_ridge,
)
from paddle_sft.quantization.grid import Grid, storable
from paddle_sft.quantization.recipe import Recipe
from paddle_sft.quantization.replay import Tensors
from paddle_sft.quantization.sites import Site


@dataclass(frozen=True)
class LayerResult:
    # The root mean square of the change in the layer's output, over that of the output, on the calibration rows.
    error: float
    # The same for plain rounding.
    rounding_error: float
    input_range: float
    dead_channels: int
    is_singular: bool


@dataclass(frozen=True)
class SiteQuantizer:
    block: nn.Layer
    recipe: Recipe
    calibration: Calibration
    dtype: str

    def quantize(
        self, site: Site, schemes: dict[str, Scheme], aim: Tensors | None
    ) -> Iterator[tuple[str, LayerResult]]:
        """`aim` is the float model's entry in `Aims`, if the layers are to be corrected towards it."""
        names, activations = list(schemes), next(iter(schemes.values())).activations
        recipe, weight = self.recipe, side_by_side(self.block, names)
        input_range = self._input_range(site)
        if not (np.isfinite(input_range) and paddle.isfinite(weight).all()):
            raise InputError(
                f"model_name_or_path: a weight or an input of {names[0]} in block {self.block.index} is not "
                "a number; remove fp16 if it is set, or else the weights are broken"
            )
        is_static = activations == "static"
        input_scale = float(storable(paddle.to_tensor(input_range / 127, "float32"), self.dtype)) if is_static else None
        calibration, halves, hessians, steps = self.calibration, [], {}, recipe.gptq or recipe.observe
        if aim is not None:
            seen = (lambda x: rounded_activations(x, input_scale)) if activations else (lambda x: x)
            halves = [self._half(half, site, weight, aim, seen) for half in (0, 1)]
            hessians[steps] = halves[0].hessian + halves[1].hessian
        for count in sorted({steps, recipe.clip} - {0, *hessians}):
            hessians[count] = calibration.hessian(count, site.inputs, len(weight))
        # All ranks now have the same sums, so each solve is left to one of them.
        ranks, rounded = calibration.ranks, None
        trials = calibration.shared(partial(try_ridge, halves[0], halves[1]), RIDGES) if halves else []
        tokens = calibration.tokens(steps, site.inputs)
        if ranks.is_first:
            weight = corrected(weight, halves, trials)
            halves.clear()
            rounded = list(self._rounded(weight, schemes, hessians, tokens, input_scale))
        singular = any(ranks.gather(ranks.is_last and bool(recipe.gptq) and is_singular(hessians[steps])))
        dead_channels = int((hessians[steps].diagonal() == 0).sum())
        for name, (integers, error, rounding_error) in zip(names, ranks.from_first(rounded or []), strict=True):
            replace_with_packed(self.block, name, integers.scheme).set_integers(integers)
            yield name, LayerResult(error, rounding_error, input_range, dead_channels, singular)

    def _rounded(
        self,
        weights: paddle.Tensor,
        schemes: dict[str, Scheme],
        hessians: dict[int, paddle.Tensor],
        tokens: int,
        input_scale: float | None,
    ) -> Iterator[tuple[IntegerWeight, float, float]]:
        """Each layer's integers, its error, and its error by plain rounding. Those of one scheme go together."""
        done, observed = 0, hessians[self.recipe.gptq or self.recipe.observe]
        for scheme, names in groupby(schemes, schemes.__getitem__):
            edges = np.cumsum([0, *(layer_in(self.block, name).weight.shape[1] for name in names)]).tolist()
            weight, done = weights[:, done : done + edges[-1]].contiguous(), done + edges[-1]
            grid, levels = self._levels(weight, scheme, hessians, tokens)
            gaps = grid.values(levels) - grid.centred(weight), covering_grid(weight, scheme, self.dtype).gaps(weight)
            sizes, *errors = (output_errors(gap, observed).numpy() for gap in (weight, *gaps))
            integers = grid.integers(levels, input_scale)
            for own in map(slice, edges, edges[1:]):
                error, plain = (float(np.sqrt(e[own].sum() / (sizes[own].sum() or 1))) for e in errors)
                yield integers.columns(own), error, plain

    def _levels(
        self, weight: paddle.Tensor, scheme: Scheme, hessians: dict[int, paddle.Tensor], tokens: int
    ) -> tuple[Grid, paddle.Tensor]:
        """`hessians` has one for each number of batches that a method sees. GPTQ's is a sum over `tokens`."""
        recipe = self.recipe
        hessian = shrunk(damped(hessians[recipe.gptq]), tokens) if recipe.gptq else None
        if recipe.clip:
            grid = searched_grid(weight, damped(hessians[recipe.clip]), scheme, self.dtype)
        elif hessian is not None and (scheme.bits == 4 or isinstance(scheme, BlockType)):
            grid = searched_grid(weight, hessian.diagonal().contiguous(), scheme, self.dtype)
        else:
            grid = covering_grid(weight, scheme, self.dtype)
        if hessian is None:
            return grid, grid.nearest_levels(weight)
        levels = gptq_levels(weight, hessian, grid)
        return refined(weight, hessian, grid, levels) if recipe.refines else (grid, levels)

    def _input_range(self, site: Site) -> float:
        """The mean or the largest of the rows' peaks, among the rows that reach the site."""
        calibration, parts = self.calibration, [paddle.full([1], -1, "float32")]
        passes = zip(calibration.passes, site.inputs, site.tokens or [None] * len(site.inputs), strict=True)
        for one, inputs, tokens in calibration.within(self.recipe.observe, passes):
            if len(inputs):
                parts.append(_row_peaks(inputs, one.batch.lengths, tokens))
        peaks = paddle.concat(parts)
        # Not every device's maximum keeps a NaN, but a sum does.
        total = calibration.sum_of(peaks * (peaks >= 0).astype("float32"))
        if self.recipe.act_quant_method == "avg" or not np.isfinite(total):
            return float(np.float32(total / (calibration.sum_of(peaks >= 0) or 1)))
        return float(calibration.largest([peaks.max(keepdim=True)], [1])[0])

    def _half(
        self, half: int, site: Site, weight: paddle.Tensor, aim: Tensors, seen: Callable[..., paddle.Tensor]
    ) -> Half:
        calibration, (width, outputs) = self.calibration, weight.shape
        passes = zip(site.inputs, site.residual or [None] * len(aim), aim, strict=True)
        pairs = [self._pair(site, seen(x), *rest) for x, *rest in calibration.within(self.recipe.gptq, passes, half)]
        hessian = calibration.total((sum_of_outer_products(x, x) for x, _ in pairs), [width, width])
        cross = calibration.total(
            (sum_of_outer_products(*pair) for pair in pairs), [width, outputs if site.ends_branch else width]
        )
        return Half(hessian, cross - hessian @ weight if site.ends_branch else (cross - hessian) @ weight)

    def _pair(
        self, site: Site, inputs: paddle.Tensor, residual: paddle.Tensor | None, aim: paddle.Tensor
    ) -> tuple[paddle.Tensor, paddle.Tensor]:
        """The inputs, with the float model's inputs or else with the outputs that would reach its aim."""
        if not site.ends_branch:
            return inputs, layer_in(self.block, site.source.name)(aim) if site.source else aim
        wide, bias = aim.astype("float32"), layer_in(self.block, site.readers[0]).bias
        wanted = wide if residual is None else (wide - residual.astype("float32")) / site.residual_scale
        wanted = wanted if bias is None else wanted - bias.astype("float32")
        # A norm comes next, so a token's error counts in proportion to its size. A few tokens are huge.
        share = paddle.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-12)
        return inputs.astype("float32") * share, wanted * share


def _row_peaks(inputs: paddle.Tensor, lengths: Sequence[int], tokens: paddle.Tensor | None) -> paddle.Tensor:
    """The largest input of each row of a pass, or -1 if none of the row's tokens is among `tokens`."""
    rows = paddle.to_tensor(np.repeat(np.arange(len(lengths)), lengths))
    is_own = paddle.arange(len(lengths)).unsqueeze(1) == (rows if tokens is None else rows.index_select(tokens))
    sizes = inputs.astype("float32").abs()
    peaks = sizes.max(1).expand(is_own.shape)
    return paddle.where(is_own, peaks, paddle.full_like(peaks, -1)).max(1) + 0 * sizes.sum()
