"""OLMo 3: OLMo 2 with a window in three layers of four, whose rope is never scaled."""

from dataclasses import replace
from typing import Any

from pydantic import PositiveFloat

from paddle_sft.models.config_fields import Positions
from paddle_sft.models.families import olmo2
from paddle_sft.models.families.base import FULL, SLIDING
from paddle_sft.models.rope_fields import rotary_spec
from paddle_sft.models.spec import (
    AttentionSpec,
    RotarySpec,
)

_THETA = 500_000.0


class Config(olmo2.Config):
    class_name = "Olmo3ForCausalLM"

    rope_theta: PositiveFloat = _THETA
    sliding_window: Positions | None = 4096
    layer_types: list[str] | None = None

    def saved(self, source: dict[str, Any]) -> dict[str, Any]:
        return source

    def attention(self, index: int) -> AttentionSpec:
        return replace(super().attention(index), window=self._window(index))

    def rotary(self, index: int, head_dim: int) -> RotarySpec:
        rope = self.rope_of(SLIDING if self._window(index) else FULL, _THETA)
        return rotary_spec(rope, head_dim, self.max_position_embeddings)

    def _window(self, index: int) -> int | None:
        return self.window_of(self.layer_types, index, (index + 1) % 4 != 0, self.sliding_window)
