"""What a pass keeps of each token for the backward pass, block by block. Nothing here imports Paddle."""

from dataclasses import dataclass

import numpy as np

from paddle_sft.config.settings import SFTConfig
from paddle_sft.kernels.sizes import QUERY_BLOCK, suits_flash_attention
from paddle_sft.models.gemma4_spec import Gemma4LayerSpec
from paddle_sft.models.spec import (
    AttentionSpec,
    ClampedGate,
    DeltaNetSpec,
    ExpertsSpec,
    LatentAttentionSpec,
    LayerSpec,
    LinearSpec,
    MLPSpec,
    ModelSpec,
    NormSpec,
)

# A narrower model's activations are too small to be worth any rounding.
LEAN_FROM_WIDTH = 1024


def is_lean(config: SFTConfig, architecture: ModelSpec) -> bool:
    """Whether a CPU makes the norms' outputs again for the backward pass, and keeps the gate's inputs in bfloat16."""
    return config.adapts_small_base and architecture.hidden_size >= LEAN_FROM_WIDTH


@dataclass(frozen=True)
class Activations:
    """Its methods give bytes on one rank."""

    # Of a value in the type that the model computes in.
    value_bytes: int
    tensor_ranks: int
    on_cpu: bool
    row_lengths: np.ndarray
    # See `is_lean`.
    is_lean: bool = False

    def of_token(self, architecture: ModelSpec, recomputes: bool) -> float:
        """A pipeline's first stage holds a pass for every stage."""
        of_kind = {layer: self._in_layer(layer) for layer in set(architecture.layers)}
        layers = [of_kind[layer] for layer in architecture.layers]
        streams = len(layers) * architecture.hidden_size * self.value_bytes
        # The layers' own inputs are made for all at once, from a projection that its norm keeps.
        inputs = self._whole(3 * len(layers) * architecture.layer_inputs.norm.size) if architecture.layer_inputs else 0
        return inputs + (streams + 2 * max(layers) if recomputes else sum(layers) + max(layers))

    def of_long_row(self, architecture: ModelSpec) -> float:
        """The scores of one block of queries and their gradients, while portable attention recomputes them."""
        if (longest := int(self.row_lengths.max())) <= QUERY_BLOCK:
            return 0
        attentions = (layer.attention for layer in architecture.layers if isinstance(layer.attention, AttentionSpec))
        sizes = [
            spec.heads * min(longest, QUERY_BLOCK + (spec.window or longest)) * (self._of_score(spec) + 8)
            for spec in attentions
            if self._is_portable(spec)
        ]
        return QUERY_BLOCK * max(sizes, default=0) / self.tensor_ranks

    def _in_layer(self, layer: LayerSpec) -> float:
        total = 0.0
        for part in layer.parts():
            if isinstance(part, NormSpec | LinearSpec):
                total += self._whole(part.size if isinstance(part, NormSpec) else part.inputs + part.outputs)
            elif isinstance(part, AttentionSpec):
                total += self._whole(part.hidden_size) + self._in_attention(part) + self._scores(part)
            elif isinstance(part, DeltaNetSpec):
                total += self._whole(part.hidden_size) + self._in_delta_net(part)
            elif isinstance(part, MLPSpec):
                total += self._whole(part.hidden_size) + self._in_mlp(part)
            elif isinstance(part, ExpertsSpec):
                total += self._whole(part.expert.hidden_size) + self._in_experts(part)
        if self.is_lean:
            total -= self._whole(sum(norm.size for norm in (layer.attention_norm, layer.mlp_norm) if norm))
        if isinstance(layer, Gemma4LayerSpec):
            # Of `layer_scalar`, and of the third branch.
            total += self._whole(hidden := layer.attention.hidden_size)
            if layer.input_branch:
                total += self._whole(hidden) + self._split(3 * layer.input_branch.own_input.width)
        return total

    def _in_attention(self, spec: AttentionSpec) -> float:
        if isinstance(spec, LatentAttentionSpec):
            # Each head has its own key and value, all as wide as the wider of them. Each latent is normed.
            heads = spec.heads * (4 * max(spec.head_dim, spec.value_dim) + spec.value_dim)
            return self._split(heads) + self._whole(2 * (spec.kv_rank + (spec.query_rank or 0)))
        heads = (3 if spec.qk_norms else 2) * (spec.heads + spec.kv_heads) + 2 * spec.heads * spec.has_output_gate
        return self._split(heads * spec.head_dim)

    def _scores(self, spec: AttentionSpec) -> float:
        """A token of a short row has one for each token of that row."""
        if not self._is_portable(spec):
            return 0
        short = self.row_lengths[self.row_lengths <= QUERY_BLOCK].astype(np.float64)
        return spec.heads * self._of_score(spec) * (short @ short) / self.row_lengths.sum() / self.tensor_ranks

    def _is_portable(self, spec: AttentionSpec) -> bool:
        is_special = bool(spec.score_cap or spec.has_sinks or spec.dropout)
        return is_special or not (self.on_cpu or suits_flash_attention(spec.head_dim))

    def _of_score(self, spec: AttentionSpec) -> int:
        """The softmax's output, and a float32 copy for each of a cap, sinks and dropout."""
        rounded = 2 if self.value_bytes == 2 else 0
        return rounded + 4 * (1 + bool(spec.score_cap) + spec.has_sinks + bool(spec.dropout))

    def _in_delta_net(self, spec: DeltaNetSpec) -> float:
        keys, values = spec.key_heads * spec.key_dim, spec.value_heads * spec.value_dim
        # All but the projections' inputs and outputs is float32.
        return self._split(2 * keys + 4 * values) + 4 * (8 * keys + 4 * values) / self.tensor_ranks

    def _in_mlp(self, spec: MLPSpec) -> float:
        if not spec.has_gate:
            return self._split(spec.intermediate_size)
        if spec.activation == "silu":
            # A CPU computes the gate's output again.
            return self._split((1 if self.is_lean else 2 if self.on_cpu else 3) * spec.intermediate_size)
        return self._split((7 if isinstance(spec.activation, ClampedGate) else 4) * spec.intermediate_size)

    def _in_experts(self, spec: ExpertsSpec) -> float:
        hidden = spec.expert.hidden_size
        routed = spec.per_token * (self._whole(3 * hidden) + self._in_mlp(spec.expert))
        shared = self._in_mlp(spec.shared) if spec.shared else 0
        # A gate on the shared expert, and a router in float32, each keep a float32 copy of the stream's width.
        return routed + shared + 4 * hidden * (bool(spec.shared_gate) + spec.router.in_float32)

    def _whole(self, values: int) -> float:
        return values * self.value_bytes

    def _split(self, values: int) -> float:
        return values * self.value_bytes / self.tensor_ranks
