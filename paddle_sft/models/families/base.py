"""What all families share: the common fields of `config.json`, and the plain Llama that they describe."""

from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, ValidationError

from paddle_sft.errors import InputError
from paddle_sft.formats.file_layout import FileLayout
from paddle_sft.models.config_fields import (
    MAX_EXPERTS,
    Heads,
    Layers,
    Positions,
    Vocabulary,
    Width,
    refuse_unimplemented,
)
from paddle_sft.models.rope_fields import Rope, checked_rope, rotary_spec
from paddle_sft.models.spec import AttentionSpec, ExpertsSpec, LayerSpec, MLPSpec, ModelSpec, NormSpec, RotarySpec

QK_NORM_FIELDS = ("qk_norm", "use_qk_norm", "qk_layernorm")
FULL, SLIDING = "full_attention", "sliding_attention"


class Family(BaseModel):
    """A family declares the fields that it reads, with transformers' defaults, and overrides the parts that differ."""

    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)

    # The only entry that `architectures` may have.
    class_name: ClassVar[str]
    # Fields that it does not read, with the only value that it computes.
    fixed: ClassVar[dict[str, object]] = {
        "hidden_act": "silu",
        "partial_rotary_factor": 1,
        **dict.fromkeys(["is_causal", "norm_topk_prob", "scale_attn_weights"], True),
        **dict.fromkeys(QK_NORM_FIELDS, False),
    }
    # What it reads among the rope's fields, beyond those of the `rope_type`.
    more_rope_fields: ClassVar[tuple[str, ...]] = ()
    # See `NormSpec`.
    gain_offset: ClassVar[float] = 0.0

    vocab_size: Vocabulary
    hidden_size: Width
    intermediate_size: Width
    num_hidden_layers: Layers
    num_attention_heads: Heads
    num_key_value_heads: Heads | None = None
    head_dim: Width | None = None
    max_position_embeddings: Positions = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    attention_dropout: float = Field(0.0, ge=0, lt=1)
    rope_theta: PositiveFloat = 10_000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None

    @classmethod
    def translated(cls, source: dict[str, Any]) -> dict[str, Any]:
        """For a family that is also published with another library's fields."""
        return source

    @classmethod
    def read(cls, source: dict[str, Any]) -> "Family":
        window = source.get("sliding_window", getattr(cls.model_fields.get("sliding_window"), "default", None))
        unread = {name: value for name, value in source.items() if name not in cls.model_fields}
        refuse_unimplemented(unread, {**cls.fixed, "use_sliding_window": bool(window)}, source["model_type"])
        try:
            return cls.model_validate(source)
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"{first['loc'][0]}: {first['msg'].removeprefix('Value error, ')}") from None

    def model(self, source: dict[str, Any]) -> ModelSpec:
        layers = tuple(self.layer(index) for index in range(self.num_hidden_layers))
        # YaRN is often added to a file that still names the original context.
        rotaries = (layer.attention.rotary for layer in layers)
        stretched = (int(r.factor * r.original_max_position_embeddings) for r in rotaries if r and r.ramp)
        return ModelSpec(
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            max_positions=max([self.max_position_embeddings, *stretched]),
            layers=layers,
            norm=self.norm("norm"),
            source=self.saved(source),
            tied_embeddings=self.tie_word_embeddings,
            layout=self.file_layout(),
            aux_loss_weight=getattr(self, "router_aux_loss_coef", 0.0),
        )

    def file_layout(self) -> FileLayout:
        return FileLayout()

    def saved(self, source: dict[str, Any]) -> dict[str, Any]:
        """Rope is saved the way of transformers 4, which 5 also reads; 4 would silently ignore the way of 5."""
        if "rope_parameters" not in source and self.rope["rope_type"] in ("yarn", "longrope"):
            return source
        scaling = dict(self.rope)
        outside: Rope = {name: scaling.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in scaling}
        others = {name: value for name, value in source.items() if name != "rope_parameters"}
        return {**others, **outside, "rope_scaling": None if scaling == {"rope_type": "default"} else scaling}

    def layer(self, index: int) -> LayerSpec:
        attention, mlp = self.attention(index), self.mlp(index)
        return LayerSpec(self.norm("input_layernorm"), attention, self.norm("post_attention_layernorm"), mlp)

    def norm(self, name: str, size: int | None = None) -> NormSpec:
        return NormSpec(name, size or self.hidden_size, self.rms_norm_eps, self.gain_offset)

    def attention(self, index: int) -> AttentionSpec:
        heads, kv_heads = self.num_attention_heads, self.num_key_value_heads or self.num_attention_heads
        size = self.head_dim or self.hidden_size // heads
        if heads % kv_heads:
            raise InputError(f"num_key_value_heads: {kv_heads} does not divide num_attention_heads")
        rotary = self.rotary(index, size)
        return AttentionSpec(self.hidden_size, heads, kv_heads, size, rotary, dropout=self.attention_dropout)

    def with_head_norms(self, attention: AttentionSpec) -> AttentionSpec:
        query, key = (self.norm(name, attention.head_dim) for name in ("q_norm", "k_norm"))
        return replace(attention, qk_norms=(query, key))

    def rotary(self, index: int, head_dim: int) -> RotarySpec:
        return rotary_spec(self.rope, head_dim, self.max_position_embeddings)

    @cached_property
    def rope(self) -> Rope:
        """From whichever fields the file has it in."""
        return checked_rope(self.given_rope(), self.more_rope_fields)

    def given_rope(self) -> Rope:
        outside = {name: getattr(self, name, None) for name in ("rope_theta", *self.more_rope_fields)}
        return {**outside, **(self.rope_parameters or {}), **(self.rope_scaling or {})}

    def rope_of(self, layer_type: str, sliding_theta: float) -> Rope:
        """Where `rope_parameters` has an entry for each type of layer. The older fields are for full attention."""
        entries = self.rope_parameters or {}
        if not all(kind in (FULL, SLIDING) and isinstance(entry, dict | None) for kind, entry in entries.items()):
            raise InputError(f"rope_parameters: expected an object for each of {FULL} and {SLIDING}")
        theta, scaling = (self.rope_theta, self.rope_scaling) if layer_type == FULL else (sliding_theta, None)
        given = {"rope_theta": theta, **(entries.get(layer_type) or {}), **(scaling or {})}
        return checked_rope(given, self.more_rope_fields)

    def mlp(self, index: int) -> MLPSpec | ExpertsSpec:
        return self.dense_mlp()

    def dense_mlp(self) -> MLPSpec:
        return MLPSpec("mlp", self.hidden_size, self.intermediate_size, ("gate_proj", "up_proj", "down_proj"))

    def experts(self, count_field: str, per_token_field: str, width: int) -> ExpertsSpec:
        """With a plain router. The fields are given by name, since a message needs that."""
        count, per_token = getattr(self, count_field), getattr(self, per_token_field)
        if count * self.num_hidden_layers > MAX_EXPERTS:
            raise InputError(f"{count_field}: is past the limit of {MAX_EXPERTS:,} in all layers; restore the file")
        if not 0 < per_token <= count:
            raise InputError(f"{per_token_field}: must be from 1 to {count_field}")
        return ExpertsSpec("mlp", count, per_token, replace(self.dense_mlp(), name="experts", intermediate_size=width))

    def shared_expert(self, name: str, width: int) -> MLPSpec | None:
        return replace(self.dense_mlp(), name=name, intermediate_size=width) if width else None

    def layer_type(self, listed: list[str] | None, index: int, default: str, known: tuple[str, ...]) -> str:
        """`listed` is the file's `layer_types`, which comes before the family's own pattern."""
        if listed is None:
            return default
        if len(listed) != self.num_hidden_layers or listed[index] not in known:
            raise InputError(f"layer_types: expected {self.num_hidden_layers} entries, each {' or '.join(known)}")
        return listed[index]

    def window_of(self, listed: list[str] | None, index: int, slides: bool, window: int | None) -> int | None:
        """`slides` is what the family's own pattern says of this layer."""
        known = (FULL, SLIDING) if window else (FULL,)
        return window if self.layer_type(listed, index, SLIDING if slides else FULL, known) == SLIDING else None
