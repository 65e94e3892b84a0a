"""Gemma 4: full layers with heads of their own size, borrowed keys and values, an input for each layer, and experts."""

from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveFloat

from paddle_sft.errors import InputError
from paddle_sft.formats.file_layout import FileLayout, Naming
from paddle_sft.models.config_fields import Heads, Layers, Positions, Vocabulary, Width
from paddle_sft.models.families import gemma2
from paddle_sft.models.families.base import FULL, QK_NORM_FIELDS, SLIDING
from paddle_sft.models.gemma4_spec import Gemma4LayerSpec, InputBranchSpec, SharingAttentionSpec, SideExpertsSpec
from paddle_sft.models.rope_fields import checked_rope, rotary_spec
from paddle_sft.models.spec import LayerInputsSpec, MLPSpec, ModelSpec, RotarySpec

_DEFAULT_ROPES = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_RENAMES = (("layers.*.moe.gate", "layers.*.router.proj"), ("layers.*.moe.experts", "layers.*.experts"))


class _OfLayer(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    head_dim: Width | None = None
    num_key_value_heads: Heads | None = None


class Config(gemma2.Config):
    class_name = "Gemma4ForCausalLM"
    fixed = gemma2.Config.fixed | dict.fromkeys(QK_NORM_FIELDS, True)
    gain_offset = 0.0

    vocab_size: Vocabulary = 262_144
    num_hidden_layers: Layers = 30
    num_key_value_heads: Heads = 4
    head_dim: Width = 256
    max_position_embeddings: Positions = 131_072
    sliding_window: Positions = 512
    final_logit_softcapping: PositiveFloat | None = None
    # Text stays causal when images do not.
    use_bidirectional_attention: Literal["vision"] | None = None
    global_head_dim: Width = 512
    num_global_key_value_heads: Heads | None = None
    # transformers 5 saves this in place of those two.
    per_layer_config: dict[NonNegativeInt, _OfLayer] | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False
    vocab_size_per_layer_input: NonNegativeInt = 262_144
    hidden_size_per_layer_input: Literal[0] | Width | None = 256
    enable_moe_block: bool = False
    num_experts: NonNegativeInt | None = None
    top_k_experts: NonNegativeInt | None = None
    moe_intermediate_size: Width | None = None
    # transformers would not apply them.
    query_pre_attn_scalar: Literal[1] = 1
    attn_logit_softcapping: None = None
    rope_scaling: None = None

    def model(self, source: dict[str, Any]) -> ModelSpec:
        if max(self.per_layer_config or [0]) >= self.num_hidden_layers:
            raise InputError(f"per_layer_config: names a layer past the model's {self.num_hidden_layers}")
        if self.layer_inputs and self.vocab_size_per_layer_input != self.vocab_size:
            raise InputError(f"vocab_size_per_layer_input: only that of vocab_size, {self.vocab_size}, is implemented")
        return replace(super().model(source), layer_inputs=self.layer_inputs)

    def saved(self, source: dict[str, Any]) -> dict[str, Any]:
        return source

    def file_layout(self) -> FileLayout:
        # Published files have keys and values for the layers that borrow them, too.
        unused = [rf"model\.layers\.{i}\.self_attn\.[kv]_" for i, one in enumerate(self.lenders) if one is not None]
        return FileLayout((Naming(renames=_RENAMES),), always_stacked=True, carried=tuple(unused))

    @cached_property
    def layer_inputs(self) -> LayerInputsSpec | None:
        width = self.hidden_size_per_layer_input
        return LayerInputsSpec(self.norm("per_layer_projection_norm", width)) if width else None

    @cached_property
    def lenders(self) -> list[int | None]:
        """For each layer that borrows keys and values, the last of its type that has its own."""
        windows = [self.window(index) for index in range(self.num_hidden_layers)]
        own = max(0, len(windows) - self.num_kv_shared_layers)
        last = {window: index for index, window in enumerate(windows[:own])}
        if set(windows) - last.keys():
            raise InputError("num_kv_shared_layers: leaves no layer of some type with keys and values of its own")
        return [None if index < own else last[window] for index, window in enumerate(windows)]

    def layer(self, index: int) -> Gemma4LayerSpec:
        attention, branch = self.attention(index), None
        lender = attention.borrows_from
        takes = () if lender is None else attention.keys_and_values(lender)
        if self.layer_inputs:
            branch = InputBranchSpec(self.layer_inputs.of_layer(index), self.norm("post_per_layer_input_norm"))
            takes += (branch.own_input,)
        gives = attention.keys_and_values(index) if index in self.lenders else ()
        plain = replace(super().layer(index), takes=takes, gives=gives)
        return Gemma4LayerSpec(**vars(plain), experts=self.side_experts(), input_branch=branch)

    def attention(self, index: int) -> SharingAttentionSpec:
        (kv_heads, size), lender = self.heads_of(index), self.lenders[index]
        if self.num_attention_heads % kv_heads:
            raise InputError(f"num_attention_heads: layer {index}'s {kv_heads} key heads do not divide it")
        if lender is not None and self.heads_of(lender) != (kv_heads, size):
            raise InputError(f"per_layer_config: layer {index} needs the heads of layer {lender}, whose keys it uses")
        plain = replace(super().attention(index), kv_heads=kv_heads, head_dim=size, rotary=self.rotary(index, size))
        values_are_keys = self.attention_k_eq_v and not plain.window
        fields = vars(self.with_head_norms(plain))
        return SharingAttentionSpec(**fields, values_are_keys=values_are_keys, borrows_from=lender)

    def heads_of(self, index: int) -> tuple[int, int]:
        """How many key heads a layer has, and their size."""
        if "per_layer_config" in self.model_fields_set:
            own = (self.per_layer_config or {}).get(index, _OfLayer())
            return own.num_key_value_heads or self.num_key_value_heads, own.head_dim or self.head_dim
        if self.window(index):
            return self.num_key_value_heads, self.head_dim
        count = self.num_global_key_value_heads if self.attention_k_eq_v else None
        return count or self.num_key_value_heads, self.global_head_dim

    def window(self, index: int) -> int | None:
        window = self.window_of(self.layer_types, index, (index + 1) % 6 != 0, self.sliding_window)
        # Whatever `layer_types` says, as in transformers.
        return None if index == self.num_hidden_layers - 1 else window

    def rotary(self, index: int, head_dim: int) -> RotarySpec:
        kind = SLIDING if self.window(index) else FULL
        given = (self.rope_parameters or _DEFAULT_ROPES).get(kind)
        if not isinstance(given, dict):
            raise InputError(f"rope_parameters: expected an object for {kind}")
        also = ("partial_rotary_factor",) if given.get("rope_type") == "proportional" else ()
        return rotary_spec(checked_rope(given, also), head_dim, self.max_position_embeddings)

    def mlp(self, index: int) -> MLPSpec:
        is_wide = self.use_double_wide_mlp and self.lenders[index] is not None
        return replace(self.dense_mlp(), intermediate_size=self.intermediate_size * (2 if is_wide else 1))

    def side_experts(self) -> SideExpertsSpec | None:
        if not self.enable_moe_block:
            return None
        if not (self.num_experts and self.top_k_experts and self.moe_intermediate_size):
            raise InputError("enable_moe_block: needs num_experts, top_k_experts and moe_intermediate_size")
        mixture = replace(self.experts("num_experts", "top_k_experts", self.moe_intermediate_size), name="moe")
        norms = "pre_feedforward_layernorm_2", "post_feedforward_layernorm_1", "post_feedforward_layernorm_2"
        return SideExpertsSpec(mixture, *map(self.norm, norms))
