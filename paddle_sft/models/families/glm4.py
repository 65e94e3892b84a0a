"""GLM-4: norms on both sides of each branch, a fused MLP, and rope on neighbouring channels of half a head."""

from dataclasses import replace

from pydantic import PositiveFloat

from paddle_sft.models.config_fields import Heads, Positions, Width
from paddle_sft.models.families.base import Family
from paddle_sft.models.spec import (
    AttentionSpec,
    LayerSpec,
    MLPSpec,
    RotarySpec,
)


class Config(Family):
    class_name = "Glm4ForCausalLM"
    more_rope_fields = ("partial_rotary_factor",)

    num_key_value_heads: Heads | None = 2
    head_dim: Width | None = 128
    max_position_embeddings: Positions = 131_072
    rms_norm_eps: PositiveFloat = 1.5625e-7
    partial_rotary_factor: PositiveFloat = 0.5
    attention_bias: bool = True

    def layer(self, index: int) -> LayerSpec:
        after_attention, after_mlp = self.norm("post_self_attn_layernorm"), self.norm("post_mlp_layernorm")
        return replace(super().layer(index), attention_output_norm=after_attention, mlp_output_norm=after_mlp)

    def attention(self, index: int) -> AttentionSpec:
        return replace(super().attention(index), qkv_bias=self.attention_bias)

    def rotary(self, index: int, head_dim: int) -> RotarySpec:
        return replace(super().rotary(index, head_dim), pairs_neighbours=True)

    def dense_mlp(self) -> MLPSpec:
        return replace(super().dense_mlp(), is_fused=True)
