"""Finding a block's channel scales, and folding them into its weights. The block computes what it did before."""

from collections.abc import Iterable

import numpy as np
import paddle
from paddle import nn

from paddle_sft.formats.quantized_config import Scheme
from paddle_sft.models.packed_linear import layer_in
from paddle_sft.models.wiring import Source
from paddle_sft.quantization.calibration import Calibration
from paddle_sft.quantization.recipe import Recipe
from paddle_sft.quantization.scale_search import ScaleSearch
from paddle_sft.quantization.sites import Site


def scale_block(
    block: nn.Layer, sites: Iterable[Site], recipe: Recipe, scheme: Scheme, calibration: Calibration, dtype: str
) -> None:
    """`sites` is a walk through the float block. Nothing is folded until it has ended."""
    found = []
    for site in sites:
        if site.source and (recipe.scales_all_linears or site.source.is_norm):
            weight = side_by_side(block, site.readers)
            fitting = scheme if scheme.fits(len(weight)) else Scheme(scheme.bits, None, scheme.symmetric)
            search = ScaleSearch(site, weight, fitting, calibration)
            found.append((site.source, site.readers, search.channels, search.scale(recipe)))
    for source, readers, channels, scale in found:
        scale = _divide(layer_in(block, source.name), source, scale, dtype)
        per_input = paddle.to_tensor(scale[channels, None])
        for weight in (layer_in(block, name).weight for name in readers):
            _assign(weight, weight.astype("float32") * per_input)


def side_by_side(block: nn.Layer, names: list[str]) -> paddle.Tensor:
    return paddle.concat([layer_in(block, name).weight.astype("float32") for name in names], axis=1)


def _divide(layer: nn.Layer, source: Source, scale: np.ndarray, dtype: str) -> np.ndarray:
    """Divides the source's outputs by `scale`, or by one near it, which is returned."""
    offset = layer.gain_offset if source.is_norm else 0.0
    if source.is_norm:
        scale = _storable_scale(layer.weight.astype("float32").numpy() + offset, offset, scale, dtype)
    divisors = np.ones(layer.weight.shape[-1], np.float32)
    divisors[slice(None) if source.outputs is None else source.outputs] = scale
    for parameter in layer.parameters():
        shift = offset if parameter is layer.weight else 0.0
        _assign(parameter, (parameter.astype("float32") + shift) / paddle.to_tensor(divisors) - shift)
    return scale


def _storable_scale(gain: np.ndarray, offset: float, scale: np.ndarray, dtype: str) -> np.ndarray:
    """A norm's weight will be stored in `dtype`. The scale is moved to where that loses nothing."""
    stored = (gain / scale - offset).astype(dtype).astype(np.float32) + offset
    # A gain that would vanish or overflow stays as it is.
    kept = np.where(gain == 0, scale, np.ones_like(scale))
    return np.divide(gain, stored, out=kept, where=(stored != 0) & np.isfinite(stored))


def _assign(parameter: paddle.Tensor, values: paddle.Tensor) -> None:
    parameter.set_value(values.astype(parameter.dtype))
