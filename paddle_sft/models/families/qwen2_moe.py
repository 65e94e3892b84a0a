"""Qwen2 with experts, and a shared one behind a gate. Qwen's later mixtures build on `Mixture`."""

from dataclasses import replace

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from paddle_sft.models.config_fields import Heads, Width
from paddle_sft.models.families import qwen2
from paddle_sft.models.families.base import Family
from paddle_sft.models.spec import (
    AttentionSpec,
    ExpertsSpec,
    MLPSpec,
    RouterSpec,
)


class Mixture(Family):
    num_experts: NonNegativeInt = 60
    num_experts_per_tok: NonNegativeInt = 4
    moe_intermediate_size: Width = 1408
    shared_expert_intermediate_size: int = Field(5632, ge=0, le=1_000_000)
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None
    router_aux_loss_coef: NonNegativeFloat = 0.001

    def mlp(self, index: int) -> MLPSpec | ExpertsSpec:
        if not self.num_experts or index in (self.mlp_only_layers or ()) or (index + 1) % self.decoder_sparse_step:
            return self.dense_mlp()
        shared = self.shared_expert("shared_expert", self.shared_expert_intermediate_size)
        return replace(
            self.experts("num_experts", "num_experts_per_tok", self.moe_intermediate_size),
            router=RouterSpec(renormalizes=self.norm_topk_prob),
            shared=shared,
            shared_gate="shared_expert_gate" if shared else None,
        )


class Config(qwen2.Config, Mixture):
    class_name = "Qwen2MoeForCausalLM"

    num_key_value_heads: Heads | None = 16
    # transformers saves 0 for none.
    sliding_window: int | None = Field(4096, ge=0, le=2**32)
    qkv_bias: bool = True

    def attention(self, index: int) -> AttentionSpec:
        return replace(super().attention(index), qkv_bias=self.qkv_bias)

    def slides(self, index: int) -> bool:
        return bool(self.sliding_window) and index % 2 == 0 and index < self.max_window_layers
