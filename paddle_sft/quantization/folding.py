"""Finding a block's channel scales, and folding them into its weights. The block computes what it did before."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import paddle
from paddle import nn

from paddle_sft.formats.quantized_config import Scheme
from paddle_sft.models.modules.basic import RMSNorm
from paddle_sft.models.packed_linear import layer_in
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
        if site.source and (recipe.scales_all_linears or isinstance(layer_in(block, site.source), RMSNorm)):
            weight = side_by_side(block, site.readers)
            fitting = scheme if len(weight) % (scheme.group_size or 1) == 0 else replace(scheme, group_size=None)
            search = ScaleSearch(site, weight, fitting, calibration)
            found.append((site.source, site.readers, search.channels, search.scale(recipe)))
    for source, readers, channels, scale in found:
        _fold(layer_in(block, source), [layer_in(block, name) for name in readers], channels, scale, dtype)


def side_by_side(block: nn.Layer, names: list[str]) -> paddle.Tensor:
    return paddle.concat([layer_in(block, name).weight.astype("float32") for name in names], axis=1)


def _fold(source: nn.Layer, readers: list[nn.Layer], channels: np.ndarray, scale: np.ndarray, dtype: str) -> None:
    if isinstance(source, RMSNorm):
        # A norm's weight will be stored in `dtype`. The scale is moved to where that loses nothing.
        weight = source.weight.astype("float32").numpy()
        stored = (weight / scale).astype(dtype).astype(np.float32)
        scale = np.divide(weight, stored, out=scale.copy(), where=(stored != 0) & np.isfinite(stored))
    for parameter in source.parameters():
        _assign(parameter, parameter.astype("float32") / paddle.to_tensor(scale))
    for reader in readers:
        _assign(reader.weight, reader.weight.astype("float32") * paddle.to_tensor(scale[channels, None]))


def _assign(parameter: paddle.Tensor, values: paddle.Tensor) -> None:
    parameter.set_value(values.astype(parameter.dtype))
