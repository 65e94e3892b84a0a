"""A linear layer whose weight stays packed in memory, and its tensors in a compressed-tensors folder."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import paddle
from paddle import nn
from paddle.autograd import PyLayer, PyLayerContext

from paddle_sft.errors import InputError
from paddle_sft.formats.integer_weight import (
    IntegerWeight,
    TensorSource,
    read_integers,
    stored_integer_type,
    stored_shapes,
)
from paddle_sft.formats.quantized_config import Quantization, Scheme
from paddle_sft.formats.tensor_writing import LazyTensor, Tensors


@dataclass(frozen=True)
class _Packed:
    """The tensors of a packed layer. They are kept outside it, so that no wrapper casts, slices or broadcasts them."""

    inputs: int
    # int8. At 4 bits, the first half of the inputs is in the low bits and the second in the high ones.
    codes: paddle.Tensor
    scales: paddle.Tensor
    zeros: paddle.Tensor | None
    input_scale: float | None

    @classmethod
    def of(cls, weight: IntegerWeight) -> "_Packed":
        codes = weight.codes
        if weight.scheme.bits == 4:
            low, high = np.split(np.pad(codes, [(0, len(codes) % 2), (0, 0)]), 2)
            codes = low & 15 | high << 4
        held = (
            None if a is None else paddle.to_tensor(np.ascontiguousarray(a))
            for a in (codes, weight.scales, weight.zeros)
        )
        return cls(len(weight.codes), next(held), next(held), next(held), weight.input_scale)

    def unpacked(self) -> paddle.Tensor:
        if len(self.codes) == self.inputs:
            return self.codes
        four = paddle.full([], 4, "int8")
        return paddle.concat([self.codes << four >> four, self.codes >> four])[: self.inputs]

    def as_floats(self, dtype: str | paddle.dtype) -> paddle.Tensor:
        groups, outputs = self.scales.shape
        values = self.unpacked().astype("float32").reshape([groups, -1, outputs])
        if self.zeros is not None:
            values.subtract_(self.zeros.astype("float32").unsqueeze(1))
        return values.multiply_(self.scales.unsqueeze(1)).reshape([-1, outputs]).astype(dtype)


class PackedLinear(nn.Layer):
    """The weight is no parameter and cannot be trained. Gradients reach the input and the bias."""

    def __init__(self, scheme: Scheme, inputs: int, outputs: int, bias: paddle.Tensor | None) -> None:
        super().__init__()
        self.scheme, self.inputs, self.outputs, self.bias = scheme, inputs, outputs, bias

    def set_integers(self, weight: IntegerWeight) -> None:
        self._packed = _Packed.of(weight)

    def integers(self) -> IntegerWeight:
        packed = self._packed
        zeros = None if packed.zeros is None else packed.zeros.numpy()
        return IntegerWeight(self.scheme, packed.unpacked().numpy(), packed.scales.numpy(), zeros, packed.input_scale)

    @property
    def scales(self) -> paddle.Tensor:
        """`[groups, outputs]`."""
        return self._packed.scales

    @property
    def input_scale(self) -> float | None:
        return self._packed.input_scale

    def float_weight(self, dtype: str | paddle.dtype = "float32") -> paddle.Tensor:
        """`[inputs, outputs]`."""
        return self._packed.as_floats(dtype)

    def forward(self, hidden: paddle.Tensor) -> paddle.Tensor:
        """`[tokens, inputs]` to `[tokens, outputs]`. A float copy of the weight exists only during the matmul."""
        output = _Matmul.apply(hidden, self._packed, self.scheme)
        return output if self.bias is None else output + self.bias.astype(output.dtype)


class _Matmul(PyLayer):
    """The backward pass unpacks the weight again. It treats the rounding of activations as the identity."""

    @staticmethod
    def forward(ctx: PyLayerContext, hidden: paddle.Tensor, packed: _Packed, scheme: Scheme) -> paddle.Tensor:
        ctx.packed, ctx.dtype = packed, hidden.dtype
        if scheme.activations:
            hidden = rounded_activations(hidden, packed.input_scale)
        return paddle.matmul(hidden, packed.as_floats(hidden.dtype))

    @staticmethod
    def backward(ctx: PyLayerContext, grad: paddle.Tensor) -> paddle.Tensor:
        return paddle.matmul(grad, ctx.packed.as_floats(grad.dtype), transpose_y=True).astype(ctx.dtype)


def rounded_activations(hidden: paddle.Tensor, static_scale: float | None) -> paddle.Tensor:
    """The nearest 8-bit values, as floats. With no static scale, each token gets its own, as in compressed-tensors."""
    wide = hidden.astype("float32")
    scale = static_scale or (wide.abs().max(-1, keepdim=True) / 127.5).clip(min=1e-30)
    return ((wide / scale).round_().clip_(-128, 127) * scale).astype(hidden.dtype)


def packed_layers(model: nn.Layer) -> Iterator[tuple[str, PackedLinear]]:
    return ((name, layer) for name, layer in model.named_sublayers() if isinstance(layer, PackedLinear))


def replace_with_packed(model: nn.Layer, name: str, scheme: Scheme) -> PackedLinear:
    """The new layer takes over the bias, and has no weight yet."""
    path, _, attribute = name.rpartition(".")
    old = layer_in(model, name)
    layer = PackedLinear(scheme, old.weight.shape[0], old.weight.shape[1], old.bias)
    layer.training = old.training
    setattr(layer_in(model, path) if path else model, attribute, layer)
    return layer


def layer_in(parent: nn.Layer, name: str) -> nn.Layer:
    for part in name.split("."):
        parent = parent._sub_layers[part]
    return parent


def make_room_for_integers(model: nn.Layer, quantization: Quantization) -> None:
    for name, layer in list(model.named_sublayers()):
        if isinstance(layer, nn.Linear) and (scheme := quantization.scheme_of(name)):
            if (inputs := layer.weight.shape[0]) % (scheme.group_size or 1):
                raise InputError(
                    f"quantization_config: group_size {scheme.group_size} does not divide the {inputs} inputs of "
                    f"{name}; the weights and config.json do not belong together"
                )
            replace_with_packed(model, name, scheme)


def load_packed(model: nn.Layer, files: TensorSource) -> None:
    for name, layer in packed_layers(model):
        layer.set_integers(read_integers(files, name, layer.scheme, layer.inputs))


def packed_tensors(model: nn.Layer, dtype: str) -> Tensors:
    if model.architecture.quantization and model.topology.pipeline.size > 1:
        raise InputError("pipeline_parallel_degree: a quantized model cannot be saved from stages; copy its folder")

    def lazy(layer: PackedLinear, tensor: str, shape: tuple[int, ...]) -> LazyTensor:
        integers = stored_integer_type(layer.scheme, tensor)
        kind = f"int{integers[1:]}" if integers else dtype
        return LazyTensor(shape, kind, lambda: layer.integers().stored(dtype)[tensor])

    return {
        f"{name}.{tensor}": lazy(layer, tensor, shape)
        for name, layer in packed_layers(model)
        for tensor, shape in stored_shapes(layer.scheme, layer.inputs, layer.outputs).items()
    }
