"""A named set of tensors in safetensors files: `STEM.safetensors`, or shards listed in an index."""

import json
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import ml_dtypes  # noqa: F401  Teaches numpy the name "bfloat16".
import numpy as np
from safetensors import SafetensorError, safe_open

from paddle_sft.compat.torch_files import View, locate_tensors, read_tensor
from paddle_sft.config.hub import read_json_object
from paddle_sft.errors import InputError
from paddle_sft.formats import paddlenlp_weights, torch_weights
from paddle_sft.formats.shard_index import listed_shards
from paddle_sft.formats.tensor_writing import NAMED_TYPES, kind_of

_FLOAT_TYPES = ("F64", "F32", "F16", "BF16")


def numpy_type(kind: str) -> np.dtype:
    if kind not in NAMED_TYPES and not re.fullmatch(r"[FIU](8|16|32|64)", kind):
        raise InputError(f"model_name_or_path: has tensors of the type {kind}, which is not read; use the float model")
    return np.dtype(NAMED_TYPES.get(kind) or f"<{kind[0].lower()}{int(kind[1:]) // 8}")


def misfit(folder: Path, problem: str) -> InputError:
    return InputError(f"{folder}: {problem}; the weights and config.json do not belong together")


class Entry(NamedTuple):
    path: Path
    name: str
    shape: tuple[int, ...]
    # As safetensors names it: F32, BF16, I8.
    kind: str
    offset: int = 0
    # In a file of torch's.
    view: View | None = None

    def read(self, index: tuple[slice, ...] | None) -> np.ndarray:
        """It reads only the rows that `index` touches."""
        dtype = numpy_type(self.kind)
        if not index:
            return np.fromfile(self.path, dtype, math.prod(self.shape), offset=self.offset).reshape(self.shape)
        rows, width = range(self.shape[0])[index[0]], math.prod(self.shape[1:])
        offset = self.offset + rows.start * width * dtype.itemsize
        if len(rows) == 1 and len(self.shape) > 2:
            return self._replace(shape=self.shape[1:], offset=offset).read(index[1:])[None]
        count = rows[-1] + 1 - rows.start if rows else 0
        values = np.fromfile(self.path, dtype, count * width, offset=offset).reshape(count, *self.shape[1:])
        return values[(slice(None, None, rows.step), *index[1:])]


class TensorFiles:
    """Reads tensors by name, one at a time. A model in PaddleNLP's layout is read as if it were in Hugging Face's."""

    def __init__(self, folder: Path, stem: str) -> None:
        self.folder, self._pickled = folder, paddlenlp_weights.PickledWeights()
        self.shapes: dict[str, tuple[int, ...]] = {}
        # Of the tensors that do not hold floats.
        self.integer_types: dict[str, str] = {}
        # Name -> where it is, and whether it is transposed there.
        self._places: dict[str, tuple[Entry, bool]] = {}
        entries = [entry for path in _files(folder, stem) for entry in self._entries(path)]
        is_paddlenlp = paddlenlp_weights.is_its_layout(entry.name for entry in entries)
        is_tied = is_paddlenlp and read_json_object(folder / "config.json").get("tie_word_embeddings", False)
        for entry in entries:
            name = paddlenlp_weights.our_name(entry.name)
            is_transposed = is_paddlenlp and paddlenlp_weights.is_transposed(name, len(entry.shape), is_tied)
            self.shapes[name] = entry.shape[::-1] if is_transposed else entry.shape
            self._places[name] = entry, is_transposed
            if entry.kind not in _FLOAT_TYPES and not (is_paddlenlp and entry.kind == "U16"):
                self.integer_types[name] = entry.kind

    def kind(self, name: str) -> str:
        kind = self._places[name][0].kind
        return "BF16" if kind == "U16" and name not in self.integer_types else kind

    def take_uint16_as_bfloat16(self) -> None:
        self.integer_types = {name: kind for name, kind in self.integer_types.items() if kind != "U16"}

    @property
    def is_by_paddle(self) -> bool:
        """Whether the files say that Paddle wrote them."""
        path = next((entry.path for entry, _ in self._places.values()), self.folder)
        if path.suffix == ".safetensors":
            return read_header(path)[1].get("format") in ("np", "pd", "paddle")
        return path.suffix == ".pdparams"

    def refuse_integers(self, names: Iterable[str] | None = None) -> None:
        """But for those of a compressed-tensors layer."""
        for name in self.shapes if names is None else names:
            kind = self.integer_types.get(name)
            if kind and f"{name.rpartition('.')[0]}.weight_scale" not in self.shapes:
                raise InputError(f"{self._places[name][0].path}: {name} is {kind}; use an unquantized model")

    @property
    def bytes(self) -> int:
        return sum(path.stat().st_size for path in {entry.path for entry, _ in self._places.values()})

    def read(self, name: str, index: tuple[slice, ...] | None = None) -> np.ndarray:
        entry, is_transposed = self._places[name]
        index = index[::-1] if index and is_transposed else index
        if entry.path.suffix == ".pdparams":
            array = self._pickled.of(entry.path)[entry.name][index or ...]
        elif entry.view:
            array = read_tensor(entry.path, entry.view, index or ())
        else:
            array = entry.read(index)
        return paddlenlp_weights.as_floats(array.T if is_transposed else array)

    def _entries(self, path: Path) -> list[Entry]:
        if path.suffix == ".pdparams":
            arrays = self._pickled.of(path).items()
            return [Entry(path, name, a.shape, kind_of(a.dtype)) for name, a in arrays]
        if path.suffix == ".bin":
            views = locate_tensors(path).items()
            return [Entry(path, name, v.shape, kind_of(v.dtype), view=v) for name, v in views]
        return read_header(path)[0]


def read_header(path: Path) -> tuple[list[Entry], dict[str, str]]:
    """The tensors of a safetensors file, and its metadata."""
    try:
        # The library checks the header. It would parse it again for each tensor, or else keep the file's pages.
        with safe_open(path, "np"), path.open("rb") as file:
            header, start = json.loads(file.read(int.from_bytes(file.read(8), "little"))), file.tell()
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path}: the file is missing or damaged ({error}); fetch or copy it again") from None
    metadata = header.pop("__metadata__", None) or {}
    return [
        Entry(path, name, tuple(facts["shape"]), facts["dtype"], start + facts["data_offsets"][0])
        for name, facts in header.items()
    ], metadata


def _files(folder: Path, stem: str) -> list[Path]:
    single, index = folder / f"{stem}.safetensors", folder / f"{stem}.safetensors.index.json"
    if single.exists():
        return [single]
    if not index.exists():
        if stem == "model" and (pickled := paddlenlp_weights.pickled_files(folder)):
            return pickled
        if saved_by_torch := torch_weights.torch_files(folder, stem):
            return saved_by_torch
        raise InputError(f"{folder}: there is no {single.name} or {index.name}, and no .bin or .pdparams weights")
    return listed_shards(index)
