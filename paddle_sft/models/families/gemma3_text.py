"""Gemma 3: Gemma 2 with norms of queries and keys in place of the caps, and a rope of their own in windowed layers."""

from typing import Any

from pydantic import PositiveFloat, PositiveInt

from paddle_sft.models.config_fields import Positions, Vocabulary
from paddle_sft.models.families import gemma2
from paddle_sft.models.families.base import FULL, QK_NORM_FIELDS, SLIDING
from paddle_sft.models.rope_fields import rotary_spec
from paddle_sft.models.spec import AttentionSpec, RotarySpec


class Config(gemma2.Config):
    class_name = "Gemma3ForCausalLM"
    fixed = gemma2.Config.fixed | dict.fromkeys(QK_NORM_FIELDS, True)

    vocab_size: Vocabulary = 262_208
    max_position_embeddings: Positions = 131_072
    rope_theta: PositiveFloat = 1e6
    rope_local_base_freq: PositiveFloat = 10_000.0
    sliding_window_pattern: PositiveInt = 6
    # transformers would not apply it.
    attn_logit_softcapping: None = None
    final_logit_softcapping: PositiveFloat | None = None

    def saved(self, source: dict[str, Any]) -> dict[str, Any]:
        if "rope_parameters" not in source:
            return source
        # For transformers 4, which would silently ignore that field.
        full, local = (dict(self.rope_of(kind, self.rope_local_base_freq)) for kind in (FULL, SLIDING))
        thetas = {"rope_theta": full.pop("rope_theta"), "rope_local_base_freq": local["rope_theta"]}
        return {**source, **thetas, "rope_scaling": None if full["rope_type"] == "default" else full}

    def attention(self, index: int) -> AttentionSpec:
        return self.with_head_norms(super().attention(index))

    def window(self, index: int) -> int | None:
        slides = (index + 1) % self.sliding_window_pattern != 0
        return self.window_of(self.layer_types, index, slides, self.sliding_window)

    def rotary(self, index: int, head_dim: int) -> RotarySpec:
        rope = self.rope_of(SLIDING if self.window(index) else FULL, self.rope_local_base_freq)
        return rotary_spec(rope, head_dim, self.max_position_embeddings)
