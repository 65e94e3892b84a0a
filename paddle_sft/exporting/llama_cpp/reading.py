"""Our weights, as a GGUF file holds them."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import gguf
import numpy as np

from paddle_sft.errors import InputError
from paddle_sft.exporting.llama_cpp.tensors import FileTensor, file_tensors
from paddle_sft.models.shapes import weight_shapes
from paddle_sft.models.spec import ModelSpec

# As a share of a weight's size. Rounding to 4 bits moves it by about a tenth.
_MOST_ERROR = 0.3
_VALUES_AT_ONCE = 2**26


class GgufWeights:
    """The file is mapped. Of a stack only one expert is decoded, and of a table only the rows that are asked for."""

    def __init__(self, path: Path, spec: ModelSpec) -> None:
        self._stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
        self._shapes = weight_shapes(spec)
        # For each of our weights, the tensors that have a part of it, and its place among their sources.
        self._holders: dict[str, list[tuple[FileTensor, int]]] = defaultdict(list)
        for tensor in file_tensors(spec):
            stored = self._stored.get(tensor.name)
            if stored is None or tuple(stored.shape[::-1]) != tensor.shape:
                raise InputError(f"{path}: has no {tensor.name} of the shape {list(tensor.shape)}; export it again")
            for place, source in enumerate(tensor.sources):
                self._holders[source].append((tensor, place))

    def read(self, name: str, index: tuple[slice, ...] | None = None) -> np.ndarray:
        """In float32."""
        shape, holders, index = self._shapes[name], self._holders[name], index or (slice(None),)
        tensor, place = holders[0]
        if tensor.rows is not None:
            whole = np.empty(shape, np.float32)
            for part, _ in holders:
                whole[part.rows] = self._undone(part).reshape(-1, *shape[1:])
            return whole[index]
        if tensor.is_stack:
            return self._decoded(tensor, place)[index]
        if tensor.keeps_rows:
            return self._decoded(tensor, index[0])[(slice(None), *index[1:])]
        return self._undone(tensor).reshape(shape)[index]

    def problems(self, meant: Callable[[str], np.ndarray]) -> Iterator[str]:
        """The weights that lie further from what was to be written than any rounding explains."""
        for name in self._shapes:
            weight, squares = meant(name), 0.0
            count = max(1, _VALUES_AT_ONCE * len(weight) // weight.size)
            for rows in (slice(start, start + count) for start in range(0, len(weight), count)):
                squares += float(np.linalg.norm(self.read(name, (rows,)) - weight[rows])) ** 2
            if not squares <= (_MOST_ERROR * float(np.linalg.norm(weight))) ** 2 + 1e-10 * weight.size:
                yield f"{name} reads back as other values"

    def _undone(self, tensor: FileTensor) -> np.ndarray:
        held = self._decoded(tensor, slice(None))
        return tensor.change.undo(held) if tensor.change else held

    def _decoded(self, tensor: FileTensor, part: int | slice) -> np.ndarray:
        stored = self._stored[tensor.name]
        return gguf.dequantize(np.asarray(stored.data[part]), stored.tensor_type)
