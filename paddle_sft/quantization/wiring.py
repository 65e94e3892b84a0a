"""Which linear layers of a block share an input, and where a scale on that input can be folded. It needs no Paddle."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from paddle_sft.models.gemma4_spec import Gemma4LayerSpec, InputBranchSpec, SharingAttentionSpec
from paddle_sft.models.spec import (
    AttentionSpec,
    ClampedGate,
    DeltaNetSpec,
    ExpertsSpec,
    LatentAttentionSpec,
    LayerSpec,
    LinearSpec,
    MLPSpec,
    NormSpec,
)


class Source(NamedTuple):
    """A layer such that dividing one of its outputs divides some inputs of a tap, and changes nothing else."""

    name: str
    is_norm: bool = False
    # Which of its outputs these are, if not all. They are the channels of a scale.
    outputs: np.ndarray | None = None
    # Each input's channel, where a channel feeds several.
    channels: np.ndarray | None = None


@dataclass(frozen=True)
class Tap:
    """An input that linear layers read. Names are relative to the block."""

    readers: list[str]
    # None where no scale can be folded exactly.
    source: Source | None
    # The readers that stay float. They are small, and each of their outputs steers a whole expert or head.
    gates: tuple[str, ...] = ()


class Branch(NamedTuple):
    """A module of a block, with the norms on its input and on its output."""

    norm: NormSpec | None
    part: AttentionSpec | DeltaNetSpec | MLPSpec | ExpertsSpec | InputBranchSpec
    output_norm: NormSpec | None
    # Of a mixture: its router reads another input than its experts do.
    is_routed_apart: bool = False

    def taps(self) -> list[Tap]:
        """In the order in which they are reached. Of a mixture, only its own input; `mlps_of` has the rest."""
        part, source = self.part, Source(self.norm.name, is_norm=True) if self.norm else None
        if isinstance(part, ExpertsSpec):
            tap = _mixture_tap(part, source)
            return [replace(tap, readers=tap.readers[1:]) if self.is_routed_apart else tap]
        if isinstance(part, InputBranchSpec):
            return [Tap([name], None) for name in _linears(part)]
        if isinstance(part, MLPSpec):
            return mlp_taps(part, part.name, source)
        if isinstance(part, DeltaNetSpec):
            taps = _delta_net_taps(part)
        else:
            taps = _latent_taps(part) if isinstance(part, LatentAttentionSpec) else _attention_taps(part)
        return _within(part.name, taps, source)


def branches_of(layer: LayerSpec) -> list[Branch]:
    branches = [
        Branch(layer.attention_norm, layer.attention, layer.attention_output_norm),
        Branch(layer.mlp_norm, layer.mlp, layer.mlp_output_norm),
    ]
    if isinstance(layer, Gemma4LayerSpec):
        if side := layer.experts:
            branches.append(Branch(side.input_norm, side.mixture, side.output_norm, is_routed_apart=True))
        if third := layer.input_branch:
            branches.append(Branch(None, third, third.output_norm))
    return branches


def mlps_of(mixture: ExpertsSpec) -> dict[str, MLPSpec]:
    """The routed experts in their order, and then the shared one."""
    return {f"{mixture.name}.{part.name}": part for part in mixture.parts() if isinstance(part, MLPSpec)}


def mlp_taps(spec: MLPSpec, path: str, source: Source | None = None) -> list[Tap]:
    *widening, down = _linears(spec)
    size = spec.intermediate_size
    up = Source(widening[-1], outputs=np.arange(size, 2 * size) if spec.is_fused else None)
    is_linear_in_up = not isinstance(spec.activation, ClampedGate) if spec.has_gate else spec.activation == "relu"
    return _within(path, [Tap(widening, None), Tap([down], up if is_linear_in_up else None)], source)


def _mixture_tap(spec: ExpertsSpec, source: Source | None) -> Tap:
    router, *others = (f"{spec.name}.{name}" for name in _linears(spec))
    widening = [f"{path}.{name}" for path, mlp in mlps_of(spec).items() for name in _linears(mlp)[:-1]]
    return Tap([router, *widening, *others], source, (router, *others))


def _attention_taps(spec: AttentionSpec) -> list[Tap]:
    """A head's output is a weighted sum of values, also with sinks or a gate."""
    *widening, output = _linears(spec)
    if isinstance(spec, SharingAttentionSpec):
        # The values' norm would undo a scale.
        return [Tap(widening, None), Tap([output], None)]
    values = np.arange(spec.kv_heads * spec.head_dim)
    channels = values.reshape(spec.kv_heads, -1).repeat(spec.heads // spec.kv_heads, axis=0).ravel()
    outputs = values + _width_of(spec, widening[-1]) - len(values)
    return [Tap(widening, None), Tap([output], Source(widening[-1], outputs=outputs, channels=channels))]


def _latent_taps(spec: LatentAttentionSpec) -> list[Tap]:
    values = np.arange(_width_of(spec, "kv_b_proj")).reshape(spec.heads, -1)[:, -spec.value_dim :].ravel()
    return [
        Tap(["q_a_proj" if spec.query_rank else "q_proj", "kv_a_proj_with_mqa"], None),
        *([Tap(["q_b_proj"], Source("q_a_layernorm", is_norm=True))] if spec.query_rank else []),
        Tap(["kv_b_proj"], Source("kv_a_layernorm", is_norm=True)),
        Tap(["o_proj"], Source("kv_b_proj", outputs=values)),
    ]


def _delta_net_taps(spec: DeltaNetSpec) -> list[Tap]:
    """All heads share the gain of the last norm."""
    *widening, output = _linears(spec)
    rates = widening[-1:] if spec.is_fused_by_head else widening[-2:]
    norm = Source("norm", is_norm=True, channels=np.tile(np.arange(spec.value_dim), spec.value_heads))
    return [Tap(widening, None, tuple(rates)), Tap([output], norm)]


def _linears(spec: AttentionSpec | DeltaNetSpec | MLPSpec | ExpertsSpec | InputBranchSpec) -> list[str]:
    return [part.name for part in spec.parts() if isinstance(part, LinearSpec)]


def _width_of(spec: AttentionSpec, name: str) -> int:
    return next(part.outputs for part in spec.parts() if isinstance(part, LinearSpec) and part.name == name)


def _within(path: str, taps: list[Tap], first_source: Source | None) -> list[Tap]:
    """From names within a module to names within the block. The first tap is the module's input."""
    first, *others = (
        Tap(
            [f"{path}.{name}" for name in tap.readers],
            tap.source and tap.source._replace(name=f"{path}.{tap.source.name}"),
            tuple(f"{path}.{name}" for name in tap.gates),
        )
        for tap in taps
    )
    return [replace(first, source=first_source), *others]
