"""OPT: LayerNorm, learned positions and an MLP with no gate. opt-350m norms the sums, and has narrower embeddings."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import Field

from paddle_sft.errors import InputError
from paddle_sft.formats.file_layout import FileLayout, Naming
from paddle_sft.models.config_fields import Heads, Layers, Vocabulary, Width
from paddle_sft.models.families.base import Family
from paddle_sft.models.spec import AttentionSpec, LayerSpec, MLPSpec, ModelSpec, NormSpec

_RENAMES = (
    ("layers.*.self_attn.o_proj", "layers.*.self_attn.out_proj"),
    ("layers.*.mlp.fc1", "layers.*.fc1"),
    ("layers.*.mlp.fc2", "layers.*.fc2"),
    ("norm", "final_layer_norm"),
)


class Config(Family):
    class_name = "OPTForCausalLM"
    fixed = Family.fixed | {"layerdrop": 0, "layer_norm_elementwise_affine": True}

    vocab_size: Vocabulary = 50_272
    hidden_size: Width = 768
    num_hidden_layers: Layers = 12
    num_attention_heads: Heads = 12
    # Each has a row in a table.
    max_position_embeddings: Vocabulary = 2048
    ffn_dim: Width = 3072
    word_embed_proj_dim: Width | None = None
    activation_function: Literal["relu", "gelu"] = "relu"
    do_layer_norm_before: bool = True
    lacks_last_norm: bool = Field(False, alias="_remove_final_layer_norm")
    enable_bias: bool = True
    dropout: float = Field(0.1, ge=0, lt=1)
    tie_word_embeddings: bool = True
    # None of these is read in computing the model.
    intermediate_size: Width = 3072
    init_std: float | None = None
    prefix: str | None = None

    def model(self, source: dict[str, Any]) -> ModelSpec:
        plain, width = super().model(source), self.word_embed_proj_dim
        return replace(
            plain,
            norm=plain.norm if self.do_layer_norm_before and not self.lacks_last_norm else None,
            first_position_row=2,
            projected_width=None if width == self.hidden_size else width,
        )

    def saved(self, source: dict[str, Any]) -> dict[str, Any]:
        return source

    def file_layout(self) -> FileLayout:
        # Some were saved without the head's class around them.
        return FileLayout(tuple(Naming(body, renames=_RENAMES) for body in ("model.decoder.", "decoder.")))

    def layer(self, index: int) -> LayerSpec:
        first, second = self.norm("self_attn_layer_norm"), self.norm("final_layer_norm")
        plain = LayerSpec(None, self.attention(index), None, self.dense_mlp(), residual_dropout=self.dropout)
        if self.do_layer_norm_before:
            return replace(plain, attention_norm=first, mlp_norm=second)
        return replace(plain, attention_output_norm=first, mlp_output_norm=second, norms_sums=True)

    def norm(self, name: str, size: int | None = None) -> NormSpec:
        return NormSpec(name, size or self.hidden_size, 1e-5, is_centered=True)

    def attention(self, index: int) -> AttentionSpec:
        hidden, heads, bias = self.hidden_size, self.num_attention_heads, self.enable_bias
        if hidden % heads:
            raise InputError(f"num_attention_heads: {heads} does not divide hidden_size")
        plain = AttentionSpec(hidden, heads, heads, hidden // heads, rotary=None)
        return replace(plain, dropout=self.attention_dropout, qkv_bias=bias, output_bias=bias)

    def dense_mlp(self) -> MLPSpec:
        names = "fc1", "fc2"
        return MLPSpec("mlp", self.hidden_size, self.ffn_dim, names, self.enable_bias, self.activation_function)
