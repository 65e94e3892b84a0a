"""Reading what `torch.save` wrote, with tensors as numpy arrays or as places in the file.

A pickle may name any function. Here a name is never imported: a few are answered by stand-ins, and the rest refused.
"""

import math
import operator
import struct
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import IO, Any, NamedTuple

import ml_dtypes
import numpy as np

from paddle_sft.compat.pickles import FrugalUnpickler
from paddle_sft.errors import InputError

_DTYPES: dict[str, Any] = {
    "Bool": "?",
    "Byte": "u1",
    "Char": "i1",
    "Short": "<i2",
    "Int": "<i4",
    "Long": "<i8",
    "Half": "<f2",
    "BFloat16": ml_dtypes.bfloat16,
    "Float": "<f4",
    "Double": "<f8",
    # These have no storage class of their own.
    "uint16": "<u2",
    "uint32": "<u4",
    "uint64": "<u8",
}
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_MOST_ELEMENTS = 2**32
# `expand` repeats values without storing them. Past this size, a tensor may repeat its storage only so often.
_SMALL_ELEMENTS, _MOST_REPEATS = 2**24, 16


class _Storage(NamedTuple):
    key: str
    dtype: np.dtype
    size: int


class View(NamedTuple):
    """Where a tensor's values lie. Several may share a storage."""

    storage: _Storage
    dtype: np.dtype
    # In bytes, from the start of the storage.
    start: int
    shape: tuple[int, ...]
    # In values.
    strides: tuple[int, ...]


def load_torch_file(path: Path) -> Any:
    with _opened(path) as file:
        return _load_zip(file) if _is_zip(file) else _load_legacy(file, path.stat().st_size)


def locate_tensors(path: Path) -> dict[str, View]:
    """The tensors of a state dict, each with its `start` counted from the start of the file. No values are read."""
    with _opened(path) as file:
        content, starts = _locate_in_zip(file) if _is_zip(file) else _unpickle_legacy(file, lambda view: view)
        views = content.items() if isinstance(content, dict) else []
        located = {
            name: view._replace(start=starts[view.storage.key] + view.start)
            for name, view in views
            if isinstance(name, str) and isinstance(view, View)
        }
        if not located:
            raise InputError("it holds no named tensors; save the model's state_dict(), with nothing around it")
        return located


def read_tensor(path: Path, view: View, index: tuple[slice, ...]) -> np.ndarray:
    """One that `locate_tensors` found. It reads from the first value that `index` takes to the last."""
    parts = [range(size)[index[axis]] if axis < len(index) else range(size) for axis, size in enumerate(view.shape)]
    axes, width = list(zip(parts, view.strides, strict=True)), view.dtype.itemsize
    shape, strides = tuple(map(len, parts)), tuple(part.step * stride for part, stride in axes)
    start = view.start + width * sum(part.start * stride for part, stride in axes)
    content = np.fromfile(path, "u1", width * _reach(shape, strides), offset=start)
    return np.asarray(np.ndarray(shape, view.dtype, content, strides=[width * step for step in strides]), order="C")


@contextmanager
def _opened(path: Path) -> Iterator[BufferedReader]:
    try:
        with path.open("rb") as file:
            yield file
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except FileNotFoundError:
        raise InputError(f"{path}: the file is missing; fetch or copy it again") from None
    except Exception as error:  # A damaged pickle fails in any way.
        raise InputError(f"{path}: not a file that torch.save wrote, or a damaged one ({error})") from None


def _is_zip(file: BufferedReader) -> bool:
    return file.peek(2)[:2] == b"PK"


def _root_of(archive: zipfile.ZipFile) -> str:
    names = archive.namelist()
    root = names[0].partition("/")[0]
    if f"{root}/byteorder" in names and archive.read(f"{root}/byteorder") != b"little":
        raise InputError("it was saved on a big-endian machine; save it again on a little-endian one")
    return root


def _buffered(part: Any) -> IO[bytes]:
    """An unpickler reads byte by byte, which a part of a zip file is slow at."""
    return BufferedReader(part)


def _load_zip(file: BufferedReader) -> Any:
    with zipfile.ZipFile(file) as archive:
        root, buffers = _root_of(archive), dict[str, bytes]()

        def array(view: View) -> np.ndarray:
            if (key := view.storage.key) not in buffers:
                buffers[key] = archive.read(f"{root}/data/{key}")
            return _array(view, buffers[key])

        with archive.open(f"{root}/data.pkl") as objects:
            return _Unpickler(_buffered(objects), array).load()


def _locate_in_zip(file: BufferedReader) -> tuple[Any, dict[str, int]]:
    with zipfile.ZipFile(file) as archive:
        if any(part.compress_type != zipfile.ZIP_STORED for part in archive.infolist()):
            raise InputError("it has been zipped again, with compression; use the file as torch.save wrote it")
        root, starts, end = _root_of(archive), {}, file.seek(0, 2)
        with archive.open(f"{root}/data.pkl") as objects:
            unpickler = _Unpickler(_buffered(objects), lambda view: view)
            content = unpickler.load()
        for key, storage in unpickler.storages.items():
            part = archive.getinfo(f"{root}/data/{key}")
            # A part's own header ends in the lengths of its name and its padding, which then precede its bytes.
            file.seek(part.header_offset)
            mark, name_length, padding = struct.unpack("<4s22xHH", file.read(30))
            starts[key] = file.tell() + name_length + padding
            if mark != b"PK\3\4" or storage.size > min(part.file_size, end - starts[key]):
                raise ValueError("it is cut short")
    return content, starts


