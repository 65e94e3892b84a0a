"""The gated delta net: in place of attention, a state of fixed size. Where a row starts is up to the layout."""

import paddle
import paddle.nn.functional as F
from paddle import nn

from paddle_sft.kernels.delta_rule import DeltaInputs
from paddle_sft.kernels.norm import rms_norm
from paddle_sft.kernels.swiglu import swiglu
from paddle_sft.models.layouts import Layout
from paddle_sft.models.modules.basic import add_part
from paddle_sft.models.spec import DeltaNetSpec

_UNIT_EPSILON = 1e-6


class _Convolution(nn.Layer):
    """It gets a `weight` `[channels, 1, width]`, which stage 3 gathers only while this layer is called."""

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index

    def forward(self, flat: paddle.Tensor, layout: Layout) -> paddle.Tensor:
        taps = self.weight.astype("float32").squeeze(1).transpose([1, 0]).contiguous()
        return layout.convolve(self.index, flat, taps)


class DeltaNet(nn.Layer):
    """A tensor-parallel rank has only some key heads with their value heads, so the tensors say how many."""

    def __init__(self, spec: DeltaNetSpec, index: int) -> None:
        super().__init__()
        self.spec, self.index = spec, index
        self.conv1d = _Convolution(index)
        for part in spec.parts():
            add_part(self, part)

    def forward(self, hidden: paddle.Tensor, layout: Layout, angles: None = None) -> paddle.Tensor:
        return self.out_proj(self.attended(hidden, layout))

    def attended(self, hidden: paddle.Tensor, layout: Layout) -> paddle.Tensor:
        """From `[tokens, hidden_size]` to the output projection's input, `[tokens, value_heads * value_dim]`."""
        spec, tokens = self.spec, len(hidden)
        joined, gate, rate, step = self._projected(hidden)
        heads, keys = rate.shape[1], rate.shape[1] // spec.group * spec.key_dim
        with paddle.amp.auto_cast(enable=False):
            mixed = F.silu(self.conv1d(joined, layout))
            query, key, value = mixed.split([keys, keys, heads * spec.value_dim], axis=1)
            step = F.softplus(step.astype("float32") + self.dt_bias.astype("float32"))
            inputs = DeltaInputs(
                query=_of_length(spec.key_dim**-0.5, query.reshape([tokens, -1, spec.key_dim])),
                key=_of_length(1.0, key.reshape([tokens, -1, spec.key_dim])),
                value=value.reshape([tokens, heads, -1]),
                log_decay=-self.A_log.astype("float32").exp() * step,
                rate=F.sigmoid(rate.astype("float32")),
            )
            normed = self.norm(layout.recur(self.index, inputs))
        return swiglu(gate, normed.reshape(gate.shape).astype(gate.dtype))

    def _projected(self, hidden: paddle.Tensor) -> list[paddle.Tensor]:
        """Each `[tokens, width]`: all queries, keys and values; the gate z; and b and a, for the rate and the decay."""
        spec, tokens = self.spec, len(hidden)
        if not spec.is_fused_by_head:
            return [project(hidden) for project in (self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a)]

        def by_head(fused: paddle.Tensor, widths: list[int]) -> list[paddle.Tensor]:
            return [part.flatten(1) for part in fused.reshape([tokens, -1, sum(widths)]).split(widths, axis=2)]

        *joined, gate = by_head(self.in_proj_qkvz(hidden), [spec.key_dim] * 2 + [spec.group * spec.value_dim] * 2)
        return [paddle.concat(joined, axis=1), gate, *by_head(self.in_proj_ba(hidden), [spec.group] * 2)]


def _of_length(length: float, vectors: paddle.Tensor) -> paddle.Tensor:
    """Scales the last axis to that Euclidean length, which is an RMSNorm with one gain."""
    size = vectors.shape[-1]
    return rms_norm(vectors, paddle.full([size], length * size**-0.5, "float32"), _UNIT_EPSILON / size)
