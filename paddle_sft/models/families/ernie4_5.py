"""Baidu's ERNIE 4.5: Llama whose rope pairs neighbouring channels."""

from dataclasses import replace
from typing import Any

from pydantic import Field, PositiveFloat

from paddle_sft.formats.ernie_config import in_transformers_terms
from paddle_sft.formats.file_layout import FileLayout
from paddle_sft.models.config_fields import Heads, Positions, Width
from paddle_sft.models.families.base import Family
from paddle_sft.models.spec import AttentionSpec, MLPSpec, RotarySpec


class Config(Family):
    class_name = "Ernie4_5ForCausalLM"

    num_key_value_heads: Heads | None = 2
    head_dim: Width | None = 128
    max_position_embeddings: Positions = 131_072
    rms_norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 500_000.0
    tie_word_embeddings: bool = True
    attention_dropout: float = Field(0.0, ge=0, le=0)
    use_bias: bool = False

    @classmethod
    def translated(cls, source: dict[str, Any]) -> dict[str, Any]:
        return in_transformers_terms(source)

    def file_layout(self) -> FileLayout:
        return FileLayout(has_paddle_form=True)

    def attention(self, index: int) -> AttentionSpec:
        return replace(super().attention(index), qkv_bias=self.use_bias, output_bias=self.use_bias)

    def rotary(self, index: int, head_dim: int) -> RotarySpec:
        return replace(super().rotary(index, head_dim), pairs_neighbours=True)

    def dense_mlp(self) -> MLPSpec:
        return replace(super().dense_mlp(), bias=self.use_bias)
