"""The `quantization_config` of a compressed-tensors folder: which linear layers hold integers, and of what kind."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from pydantic import BaseModel, PositiveInt, ValidationError

from paddle_sft.errors import InputError
from paddle_sft.files import JsonObject
from paddle_sft.formats.file_layout import FileLayout

FORMAT_VERSION = 1
_VERSION_KEY = "paddle_sft_format_version"
_EVERY_LINEAR = "Linear"
_MAX_GROUP = 1_000_000


@dataclass(frozen=True)
class Scheme:
    """How one linear layer is quantized."""

    bits: int
    # How many inputs share a scale. None: all those of an output.
    group_size: int | None = None
    symmetric: bool = True
    # 8-bit activations, with a scale for each token or one that is stored.
    activations: Literal["dynamic", "static"] | None = None
    # Whether the files hold several values to a 32-bit word, or each as an int8.
    in_words: bool = True

    @property
    def highest(self) -> int:
        return 2 ** (self.bits - 1) - 1

    @property
    def lowest(self) -> int:
        return -self.highest - 1

    @property
    def label(self) -> str:
        return f"w{self.bits}a{8 if self.activations else 16}"

    def fits(self, inputs: int) -> bool:
        return inputs % (self.group_size or 1) == 0

    def groups(self, inputs: int) -> int:
        return inputs // (self.group_size or inputs)


@dataclass(frozen=True)
class Quantization:
    """The scheme of each layer of a model, as `config.json` gives it."""

    # A layer's name, `re:` and a pattern, or "Linear".
    targets: dict[str, Scheme]
    ignore: tuple[str, ...]
    # It gives the names that these two know a layer of ours by.
    layout: FileLayout = field(default_factory=FileLayout, compare=False)

    def scheme_of(self, layer: str) -> Scheme | None:
        names = self.layout.module_names(layer)
        if self._ignored.find(names):
            return None
        return self.targets.get(self._targeted.find(names) or _EVERY_LINEAR)

    @cached_property
    def _ignored(self) -> "_Entries":
        return _Entries(self.ignore)

    @cached_property
    def _targeted(self) -> "_Entries":
        return _Entries(self.targets)


class _Entries:
    """Names and `re:` patterns. A mixture of experts lists tens of thousands of names, so those are looked up."""

    def __init__(self, entries: Collection[str]) -> None:
        self._names = set(entries)
        self._patterns = {entry: re.compile(entry[3:]) for entry in entries if entry.startswith("re:")}

    def find(self, names: list[str]) -> str | None:
        """The entry for a layer that has these names. A name wins over a pattern."""
        by_name = (name for name in names if name in self._names)
        by_pattern = (entry for entry, pattern in self._patterns.items() if any(map(pattern.match, names)))
        return next(by_name, None) or next(by_pattern, None)


class _Values(BaseModel):
    type: Literal["int"] = "int"
    symmetric: bool = True
    block_structure: None = None


class _Weights(_Values):
    num_bits: Literal[4, 8]
    strategy: Literal["channel", "group"]
    group_size: PositiveInt | Literal[-1] | None = None
    dynamic: Literal[False] = False
    actorder: Literal["weight", "static", False] | None = None


class _Activations(_Values):
    num_bits: Literal[8]
    strategy: Literal["token", "tensor"]
    dynamic: bool = False


_Format = Literal["pack-quantized", "int-quantized"]


class _Group(BaseModel):
    targets: list[str]
    format: _Format | None = None
    weights: _Weights
    input_activations: _Activations | None = None
    output_activations: None = None


class _Config(BaseModel):
    quant_method: Literal["compressed-tensors"]
    format: _Format | Literal["mixed-precision"]
    quantization_status: Literal["compressed"]
    config_groups: dict[str, _Group]
    ignore: list[str] | None = None
    kv_cache_scheme: None = None
    sparsity_config: JsonObject | None = None
    transform_config: JsonObject | None = None


def parse_quantization(given: object, layout: FileLayout) -> Quantization | None:
    if not given:
        return None
    if isinstance(given, dict) and given.get(_VERSION_KEY, FORMAT_VERSION) != FORMAT_VERSION:
        raise InputError(
            f"quantization_config: has format {given[_VERSION_KEY]}, and this version reads format {FORMAT_VERSION}; "
            "upgrade paddle_sft"
        )
    try:
        config = _Config.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        raise _refusal(".".join(map(str, first["loc"])) or "its value", first["msg"]) from None
    if config.sparsity_config or config.transform_config:
        raise _refusal("sparsity_config" if config.sparsity_config else "transform_config", "should be empty")
    targets = {t: _scheme(group, config.format) for group in config.config_groups.values() for t in group.targets}
    for entry in [*targets, *(config.ignore or [])]:
        try:
            _Entries([entry])
        except re.error as error:
            raise InputError(f"quantization_config: {entry} is not a valid pattern ({error}); mend it") from None
    return Quantization(targets, tuple(config.ignore or []), layout)


def quantization_json(schemes: Mapping[str, Scheme], float_layers: Iterable[str], layout: FileLayout) -> JsonObject:
    """From our names of the layers."""
    layers_of = defaultdict(list)
    for layer, scheme in schemes.items():
        layers_of[scheme].append(layout.module_name(layer))
    # Loaders disagree on whether a name or a class wins, so with several schemes every layer is named.
    groups = [
        _group_json(scheme, layers if len(layers_of) > 1 else [_EVERY_LINEAR]) for scheme, layers in layers_of.items()
    ]
    return {
        "quant_method": "compressed-tensors",
        "format": groups[0]["format"],
        "quantization_status": "compressed",
        "ignore": [*map(layout.module_name, [*float_layers, "lm_head"]), *(f"re:{p}" for p in layout.carried_modules)],
        "kv_cache_scheme": None,
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        _VERSION_KEY: FORMAT_VERSION,
    }


def _group_json(scheme: Scheme, targets: list[str]) -> JsonObject:
    strategy = {"strategy": "group", "group_size": scheme.group_size} if scheme.group_size else {"strategy": "channel"}
    is_dynamic = scheme.activations == "dynamic"
    activations = {"strategy": "token" if is_dynamic else "tensor", "dynamic": is_dynamic}
    return {
        "targets": targets,
        "format": "pack-quantized" if scheme.in_words else "int-quantized",
        "weights": {
            "num_bits": scheme.bits,
            "type": "int",
            "symmetric": scheme.symmetric,
            **strategy,
            "dynamic": False,
        },
        "input_activations": scheme.activations and {"num_bits": 8, "type": "int", "symmetric": True, **activations},
        "output_activations": None,
    }


def _scheme(group: _Group, common_format: str) -> Scheme:
    weights, activations = group.weights, group.input_activations
    if activations and not (activations.symmetric and activations.dynamic == (activations.strategy == "token")):
        raise _refusal("input_activations", "should be symmetric, and dynamic per token or static per tensor")
    group_size = None if weights.group_size == -1 else weights.group_size
    if group_size and group_size > _MAX_GROUP:
        raise _refusal("weights.group_size", f"is past the limit of {_MAX_GROUP:,}")
    if (weights.strategy == "group") != bool(group_size):
        raise _refusal("weights.group_size", "should be set for the strategy group, and only for that")
    kind: Literal["dynamic", "static"] | None = None
    if activations:
        kind = "dynamic" if activations.dynamic else "static"
    return Scheme(
        weights.num_bits, group_size, weights.symmetric, kind, (group.format or common_format) != "int-quantized"
    )


def _refusal(key: str, problem: str) -> InputError:
    return InputError(
        f"quantization_config: this kind is not implemented ({key}: {problem.removeprefix('Input ')}); "
        "use the float model, or one that `paddle-sft quantize` wrote"
    )
