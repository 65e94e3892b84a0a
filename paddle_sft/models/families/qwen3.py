"""Qwen3: Qwen2 with a norm on each head's queries and keys, and with biases only if the config asks."""

from dataclasses import replace

from paddle_sft.models.config_fields import Width
from paddle_sft.models.families import qwen2
from paddle_sft.models.families.base import QK_NORM_FIELDS
from paddle_sft.models.spec import AttentionSpec


class Config(qwen2.Config):
    class_name = "Qwen3ForCausalLM"
    fixed = qwen2.Config.fixed | dict.fromkeys(QK_NORM_FIELDS, True)

    head_dim: Width | None = 128
    attention_bias: bool = False

    def attention(self, index: int) -> AttentionSpec:
        normed = self.with_head_norms(super().attention(index))
        return replace(normed, qkv_bias=self.attention_bias, output_bias=self.attention_bias)
