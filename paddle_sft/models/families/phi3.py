"""Phi-3 and Phi-4: Llama with fused projections, and longrope on a share of each head."""

from dataclasses import replace
from typing import Any

from pydantic import Field, PositiveFloat

from paddle_sft.models.config_fields import Positions
from paddle_sft.models.families.base import Family
from paddle_sft.models.rope_fields import ORIGINAL, Rope
from paddle_sft.models.spec import (
    AttentionSpec,
    LayerSpec,
    MLPSpec,
)


class Config(Family):
    class_name = "Phi3ForCausalLM"
    fixed = Family.fixed | {"full_attn_mod": 1, "interpolate_factor": 1}
    more_rope_fields = ("partial_rotary_factor",)

    max_position_embeddings: Positions = 4096
    original_max_position_embeddings: Positions = 4096
    rms_norm_eps: PositiveFloat = 1e-5
    partial_rotary_factor: PositiveFloat | None = None
    sliding_window: Positions | None = None
    resid_pdrop: float = Field(0.0, ge=0, lt=1)

    def given_rope(self) -> Rope:
        given = super().given_rope()
        if given.get("rope_type", given.get("type")) not in ("su", "yarn", "longrope"):
            return given
        # The first releases had other names for it.
        return {**given, "rope_type": "longrope", ORIGINAL: self.original_max_position_embeddings}

    def saved(self, source: dict[str, Any]) -> dict[str, Any]:
        """transformers 4 takes longrope only with these three fields."""
        saved, rope = super().saved(source), self.rope
        if rope["rope_type"] != "longrope" or rope.keys() & {"factor", "attention_factor"}:
            return saved
        factors = {name: rope[name] for name in ("short_factor", "long_factor")}
        return {**saved, "rope_scaling": {"type": "longrope", **factors}}

    def layer(self, index: int) -> LayerSpec:
        return replace(super().layer(index), residual_dropout=self.resid_pdrop)

    def attention(self, index: int) -> AttentionSpec:
        return replace(super().attention(index), is_fused=True, window=self.sliding_window)

    def dense_mlp(self) -> MLPSpec:
        return replace(super().dense_mlp(), is_fused=True)
