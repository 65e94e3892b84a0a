"""Weights in PaddleNLP's layout: named after the family, with linear layers as [inputs, outputs]."""

import re
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from paddle_sft.compat.pickles import FrugalUnpickler
from paddle_sft.errors import InputError
from paddle_sft.formats.shard_index import listed_shards
from paddle_sft.formats.tensor_writing import LazyTensor, Tensors

PICKLED = "model_state.pdparams"
_FAMILY = re.compile(r"^(llama|mistral|qwen2|mixtral)\.")


def our_name(name: str) -> str:
    return _FAMILY.sub("model.", name)


def is_its_layout(names: Iterable[str]) -> bool:
    return any(map(_FAMILY.match, names))


def is_transposed(name: str, dimensions: int, is_tied: bool) -> bool:
    """A tied head is the embedding itself."""
    return dimensions == 2 and not name.endswith("embed_tokens.weight") and not (is_tied and name == "lm_head.weight")


def as_floats(array: np.ndarray) -> np.ndarray:
    """Paddle stores bfloat16 as uint16."""
    return array.view(ml_dtypes.bfloat16) if array.dtype == np.uint16 else array


def in_its_layout(tensors: Tensors, family: str) -> Tensors:
    def converted(name: str, tensor: LazyTensor) -> LazyTensor:
        order = -1 if is_transposed(name, len(tensor.shape), is_tied=False) else 1
        dtype = "uint16" if tensor.dtype == "bfloat16" else tensor.dtype

        def read() -> np.ndarray:
            array = tensor.transposed() if order < 0 else tensor.read()
            return array.astype(tensor.dtype, copy=False).view(dtype)

        return LazyTensor(tensor.shape[::order], dtype, read)

    return {re.sub(r"^model\.", f"{family}.", name): converted(name, tensor) for name, tensor in tensors.items()}


def pickled_files(folder: Path) -> list[Path]:
    if (folder / PICKLED).exists():
        return [folder / PICKLED]
    index = folder / f"{PICKLED}.index.json"
    return listed_shards(index) if index.exists() else []


class PickledWeights:
    """It holds the file that it read last."""

    def __init__(self) -> None:
        self.of = lru_cache(maxsize=1)(_unpickle)


def _unpickle(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file:
            content = _Unpickler(file).load()
        # `paddle.save` writes each tensor as an array, or as a name and an array.
        arrays = {name: value[1] if isinstance(value, tuple) else value for name, value in content.items()}
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except Exception as error:  # A damaged pickle fails in any way.
        raise InputError(f"{path}: the file is missing or damaged ({error}); fetch or copy it again") from None
    return {name: array.values for name, array in arrays.items() if isinstance(array, _Array)}


class _Dtype:
    def __init__(self, code: str, *_: Any) -> None:
        self.dtype = np.dtype({"f2": "<f2", "f4": "<f4", "f8": "<f8", "u2": "<u2", "i8": "<i8"}[code])

    def __setstate__(self, state: Any) -> None:
        """Only the byte order is in it, and Paddle runs on no big-endian machine."""


class _Array:
    """Stands in for numpy's own way to unpickle, which a crafted file can make write past an array."""

    def __init__(self, *_: Any) -> None:
        self.values = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, kind, is_fortran, content = state
        self.values = np.frombuffer(content, kind.dtype).reshape(shape, order="F" if is_fortran else "C")


class _Unpickler(FrugalUnpickler):
    def find_class(self, module: str, name: str) -> Any:
        stand_ins: dict[str, Any] = {
            "numpy.core.multiarray._reconstruct": _Array,
            "numpy.ndarray": _Array,
            "numpy.dtype": _Dtype,
            "collections.OrderedDict": dict,
            "builtins.tuple": tuple,
            "_codecs.encode": str.encode,
        }
        if stand_in := stand_ins.get(f"{module.replace('._core', '.core')}.{name}"):
            # A pickle can set attributes on what it is given, so it gets a function of its own.
            return lambda *arguments: stand_in(*arguments)
        raise InputError(f"it needs {module}.{name}, which is not loaded since that could run code; use safetensors")
