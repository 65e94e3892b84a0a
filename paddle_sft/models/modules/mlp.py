"""The MLP, which in most models has a gate."""

from functools import partial

import paddle
import paddle.nn.functional as F
from paddle import nn

from paddle_sft.kernels.swiglu import lean_swiglu, swiglu
from paddle_sft.models.modules.basic import add_part
from paddle_sft.models.spec import ClampedGate, MLPSpec

_ACTIVATIONS = {"silu": F.silu, "gelu_tanh": partial(F.gelu, approximate=True), "gelu": F.gelu, "relu": F.relu}


class GatedMLP(nn.Layer):
    def __init__(self, spec: MLPSpec) -> None:
        super().__init__()
        self.spec, self.is_lean = spec, False
        for part in spec.parts():
            add_part(self, part)

    def forward(self, hidden: paddle.Tensor) -> paddle.Tensor:
        return self._sub_layers[self.spec.names[-1]](self.gated(hidden))

    def gated(self, hidden: paddle.Tensor) -> paddle.Tensor:
        """From `[tokens, hidden_size]` to the down projection's input, `[tokens, intermediate_size]`."""
        spec, activation = self.spec, self.spec.activation
        if not spec.has_gate:
            return _ACTIVATIONS[str(activation)](self._sub_layers[spec.names[0]](hidden))
        if spec.is_fused:
            gate, up = self.gate_up_proj(hidden).split(2, axis=-1)
        else:
            gate, up = (self._sub_layers[name](hidden) for name in spec.names[:2])
        if isinstance(activation, ClampedGate):
            gate, up = gate.clip(max=activation.limit), up.clip(-activation.limit, activation.limit)
            return (up + 1) * gate * F.sigmoid(gate * activation.slope)
        if activation == "silu":
            return (lean_swiglu if self.is_lean else swiglu)(gate, up)
        return _ACTIVATIONS[activation](gate) * up