def _load_legacy(file: BufferedReader, file_size: int) -> Any:
    """Tensors are views, so they can be made before their bytes arrive."""
    buffers: dict[str, bytearray] = {}
    room = file_size

    def array(view: View) -> np.ndarray:
        nonlocal room
        if view.storage.key not in buffers:
            if (room := room - view.storage.size) < 0:
                raise ValueError("its tensors are larger than the file")
            buffers[view.storage.key] = bytearray(view.storage.size)
        return _array(view, buffers[view.storage.key])

    content, starts = _unpickle_legacy(file, array)
    for key, buffer in buffers.items():
        file.seek(starts[key])
        file.readinto(buffer)
    return content


def _unpickle_legacy(file: BufferedReader, tensor_of: Callable[[View], object]) -> tuple[Any, dict[str, int]]:
    """The content, and where each storage starts. The file has five pickles, then each storage after its length."""
    storages: dict[str, _Storage] = {}

    def next_pickle() -> Any:
        unpickler = _Unpickler(file, tensor_of)
        unpickler.storages = storages
        return unpickler.load()

    if next_pickle() != _LEGACY_MAGIC:
        raise ValueError("it is a plain pickle")
    _version, _machine, content, keys = (next_pickle() for _ in range(4))
    if set(keys) != storages.keys():
        raise ValueError("a tensor has no data")
    starts, reached, end = {}, file.tell(), file.seek(0, 2)
    for key in keys:
        file.seek(reached)
        size = int.from_bytes(file.read(8), "little") * storages[key].dtype.itemsize
        starts[key], reached = reached + 8, reached + 8 + size
        if size != storages[key].size or reached > end:
            raise ValueError("it is cut short")
    return content, starts


class _Unpickler(FrugalUnpickler):
    def __init__(self, file: IO[bytes], tensor_of: Callable[[View], object]) -> None:
        super().__init__(file)
        self.storages: dict[str, _Storage] = {}
        self._stand_ins: dict[str, Callable[..., Any]] = {
            "collections.OrderedDict": _OrderedDict,
            "torch.Size": tuple,
            "torch._utils._rebuild_tensor": lambda *given: tensor_of(_view(*given[:4])),
            "torch._utils._rebuild_tensor_v2": lambda *given: tensor_of(_view(*given[:4])),
            "torch._utils._rebuild_tensor_v3": lambda *given: tensor_of(_view(*given[:4], *given[6:7])),
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
        }

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name.removesuffix("Storage") in _DTYPES:
            return name.removesuffix("Storage")
        if (module, name) == ("torch.storage", "UntypedStorage"):
            return "Byte"
        if stand_in := self._stand_ins.get(f"{module}.{name}"):
            # A pickle can set attributes on what it is given, so it gets a function of its own.
            return lambda *arguments: stand_in(*arguments)
        raise InputError(
            f"it needs {module}.{name}, which is not loaded since that could run code; "
            "save only lists, dicts, text, numbers and tensors"
        )

    def persistent_load(self, saved: Any) -> _Storage:
        _, kind, key, _device, count, *part_of_another = saved
        if any(part_of_another) or operator.index(count) < 0:
            raise ValueError("a storage is not whole")
        dtype = np.dtype(_DTYPES[kind])
        return self.storages.setdefault(key, _Storage(key, dtype, count * dtype.itemsize))


class _OrderedDict(dict[Any, Any]):
    def __setstate__(self, state: object) -> None:
        """A state dict comes with the versions of its modules, which nothing here needs."""


def _view(storage: _Storage, offset: int, shape: Any, strides: Any, kind: str | None = None) -> View:
    if not isinstance(storage, _Storage):
        raise ValueError("a tensor has no data")
    dtype = np.dtype(_DTYPES[kind]) if kind else storage.dtype
    shape, strides = tuple(map(operator.index, shape)), tuple(map(operator.index, strides))
    start = operator.index(offset) * dtype.itemsize if math.prod(shape) else 0
    if min(start, 0, *shape, *strides) < 0 or start + _reach(shape, strides) * dtype.itemsize > storage.size:
        raise ValueError("a tensor reaches outside its storage")
    if math.prod(shape) > _MOST_ELEMENTS:
        raise ValueError(f"a tensor has over {_MOST_ELEMENTS:,} elements")
    if math.prod(shape) > max(_SMALL_ELEMENTS, _MOST_REPEATS * storage.size // dtype.itemsize):
        raise InputError(
            f"a tensor of the shape {list(shape)} only repeats {storage.size:,} stored bytes; "
            "call contiguous() on it before saving"
        )
    return View(storage, dtype, start, shape, strides)


def _reach(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """How many values of the storage lie from a tensor's first to its last."""
    steps = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return steps + 1 if math.prod(shape) else 0


def _array(view: View, storage: bytes | bytearray) -> np.ndarray:
    if len(storage) < view.storage.size:
        raise ValueError("a tensor reaches outside its storage")
    values = np.frombuffer(storage, view.dtype, _reach(view.shape, view.strides), view.start)
    steps = [stride * view.dtype.itemsize for stride in view.strides]
    return np.lib.stride_tricks.as_strided(values, view.shape, steps, writeable=False)
