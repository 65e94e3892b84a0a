"""Qwen2 and Qwen2.5: biases on the queries, keys and values, and a sliding window in some layers."""

from dataclasses import replace

from pydantic import NonNegativeInt

from paddle_sft.models.config_fields import Heads, Positions
from paddle_sft.models.families.base import Family
from paddle_sft.models.spec import AttentionSpec


class Config(Family):
    class_name = "Qwen2ForCausalLM"

    num_key_value_heads: Heads | None = 32
    max_position_embeddings: Positions = 32_768
    sliding_window: Positions | None = 4096
    use_sliding_window: bool = False
    max_window_layers: NonNegativeInt = 28
    layer_types: list[str] | None = None

    def attention(self, index: int) -> AttentionSpec:
        window = self.sliding_window if self.use_sliding_window else None
        window = self.window_of(self.layer_types, index, self.slides(index), window)
        return replace(super().attention(index), qkv_bias=True, window=window)

    def slides(self, index: int) -> bool:
        return index >= self.max_window_layers
