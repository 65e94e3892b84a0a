"""The gated MLP."""

import paddle
from paddle import nn

from paddle_sft.kernels.swiglu import swiglu
from paddle_sft.models.modules.basic import Linear
from paddle_sft.models.spec import MLPSpec


class GatedMLP(nn.Layer):
    def __init__(self, spec: MLPSpec) -> None:
        super().__init__()
        self.names = spec.names
        for part in spec.parts():
            self.add_sublayer(part.name, Linear(part))

    def forward(self, hidden: paddle.Tensor) -> paddle.Tensor:
        return self._sub_layers[self.names[2]](self.gated(hidden))

    def gated(self, hidden: paddle.Tensor) -> paddle.Tensor:
        """From `[tokens, hidden_size]` to the down projection's input, `[tokens, intermediate_size]`."""
        return swiglu(self._sub_layers[self.names[0]](hidden), self._sub_layers[self.names[1]](hidden))
