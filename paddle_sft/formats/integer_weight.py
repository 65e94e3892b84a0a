"""The weight of one linear layer as integers, and its tensors in compressed-tensors files."""

import math
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np

from paddle_sft.formats.quantized_config import Scheme

W = TypeVar("W", bound="IntegerWeight")


class TensorSource(Protocol):
    def read(self, name: str) -> np.ndarray: ...


@dataclass(frozen=True)
class IntegerWeight:
    """The weight `(codes - zeros) * scales`, laid out as Paddle's weights are."""

    scheme: Scheme
    # int8, [inputs, outputs].
    codes: np.ndarray
    # float32, [groups, outputs]. The zeros are int8, and None in a symmetric scheme.
    scales: np.ndarray
    zeros: np.ndarray | None = None
    # The scale of static activations.
    input_scale: float | None = None

    def floats(self) -> np.ndarray:
        """The dequantized weight: float32, `[inputs, outputs]`."""
        levels = self.codes.astype(np.float32).reshape(len(self.scales), -1, self.codes.shape[1])
        zeros = 0 if self.zeros is None else self.zeros[:, None]
        return ((levels - zeros) * self.scales[:, None]).reshape(self.codes.shape)

    def columns(self: W, outputs: slice) -> W:
        parts: dict[str, Any] = {
            name: own[:, outputs] if isinstance(own, np.ndarray) else own for name, own in vars(self).items()
        }
        return type(self)(**parts)

    def stored(self, dtype: str) -> dict[str, np.ndarray]:
        """The files' tensors, by their names within the layer."""
        bits, tensors = self.scheme.bits, {"weight_scale": self.scales.T.astype(dtype)}
        if self.scheme.in_words:
            tensors["weight_packed"] = _to_words(self.codes.T, bits)
            tensors["weight_shape"] = np.array(self.codes.T.shape, np.int64)
        else:
            tensors["weight"] = self.codes.T
        if self.zeros is not None:
            tensors["weight_zero_point"] = (_to_words(self.zeros, bits) if self.scheme.in_words else self.zeros).T
        if self.input_scale is not None:
            tensors["input_scale"] = np.array([self.input_scale], dtype)
        return tensors


class WeightSource(Protocol):
    """It gives a quantized layer's weight whole, whether that is stored or rounded just then."""

    def read(self, name: str, index: tuple[slice, ...] | None = None) -> np.ndarray: ...

    def integers(self, layer: str, scheme: Scheme, inputs: int) -> IntegerWeight: ...


def read_integers(files: TensorSource, layer: str, scheme: Scheme, inputs: int) -> IntegerWeight:
    def read(tensor: str) -> np.ndarray:
        return files.read(f"{layer}.{tensor}")

    scales = read("weight_scale").T.astype(np.float32)
    codes = _from_words(read("weight_packed"), scheme.bits, inputs) if scheme.in_words else read("weight")
    zeros = None if scheme.symmetric else read("weight_zero_point").T
    if zeros is not None and scheme.in_words:
        zeros = _from_words(zeros, scheme.bits, scales.shape[1])
    input_scale = float(read("input_scale")[0]) if scheme.activations == "static" else None
    return IntegerWeight(scheme, codes.T, scales, zeros, input_scale)


def stored_shapes(scheme: Scheme, inputs: int, outputs: int) -> dict[str, tuple[int, ...]]:
    per_word = 32 // scheme.bits if scheme.in_words else 1
    codes, groups = (outputs, math.ceil(inputs / per_word)), scheme.groups(inputs)
    shapes: dict[str, tuple[int, ...]] = (
        {"weight_packed": codes, "weight_shape": (2,)} if scheme.in_words else {"weight": codes}
    )
    shapes["weight_scale"] = (outputs, groups)
    if not scheme.symmetric:
        shapes["weight_zero_point"] = (math.ceil(outputs / per_word), groups)
    if scheme.activations == "static":
        shapes["input_scale"] = (1,)
    return shapes


def stored_integer_type(scheme: Scheme, tensor: str) -> str | None:
    """None for a tensor of floats."""
    if tensor == "weight_zero_point":
        return "I32" if scheme.in_words else "I8"
    return {"weight": "I8", "weight_packed": "I32", "weight_shape": "I64"}.get(tensor)


def _to_words(codes: np.ndarray, bits: int) -> np.ndarray:
    """Packs the last axis into 32-bit words, lowest bits first. Values are shifted up to start at 0."""
    raised = (codes.astype(np.int16) + 2 ** (bits - 1)).astype(np.uint8)
    raised = np.pad(raised, [(0, 0), (0, -codes.shape[1] % (32 // bits))])
    return np.ascontiguousarray(raised if bits == 8 else raised[:, ::2] | raised[:, 1::2] << 4).view("<i4")


def _from_words(words: np.ndarray, bits: int, count: int) -> np.ndarray:
    raised = np.ascontiguousarray(words).view(np.uint8)
    if bits == 4:
        raised = np.stack([raised & 15, raised >> 4], axis=-1).reshape(len(words), -1)
    return (raised[:, :count] - np.uint8(2 ** (bits - 1))).view(np.int8)
