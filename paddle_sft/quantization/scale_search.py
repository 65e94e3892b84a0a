"""SmoothQuant (Xiao et al. 2022) and AWQ (Lin et al. 2023): scales that move size from inputs to weights."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import paddle

from paddle_sft.formats.quantized_config import Scheme
from paddle_sft.kernels.rounding import scaled_peaks
from paddle_sft.quantization.block_grid import covering_grid
from paddle_sft.quantization.calibration import Calibration
from paddle_sft.quantization.gptq import output_errors
from paddle_sft.quantization.recipe import PiecewiseSearch, Recipe
from paddle_sft.quantization.sites import Site

# Keeps both sides of a scale within the range of float16.
_SCALE_LIMITS = (1e-3, 1e3)


@dataclass(frozen=True)
class ScaleSearch:
    """A scale has an entry for each channel of the site's source. `weight` holds all readers side by side.

    Scales are proposed on the host. Whatever is as large as the weight or the inputs stays on the device.
    """

    site: Site
    # `[inputs, outputs]`.
    weight: paddle.Tensor
    scheme: Scheme
    calibration: Calibration

    @property
    def channels(self) -> np.ndarray:
        """Each input's entry in a scale."""
        shared = self.site.source.channels if self.site.source else None
        return np.arange(len(self.weight)) if shared is None else shared

    def scale(self, recipe: Recipe) -> np.ndarray:
        """With both methods on, SmoothQuant's scale is one more candidate in AWQ's search."""
        candidates = [self._smoothing(recipe.smooth, recipe.piecewise)] if recipe.smooth else []
        return self._awq(recipe.awq, candidates) if recipe.awq else candidates[0]

    def _smoothing(self, steps: int, search: PiecewiseSearch | None) -> np.ndarray:
        inputs = (x.astype("float32").abs().max(0) for x in self.calibration.within(steps, self.site.inputs) if len(x))
        weight_peaks = self._by_channel(self.weight.abs().max(1)).numpy()
        peaks = self.calibration.largest(map(self._by_channel, inputs), weight_peaks.shape)
        is_live = (peaks > 0) & (weight_peaks > 0)
        peaks, weight_peaks = np.where(is_live, peaks, 1), np.where(is_live, weight_peaks, 1)

        def by_exponent(exponent: float) -> np.ndarray:
            return np.clip(peaks**exponent / weight_peaks ** (1 - exponent), *_SCALE_LIMITS).astype(np.float32)

        if search is None:
            return by_exponent(0.5)
        noise, start = _Noise(self, steps), by_exponent(float(np.clip(0.5, *search.exponents)))
        found = [
            _piecewise(noise, _clusters(peaks, count), start, by_exponent, search) for count in search.piece_counts
        ]
        return min(found, key=lambda pair: pair[0])[1]

    def _awq(self, steps: int, candidates: list[np.ndarray]) -> np.ndarray:
        calibration, width = self.calibration, len(self.weight)
        hessian = calibration.hessian(steps, self.site.inputs, width)
        inputs = (x.astype("float32").abs().sum(0) for x in calibration.within(steps, self.site.inputs) if len(x))
        sizes = np.bincount(self.channels, calibration.total(inputs, [width]).numpy())
        sizes = np.maximum(sizes / (sizes.max() or 1), 1e-4)
        for exponent in np.arange(20) / 20:
            scale = sizes**exponent
            candidates.append((scale / np.sqrt(scale.max() * scale.min())).astype(np.float32))
        noise = _Noise(self, steps) if self.scheme.activations else None

        def weight_error(scale: np.ndarray) -> float:
            per_input = paddle.to_tensor(scale[self.channels, None])
            scaled = self.weight * per_input
            gap = covering_grid(scaled, self.scheme, "float32").gaps(scaled) / per_input
            return float(output_errors(gap, hessian).sum())

        errors = np.array(calibration.shared(weight_error, candidates))
        if noise:
            errors += [noise.of_activations(scale) for scale in candidates]
        return candidates[errors.argmin()]

    def _by_channel(self, values: paddle.Tensor) -> paddle.Tensor:
        """The largest value among each channel's inputs, along the first axis."""
        if not self.site.source or self.site.source.channels is None:
            return values
        ordered = values.index_select(paddle.to_tensor(np.argsort(self.channels, kind="stable")))
        return ordered.reshape([int(self.channels.max()) + 1, -1, *values.shape[1:]]).max(1)


