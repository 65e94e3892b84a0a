"""The text model of Qwen3.5 with experts, which are in every layer and always renormalised."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from paddle_sft.models.config_fields import Heads, Width
from paddle_sft.models.families import qwen2_moe, qwen3_5_text


class Config(qwen3_5_text.Config, qwen2_moe.Mixture):
    class_name = "Qwen3_5MoeForCausalLM"

    num_key_value_heads: Heads | None = 2
    # No layer has this width, and the files leave it out.
    intermediate_size: Width = 1
    num_experts: PositiveInt = 256
    num_experts_per_tok: NonNegativeInt = 8
    moe_intermediate_size: Width = 512
    shared_expert_intermediate_size: Width = 512
    norm_topk_prob: Literal[True] = True
    decoder_sparse_step: Literal[1] = 1
    mlp_only_layers: list[int] | None = Field(None, max_length=0)
