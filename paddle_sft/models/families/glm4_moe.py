"""GLM-4.5 and later: DeepSeek's experts, and plain attention with rope on half of each head."""

from dataclasses import replace

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from paddle_sft.models.config_fields import Heads, Positions, Width
from paddle_sft.models.families import deepseek_v3
from paddle_sft.models.spec import (
    AttentionSpec,
)


class Config(deepseek_v3.Mixture):
    class_name = "Glm4MoeForCausalLM"
    more_rope_fields = ("partial_rotary_factor",)

    num_key_value_heads: Heads | None = 8
    max_position_embeddings: Positions = 131_072
    rms_norm_eps: PositiveFloat = 1e-5
    partial_rotary_factor: PositiveFloat = 0.5
    attention_bias: bool = False
    use_qk_norm: bool = False
    n_routed_experts: PositiveInt = 128
    moe_intermediate_size: Width = 1408
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    routed_scaling_factor: PositiveFloat = 1.0
    first_k_dense_replace: NonNegativeInt = 1

    def attention(self, index: int) -> AttentionSpec:
        plain = replace(super().attention(index), qkv_bias=self.attention_bias)
        return self.with_head_norms(plain) if self.use_qk_norm else plain
