"""The tensors of a GGUF file, and how each comes from ours."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from paddle_sft.exporting.llama_cpp.refusals import traits_of
from paddle_sft.exporting.llama_cpp.rope import rope_tensors
from paddle_sft.exporting.llama_cpp.traits import Traits, full_attention
from paddle_sft.models.gemma4_spec import Gemma4LayerSpec
from paddle_sft.models.shapes import EMBEDDING, HEAD, LAYER_EMBEDDING, weight_shapes
from paddle_sft.models.spec import (
    AttentionSpec,
    DeltaNetSpec,
    ExpertsSpec,
    LatentAttentionSpec,
    LayerSpec,
    LinearSpec,
    MLPSpec,
    ModelSpec,
    NormSpec,
)

_ATTENTION_NAMES = {
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "qkv_proj": "attn_qkv",
    "o_proj": "attn_output",
    "q_norm": "attn_q_norm",
    "k_norm": "attn_k_norm",
    "q_a_proj": "attn_q_a",
    "q_a_layernorm": "attn_q_a_norm",
    "q_b_proj": "attn_q_b",
    "kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "kv_a_layernorm": "attn_kv_a_norm",
}


class Change(NamedTuple):
    """Of values or columns. `undo` is given the shape that the file has."""

    do: Callable[[np.ndarray], np.ndarray]
    undo: Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False)
class FileTensor:
    name: str
    shape: tuple[int, ...]
    # Our weights: one; one for each expert; or none, if it has `values` of its own.
    sources: tuple[str, ...]
    is_float32: bool
    # The rows of the source that it holds, in its order. By default all, as they are.
    rows: np.ndarray | None = None
    change: Change | None = None
    is_stack: bool = False
    values: np.ndarray | None = None

    @property
    def keeps_rows(self) -> bool:
        """Whether `make` may also be given matrices whose rows are already encoded."""
        return self.change is None and not self.is_float32

    def make(self, *arrays: np.ndarray) -> np.ndarray:
        if self.values is not None:
            return self.values
        if self.is_stack:
            return np.stack(arrays)
        picked = arrays[0] if self.rows is None else arrays[0][self.rows]
        return np.ascontiguousarray(self.change.do(picked) if self.change else picked).reshape(*self.shape[:-1], -1)


def file_tensors(spec: ModelSpec) -> list[FileTensor]:
    traits, rotary = traits_of(spec), full_attention(spec).rotary
    assert rotary
    whole = _Names(weight_shapes(spec), "", "")
    tensors = [FileTensor(name, a.shape, (), True, values=a) for name, a in rope_tensors(rotary, traits).items()]
    tensors += [whole.tensor("token_embd.weight", EMBEDDING)]
    if spec.layer_inputs:
        tensors += [whole.tensor("per_layer_token_embd.weight", LAYER_EMBEDDING)]
        tensors += whole.linear("per_layer_model_proj", "model.per_layer_model_projection")
        tensors += whole.within("model").norm("per_layer_proj_norm", spec.layer_inputs.norm)
    for index, layer in enumerate(spec.layers):
        tensors += _of_layer(_Names(whole.shapes, f"blk.{index}.", f"model.layers.{index}."), layer, spec, traits)
    tensors += whole.within("model").norm("output_norm", spec.norm)
    if traits.needs_head or not spec.tied_embeddings:
        tensors += [whole.tensor("output.weight", EMBEDDING if spec.tied_embeddings else HEAD)]
    return tensors


class _Names(NamedTuple):
    """A place in the model: what the names there start with, in the file and among ours."""

    shapes: dict[str, tuple[int, ...]]
    theirs: str
    ours: str

    def within(self, name: str) -> "_Names":
        return self._replace(ours=f"{self.ours}{name}.")

    def tensor(
        self,
        name: str,
        source: str,
        rows: np.ndarray | None = None,
        change: Change | None = None,
        shape: tuple[int, ...] | None = None,
        is_float32: bool = False,
    ) -> FileTensor:
        own = self.shapes[self.ours + source]
        shape = shape or (own if rows is None else (len(rows), *own[1:]))
        return FileTensor(self.theirs + name, shape, (self.ours + source,), is_float32 or len(shape) == 1, rows, change)

    def linear(
        self,
        name: str,
        source: str,
        rows: np.ndarray | None = None,
        change: Change | None = None,
        is_float32: bool = False,
    ) -> list[FileTensor]:
        kinds = [kind for kind in ("weight", "bias") if f"{self.ours}{source}.{kind}" in self.shapes]
        return [self.tensor(f"{name}.{kind}", f"{source}.{kind}", rows, change, None, is_float32) for kind in kinds]

    def norm(self, name: str, norm: NormSpec | None, factor: float = 1.0) -> list[FileTensor]:
        """The file holds the gain itself."""
        if norm is None:
            return []
        offset = norm.gain_offset
        change = Change(lambda weight: (weight + offset) * factor, lambda gain: gain / factor - offset)
        return [self.tensor(f"{name}.weight", f"{norm.name}.weight", change=change)]


def _of_layer(names: _Names, layer: LayerSpec, spec: ModelSpec, traits: Traits) -> Iterator[FileTensor]:
    attention, within = layer.attention, names.within(layer.attention.name)
    yield from names.norm("attn_norm", layer.attention_norm)
    if isinstance(attention, DeltaNetSpec):
        yield from _of_delta_net(within, attention, traits)
    else:
        yield from _of_attention(within, attention, spec, traits)
    yield from names.norm("post_attention_norm", layer.attention_output_norm)
    yield from names.norm(traits.mlp_norm, layer.mlp_norm)
    yield from _of_mlp(names, layer.mlp) if isinstance(layer.mlp, MLPSpec) else _of_experts(names, layer.mlp)
    yield from names.norm("post_ffw_norm", layer.mlp_output_norm)
    if isinstance(layer, Gemma4LayerSpec):
        yield from _of_gemma4(names, layer)


def _of_attention(names: _Names, attention: AttentionSpec, spec: ModelSpec, traits: Traits) -> Iterator[FileTensor]:
    factors = _folded_factors(attention, spec, traits)
    for part in attention.parts():
        factor = factors.get(part.name, 1.0)
        if isinstance(part, NormSpec):
            yield from names.norm(_ATTENTION_NAMES[part.name], part, float(factor))
        elif not isinstance(part, LinearSpec):
            yield names.tensor("attn_sinks.weight", part.name)
        elif isinstance(attention, LatentAttentionSpec) and part.name == "kv_b_proj":
            yield from _of_latent_heads(names, attention)
        else:
            rows = _paired_rows(part, attention, traits)
            yield from names.linear(_ATTENTION_NAMES[part.name], part.name, rows, _scaling(factor))


def _folded_factors(attention: AttentionSpec, spec: ModelSpec, traits: Traits) -> dict[str, float | np.ndarray]:
    """By part, and perhaps by row: what makes up for a number that a file cannot state."""
    if traits.layers_of_27b:
        size = spec.hidden_size // attention.heads if spec.num_layers == traits.layers_of_27b else attention.head_dim
        return {"q_norm" if attention.qk_norms else "q_proj": attention.query_scale * math.sqrt(size)}
    if isinstance(attention, LatentAttentionSpec) and spec.norm:
        # llama.cpp has one epsilon for all norms. A larger input is the same to a norm as a smaller epsilon.
        own = next(part.epsilon for part in attention.parts() if isinstance(part, NormSpec))
        factor = math.sqrt(spec.norm.epsilon / own)
        by_row = np.repeat([factor, 1], [attention.kv_rank, attention.rotary.head_dim]).astype(np.float32)
        return {"q_a_proj": factor, "kv_a_proj_with_mqa": by_row[:, None]}
    return {}


def _scaling(factor: float | np.ndarray) -> Change | None:
    return None if np.allclose(factor, 1, rtol=1e-7, atol=0) else Change(lambda a: a * factor, lambda a: a / factor)


def _paired_rows(part: LinearSpec, attention: AttentionSpec, traits: Traits) -> np.ndarray | None:
    """The order that makes neighbours of the channels that rope turns together, where llama.cpp wants that."""
    rotary = attention.rotary
    is_rotated = part.name in ("q_proj", "k_proj", "q_b_proj", "kv_a_proj_with_mqa")
    if not (rotary and is_rotated) or rotary.pairs_neighbours == traits.pairs_neighbours:
        return None
    rows = np.arange(part.outputs).reshape(-1, part.outputs if part.name.startswith("kv_a") else attention.head_dim)
    # Either the whole head turns, or under latent attention its end.
    halves = rows[:, -rotary.head_dim :].reshape(len(rows), 2, -1)
    return np.hstack([rows[:, : -rotary.head_dim], halves.swapaxes(1, 2).reshape(len(rows), -1)]).ravel()


def _of_latent_heads(names: _Names, attention: LatentAttentionSpec) -> Iterator[FileTensor]:
    """llama.cpp takes the queries into the narrow space, by the transpose of each head's matrix of keys."""
    heads, rank, plain = attention.heads, attention.kv_rank, attention.head_dim - attention.rotary.head_dim
    keys, values = np.hsplit(np.arange(heads * (plain + attention.value_dim)).reshape(heads, -1), [plain])
    transposing = Change(
        lambda rows: rows.reshape(heads, plain, rank).swapaxes(1, 2),
        lambda held: held.reshape(heads, rank, plain).swapaxes(1, 2).reshape(-1, rank),
    )
    yield names.tensor("attn_k_b.weight", "kv_b_proj.weight", keys.ravel(), transposing, (heads, rank, plain))
    yield names.tensor("attn_v_b.weight", "kv_b_proj.weight", values.ravel(), shape=(heads, attention.value_dim, rank))


