"""The linear layers that may hold integers, and those that always stay float. It needs no Paddle."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from paddle_sft.config.settings import SettingError
from paddle_sft.models.shapes import input_modules, layer_modules, linear_shapes, output_modules
from paddle_sft.models.spec import LayerSpec, LinearSpec, ModelSpec, NormSpec
from paddle_sft.models.wiring import Source, Tap, branches_of, mlp_taps, mlps_of


class Linear(NamedTuple):
    name: str
    inputs: int
    outputs: int
    # vLLM fuses the layers of one unit, so they must have the same scheme.
    unit: str
    is_expert: bool = False


def linears_and_float_layers(architecture: ModelSpec) -> tuple[tuple[Linear, ...], tuple[str, ...]]:
    """Routers and other gates stay float, and so do the layers outside the blocks.

    A unit is all routed experts of a mixture, or else the layers that share an input.
    """
    shapes, linears, gates = linear_shapes(architecture), {}, []
    for index, layer in enumerate(architecture.layers):
        prefix = f"model.layers.{index}."
        for tap, mixture in _taps_of(layer):
            gates += [prefix + name for name in tap.gates]
            for name in (prefix + name for name in tap.readers if name not in tap.gates):
                unit = prefix + (mixture or tap.readers[0])
                linears[name] = Linear(name, shapes[name].inputs, shapes[name].outputs, unit, mixture is not None)
    outside = input_modules(architecture) | output_modules(architecture)
    always_float = (*gates, *(name for name, part in outside.items() if isinstance(part, LinearSpec)))
    return tuple(linears[name] for name in shapes if name in linears), always_float


def check_skip_list(architecture: ModelSpec, entries: Iterable[str]) -> None:
    for entry in entries:
        linears, always_float = linears_and_float_layers(architecture)
        if not any(entry in name for name in ["lm_head", *always_float, *(linear.name for linear in linears)]):
            raise SettingError(
                "skip_list_names", f"no layer has {entry!r} in its name; they are like {linears[0].name}"
            )


def input_norms(architecture: ModelSpec) -> dict[str, tuple[Source, NormSpec]]:
    """For each linear layer that reads a norm's output: the way there, under the norm's whole name, and its spec."""
    modules = layer_modules(architecture)
    found: dict[str, tuple[Source, NormSpec]] = {}
    for index, layer in enumerate(architecture.layers):
        prefix = f"model.layers.{index}."
        for tap in (tap for branch in branches_of(layer) for tap in branch.taps):
            if tap.source and isinstance(norm := modules[prefix + tap.source.name], NormSpec):
                source = tap.source._replace(name=prefix + tap.source.name)
                found |= {prefix + name: (source, norm) for name in tap.readers}
    return found


def _taps_of(layer: LayerSpec) -> Iterator[tuple[Tap, str | None]]:
    """Those of a routed expert come with their mixture's name."""
    for branch in branches_of(layer):
        if not (mixture := branch.mixture):
            yield from ((tap, None) for tap in branch.taps)
            continue
        yield from ((replace(tap, readers=[]), None) for tap in branch.taps)
        for path, mlp in mlps_of(mixture).items():
            yield from ((tap, None if mlp is mixture.shared else mixture.name) for tap in mlp_taps(mlp, path))
