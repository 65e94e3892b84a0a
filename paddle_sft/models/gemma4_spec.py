"""What a layer of Gemma 4 has beyond the switches of `spec.py`."""

from dataclasses import dataclass
from typing import ClassVar

from paddle_sft.models.spec import (
    AttentionSpec,
    Carried,
    ExpertsSpec,
    LayerPart,
    LayerSpec,
    LinearSpec,
    NormSpec,
    TensorSpec,
    Weighted,
)


@dataclass(frozen=True, kw_only=True)
class SharingAttentionSpec(AttentionSpec):
    """Its values pass a norm that has no gain. It may have no keys and values of its own."""

    qk_norms: tuple[NormSpec, NormSpec]
    # Values are what `k_proj` gives, ahead of the keys' norm and rotation. There is no `v_proj`.
    values_are_keys: bool = False
    # The earlier layer whose keys and values it uses.
    borrows_from: int | None = None

    def parts(self) -> list[Weighted]:
        absent = ["v_proj"] * self.values_are_keys if self.borrows_from is None else ["k_proj", "v_proj", "k_norm"]
        return [part for part in super().parts() if part.name not in absent]

    def keys_and_values(self, layer: int) -> tuple[Carried, ...]:
        return tuple(Carried(name, layer, self.kv_heads * self.head_dim, is_split=True) for name in ("keys", "values"))


@dataclass(frozen=True)
class SideExpertsSpec:
    """Experts beside the dense MLP. The outputs of the two are normed each, and then added."""

    mixture: ExpertsSpec
    input_norm: NormSpec
    dense_output_norm: NormSpec
    output_norm: NormSpec

    def parts(self) -> list[LayerPart]:
        # The router reads the stream through a norm whose gain is `scale` / sqrt(hidden_size).
        gain = TensorSpec("router.scale", (self.input_norm.size,))
        on_weights = TensorSpec("router.per_expert_scale", (self.mixture.count,))
        return [self.dense_output_norm, gain, on_weights, self.input_norm, self.mixture, self.output_norm]


@dataclass(frozen=True)
class InputBranchSpec:
    """A third branch: norm(projection(GELU(gate(x)) * the layer's own input))."""

    # Its layers lie in the decoder layer itself. This is the one that gives its output.
    name: ClassVar[str] = "per_layer_projection"
    own_input: Carried
    output_norm: NormSpec

    def parts(self) -> list[LayerPart]:
        hidden, width = self.output_norm.size, self.own_input.width
        return [
            LinearSpec("per_layer_input_gate", hidden, width, split="column"),
            LinearSpec(self.name, width, hidden, split="row"),
            self.output_norm,
        ]


@dataclass(frozen=True, kw_only=True)
class Gemma4LayerSpec(LayerSpec):
    """In the end, the whole stream is multiplied by `layer_scalar`."""

    attention: SharingAttentionSpec
    experts: SideExpertsSpec | None = None
    input_branch: InputBranchSpec | None = None

    def parts(self) -> list[LayerPart]:
        *parts, last_norm = super().parts()
        return [
            *parts,
            *(self.experts.parts() if self.experts else ()),
            last_norm,
            *(self.input_branch.parts() if self.input_branch else ()),
            TensorSpec("layer_scalar", (1,), is_constant=True),
        ]
