"""How a rank's parameters correspond to the tensors of a Hugging Face weight file."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

import ml_dtypes
import numpy as np
import paddle

from paddle_sft.formats.integer_weight import WeightSource
from paddle_sft.formats.tensor_writing import LazyTensor, Tensors
from paddle_sft.models.packed_linear import load_packed, packed_tensors
from paddle_sft.models.parallelize import ParallelDecoder
from paddle_sft.models.shapes import TABLE_VALUES_AT_ONCE, TABLES, constant_names
from paddle_sft.parallel.group import Group
from paddle_sft.parallel.part import sum_of_squares
from paddle_sft.parallel.placement import Held, Index, Placement, collect, holders_of
from paddle_sft.parallel.sharding import flat_range, held_values
from paddle_sft.parallel.transfer import memory_of


class Readable(Protocol):
    def read(self, name: str, index: Index | None = None) -> np.ndarray: ...


class StoredState(Protocol):
    """An optimizer's state in a checkpoint, as `KIND/NAME`. Each tensor is laid out like the parameter `NAME`."""

    folder: Path

    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, index: Index) -> np.ndarray: ...

    def parts(self, name: str) -> dict[Placement, Callable[[], np.ndarray]]:
        """Reads each as the rank that wrote it held it. This is for 8-bit moments, whose blocks follow the parts."""


@dataclass(frozen=True)
class _InFile:
    """The way between a whole parameter and its tensor in a weight file. All loading and saving goes through it."""

    name: str
    whole_shape: tuple[int, ...]

    @property
    def _is_transposed(self) -> bool:
        """Paddle's linear layers hold [inputs, outputs]; the files hold [outputs, inputs]."""
        return len(self.whole_shape) == 2 and not self.name.endswith(TABLES)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.whole_shape[::-1] if self._is_transposed else self.whole_shape

    def read(self, files: Readable, index: Index) -> np.ndarray:
        """A part of the parameter. `.T` moves no value: the device does that."""
        return files.read(self.name, index[::-1]).T if self._is_transposed else files.read(self.name, index)

    def tensor(self, whole: Callable[[bool], np.ndarray], dtype: str) -> LazyTensor:
        """`whole` gives the parameter, or if asked its transpose."""

        def read(transposed: bool) -> np.ndarray:
            return whole(transposed).astype(dtype, copy=False)

        return LazyTensor(self.shape, dtype, partial(read, self._is_transposed), partial(read, not self._is_transposed))


@dataclass(frozen=True)
class StoredParameter:
    name: str
    parameter: paddle.Tensor
    placement: Placement

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the whole tensor, in the files."""
        return _InFile(self.name, self.placement.whole_shape).shape

    def load(self, files: Readable) -> None:
        in_file = _InFile(self.name, self.placement.whole_shape)
        read, held = partial(in_file.read, files), held_values(self.parameter)
        if not held.place.is_cpu_place():
            return _assign(held, self.placement.cut(read))
        rows_at_once = math.ceil(TABLE_VALUES_AT_ONCE / in_file.shape[1]) if self.name in TABLES else None
        self.placement.fill(memory_of(held), read, rows_at_once)


def load_state(held: Held, state: StoredState) -> None:
    for name, (placement, tensor) in held.items():
        _assign(tensor, placement.cut(partial(state.read, name)))


def _assign(tensor: paddle.Tensor, values: paddle.Tensor) -> None:
    tensor.set_value(values.astype(tensor.dtype))


def dtype_name(tensor: paddle.Tensor) -> str:
    return str(tensor.dtype).removeprefix("paddle.")


def stored_parameters(model: ParallelDecoder) -> dict[str, StoredParameter]:
    stored, group = {}, model.topology.tensor
    constants = constant_names(model.architecture)
    for name, parameter in [*model.named_parameters(), *(b for b in model.named_buffers() if b[0] in constants)]:
        block = tuple(parameter.shape)
        placement = Placement(block, block, flat=flat_range(parameter))
        if getattr(parameter, "is_distributed", False):
            axis, whole = parameter.split_axis, list(block)
            whole[axis] = model.architecture.vocab_size if name in TABLES else block[axis] * group.size
            start, sections = block[axis] * group.rank, getattr(parameter, "split_sections", ())
            placement = Placement(tuple(whole), block, axis, start, placement.flat, sections)
        stored[name] = StoredParameter(name, parameter, placement)
    return stored


def load_weights(model: ParallelDecoder, files: WeightSource) -> None:
    for stored in stored_parameters(model).values():
        stored.load(files)
    load_packed(model, files)


def whole_weights(model: ParallelDecoder, dtype: str) -> Tensors:
    held = {name: (s.placement, held_values(s.parameter)) for name, s in stored_parameters(model).items()}
    constants = {name: held.pop(name) for name in sorted(constant_names(model.architecture) & held.keys())}
    world = model.topology.world
    return {
        **packed_tensors(model, dtype),
        **whole_tensors(held, world, dtype),
        **whole_tensors(constants, world, "float32"),
    }


def own_weights(model: ParallelDecoder) -> Tensors:
    """The float weights of a model that this rank holds whole. The other ranks take no part in reading them."""
    held = {name: (stored.placement, stored.parameter) for name, stored in stored_parameters(model).items()}
    return whole_tensors(held, Group(), "float32")


def whole_tensors(held: Held, world: Group, dtype: str) -> Tensors:
    """The ranks' parts as the files hold them. Every rank must read each tensor, and the first gets its values."""

    def lazy(name: str, holders: dict[Placement, list[int]]) -> LazyTensor:
        own = held[name][1] if name in held else None
        return _InFile(name, next(iter(holders)).whole_shape).tensor(partial(collect, holders, own, world), dtype)

    return {name: lazy(name, holders) for name, holders in holders_of(held, world).items()}


@paddle.no_grad()
def count_not_finite(model: ParallelDecoder, dtype: str) -> int:
    """Of the values that are trained, as `dtype` would hold them. All ranks must call this together."""
    trained = [held_values(parameter) for parameter in model.parameters() if not parameter.stop_gradient]
    limit = float(ml_dtypes.finfo(dtype).max)
    # NaN fails every comparison. A sum of squares needs no copy, and clears nearly every tensor.
    doubtful = [values for values in trained if not float(sum_of_squares(values)) <= min(limit**2, 1e38)]
    own = sum(int(values.size) - int((values.astype("float32").abs() <= limit).sum()) for values in doubtful)
    return sum(model.topology.world.gather(own))
