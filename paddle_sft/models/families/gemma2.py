"""Gemma 2: norms on both sides of each branch, GELU, a window in every other layer, and capped scores and logits."""

from dataclasses import replace
from typing import Any

from pydantic import PositiveFloat

from paddle_sft.models.config_fields import Heads, Layers, Positions, Vocabulary, Width
from paddle_sft.models.families.base import Family
from paddle_sft.models.spec import (
    AttentionSpec,
    LayerSpec,
    MLPSpec,
    ModelSpec,
)


class Config(Family):
    class_name = "Gemma2ForCausalLM"
    fixed = Family.fixed | {"hidden_activation": "gelu_pytorch_tanh"}
    gain_offset = 1.0

    # Inside a multimodal folder, most sizes are left out.
    vocab_size: Vocabulary = 256_000
    hidden_size: Width = 2304
    intermediate_size: Width = 9216
    num_hidden_layers: Layers = 26
    num_attention_heads: Heads = 8
    num_key_value_heads: Heads | None = 4
    head_dim: Width | None = 256
    max_position_embeddings: Positions = 8192
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    query_pre_attn_scalar: PositiveFloat = 256
    sliding_window: Positions | None = 4096
    layer_types: list[str] | None = None
    attn_logit_softcapping: PositiveFloat | None = 50.0
    final_logit_softcapping: PositiveFloat | None = 30.0
    # Published files have them, and transformers does not read them.
    hidden_act: str | None = None
    sliding_window_size: int | None = None

    def model(self, source: dict[str, Any]) -> ModelSpec:
        plain = super().model(source)
        return replace(plain, embedding_scale=self.hidden_size**0.5, logit_cap=self.final_logit_softcapping)

    def layer(self, index: int) -> LayerSpec:
        return replace(
            super().layer(index),
            attention_output_norm=self.norm("post_attention_layernorm"),
            mlp_norm=self.norm("pre_feedforward_layernorm"),
            mlp_output_norm=self.norm("post_feedforward_layernorm"),
        )

    def attention(self, index: int) -> AttentionSpec:
        return replace(
            super().attention(index),
            score_scale=self.query_pre_attn_scalar**-0.5,
            score_cap=self.attn_logit_softcapping,
            window=self.window(index),
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
        )

    def window(self, index: int) -> int | None:
        return self.window_of(self.layer_types, index, index % 2 == 0, self.sliding_window)

    def dense_mlp(self) -> MLPSpec:
        return replace(super().dense_mlp(), activation="gelu_tanh")
