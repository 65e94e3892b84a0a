"""Qwen3-Next: gated delta nets, attention with an output gate in every few layers, and Qwen2's experts."""

from dataclasses import replace
from typing import Annotated, ClassVar

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from paddle_sft.errors import InputError
from paddle_sft.formats.file_layout import FileLayout
from paddle_sft.models.config_fields import Heads, Positions, Width, at_most
from paddle_sft.models.families import qwen2_moe
from paddle_sft.models.families.base import FULL, QK_NORM_FIELDS, Family
from paddle_sft.models.spec import AttentionSpec, DeltaNetSpec, LayerSpec

LINEAR = "linear_attention"


class Hybrid(Family):
    """All but the MLP. Qwen3.5 builds on it."""

    fixed = (
        Family.fixed
        | dict.fromkeys([*QK_NORM_FIELDS, "attn_output_gate"], True)
        | {"mamba_ssm_dtype": "float32", "output_gate_type": "swish"}
    )
    more_rope_fields: ClassVar[tuple[str, ...]] = ("partial_rotary_factor",)
    gain_offset = 1.0
    # See `DeltaNetSpec`.
    is_fused_by_head: ClassVar[bool] = False

    num_key_value_heads: Heads | None = 2
    head_dim: Width | None = 256
    max_position_embeddings: Positions = 32_768
    partial_rotary_factor: PositiveFloat = 0.25
    attention_bias: bool = False
    layer_types: list[str] | None = None
    full_attention_interval: PositiveInt = 4
    linear_num_key_heads: Heads = 16
    linear_num_value_heads: Heads = 32
    linear_key_head_dim: Width = 128
    linear_value_head_dim: Width = 128
    linear_conv_kernel_dim: Annotated[int, Field(gt=0), at_most(256)] = 4

    def file_layout(self) -> FileLayout:
        return FileLayout(carried=(r"mtp\.",))

    def layer(self, index: int) -> LayerSpec:
        plain, by_pattern = super().layer(index), LINEAR if (index + 1) % self.full_attention_interval else FULL
        is_linear = self.layer_type(self.layer_types, index, by_pattern, (FULL, LINEAR)) == LINEAR
        return replace(plain, attention=self.delta_net()) if is_linear else plain

    def attention(self, index: int) -> AttentionSpec:
        normed, bias = self.with_head_norms(super().attention(index)), self.attention_bias
        return replace(normed, qkv_bias=bias, output_bias=bias, has_output_gate=True)

    def delta_net(self) -> DeltaNetSpec:
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise InputError(
                f"linear_num_key_heads: {self.linear_num_key_heads} does not divide linear_num_value_heads"
            )
        return DeltaNetSpec(
            hidden_size=self.hidden_size,
            key_heads=self.linear_num_key_heads,
            value_heads=self.linear_num_value_heads,
            key_dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
            conv_width=self.linear_conv_kernel_dim,
            epsilon=self.rms_norm_eps,
            is_fused_by_head=self.is_fused_by_head,
        )


class Config(Hybrid, qwen2_moe.Mixture):
    class_name = "Qwen3NextForCausalLM"
    is_fused_by_head = True

    num_experts: NonNegativeInt = 512
    num_experts_per_tok: NonNegativeInt = 10
    moe_intermediate_size: Width = 512
    shared_expert_intermediate_size: Width = 512
    norm_topk_prob: bool = True
