"""A model, layer by layer. Its modules, shapes, memory, quantization sites and parallel plan all follow from this.

A field with a default is a switch, and the default is what Llama does. A `name` is that of the weight files.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal

from paddle_sft.formats.file_layout import FileLayout
from paddle_sft.formats.quantized_config import Quantization, parse_quantization


@dataclass(frozen=True)
class LinearSpec:
    name: str
    inputs: int
    outputs: int
    bias: bool = False
    # Tensor parallelism divides the outputs of a column-parallel layer, and the inputs of a row-parallel one.
    # A branch ends in row-parallel layers, and what follows them in it must be linear. Any other weight stays whole.
    split: Literal["column", "row"] | None = None


@dataclass(frozen=True)
class NormSpec:
    """RMSNorm over the last axis."""

    name: str
    size: int
    epsilon: float


@dataclass(frozen=True)
class RotarySpec:
    """Rotary positions (RoPE). The numbers after `rope_type` are those that it takes in `config.json`."""

    head_dim: int
    theta: float
    rope_type: str = "default"
    factor: float = 1
    low_freq_factor: float = 0
    high_freq_factor: float = 0
    original_max_position_embeddings: float = 0


@dataclass(frozen=True)
class AttentionSpec:
    """Grouped-query attention (GQA): each key and value head serves `heads / kv_heads` query heads."""

    name: ClassVar[str] = "self_attn"
    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    rotary: RotarySpec
    # In place of 1 / sqrt(head_dim).
    score_scale: float | None = None
    # How many tokens a token sees, itself included.
    window: int | None = None
    dropout: float = 0.0
    qkv_bias: bool = False
    output_bias: bool = False
    # Of each head's queries and keys, ahead of the rotation. Norms over all heads together would be a new switch.
    qk_norms: tuple[NormSpec, NormSpec] | None = None

    @property
    def query_scale(self) -> float:
        return self.head_dim**-0.5 if self.score_scale is None else self.score_scale

    def parts(self) -> list[LinearSpec | NormSpec]:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        widths = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        return [
            *(LinearSpec(name, self.hidden_size, width, self.qkv_bias, "column") for name, width in widths.items()),
            LinearSpec("o_proj", queries, self.hidden_size, self.output_bias, "row"),
            *(self.qk_norms or ()),
        ]


@dataclass(frozen=True)
class MLPSpec:
    """SwiGLU: down(silu(gate(x)) * up(x))."""

    name: str
    hidden_size: int
    intermediate_size: int
    # Of the gate, up and down projections.
    names: tuple[str, str, str]
    bias: bool = False

    def parts(self) -> list[LinearSpec]:
        (gate, up, down), sizes = self.names, (self.hidden_size, self.intermediate_size)
        widening = [LinearSpec(name, *sizes, self.bias, "column") for name in (gate, up)]
        return [*widening, LinearSpec(down, self.intermediate_size, self.hidden_size, self.bias, "row")]


@dataclass(frozen=True)
class ExpertsSpec:
    """A mixture of experts (MoE). A router sends each token to `per_token` of `count` copies of `expert`."""

    name: str
    count: int
    per_token: int
    expert: MLPSpec

    @property
    def router(self) -> LinearSpec:
        return LinearSpec("gate", self.expert.hidden_size, self.count)

    def parts(self) -> list[LinearSpec | MLPSpec]:
        return [self.router, *(replace(self.expert, name=f"{self.expert.name}.{i}") for i in range(self.count))]


@dataclass(frozen=True)
class LayerSpec:
    """Two branches, each of which reads the residual stream through its norm and adds its output to the stream."""

    attention_norm: NormSpec
    attention: AttentionSpec
    mlp_norm: NormSpec
    mlp: MLPSpec | ExpertsSpec
    # On each branch's output.
    residual_scale: float = 1.0

    def parts(self) -> list[NormSpec | AttentionSpec | MLPSpec | ExpertsSpec]:
        return [self.attention_norm, self.attention, self.mlp_norm, self.mlp]


@dataclass(frozen=True)
class ModelSpec:
    """An embedding, `layers`, a last norm and a head."""

    vocab_size: int
    hidden_size: int
    max_positions: int
    layers: tuple[LayerSpec, ...]
    norm: NormSpec
    # What `config.json` said, to be written again. Of a multimodal model, its `text_config`.
    source: dict[str, Any]
    tied_embeddings: bool = False
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    # Of the auxiliary loss that keeps the experts' loads even.
    aux_loss_weight: float = 0.0
    quantization: Quantization | None = None
    layout: FileLayout = field(default_factory=FileLayout)
    # What an objective changes. It may let tokens see those after them, and add weights, by name and shape.
    is_causal: bool = True
    extra_weights: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    # What it stores with the model, under its own name.
    notes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def mixtures(self) -> list[ExpertsSpec]:
        return [layer.mlp for layer in self.layers if isinstance(layer.mlp, ExpertsSpec)]

    def with_quantization(self, described: dict[str, Any] | None) -> "ModelSpec":
        source = {name: value for name, value in self.source.items() if name != "quantization_config"}
        source |= {"quantization_config": described} if described else {}
        return replace(self, quantization=parse_quantization(described, self.layout), source=source)

    def config_json(self, dtype: str) -> dict[str, Any]:
        fields = {name: value for name, value in self.source.items() if name != "auto_map"}
        types = {"dtype": dtype, "torch_dtype": dtype}
        if (wrapper := self.layout.wrapper) is not None:
            # transformers looks for these two outside `text_config`.
            tying = {"tie_word_embeddings": self.tied_embeddings}
            quantization = {name: fields.pop(name) for name in fields.keys() & {"quantization_config"}}
            fields = {**wrapper, **tying, **quantization, "text_config": {**fields, **tying, **types}}
        return {**fields, **self.notes, **types}
