"""Block FP8: e4m3 weights with a float32 scale for each square block. Engines round the activations as they run."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np

from paddle_sft.config.settings import SettingError
from paddle_sft.errors import InputError
from paddle_sft.exporting.fastdeploy import adapt_for_fastdeploy, fastdeploy_name, is_listed
from paddle_sft.exporting.folders import write_text_files
from paddle_sft.files import JsonObject
from paddle_sft.formats.tensor_writing import LazyTensor
from paddle_sft.loading.source import ModelSource, SourceWeights
from paddle_sft.models.model_files import ModelFiles
from paddle_sft.models.quantizable import Linear, check_skip_list, linears_and_float_layers
from paddle_sft.models.shapes import linear_shapes
from paddle_sft.models.spec import LinearSpec, ModelSpec

BLOCK = 128
_LARGEST = 448.0
_E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)
# Looking a byte up is several times as fast as numpy's cast.
_VALUES = np.arange(256, dtype=np.uint8).view(_E4M3).astype(np.float32)


@dataclass(frozen=True)
class Fp8Plan:
    layers: tuple[str, ...]
    # Of those that could hold FP8. Routers, the head and the like never do.
    float_layers: tuple[str, ...]
    notes: list[str]
    block: int = BLOCK


def plan_fp8(architecture: ModelSpec, skip_list_names: Sequence[str]) -> Fp8Plan:
    """Engines fuse the layers of a unit, so each unit is all FP8 or all float."""
    if architecture.quantization:
        raise SettingError("model_name_or_path", "is already quantized; give the float model")
    check_skip_list(architecture, skip_list_names)
    linears = linears_and_float_layers(architecture)[0]
    names = [linear.name for linear in linears]
    skipped = {name for name in names if any(entry in name for entry in skip_list_names)}
    chosen, notes = _outside_units_of(skipped, linears), []
    if beside := sorted(set(names) - skipped - {linear.name for linear in chosen}, key=_in_order):
        notes.append(f"{_some(beside)} float too, since engines fuse such layers with those in skip_list_names")
    if architecture.layout.always_stacked and any(linear.is_expert for linear in chosen):
        chosen = [linear for linear in chosen if not linear.is_expert]
        notes.append("the experts stay float, since this family keeps them in one stacked tensor")
    if not chosen:
        raise SettingError("skip_list_names", "leaves no layer to quantize; shorten it")
    block, fitting, remarks = _fitted(chosen, linear_shapes(architecture))
    layers = dict.fromkeys(linear.name for linear in fitting)
    if is_listed(architecture) and any(linear.is_expert and linear.name not in layers for linear in linears):
        remarks.append("FastDeploy takes all experts of an FP8 folder for FP8, so it will not run this one")
    return Fp8Plan(tuple(layers), tuple(name for name in names if name not in layers), notes + remarks, block)


def _fitted(linears: list[Linear], shapes: dict[str, LinearSpec]) -> tuple[int, list[Linear], list[str]]:
    """The side of the blocks, the layers that they fit, and what to say about it.

    A block that is cut off at a matrix's edge is avoided. vLLM refuses it in a fused layer. transformers, when it
    dequantizes, spreads the scales evenly over the matrix, and so either fails or gets wrong weights.
    """
    sides = {linear.name: (linear.inputs, *(shapes[linear.name].sections or [linear.outputs])) for linear in linears}
    for block in (BLOCK, BLOCK // 2):
        unfit = {name for name, sizes in sides.items() if any(size % block for size in sizes)}
        if fitting := _outside_units_of(unfit, linears):
            notes = []
            if block != BLOCK:
                notes.append(
                    f"blocks of {BLOCK} fit no layer, so they have a side of {block}; transformers reads those, but "
                    f"the FP8 kernels of FastDeploy, and the fastest ones of vLLM, need {BLOCK}"
                )
            if left := sorted(sides.keys() - {linear.name for linear in fitting}, key=_in_order):
                notes.append(f"{_some(left)} float, since {block} does not divide a side, or that of a fused layer")
            return block, fitting, notes
    if all(max(linear.inputs, linear.outputs) <= BLOCK for linear in linears):
        return BLOCK, linears, ["each layer is smaller than a block; vLLM and FastDeploy cannot fuse such layers"]
    first = linears[0]
    raise SettingError(
        "quant_type",
        f"fp8 needs layers whose sides {BLOCK // 2} divides, and {first.name} is {first.outputs} by {first.inputs}; "
        "use weight_only_int8",
    )


def _outside_units_of(names: set[str], linears: Sequence[Linear]) -> list[Linear]:
    units = {linear.unit for linear in linears if linear.name in names}
    return [linear for linear in linears if linear.unit not in units]


def _in_order(layer: str) -> tuple[int, str]:
    return int(layer.split(".")[2]), layer


def _some(layers: list[str]) -> str:
    return f"{layers[0]} and {len(layers) - 1:,} more stay" if layers[1:] else f"{layers[0]} stays"


def write_fp8(folder: Path, source: ModelSource, files: ModelFiles, plan: Fp8Plan, dtype: str) -> dict[str, float]:
    """A whole folder, with the adapter merged, and `dtype` for what stays float.

    Gives each FP8 layer's error: the norm of the change in its weight, over the norm of the weight.
    """
    architecture, errors = source.architecture.with_quantization(None), dict.fromkeys(plan.layers, 0.0)
    floats = SourceWeights(source, files).merged(dtype)
    tensors = dict(floats)

    # A file has its scales ahead of its weights. So a weight is read twice, and none is kept in between.
    def scales(layer: str) -> np.ndarray:
        if not np.isfinite(found := block_scales(floats[f"{layer}.weight"].read(), plan.block)).all():
            raise InputError(f"{source.base}: the weight of {layer} is not finite; use a sound model or checkpoint")
        return found

    def codes(layer: str) -> np.ndarray:
        found, errors[layer] = rounded(floats[f"{layer}.weight"].read(), plan.block)
        return found

    for layer in plan.layers:
        shape = floats[f"{layer}.weight"].shape
        grid = tuple(-(-size // plan.block) for size in shape)
        tensors[f"{layer}.weight"] = LazyTensor(shape, _E4M3.name, partial(codes, layer))
        tensors[f"{layer}.weight_scale_inv"] = LazyTensor(grid, "float32", partial(scales, layer))
    config = {**architecture.source, "quantization_config": _described(architecture, files, plan)}
    write_text_files(folder, source, files)
    # The engines look for an expert's scales under that expert's own name.
    form = replace(files.form, is_stacked=False)
    form.write(folder, replace(architecture, source=config), tensors, dtype, "huggingface")
    adapt_for_fastdeploy(folder, architecture)
    return errors


def block_scales(weight: np.ndarray, block: int) -> np.ndarray:
    """Each makes the largest value of its block the largest that e4m3 has."""
    rows, columns = (range(0, size, block) for size in weight.shape)
    largest = np.stack([np.maximum.reduceat(np.abs(weight[top : top + block]).max(0), columns) for top in rows])
    return np.maximum(largest / _LARGEST, np.finfo(np.float32).tiny).astype(np.float32)


def rounded(weight: np.ndarray, block: int) -> tuple[np.ndarray, float]:
    """The nearest e4m3 values under `block_scales`, and the relative error."""
    codes, lost, whole = np.empty(weight.shape, _E4M3), 0.0, 0.0
    for top, scales in zip(range(0, len(weight), block), block_scales(weight, block), strict=True):
        strip, spread = weight[top : top + block], scales.repeat(block)[: weight.shape[1]]
        codes[top : top + block] = (strip / spread).clip(-_LARGEST, _LARGEST).astype(_E4M3)
        change = _VALUES[codes[top : top + block].view(np.uint8)] * spread - strip
        lost, whole = lost + float(np.vdot(change, change)), whole + float(np.vdot(strip, strip))
    return codes, (lost / whole) ** 0.5 if whole else 0.0


def _described(architecture: ModelSpec, files: ModelFiles, plan: Fp8Plan) -> JsonObject:
    """vLLM reads `ignored_layers`. transformers and FastDeploy read `modules_to_not_convert`, each by its own names."""
    (linears, always_float), stays = linears_and_float_layers(architecture), set(plan.float_layers)
    plain = [linear.name for linear in linears if linear.name in stays and not linear.is_expert]
    # The engines have one module for all experts of a layer.
    experts = [linear.name.rsplit(".", 2)[0] for linear in linears if linear.name in stays and linear.is_expert]
    ours = dict.fromkeys(["lm_head", *always_float, *plain, *experts])
    carried = [name.removesuffix(".weight") for name, (shape, _) in files.form.carried.items() if len(shape) > 1]
    names = [*(name for layer in ours for name in architecture.layout.module_names(layer)), *carried]
    fused = [fastdeploy_name(architecture, layer) for layer in plain] if is_listed(architecture) else []
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [plan.block, plan.block],
        "ignored_layers": _distinct(names),
        "modules_to_not_convert": _distinct([*names, *fused]),
    }


def _distinct(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))
