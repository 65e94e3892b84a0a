"""Qwen3 with experts, none of them shared."""

from pydantic import AliasChoices, Field, NonNegativeInt

from paddle_sft.models.config_fields import Heads, Width
from paddle_sft.models.families import qwen2_moe, qwen3


class Config(qwen3.Config, qwen2_moe.Mixture):
    class_name = "Qwen3MoeForCausalLM"

    num_key_value_heads: Heads | None = 4
    head_dim: Width | None = None
    layer_types: None = None
    # transformers 5 saves it under the other name.
    num_experts: NonNegativeInt = Field(128, validation_alias=AliasChoices("num_local_experts", "num_experts"))
    num_local_experts: NonNegativeInt | None = None
    num_experts_per_tok: NonNegativeInt = 8
    moe_intermediate_size: Width = 768
    shared_expert_intermediate_size: int = Field(0, ge=0, le=0)

    def slides(self, index: int) -> bool:
        return True
