"""The linear layer, the norm and the bare tensor, which hold all weights of a decoder layer."""

from functools import partial

import paddle
from paddle import nn

from paddle_sft.kernels.norm import rms_norm
from paddle_sft.models.spec import LinearSpec, NormSpec, TensorSpec, Weighted

# Every weight is loaded from a file, so drawing random ones would only cost time.
ZEROS = nn.initializer.Constant(0.0)


class Linear(nn.Linear):
    """Its weight is `[inputs, outputs]`. As in fleet's layers, the matmul is an attribute that can be replaced."""

    linear = staticmethod(nn.functional.linear)

    def __init__(self, spec: LinearSpec) -> None:
        super().__init__(spec.inputs, spec.outputs, weight_attr=ZEROS, bias_attr=None if spec.bias else False)
        self.in_float32 = spec.in_float32

    def forward(self, hidden: paddle.Tensor) -> paddle.Tensor:
        return self.product(hidden, self.weight, self.bias)

    def product(self, hidden: paddle.Tensor, weight: paddle.Tensor, bias: paddle.Tensor | None) -> paddle.Tensor:
        if not self.in_float32:
            return self.linear(hidden, weight, bias)
        with paddle.amp.auto_cast(enable=False):
            output = paddle.matmul(hidden.astype("float32"), weight.astype("float32"))
        return output if bias is None else output + bias.astype("float32")


class Embedding(nn.Embedding):
    def __init__(self, rows: int, width: int) -> None:
        super().__init__(rows, width, weight_attr=ZEROS)

    def forward(self, ids: paddle.Tensor) -> paddle.Tensor:
        """A CPU computes in float32, also from a 16-bit table."""
        rows = super().forward(ids)
        return rows.astype("float32") if rows.place.is_cpu_place() else rows


class RMSNorm(nn.Layer):
    def __init__(self, spec: NormSpec) -> None:
        super().__init__()
        self.weight, self.epsilon = self.create_parameter([spec.size], default_initializer=ZEROS), spec.epsilon
        self.gain_offset = spec.gain_offset

    def forward(self, hidden: paddle.Tensor) -> paddle.Tensor:
        # In 16 bits, 1 + w would lose the small values of w.
        wide = hidden.astype("float32") if self.gain_offset else hidden
        output = rms_norm(wide, self.gain(), self.epsilon)
        return output if wide is hidden else output.astype(hidden.dtype)

    def gain(self) -> paddle.Tensor:
        return self.weight.astype("float32") + self.gain_offset if self.gain_offset else self.weight


class LayerNorm(RMSNorm):
    """RMSNorm of the input less its mean, plus a bias."""

    def __init__(self, spec: NormSpec) -> None:
        super().__init__(spec)
        self.bias = self.create_parameter([spec.size], is_bias=True)

    def forward(self, hidden: paddle.Tensor) -> paddle.Tensor:
        with paddle.amp.auto_cast(enable=False):
            wide, gain, bias = (tensor.astype("float32") for tensor in (hidden, self.gain(), self.bias))
            if gain.stop_gradient and not wide.stop_gradient and wide.place.is_cpu_place():
                # Paddle's CPU kernel leaves a frozen gain out of the input's gradient.
                normed = nn.functional.layer_norm(wide, gain.shape, epsilon=self.epsilon)
                return (normed * gain + bias).astype(hidden.dtype)
            return nn.functional.layer_norm(wide, gain.shape, gain, bias, self.epsilon).astype(hidden.dtype)


def add_part(module: nn.Layer, part: Weighted) -> None:
    """Under its name in the files."""
    if isinstance(part, TensorSpec):
        add_tensor(module, part.name, part)
    elif isinstance(part, LinearSpec):
        module.add_sublayer(part.name, Linear(part))
    else:
        module.add_sublayer(part.name, LayerNorm(part) if part.is_centered else RMSNorm(part))


def add_tensor(module: nn.Layer, path: str, spec: TensorSpec) -> paddle.Tensor:
    """Layers on the way to it are made if they are not there. A matrix is held transposed, as a linear layer's is."""
    *names, last = path.split(".")
    for name in names:
        module = module._sub_layers[name] if name in module._sub_layers else module.add_sublayer(name, nn.Layer())
    shape = spec.shape[::-1] if len(spec.shape) == 2 else spec.shape
    if spec.is_constant:
        module.register_buffer(last, paddle.zeros(shape, "float32"))
        module._transform = partial(_transform_all_but_constants, module)
    else:
        module.add_parameter(last, module.create_parameter(shape, default_initializer=ZEROS))
    return getattr(module, last)


def _transform_all_but_constants(module: nn.Layer, tensor: paddle.Tensor, *how: object) -> paddle.Tensor:
    """O2 casts a layer's buffers along with its weights, which would round them."""
    is_constant = any(tensor is buffer for buffer in module._buffers.values())
    return tensor if is_constant else nn.Layer._transform(module, tensor, *how)
