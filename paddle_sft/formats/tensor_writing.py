"""Writing safetensors files with one tensor in memory at a time. The library would hold them all, twice."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from paddle_sft.arrays import in_row_order
from paddle_sft.files import new_checksum, write_json

SHARD_BYTES = 4 * 10**9
# What safetensors calls the types that it does not name by a letter and their bits.
NAMED_TYPES = {"BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "BOOL": "bool"}
_KINDS = {name: kind for kind, name in NAMED_TYPES.items()}


def kind_of(dtype: np.dtype) -> str:
    """As safetensors names it."""
    return _KINDS.get(dtype.name) or f"{dtype.kind.upper()}{8 * dtype.itemsize}"


class LazyTensor(NamedTuple):
    """A tensor that is known by its shape and type, and is only made when its turn comes."""

    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], np.ndarray]
    # If there is a better way than to transpose what `read` gives.
    read_transposed: Callable[[], np.ndarray] | None = None
    # If it can be made piece by piece: tensors whose values, one after the other, are its own.
    pieces: Sequence["LazyTensor"] = ()

    @classmethod
    def joined(cls, shape: tuple[int, ...], pieces: Sequence["LazyTensor"]) -> "LazyTensor":
        def read() -> np.ndarray:
            return np.concatenate([piece.read().ravel() for piece in pieces]).reshape(shape)

        return cls(shape, pieces[0].dtype, read, pieces=pieces)

    @classmethod
    def of(cls, array: np.ndarray) -> "LazyTensor":
        return cls(array.shape, array.dtype.name, lambda: array)

    def transposed(self) -> np.ndarray:
        return self.read_transposed() if self.read_transposed else self.read().T

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


Tensors = Mapping[str, LazyTensor]
# The name of a file -> its size and checksum.
Written = dict[str, tuple[int, str]]


def write_tensors(
    folder: Path | None, stem: str, tensors: Tensors, metadata: Mapping[str, str] | None = None, may_shard: bool = True
) -> Written:
    """As `STEM.safetensors`, or as shards with an index.

    With no folder, the tensors are only read, in the same order. So the other ranks send the first their parts.
    """
    shards = split_by_size({name: tensor.bytes for name, tensor in tensors.items()}) if may_shard else [list(tensors)]
    weight_map: dict[str, str] = {}
    written: Written = {}
    for number, names in enumerate(shards, 1):
        # Widest first, so that each tensor is aligned to its type.
        shard = {name: tensors[name] for name in sorted(names, key=lambda n: -np.dtype(tensors[n].dtype).itemsize)}
        weight_map |= dict.fromkeys(shard, file := shard_name(stem, number, len(shards)))
        if folder:
            written |= write_file(folder / file, shard, {"format": "pt", **(metadata or {})})
        else:
            for tensor in shard.values():
                for piece in tensor.pieces or [tensor]:
                    piece.read()
    if folder and len(shards) > 1:
        index = {"metadata": {"total_size": sum(t.bytes for t in tensors.values())}, "weight_map": weight_map}
        write_json(folder / f"{stem}.safetensors.index.json", index)
    return written


def shard_name(stem: str, number: int, count: int) -> str:
    return f"{stem}-{number:05d}-of-{count:05d}.safetensors" if count > 1 else f"{stem}.safetensors"


def split_by_size(sizes: Mapping[str, int]) -> list[list[str]]:
    """The names of each shard's tensors."""
    shards: list[list[str]] = [[]]
    total = 0
    for name, size in sizes.items():
        if shards[-1] and total + size > SHARD_BYTES:
            shards.append([])
            total = 0
        shards[-1].append(name)
        total += size
    return shards


def write_file(path: Path, tensors: Tensors, metadata: Mapping[str, str]) -> Written:
    """In one pass, which also takes the checksum. The tensors are read in their order."""
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name, tensor in tensors.items():
        kind = kind_of(np.dtype(tensor.dtype))
        header[name] = {"dtype": kind, "shape": tensor.shape, "data_offsets": [end, end := end + tensor.bytes]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    checksum = new_checksum()
    with path.open("wb") as file:

        def write(content: bytes | memoryview) -> None:
            checksum.update(content)
            file.write(content)

        write(len(text).to_bytes(8, "little") + text)
        for name, tensor in tensors.items():
            for piece in tensor.pieces or [tensor]:
                array = in_row_order(np.asarray(piece.read(), tensor.dtype))
                assert array.nbytes == piece.bytes, name
                write(array.reshape(-1).view(np.uint8).data)
        return {path.name: (file.tell(), checksum.hexdigest())}
