"""Ministral 3: Mistral with YaRN, and queries that grow past the original context."""

from dataclasses import replace
from typing import Any

from pydantic import PositiveFloat

from paddle_sft.models.config_fields import Positions, Width
from paddle_sft.models.families import mistral
from paddle_sft.models.rope_fields import ORIGINAL, Rope
from paddle_sft.models.spec import (
    RotarySpec,
)

_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    ORIGINAL: 16_384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


class Config(mistral.Config):
    class_name = "Ministral3ForCausalLM"
    more_rope_fields = ("llama_4_scaling_beta", "max_position_embeddings")

    head_dim: Width | None = 128
    max_position_embeddings: Positions = 262_144
    rms_norm_eps: PositiveFloat = 1e-5
    sliding_window: Positions | None = None
    layer_types: None = None

    def saved(self, source: dict[str, Any]) -> dict[str, Any]:
        return source

    def given_rope(self) -> Rope:
        return super().given_rope() if self.rope_parameters or self.rope_scaling else _DEFAULT_ROPE

    def rotary(self, index: int, head_dim: int) -> RotarySpec:
        original, growth = self.rope.get(ORIGINAL, self.max_position_embeddings), self.rope.get("llama_4_scaling_beta")
        plain = super().rotary(index, head_dim)
        return replace(plain, query_growth=growth, original_max_position_embeddings=original) if growth else plain
