"""SmolLM3: Llama in which some layers have no positions."""

from dataclasses import replace

from pydantic import PositiveFloat, PositiveInt

from paddle_sft.errors import InputError
from paddle_sft.models.config_fields import Heads, Positions
from paddle_sft.models.families import llama
from paddle_sft.models.spec import (
    AttentionSpec,
)


class Config(llama.Config):
    class_name = "SmolLM3ForCausalLM"

    num_key_value_heads: Heads | None = 4
    max_position_embeddings: Positions = 32_768
    rope_theta: PositiveFloat = 2e6
    tie_word_embeddings: bool = True
    # Despite its name, 1 marks a layer with rope.
    no_rope_layers: list[int] | None = None
    no_rope_layer_interval: PositiveInt = 4
    use_sliding_window: bool = False
    sliding_window: Positions | None = None
    layer_types: list[str] | None = None
    # Published files have it, and transformers does not read it.
    max_window_layers: int | None = None

    def attention(self, index: int) -> AttentionSpec:
        listed, plain = self.no_rope_layers, super().attention(index)
        if listed is not None and len(listed) < self.num_hidden_layers:
            raise InputError(f"no_rope_layers: expected {self.num_hidden_layers} entries")
        has_rope = (index + 1) % self.no_rope_layer_interval if listed is None else listed[index]
        window = self.sliding_window if self.use_sliding_window else None
        window = self.window_of(self.layer_types, index, not has_rope, window)
        return replace(plain, rotary=plain.rotary if has_rope else None, window=window)