class _Noise:
    """The summed squared output error that a scale leads to, taking each rounding as even noise of one level's width.

    Unlike a trial run, this is cheap enough to weigh hundreds of scales on every batch.
    """

    def __init__(self, search: ScaleSearch, steps: int) -> None:
        self._search, calibration, width = search, search.calibration, len(search.weight)
        inputs = [x.astype("float32") for x in calibration.within(steps, search.site.inputs) if len(x)]
        self._energies = calibration.total((x.square().sum(0) for x in inputs), [width]).numpy()
        self._weight_energies = search.weight.square().sum(1).numpy()
        if not search.scheme.activations:
            return
        # A rank may have no token.
        inputs = inputs or [paddle.zeros([1, width], "float32")]
        if search.scheme.activations == "static":
            sizes, tokens = [x.abs().max(0, keepdim=True) for x in inputs], [len(x) for x in inputs]
        else:
            sizes, tokens = [x.abs() for x in inputs], [1]
        # `[channels, columns]`, and the tokens that a column stands for: one, or with a static scale a whole pass.
        self._sizes = search._by_channel(paddle.concat(sizes).t().contiguous())
        self._tokens = paddle.to_tensor(tokens, "float32")
        self.focus(np.ones(len(self._sizes), bool), np.ones(len(self._sizes), np.float32))

    def focus(self, varying: np.ndarray, scale: np.ndarray) -> None:
        """From here on, scales differ from `scale` only in these channels."""
        if self._search.scheme.activations:
            self._varying = varying
            self._varying_sizes = self._sizes.index_select(paddle.to_tensor(np.flatnonzero(varying)))
            self._other_peaks = _peaks(self._sizes, ~varying / scale)

    def of_activations(self, scale: np.ndarray) -> float:
        if not self._search.scheme.activations:
            return 0.0
        peaks = _peaks(self._varying_sizes, 1 / scale[self._varying]).maximum(self._other_peaks)
        gain = float(self._weight_energies @ np.square(scale[self._search.channels]))
        return self._search.calibration.sum_of(peaks.square() * self._tokens) / 127**2 / 12 * gain

    def of_both(self, scale: np.ndarray) -> float:
        scheme, per_input = self._search.scheme, scale[self._search.channels]
        groups = scheme.groups(len(per_input))
        squares = _peaks(self._search.weight, per_input, groups).square().sum(1).numpy()
        energies = (self._energies / np.square(per_input)).reshape(groups, -1).sum(1)
        return float(energies @ squares) / scheme.highest**2 / 12 + self.of_activations(scale)


def _peaks(values: paddle.Tensor, factors: np.ndarray, groups: int = 1) -> paddle.Tensor:
    """`[groups, columns]`: the largest size in each group of rows, once each row is multiplied by its factor."""
    grouped = values.reshape([groups, -1, values.shape[1]])
    return scaled_peaks(grouped, paddle.to_tensor(factors.astype(np.float32).reshape(groups, -1)))


def _piecewise(
    noise: _Noise,
    pieces: list[np.ndarray],
    scale: np.ndarray,
    by_exponent: Callable[[float], np.ndarray],
    search: PiecewiseSearch,
) -> tuple[float, np.ndarray]:
    """Each piece in turn gets the exponent or the constant with the least error, if that beats what it has."""
    (low, high), least = search.exponents, np.inf

    def attempt(values: np.ndarray | float) -> float:
        nonlocal least, scale
        candidate = np.where(piece, values, scale).astype(np.float32)
        if (error := noise.of_both(candidate)) < least:
            least, scale = error, candidate
        return error

    for piece in pieces:
        noise.focus(piece, scale)
        attempt(scale)
        errors = {exponent: attempt(by_exponent(exponent)) for exponent in np.linspace(low, high, 7).tolist()}
        for distance in (0.05, 0.02, 0.01):
            best = min(errors, key=errors.__getitem__)
            errors |= {e: attempt(by_exponent(e)) for e in (best - distance, best + distance) if low <= e <= high}
        for constant in np.arange(search.constants[0], search.constants[1] + 1e-6, 0.5).tolist():
            attempt(constant)
    return least, scale


def _clusters(values: np.ndarray, count: int) -> list[np.ndarray]:
    """k-means in one dimension, from fixed starts. A mask for each cluster that has members, the smallest first."""
    centres = np.linspace(values.min(), values.max(), count)
    for _ in range(20):
        nearest = np.abs(values[:, None] - centres).argmin(1)
        members = [nearest == index for index in np.unique(nearest)]
        centres = np.array([values[mask].mean() for mask in members])
    return members
