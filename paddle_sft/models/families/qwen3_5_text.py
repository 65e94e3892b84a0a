"""The text model of Qwen3.5: Qwen3-Next's layers with a dense MLP, and four input projections in each delta net."""

from dataclasses import replace
from typing import Any

from pydantic import NonNegativeInt

from paddle_sft.formats.file_layout import FileLayout, Naming
from paddle_sft.models.config_fields import Heads
from paddle_sft.models.families import qwen3_next


class Config(qwen3_next.Hybrid):
    class_name = "Qwen3_5ForCausalLM"
    more_rope_fields = ("partial_rotary_factor", "mrope_section", "mrope_interleaved")

    num_key_value_heads: Heads | None = 4
    # Of the layers that draft further tokens, which are neither run nor trained.
    mtp_num_hidden_layers: NonNegativeInt | None = None
    mtp_use_dedicated_embeddings: bool | None = None

    def file_layout(self) -> FileLayout:
        """A text model that was taken out of a multimodal folder may have kept its prefix."""
        return replace(super().file_layout(), namings=(Naming(), Naming(body="model.language_model.")))

    def saved(self, source: dict[str, Any]) -> dict[str, Any]:
        """transformers 4 lacks the family, so rope's fields can stay where they are."""
        return source
