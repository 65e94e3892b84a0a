"""A linear layer whose weight stays packed in memory, and its tensors in a compressed-tensors folder."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import paddle
from paddle import nn
from paddle.autograd import PyLayer, PyLayerContext

from paddle_sft.errors import InputError
from paddle_sft.formats.gguf_blocks import BlockType, BlockWeight
from paddle_sft.formats.integer_weight import (
    IntegerWeight,
    WeightSource,
    stored_integer_type,
    stored_shapes,
)
from paddle_sft.formats.quantized_config import Quantization, Scheme
from paddle_sft.formats.tensor_writing import LazyTensor, Tensors
from paddle_sft.kernels.narrow import narrow_matmul, scale_gradient
from paddle_sft.kernels.packed_weight import PackedWeight
from paddle_sft.kernels.weight_only import WeightOnlyWeight, is_approved, weight_only_matmul


class PackedLinear(nn.Layer):
    """The weight is no parameter. Gradients reach the input, the bias, and `packed.scales` if that asks for one."""

    def __init__(self, scheme: Scheme, inputs: int, outputs: int, bias: paddle.Tensor | None) -> None:
        super().__init__()
        self.scheme, self.inputs, self.outputs, self.bias = scheme, inputs, outputs, bias

    def set_integers(self, weight: IntegerWeight) -> None:
        # Its tensors are not the layer's own, so that no wrapper casts, slices or broadcasts them.
        self.packed: PackedWeight | WeightOnlyWeight = PackedWeight.of(
            weight.scheme.bits, weight.codes, weight.scales, weight.zeros
        )
        self.input_scale = weight.input_scale

    def integers(self) -> IntegerWeight:
        return IntegerWeight(self.scheme, *self.packed.arrays(), self.input_scale)

    @property
    def scales(self) -> paddle.Tensor:
        """`[groups, outputs]`."""
        return self.packed.group_scales()

    def float_weight(self) -> paddle.Tensor:
        """`[inputs, outputs]`."""
        return self.packed.astype("float32")

    def forward(self, hidden: paddle.Tensor) -> paddle.Tensor:
        """`[tokens, inputs]` to `[tokens, outputs]`."""
        packed = self.packed
        if isinstance(packed, WeightOnlyWeight) and (hidden.dtype == packed.dtype or paddle.is_autocast_enabled()):
            output = weight_only_matmul(hidden if hidden.dtype == packed.dtype else hidden.astype(packed.dtype), packed)
        else:
            output = _Matmul.apply(hidden, packed.scales, self)
        return output if self.bias is None else output + self.bias.astype(output.dtype)


class BlockLinear(PackedLinear):
    """On one of GGUF's grids."""

    def set_integers(self, weight: IntegerWeight) -> None:
        assert isinstance(weight, BlockWeight)
        super().set_integers(weight)
        self._rest = replace(weight, codes=np.empty(0), scales=np.empty(0), zeros=None, offsets=None)
        self.register_buffer("offsets", None if weight.offsets is None else paddle.to_tensor(weight.offsets))

    def integers(self) -> BlockWeight:
        (codes, scales, zeros), offsets = self.packed.arrays(), self.offsets
        offsets = None if offsets is None else offsets.numpy()
        return replace(self._rest, codes=codes, scales=scales, zeros=zeros, offsets=offsets)

    def forward(self, hidden: paddle.Tensor) -> paddle.Tensor:
        output = super().forward(hidden)
        if self.offsets is None:
            return output
        sums = hidden.astype("float32").reshape([len(hidden), len(self.offsets), -1]).sum(-1)
        return output - paddle.matmul(sums, self.offsets).astype(output.dtype)


class _Matmul(PyLayer):
    """The backward pass reads the packed weight again. It treats the rounding of activations as the identity."""

    @staticmethod
    def forward(
        ctx: PyLayerContext, hidden: paddle.Tensor, scales: paddle.Tensor, layer: PackedLinear
    ) -> paddle.Tensor:
        ctx.packed, ctx.dtype, ctx.trains_hidden = layer.packed, hidden.dtype, not hidden.stop_gradient
        if layer.scheme.activations:
            hidden = rounded_activations(hidden, layer.input_scale)
        ctx.hidden = None if scales.stop_gradient else hidden.detach()
        return narrow_matmul(hidden, layer.packed, False)

    @staticmethod
    def backward(ctx: PyLayerContext, grad: paddle.Tensor) -> tuple[paddle.Tensor | None, paddle.Tensor | None]:
        hidden_grad = narrow_matmul(grad, ctx.packed, True).astype(ctx.dtype) if ctx.trains_hidden else None
        hidden, ctx.hidden = ctx.hidden, None
        if hidden is None:
            return hidden_grad, None
        return hidden_grad, scale_gradient(paddle.matmul(hidden, grad.astype(hidden.dtype), True), ctx.packed)


def rounded_activations(hidden: paddle.Tensor, static_scale: float | None) -> paddle.Tensor:
    """The nearest 8-bit values, as floats. With no static scale, each token gets its own, as in compressed-tensors."""
    wide = hidden.astype("float32")
    scale = static_scale or (wide.abs().max(-1, keepdim=True) / 127.5).clip(min=1e-30)
    return ((wide / scale).round_().clip_(-128, 127) * scale).astype(hidden.dtype)


def packed_layers(model: nn.Layer) -> Iterator[tuple[str, PackedLinear]]:
    return ((name, layer) for name, layer in model.named_sublayers() if isinstance(layer, PackedLinear))


def use_weight_only_operators(model: nn.Layer, dtype: str) -> None:
    """On an accelerator that has passed their check in `dtype`, the layers that fit them get their layout."""
    for _, layer in packed_layers(model):
        scheme = layer.scheme
        fits = not scheme.activations and WeightOnlyWeight.fits(layer.inputs, layer.outputs, scheme.group_size)
        if fits and is_approved(dtype):
            codes, scales, zeros = (None if part is None else paddle.to_tensor(part) for part in layer.packed.arrays())
            layer.packed = WeightOnlyWeight.of(scheme.bits, codes, scales, zeros, dtype)


def replace_with_packed(model: nn.Layer, name: str, scheme: Scheme) -> PackedLinear:
    """The new layer takes over the bias, and has no weight yet."""
    path, _, attribute = name.rpartition(".")
    old = layer_in(model, name)
    kind = BlockLinear if isinstance(scheme, BlockType) else PackedLinear
    layer = kind(scheme, old.weight.shape[0], old.weight.shape[1], old.bias)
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
            if not scheme.fits(inputs := layer.weight.shape[0]):
                raise InputError(
                    f"quantization_config: group_size {scheme.group_size} does not divide the {inputs} inputs of "
                    f"{name}; the weights and config.json do not belong together"
                )
            replace_with_packed(model, name, scheme)


def load_packed(model: nn.Layer, files: WeightSource) -> None:
    for name, layer in packed_layers(model):
        layer.set_integers(files.integers(name, layer.scheme, layer.inputs))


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
