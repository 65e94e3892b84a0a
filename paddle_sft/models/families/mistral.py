"""Mistral: a sliding window, in all layers unless `layer_types` says otherwise."""

from dataclasses import replace

from paddle_sft.models.config_fields import Heads, Positions
from paddle_sft.models.families.base import Family
from paddle_sft.models.spec import AttentionSpec


class Config(Family):
    class_name = "MistralForCausalLM"

    num_key_value_heads: Heads | None = 8
    max_position_embeddings: Positions = 131_072
    sliding_window: Positions | None = 4096
    layer_types: list[str] | None = None

    def attention(self, index: int) -> AttentionSpec:
        window = self.window_of(self.layer_types, index, True, self.sliding_window)
        return replace(super().attention(index), window=window)
