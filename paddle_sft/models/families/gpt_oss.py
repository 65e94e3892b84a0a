"""gpt-oss: attention sinks, a short window in every other layer, and experts with biases and a clamped gate."""

from dataclasses import replace
from typing import Any

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from paddle_sft.formats.file_layout import FileLayout
from paddle_sft.models.config_fields import Heads, Positions, Width
from paddle_sft.models.families.base import Family
from paddle_sft.models.rope_fields import ORIGINAL, Rope
from paddle_sft.models.spec import (
    AttentionSpec,
    ClampedGate,
    ExpertsSpec,
    MLPSpec,
    ModelSpec,
    RouterSpec,
)

_DEFAULT_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, ORIGINAL: 4096}


class Config(Family):
    class_name = "GptOssForCausalLM"

    num_key_value_heads: Heads | None = 8
    head_dim: Width | None = 64
    max_position_embeddings: Positions = 131_072
    rms_norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 150_000.0
    attention_bias: bool = True
    sliding_window: Positions | None = 128
    layer_types: list[str] | None = None
    num_local_experts: PositiveInt = 128
    num_experts_per_tok: PositiveInt = 4
    router_aux_loss_coef: NonNegativeFloat = 0.001
    output_router_logits: bool = False
    swiglu_limit: PositiveFloat = 7.0
    swiglu_alpha: PositiveFloat = 1.702
    # Published files repeat two fields under these names, which transformers does not read.
    experts_per_token: int | None = None
    initial_context_length: int | None = None

    def model(self, source: dict[str, Any]) -> ModelSpec:
        """Published files have a coefficient that would drown a tuning loss. transformers too uses it only if asked."""
        plain = super().model(source)
        return plain if self.output_router_logits else replace(plain, aux_loss_weight=0.0)

    def given_rope(self) -> Rope:
        return super().given_rope() | ({} if self.rope_parameters or self.rope_scaling else _DEFAULT_ROPE)

    def attention(self, index: int) -> AttentionSpec:
        window, bias = self.window_of(self.layer_types, index, index % 2 == 0, self.sliding_window), self.attention_bias
        return replace(super().attention(index), window=window, qkv_bias=bias, output_bias=bias, has_sinks=True)

    def file_layout(self) -> FileLayout:
        return FileLayout(stacking="interleaved", always_stacked=True)

    def mlp(self, index: int) -> ExpertsSpec:
        plain = self.experts("num_local_experts", "num_experts_per_tok", self.intermediate_size)
        return replace(plain, router=RouterSpec("router", bias=True))

    def dense_mlp(self) -> MLPSpec:
        return replace(super().dense_mlp(), bias=True, activation=ClampedGate(self.swiglu_limit, self.swiglu_alpha))
