"""OLMo 2: each branch has its norm after it, and queries and keys have one over all heads."""

from dataclasses import replace

from pydantic import PositiveFloat

from paddle_sft.models.families.base import QK_NORM_FIELDS, Family
from paddle_sft.models.spec import (
    AttentionSpec,
    LayerSpec,
)


class Config(Family):
    class_name = "Olmo2ForCausalLM"
    fixed = Family.fixed | dict.fromkeys(QK_NORM_FIELDS, True)

    rms_norm_eps: PositiveFloat = 1e-5
    attention_bias: bool = False

    def layer(self, index: int) -> LayerSpec:
        after = self.norm("post_attention_layernorm"), self.norm("post_feedforward_layernorm")
        return LayerSpec(None, self.attention(index), None, self.mlp(index), *after)

    def attention(self, index: int) -> AttentionSpec:
        plain, bias = super().attention(index), self.attention_bias
        query, key = (
            replace(self.norm(name, heads * plain.head_dim), spans_heads=True)
            for name, heads in (("q_norm", plain.heads), ("k_norm", plain.kv_heads))
        )
        return replace(plain, qkv_bias=bias, output_bias=bias, qk_norms=(query, key))
