"""Which type each tensor of a GGUF file gets, and its values in that type."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import gguf
import numpy as np
from gguf import GGMLQuantizationType, LlamaFileType

from paddle_sft.config.settings import SettingError
from paddle_sft.exporting.llama_cpp.gguf_file import Stored
from paddle_sft.exporting.llama_cpp.tensors import FileTensor, file_tensors
from paddle_sft.formats.gguf_blocks import IQ4_NL, Q4_0, Q4_K, Q5_0, Q6_K, Q8_0, BlockType, BlockWeight, holds
from paddle_sft.formats.tensor_writing import Tensors
from paddle_sft.loading.source import ModelSource
from paddle_sft.models.quantizable import linears_and_float_layers
from paddle_sft.models.shapes import EMBEDDING, HEAD, TABLES, linear_schemes, linear_shapes
from paddle_sft.models.spec import ModelSpec

_FLOATS = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}
_BLOCKS = {"q8_0": Q8_0, "q4_0": Q4_0, "iq4_nl": IQ4_NL, "q4_k_m": Q4_K}
# For rows that 256 does not divide, as in llama.cpp.
_FALLBACKS = {Q4_K: Q5_0, Q6_K: Q8_0}
# Q4_K_M gives these 6 bits in half of the blocks.
_SENSITIVE = ("attn_v.", "attn_qkv.", "attn_kv_b.", "ffn_down")

# From floats `[outputs, inputs]` to the bytes of each row.
Rounder = Callable[[np.ndarray, BlockType], np.ndarray]


@dataclass(frozen=True)
class GgufPlan:
    gguf_type: str
    tensors: list[FileTensor]
    # By the name in the file. The tensors that are not here stay float.
    types: dict[str, BlockType]
    # Our linear layers whose integers can go into the file as they are.
    layers: dict[str, BlockType]
    # Whether they come from a quantized folder.
    keeps_integers: bool

    @property
    def is_float(self) -> bool:
        return self.gguf_type in _FLOATS

    @property
    def file_type(self) -> LlamaFileType:
        return LlamaFileType["ALL_F32" if self.gguf_type == "f32" else f"MOSTLY_{self.gguf_type.upper()}"]

    def notes(self) -> list[str]:
        if self.gguf_type != "q4_k_m" or Q5_0 not in self.types.values():
            return []
        return ["q4_k_m needs rows that 256 divides; as in llama.cpp, the others have 5 or 8 bits"]

    def stored(
        self, floats: Tensors, integers: Callable[[str], BlockWeight] | None, rounder: Rounder, dtype: str
    ) -> dict[str, Stored]:
        """`integers` gives those of `layers`, unless they are to be rounded. `dtype` is the source's precision."""

        def encoded(rows: np.ndarray, kind: BlockType) -> np.ndarray:
            if kind == Q8_0:
                return gguf.quantize(rows, GGMLQuantizationType.Q8_0)
            return rounder(rows.reshape(-1, rows.shape[-1]), kind)

        def rows_of(name: str, kind: BlockType) -> np.ndarray:
            layer = name.removesuffix(".weight")
            return (
                integers(layer).encoded() if integers and layer in self.layers else encoded(floats[name].read(), kind)
            )

        def read(tensor: FileTensor, kind: BlockType | None) -> np.ndarray:
            if kind and tensor.keeps_rows:
                return tensor.make(*(rows_of(name, kind) for name in tensor.sources))
            values = np.asarray(tensor.make(*(floats[name].read() for name in tensor.sources)), np.float32)
            return encoded(values, kind) if kind else values

        plain = self.gguf_type if self.is_float else {long: short for short, long in _FLOATS.items()}[dtype]
        stored = {}
        for tensor in self.tensors:
            kind = self.types.get(tensor.name)
            name = kind.name if kind else "F32" if tensor.is_float32 else plain.upper()
            stored[tensor.name] = Stored(tensor.shape, GGMLQuantizationType[name], partial(read, tensor, kind))
        return stored


def plan_gguf(source: ModelSource, gguf_type: str | None, skip_list_names: Sequence[str]) -> GgufPlan:
    architecture, held = source.architecture.with_quantization(None), _held_types(source, gguf_type)
    gguf_type, tensors = gguf_type or ("q4_0" if set(held.values()) - {Q8_0} else "q8_0"), file_tensors(architecture)
    if gguf_type in _FLOATS:
        return GgufPlan(gguf_type, tensors, {}, {}, False)
    linears = {linear.name for linear in linears_and_float_layers(architecture)[0]}
    # The file has the values of these in other places of their rows, so they are rounded as they are written.
    moved = {layer for tensor in tensors if not tensor.keeps_rows for layer in _layers_of(tensor)}
    types: dict[str, BlockType] = {}
    layers: dict[str, BlockType] = {}
    for tensor in (tensor for tensor in tensors if not tensor.is_float32):
        names, is_table = _layers_of(tensor), tensor.sources[0] in TABLES
        aliases = [*names, HEAD] if tensor.sources[0] == EMBEDDING and architecture.tied_embeddings else names
        if not (is_table or names[0] in (held or linears)) or any(e in n for e in skip_list_names for n in aliases):
            continue
        is_direct = not is_table and moved.isdisjoint(names) and len({held.get(name) for name in names}) == 1
        kind = (
            (held[names[0]] if is_direct else Q8_0) if held else _usual_type(tensor, _BLOCKS[gguf_type], architecture)
        )
        kind = kind if kind.fits(tensor.shape[-1]) else _FALLBACKS.get(kind, kind)
        if kind.fits(tensor.shape[-1]):
            types[tensor.name] = kind
            layers |= dict.fromkeys(names if is_direct else [], kind)
    return GgufPlan(gguf_type, tensors, types, layers, bool(held))


def _layers_of(tensor: FileTensor) -> list[str]:
    return [name.removesuffix(".weight") for name in tensor.sources]


def _usual_type(tensor: FileTensor, kind: BlockType, architecture: ModelSpec) -> BlockType:
    """The mix of `llama-quantize`, so that a type's name means about the size that people know."""
    if kind != Q8_0 and tensor.sources[0] == (EMBEDDING if architecture.tied_embeddings else HEAD):
        return Q6_K
    if kind == Q4_K and any(part in tensor.name for part in _SENSITIVE):
        block, count = int(tensor.name.split(".")[1]), architecture.num_layers
        if not count // 8 <= block < 7 * count // 8 or (block - count // 8) % 3 == 2:
            return Q6_K
    return kind


def _held_types(source: ModelSource, gguf_type: str | None) -> Mapping[str, BlockType]:
    """For each layer of a quantized folder, the smallest type that holds its integers."""
    schemes, shapes = linear_schemes(source.architecture), linear_shapes(source.architecture)
    if not schemes or gguf_type in _FLOATS:
        return {}
    choices = [Q8_0] if gguf_type == "q8_0" else [Q4_0, Q5_0, Q8_0]
    fitting = {
        layer: next((kind for kind in choices if holds(kind, scheme, shapes[layer].inputs)), None)
        for layer, scheme in schemes.items()
    }
    held = {layer: kind for layer, kind in fitting.items() if kind}
    held = held if len(held) == len(fitting) and not source.adapter else {}
    if gguf_type in (None, "q8_0") or (gguf_type == "q4_0" and set(held.values()) - {Q8_0}):
        return held
    raise SettingError(
        "gguf_type",
        f"{gguf_type} would round the quantized weights of {source.base} a second time; "
        "remove the key, or export the float model with dataset_name_or_path to calibrate on",
    )