def _of_delta_net(names: _Names, net: DeltaNetSpec, traits: Traits) -> Iterator[FileTensor]:
    heads, keys = np.arange(net.value_heads), net.key_heads * net.key_dim
    is_reordered = traits.tiles_value_heads and 1 < net.key_heads < net.value_heads
    if is_reordered:
        heads = heads.reshape(net.key_heads, net.group).T.ravel()
    values = (heads[:, None] * net.value_dim + np.arange(net.value_dim)).ravel()
    channels = np.concatenate([np.arange(2 * keys), 2 * keys + values])
    if net.is_fused_by_head:
        by_head = np.arange(len(channels) + len(values)).reshape(net.key_heads, -1)
        *convolved, gate = np.hsplit(by_head, np.cumsum([net.key_dim, net.key_dim, net.group * net.value_dim]))
        yield from names.linear("attn_qkv", "in_proj_qkvz", np.concatenate(convolved, axis=None))
        yield from names.linear("attn_gate", "in_proj_qkvz", gate.ravel())
        yield from names.linear("ssm_ba", "in_proj_ba")
    else:
        yield from names.linear("attn_qkv", "in_proj_qkv", channels)
        yield from names.linear("attn_gate", "in_proj_z", values)
        yield from names.linear("ssm_beta", "in_proj_b", heads)
        yield from names.linear("ssm_alpha", "in_proj_a", heads)
    yield names.tensor("ssm_conv1d.weight", "conv1d.weight", channels, None, (len(channels), net.conv_width), True)
    yield names.tensor("ssm_a", "A_log", heads, Change(lambda log: -np.exp(log), lambda decay: np.log(-decay)))
    yield names.tensor("ssm_dt.bias", "dt_bias", heads)
    yield names.tensor("ssm_norm.weight", "norm.weight")
    columns = Change(lambda rows: rows[:, values], lambda rows: rows[:, np.argsort(values)])
    yield from names.linear("ssm_out", "out_proj", change=columns if is_reordered else None)


