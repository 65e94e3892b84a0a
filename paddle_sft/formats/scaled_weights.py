"""Weights that are published as small floats with scales, in FP8 or MXFP4. They are read as float32."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from paddle_sft.errors import InputError
from paddle_sft.formats.tensor_files import TensorFiles, misfit, numpy_type

Index = tuple[slice, ...]

# MXFP4 has a sign, two bits of exponent and one of mantissa. A byte holds two values, the low half first.
_FP4 = np.array([sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], np.float32)
_FP4_PAIRS = np.stack([np.tile(_FP4, 16), np.repeat(_FP4, 16)], axis=1)
_FP4_GROUP = 32
# The scales of an FP8 layer's inputs, which a float layer does not round.
_INPUT_SCALES = ("activation_scale", ".input_scale")


@dataclass(frozen=True)
class Scaling:
    method: Literal["fp8", "mxfp4"]
    # The outputs and inputs that share a scale in FP8. None: the whole matrix.
    block: tuple[int, int] | None = None


_Size = Annotated[int, Field(gt=0, le=1_000_000)]


class _Config(BaseModel):
    quant_method: Literal["fp8", "mxfp4"]
    weight_block_size: tuple[_Size, _Size] | None = None


def parse_scaling(given: object) -> Scaling | None:
    """Of a `quantization_config`. None if it is of another kind."""
    if not isinstance(given, dict) or given.get("quant_method") not in ("fp8", "mxfp4"):
        return None
    try:
        config = _Config.model_validate(given)
    except ValidationError:
        raise InputError("quantization_config: weight_block_size must be two sizes or null; restore the file") from None
    return Scaling(config.quant_method, config.weight_block_size)


class FloatFiles:
    """`files`, with one float tensor in place of each scaled one and its scales."""

    def __init__(self, files: TensorFiles, scaling: Scaling | None) -> None:
        self.folder, self._files, self._block = files.folder, files, scaling.block if scaling else None
        self.shapes = dict(files.shapes)
        self.scaled: set[str] = set()
        if scaling and scaling.method == "fp8":
            self._find_fp8()
        elif scaling:
            self._find_mxfp4()

    def read(self, name: str, index: Index | None = None) -> np.ndarray:
        if name not in self.scaled:
            return self._files.read(name, index)
        index = index or (slice(None),) * len(self.shapes[name])
        return self._read_fp8(name, index) if name in self._files.shapes else self._read_mxfp4(name, index)

    def stored_name(self, name: str) -> str:
        """In `files`."""
        return name

    def integer_type(self, name: str) -> str | None:
        return None if name in self.scaled else self._files.integer_types.get(self.stored_name(name))

    def own_type(self, name: str) -> str | None:
        """None for one that was scaled."""
        return None if name in self.scaled else numpy_type(self._files.kind(self.stored_name(name))).name

    def refuse_integers(self, names: Iterable[str]) -> None:
        self._files.refuse_integers(self.stored_name(name) for name in names if name not in self.scaled)

    def _find_fp8(self) -> None:
        for name, shape in self._files.shapes.items():
            if name.endswith(_INPUT_SCALES):
                del self.shapes[name]
            elif self._files.kind(name).startswith("F8") and len(shape) > 1:
                scales = f"{name}_scale_inv"
                grid = tuple(math.ceil(size / block) for size, block in zip(shape, self._blocks(name), strict=True))
                found = self.shapes.pop(scales, None)
                # Axes of size 1 may be left out.
                if found is None or [n for n in found if n != 1] != [n for n in grid if n != 1]:
                    raise misfit(self.folder, f"{name} needs {scales} of the shape {list(grid)}")
                if scales in self._files.integer_types:
                    raise misfit(self.folder, f"{scales} holds {self._files.kind(scales)}, not floats")
                self.scaled.add(name)

    def _blocks(self, name: str) -> tuple[int, ...]:
        shape = self._files.shapes[name]
        return (*[1] * (len(shape) - 2), *(self._block or (max(size, 1) for size in shape[-2:])))

    def _read_fp8(self, name: str, index: Index) -> np.ndarray:
        shape, blocks = self.shapes[name], self._blocks(name)
        grid = [math.ceil(size / block) for size, block in zip(shape, blocks, strict=True)]
        # Despite their name, these multiply.
        scales = self._files.read(f"{name}_scale_inv").astype(np.float32).reshape(grid)
        for axis, (size, part, block) in enumerate(zip(shape, index, blocks, strict=True)):
            scales = scales.take(np.arange(size)[part] // block, axis)
        codes = self._files.read(name, index)
        # A table is several times as fast as numpy's cast.
        values = np.arange(256, dtype=np.uint8).view(codes.dtype).astype(np.float32)
        return np.multiply(values[codes.view(np.uint8)], scales, out=scales)

    def _find_mxfp4(self) -> None:
        for blocks in (name for name in self._files.shapes if name.endswith("_blocks")):
            name = blocks.removesuffix("_blocks")
            shape, scales = self.shapes.pop(blocks), self.shapes.pop(f"{name}_scales", None)
            fits = len(shape) == 4 and shape[3] == _FP4_GROUP // 2 and scales == shape[:3]
            if not fits or {self._files.kind(blocks), self._files.kind(f"{name}_scales")} != {"U8"}:
                raise misfit(self.folder, f"{blocks} and {name}_scales are not the bytes of MXFP4")
            if name in self.shapes:
                raise misfit(self.folder, f"{name} is there both as floats and in MXFP4")
            # The groups run along the inputs, which the float tensor has ahead of the outputs.
            self.shapes[name] = shape[0], shape[2] * _FP4_GROUP, shape[1]
            self.scaled.add(name)

    def _read_mxfp4(self, name: str, index: Index) -> np.ndarray:
        experts, inputs, outputs = index
        values = _FP4_PAIRS[self._files.read(f"{name}_blocks", (experts, outputs))]
        exponents = self._files.read(f"{name}_scales", (experts, outputs)).astype(np.int32) - 127
        values = np.ldexp(values, exponents[..., None, None]).reshape(*values.shape[:2], self.shapes[name][1])
        return values[..., inputs].swapaxes(1, 2)
