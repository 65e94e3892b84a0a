"""A model, layer by layer. Its modules, shapes, memory, quantization sites and parallel plan all follow from this.

A field with a default is a switch, and the default is what Llama does. A `name` is that of the weight files.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple

from paddle_sft.formats.ernie_config import implied_fields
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
    # Of a fused layer: the widths of its parts. A tensor-parallel rank holds its share of each.
    sections: tuple[int, ...] = ()
    # Also where the rest of the model computes in 16 bits.
    in_float32: bool = False


@dataclass(frozen=True)
class NormSpec:
    """RMSNorm over the last axis."""

    name: str
    size: int
    epsilon: float
    # The gain is this plus the weight.
    gain_offset: float = 0.0
    # It normalises all heads together, of which a tensor-parallel rank has only some.
    spans_heads: bool = False
    # LayerNorm: the mean is taken away first, and a bias is added last.
    is_centered: bool = False


@dataclass(frozen=True)
class TensorSpec:
    """A tensor of the files that belongs to no linear layer and no norm. Its `name` may have dots."""

    name: str
    shape: tuple[int, ...]
    # Tensor parallelism divides the first axis, or each of its `sections`.
    is_split: bool = False
    sections: tuple[int, ...] = ()
    # It is never trained, and always float32.
    is_constant: bool = False


Weighted = LinearSpec | NormSpec | TensorSpec


@dataclass(frozen=True)
class RotarySpec:
    """Rotary positions (RoPE) on `head_dim` channels of a head. Any others stay as they are."""

    head_dim: int
    theta: float
    rope_type: str = "default"
    # As `config.json` has them, for the types that take them.
    factor: float = 1
    low_freq_factor: float = 0
    high_freq_factor: float = 0
    original_max_position_embeddings: float = 0
    short_factor: tuple[float, ...] = ()
    long_factor: tuple[float, ...] = ()
    # Of yarn: from the first of these pairs to the second, frequencies pass over to being divided by `factor`.
    ramp: tuple[float, float] | None = None
    # On the cosines and the sines.
    attention_factor: float = 1.0
    # So many of the slowest pairs do not turn.
    still_pairs: int = 0
    # A pair is the channels 2i and 2i + 1, in place of i and i + head_dim / 2.
    pairs_neighbours: bool = False
    # β, where a query is multiplied by 1 + β ln(1 + position // original_max_position_embeddings).
    query_growth: float = 0.0


@dataclass(frozen=True)
class AttentionSpec:
    """Grouped-query attention (GQA): each key and value head serves `heads / kv_heads` query heads."""

    name: ClassVar[str] = "self_attn"
    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    rotary: RotarySpec | None
    # In place of 1 / sqrt(head_dim).
    score_scale: float | None = None
    # c, where a scaled score x becomes c tanh(x / c).
    score_cap: float | None = None
    # How many tokens a token sees, itself included.
    window: int | None = None
    dropout: float = 0.0
    qkv_bias: bool = False
    output_bias: bool = False
    # One layer, `qkv_proj`, gives all queries, then all keys, then all values.
    is_fused: bool = False
    # Of the queries and the keys, ahead of the rotation.
    qk_norms: tuple[NormSpec, NormSpec] | None = None
    # Each head has one more logit in its softmax, which carries no value.
    has_sinks: bool = False
    # `q_proj` gives each head a query and then a gate, whose sigmoid multiplies the head's output.
    has_output_gate: bool = False

    @property
    def query_scale(self) -> float:
        return self.head_dim**-0.5 if self.score_scale is None else self.score_scale

    def parts(self) -> list[Weighted]:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        widths = {"q_proj": queries * (2 if self.has_output_gate else 1), "k_proj": keys, "v_proj": keys}
        return [
            *_widening(self.hidden_size, widths, self.qkv_bias, "qkv_proj" if self.is_fused else None),
            LinearSpec("o_proj", queries, self.hidden_size, self.output_bias, "row"),
            *(self.qk_norms or ()),
            *([TensorSpec("sinks", (self.heads,), is_split=True)] if self.has_sinks else []),
        ]


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec(AttentionSpec):
    """Multi-head latent attention (MLA): keys and values come from one narrow vector, and queries may too.

    The last channels of a head are the rotated ones, and all heads share that part of the key.
    """

    rotary: RotarySpec
    query_rank: int | None
    kv_rank: int
    value_dim: int

    def parts(self) -> list[Weighted]:
        hidden, queries, rotated = self.hidden_size, self.heads * self.head_dim, self.rotary.head_dim
        to_queries: list[Weighted] = [LinearSpec("q_proj", hidden, queries, split="column")]
        if self.query_rank:
            to_queries = [
                LinearSpec("q_a_proj", hidden, self.query_rank, self.qkv_bias),
                NormSpec("q_a_layernorm", self.query_rank, 1e-6),
                LinearSpec("q_b_proj", self.query_rank, queries, split="column"),
            ]
        of_head = self.head_dim - rotated + self.value_dim
        return [
            *to_queries,
            LinearSpec("kv_a_proj_with_mqa", hidden, self.kv_rank + rotated, self.qkv_bias),
            NormSpec("kv_a_layernorm", self.kv_rank, 1e-6),
            LinearSpec("kv_b_proj", self.kv_rank, self.heads * of_head, split="column"),
            LinearSpec("o_proj", self.heads * self.value_dim, hidden, self.output_bias, "row"),
        ]


@dataclass(frozen=True)
class DeltaNetSpec:
    """A gated delta net, in place of attention: a short causal convolution, and then a state for each value head."""

    name: ClassVar[str] = "linear_attn"
    rotary: ClassVar[None] = None
    dropout: ClassVar[float] = 0.0
    hidden_size: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    # Of the norm of each head's output.
    epsilon: float
    # `in_proj_qkvz` and `in_proj_ba`, each ordered by key head, stand for the four input projections.
    is_fused_by_head: bool = False

    @property
    def group(self) -> int:
        """How many consecutive value heads a key head serves."""
        return self.value_heads // self.key_heads

    def parts(self) -> list[Weighted]:
        hidden, heads = self.hidden_size, self.value_heads
        keys, values = self.key_heads * self.key_dim, heads * self.value_dim
        convolved = {"q": keys, "k": keys, "v": values}
        channels = sum(convolved.values())
        if self.is_fused_by_head:
            inputs = _widening(hidden, {"in_proj_qkvz": channels + values, "in_proj_ba": 2 * heads}, False, None)
        else:
            others = {"in_proj_z": values, "in_proj_b": heads, "in_proj_a": heads}
            inputs = _widening(hidden, convolved, False, "in_proj_qkv") + _widening(hidden, others, False, None)
        return [
            *inputs,
            TensorSpec("conv1d.weight", (channels, 1, self.conv_width), True, tuple(convolved.values())),
            *(TensorSpec(name, (heads,), is_split=True) for name in ("A_log", "dt_bias")),
            NormSpec("norm", self.value_dim, self.epsilon),
            LinearSpec("out_proj", values, hidden, split="row"),
        ]


@dataclass(frozen=True)
class ClampedGate:
    """(up + 1) * gate * sigmoid(slope * gate), with the gate at most `limit` and up within ±`limit`."""

    limit: float
    slope: float


@dataclass(frozen=True)
class MLPSpec:
    """down(activation(gate(x)) * up(x)); or, with no gate, down(activation(up(x)))."""

    name: str
    hidden_size: int
    intermediate_size: int
    # Of the gate, if there is one, and of the up and down projections.
    names: tuple[str, ...]
    bias: bool = False
    activation: Literal["silu", "gelu_tanh", "gelu", "relu"] | ClampedGate = "silu"
    # One layer, `gate_up_proj`, gives the gate and then up.
    is_fused: bool = False

    @property
    def has_gate(self) -> bool:
        return len(self.names) == 3

    def parts(self) -> list[LinearSpec]:
        widths = dict.fromkeys(self.names[:-1], self.intermediate_size)
        return [
            *_widening(self.hidden_size, widths, self.bias, "gate_up_proj" if self.is_fused else None),
            LinearSpec(self.names[-1], self.intermediate_size, self.hidden_size, self.bias, "row"),
        ]


def _widening(inputs: int, widths: dict[str, int], bias: bool, fused_name: str | None) -> list[LinearSpec]:
    if fused_name:
        return [LinearSpec(fused_name, inputs, sum(widths.values()), bias, "column", tuple(widths.values()))]
    return [LinearSpec(name, inputs, width, bias, "column") for name, width in widths.items()]


@dataclass(frozen=True)
class RouterSpec:
    """It scores the experts for a token. The best are chosen, and their scores become their weights."""

    name: str = "gate"
    bias: bool = False
    in_float32: bool = False
    scores: Literal["softmax", "sigmoid"] = "softmax"
    # It is added to the scores for the choice, but not for the weights.
    choice_bias: TensorSpec | None = None
    # The experts form so many groups, and the choice is among the best of them. A group's score is its best two's.
    groups: int = 1
    groups_per_token: int = 1
    # The weights are divided by their sum, or by `least_sum` if that is larger, and then multiplied by `factor`.
    renormalizes: bool = True
    least_sum: float = 0.0
    factor: float = 1.0


@dataclass(frozen=True)
class ExpertsSpec:
    """A mixture of experts (MoE). A router sends each token to `per_token` of `count` copies of `expert`."""

    name: str
    count: int
    per_token: int
    expert: MLPSpec
    router: RouterSpec = RouterSpec()
    # An MLP that every token goes through, and the name of a linear layer whose sigmoid multiplies its output.
    shared: MLPSpec | None = None
    shared_gate: str | None = None

    def parts(self) -> list[Weighted | MLPSpec]:
        router, hidden = self.router, self.expert.hidden_size
        gate = LinearSpec(self.shared_gate, hidden, 1) if self.shared_gate else None
        return [
            LinearSpec(router.name, hidden, self.count, router.bias, in_float32=router.in_float32),
            *(replace(self.expert, name=f"{self.expert.name}.{i}") for i in range(self.count)),
            *filter(None, [self.shared, gate, router.choice_bias]),
        ]


class Carried(NamedTuple):
    """A tensor `[tokens, width]` that reaches a layer beside the residual stream."""

    name: str
    layer: int
    width: int
    # A tensor-parallel rank has only its share of the width.
    is_split: bool = False


LayerPart = Weighted | AttentionSpec | DeltaNetSpec | MLPSpec | ExpertsSpec


@dataclass(frozen=True)
class LayerSpec:
    """Two branches, each of which reads the residual stream through its norm and adds its output to the stream."""

    attention_norm: NormSpec | None
    attention: AttentionSpec | DeltaNetSpec
    mlp_norm: NormSpec | None
    mlp: MLPSpec | ExpertsSpec
    # On each branch's output, in this order.
    attention_output_norm: NormSpec | None = None
    mlp_output_norm: NormSpec | None = None
    residual_dropout: float = 0.0
    residual_scale: float = 1.0
    # The output norms come after the residual sums, in place of ahead of them.
    norms_sums: bool = False
    # What it is called with, and what it returns, beyond the stream.
    takes: tuple[Carried, ...] = ()
    gives: tuple[Carried, ...] = ()

    def parts(self) -> list[LayerPart]:
        attending = self.attention_norm, self.attention, self.attention_output_norm
        return [part for part in (*attending, self.mlp_norm, self.mlp, self.mlp_output_norm) if part]


Composite = LayerSpec | AttentionSpec | DeltaNetSpec | MLPSpec | ExpertsSpec


@dataclass(frozen=True)
class LayerInputsSpec:
    """An input for each layer: its slice of a second embedding, and its normed slice of a projection of the first."""

    norm: NormSpec

    def of_layer(self, index: int) -> Carried:
        return Carried("input", index, self.norm.size)


@dataclass(frozen=True)
class ModelSpec:
    """An embedding, `layers`, a last norm and a head."""

    vocab_size: int
    hidden_size: int
    max_positions: int
    layers: tuple[LayerSpec, ...]
    norm: NormSpec | None
    # What `config.json` said, to be written again. Of a multimodal model, its `text_config`.
    source: dict[str, Any]
    tied_embeddings: bool = False
    embedding_scale: float = 1.0
    # Of the embedding and the head, if `project_in` and `project_out` lie between them and the layers.
    projected_width: int | None = None
    # With learned positions, the row of `embed_positions` that stands for position 0.
    first_position_row: int | None = None
    layer_inputs: LayerInputsSpec | None = None
    logit_scale: float = 1.0
    # c, where a scaled logit x becomes c tanh(x / c).
    logit_cap: float | None = None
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
    def embedding_width(self) -> int:
        return self.projected_width or self.hidden_size

    @property
    def mixtures(self) -> list[ExpertsSpec]:
        return [part for layer in self.layers for part in layer.parts() if isinstance(part, ExpertsSpec)]

    def carried_into(self, start: int) -> list[Carried]:
        """What the layers from `start` on need from ahead of them."""
        given = {one for layer in self.layers[start:] for one in layer.gives}
        return list(dict.fromkeys(one for layer in self.layers[start:] for one in layer.takes if one not in given))

    @property
    def rotaries(self) -> list[RotarySpec | None]:
        """The distinct ones. Layers with the same share their angles."""
        return list(dict.fromkeys(layer.attention.rotary for layer in self.layers))

    @property
    def longest_short_row(self) -> int | None:
        """Under longrope, every token of a longer row has other angles."""
        limits = (r.original_max_position_embeddings for r in self.rotaries if r and r.rope_type == "longrope")
        return next(map(int, limits), None)

    def with_quantization(self, described: dict[str, Any] | None) -> "ModelSpec":
        source = {name: value for name, value in self.source.items() if name != "quantization_config"}
        source |= {"quantization_config": described} if described else {}
        return replace(self, quantization=parse_quantization(described, self.layout), source=source)

    def config_json(self, dtype: str) -> dict[str, Any]:
        fields = {name: value for name, value in self.source.items() if name != "auto_map"}
        types = {"torch_dtype": dtype}
        if (wrapper := self.layout.wrapper) is not None:
            # transformers looks for these two outside `text_config`.
            tying = {"tie_word_embeddings": self.tied_embeddings}
            quantization = {name: fields.pop(name) for name in fields.keys() & {"quantization_config"}}
            fields = {**wrapper, **tying, **quantization, "text_config": {**_without_dtype(fields), **tying, **types}}
        return {**_without_dtype(fields), **implied_fields(self.source), **self.notes, **types}


def _without_dtype(config: dict[str, Any]) -> dict[str, Any]:
    """Every transformers reads `torch_dtype`. To FastDeploy, `dtype` means Paddle's layout, and it refuses both."""
    fields = {name: _without_dtype(value) if isinstance(value, dict) else value for name, value in config.items()}
    if (stated := fields.pop("dtype", None)) is not None:
        fields["torch_dtype"] = stated
    return fields