def _projections(mlp: MLPSpec) -> dict[str, str]:
    """Ours, by llama.cpp's word. It calls a fused layer `up`."""
    words = ["up", "down"] if mlp.is_fused else ["gate", "up", "down"]
    return {word: part.name for word, part in zip(words, mlp.parts(), strict=True)}


def _of_mlp(names: _Names, mlp: MLPSpec, ending: str = "") -> Iterator[FileTensor]:
    for word, source in _projections(mlp).items():
        yield from names.within(mlp.name).linear(f"ffn_{word}{ending}", source)


def _of_experts(names: _Names, mixture: ExpertsSpec) -> Iterator[FileTensor]:
    names, router, expert = names.within(mixture.name), mixture.router, mixture.expert
    yield from names.linear("ffn_gate_inp", router.name, is_float32=True)
    if router.choice_bias:
        yield names.tensor("exp_probs_b.bias", router.choice_bias.name, shape=(mixture.count,))
    for word, source in _projections(expert).items():
        for kind in ("weight", "bias") if expert.bias else ("weight",):
            sources = tuple(f"{names.ours}{expert.name}.{index}.{source}.{kind}" for index in range(mixture.count))
            shape = mixture.count, *names.shapes[sources[0]]
            yield FileTensor(f"{names.theirs}ffn_{word}_exps.{kind}", shape, sources, kind == "bias", is_stack=True)
    if mixture.shared:
        yield from _of_mlp(names, mixture.shared, "_shexp")
    if mixture.shared_gate:
        yield names.tensor("ffn_gate_inp_shexp.weight", f"{mixture.shared_gate}.weight", shape=(expert.hidden_size,))


def _of_gemma4(names: _Names, layer: Gemma4LayerSpec) -> Iterator[FileTensor]:
    if side := layer.experts:
        yield from names.norm("post_ffw_norm_1", side.dense_output_norm)
        yield from names.norm("pre_ffw_norm_2", side.input_norm)
        yield names.tensor("ffn_gate_inp.scale", "router.scale")
        yield from _of_experts(names, side.mixture)
        yield names.tensor("ffn_down_exps.scale", "router.per_expert_scale")
        yield from names.norm("post_ffw_norm_2", side.output_norm)
    if branch := layer.input_branch:
        yield from names.linear("inp_gate", "per_layer_input_gate")
        yield from names.linear("proj", branch.name)
        yield from names.norm("post_norm", branch.output_norm)
    yield names.tensor("layer_output_scale.weight", "layer_scalar")
