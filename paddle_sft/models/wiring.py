"""Which linear layers of a block share an input, and where a scale on that input can be folded. It needs no Paddle."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from paddle_sft.models.gemma4_spec import Gemma4LayerSpec, InputBranchSpec, SharingAttentionSpec
from paddle_sft.models.spec import (
    AttentionSpec,
    ClampedGate,
    Composite,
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
    # Layers that stay float. They are small, and each of their outputs steers a whole expert or head.
    gates: tuple[str, ...] = ()


class Branch(NamedTuple):
    # The module whose output is the branch's.
    name: str
    # In the order in which they are reached. Of a mixture, only its own input; `mlps_of` has the rest.
    taps: list[Tap]
    # Whether a norm lies between that output and the residual sum.
    is_normed: bool
    mixture: ExpertsSpec | None = None


def branches_of(layer: LayerSpec) -> list[Branch]:
    def is_normed(norm: NormSpec | None) -> bool:
        return norm is not None and not layer.norms_sums

    mixer, mlp, source = layer.attention, layer.mlp, _source(layer.mlp_norm)
    mixer_taps = _within(mixer.name, _mixer_taps(mixer), _source(layer.attention_norm))
    mixture = mlp if isinstance(mlp, ExpertsSpec) else None
    taps = [_mixture_tap(mlp, source)] if isinstance(mlp, ExpertsSpec) else mlp_taps(mlp, mlp.name, source)
    return [
        Branch(mixer.name, mixer_taps, is_normed(layer.attention_output_norm)),
        Branch(mlp.name, taps, is_normed(layer.mlp_output_norm), mixture),
        *(_further_branches(layer) if isinstance(layer, Gemma4LayerSpec) else ()),
    ]


def mlps_of(mixture: ExpertsSpec) -> dict[str, MLPSpec]:
    """The routed experts in their order, and then the shared one."""
    return {f"{mixture.name}.{part.name}": part for part in mixture.parts() if isinstance(part, MLPSpec)}


def mlp_taps(spec: MLPSpec, path: str, source: Source | None = None) -> list[Tap]:
    *widening, down = _linears(spec)
    size = spec.intermediate_size
    up = Source(widening[-1], outputs=np.arange(size, 2 * size) if spec.is_fused else None)
    # Scales are positive, so they pass through a ReLU.
    passes = not isinstance(spec.activation, ClampedGate) if spec.has_gate else spec.activation == "relu"
    return _within(path, [Tap(widening, None), Tap([down], up if passes else None)], source)


def _further_branches(layer: Gemma4LayerSpec) -> Iterator[Branch]:
    if side := layer.experts:
        tap = _mixture_tap(side.mixture, _source(side.input_norm))
        # The router reads the stream through a norm of its own.
        tap = replace(tap, readers=[name for name in tap.readers if name not in tap.gates])
        yield Branch(side.mixture.name, [tap], True, side.mixture)
    if layer.input_branch:
        gate, projection = _linears(layer.input_branch)
        yield Branch(projection, [Tap([gate], None), Tap([projection], None)], True)


def _source(norm: NormSpec | None) -> Source | None:
    return Source(norm.name, is_norm=True) if norm else None


def _mixer_taps(spec: AttentionSpec | DeltaNetSpec) -> list[Tap]:
    if isinstance(spec, DeltaNetSpec):
        return _delta_net_taps(spec)
    return _latent_taps(spec) if isinstance(spec, LatentAttentionSpec) else _attention_taps(spec)


def _mixture_tap(spec: ExpertsSpec, source: Source | None) -> Tap:
    router, *others = (f"{spec.name}.{name}" for name in _linears(spec))
    widening = [f"{path}.{name}" for path, mlp in mlps_of(spec).items() for name in _linears(mlp)[:-1]]
    return Tap([router, *widening, *others], source, (router, *others))


def _attention_taps(spec: AttentionSpec) -> list[Tap]:
    """A head's output is a weighted sum of values, also with sinks or a gate."""
    *widening, output = _linears(spec)
    if isinstance(spec, SharingAttentionSpec):
        # Its values pass a norm.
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


def _linears(spec: Composite | InputBranchSpec) -> list[str]:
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
