"""Self-attention. Which tokens see each other is up to the layout."""

import paddle
import paddle.nn.functional as F
from paddle import nn

from paddle_sft.kernels.attention import Softmax
from paddle_sft.kernels.rotation import Angles
from paddle_sft.models.layouts import Layout
from paddle_sft.models.modules.basic import add_part
from paddle_sft.models.modules.rotary import grown_with_position, rotated
from paddle_sft.models.spec import AttentionSpec, LatentAttentionSpec


class Attention(nn.Layer):
    """A tensor-parallel rank has only some of the heads, so their number is read from the tensors."""

    def __init__(self, spec: AttentionSpec, index: int) -> None:
        super().__init__()
        self.spec, self.index, self.query_scale = spec, index, spec.query_scale
        for part in spec.parts():
            add_part(self, part)

    def forward(self, hidden: paddle.Tensor, layout: Layout, angles: Angles | None) -> paddle.Tensor:
        return self.o_proj(self.attended(hidden, layout, angles))

    def attended(self, hidden: paddle.Tensor, layout: Layout, angles: Angles | None) -> paddle.Tensor:
        """From `[tokens, hidden_size]` to the output projection's input, `[tokens, heads * head_dim]`."""
        spec, gate = self.spec, None
        query, key, value = self._projected(hidden)
        if spec.has_output_gate:
            query, gate = self._by_head(query, 2 * spec.head_dim).split(2, axis=-1)
        query, key = (self._normed(heads, which) for which, heads in enumerate((query, key)))
        query, key = rotated(query, spec.rotary, angles, self.query_scale), rotated(key, spec.rotary, angles)
        query = grown_with_position(query, spec.rotary, layout.positions)
        output = layout.attend(self.index, query, key, self._by_head(value), self._softmax())
        if gate is None:
            return output
        return output * F.sigmoid(gate.reshape(output.shape).astype("float32")).astype(output.dtype)

    def _projected(self, hidden: paddle.Tensor) -> list[paddle.Tensor]:
        if not self.spec.is_fused:
            return [self.q_proj(hidden), self.k_proj(hidden), self.v_proj(hidden)]
        fused = self.qkv_proj(hidden)
        keys = fused.shape[1] * self.spec.kv_heads // (self.spec.heads + 2 * self.spec.kv_heads)
        return fused.split([-1, keys, keys], axis=1)

    def _normed(self, heads: paddle.Tensor, which: int) -> paddle.Tensor:
        if not self.spec.qk_norms:
            return self._by_head(heads)
        spec = self.spec.qk_norms[which]
        norm = self._sub_layers[spec.name]
        return self._by_head(norm(heads.flatten(1))) if spec.spans_heads else norm(self._by_head(heads))

    def _by_head(self, tensor: paddle.Tensor, size: int | None = None) -> paddle.Tensor:
        return tensor.reshape([tensor.shape[0], -1, size or self.spec.head_dim])

    def _softmax(self) -> Softmax:
        spec = self.spec
        sinks = self.sinks if spec.has_sinks else None
        return Softmax(spec.window, spec.dropout if self.training else 0.0, spec.score_cap, sinks)


class LatentAttention(Attention):
    spec: LatentAttentionSpec

    def attended(self, hidden: paddle.Tensor, layout: Layout, angles: Angles | None) -> paddle.Tensor:
        spec, turning = self.spec, self.spec.rotary.head_dim
        plain, width = spec.head_dim - turning, max(spec.head_dim, spec.value_dim)
        query = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(hidden))) if spec.query_rank else self.q_proj(hidden)
        latent, common_key = self.kv_a_proj_with_mqa(hidden).split([spec.kv_rank, turning], axis=1)
        expanded = self._by_head(self.kv_b_proj(self.kv_a_layernorm(latent)), plain + spec.value_dim)
        key, value = expanded.split([plain, spec.value_dim], axis=-1)
        query, turning_query = (self._by_head(query) * self.query_scale).split([plain, turning], axis=-1)
        common_key = rotated(common_key.unsqueeze(1), spec.rotary, angles).tile([1, key.shape[1], 1])
        parts = [query, rotated(turning_query, spec.rotary, angles)], [key, common_key], [value]
        query, key, value = (_joined(of_one, width) for of_one in parts)
        output = layout.attend(self.index, query, key, value, self._softmax())
        return self._by_head(output, width)[:, :, : spec.value_dim].flatten(1)


def _joined(parts: list[paddle.Tensor], width: int) -> paddle.Tensor:
    """Filled up with zeros, since the fast forms of attention take keys and values of one size."""
    first, missing = parts[0], width - sum(part.shape[2] for part in parts)
    zeros = [paddle.zeros([*first.shape[:2], missing], first.dtype)] if missing else []
    return paddle.concat([part.astype(first.dtype) for part in (*parts, *zeros)], axis=-1)
