"""ERNIE 4.5's `-Paddle` weights, read as if they were the `-PT` ones. Nothing here imports Paddle.

They start with `ernie.`, hold linear layers as [inputs, outputs] and bfloat16 as uint16, and join q, k and v in
`qkv_proj`, and gate and up, in that order, in `up_gate_proj`. Paddle's tools also save with only some of these.
"""

import re
from itertools import accumulate

import numpy as np

from paddle_sft.formats.scaled_weights import FloatFiles, Index
from paddle_sft.formats.tensor_files import TensorFiles, misfit
from paddle_sft.models.places import Place
from paddle_sft.models.shapes import EMBEDDING, HEAD, linear_shapes
from paddle_sft.models.spec import ModelSpec

_PREFIX = re.compile(r"^ernie\.")
_JOINED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "up_gate_proj": ("gate_proj", "up_proj")}
_READS_STREAM = re.compile(r"\.(q|k|v|qkv|gate|up|up_gate)_proj\.weight$")


def in_paddles_layout(files: TensorFiles, hidden_size: int) -> bool:
    """One matrix that is not square shows how all lie. Without any, there are only the marks of Paddle's tools."""
    for name, shape in files.shapes.items():
        if _READS_STREAM.search(name) and len(shape) == 2 and shape.count(hidden_size) == 1:
            return shape[0] == hidden_size
    return files.is_by_paddle or any(_PREFIX.match(name) or files.kind(name) == "U16" for name in files.shapes)


class ErnieFiles(FloatFiles):
    def __init__(self, files: TensorFiles, architecture: ModelSpec) -> None:
        super().__init__(files, None)
        files.take_uint16_as_bfloat16()
        self._stored = FloatFiles(files, None)
        self._places: dict[str, Place] = {}
        self.shapes = {}
        linears = linear_shapes(architecture)
        self._qkv = [linears[f"model.layers.0.self_attn.{name}"].outputs for name in _JOINED["qkv_proj"]]
        # A tied head is the embedding itself.
        tables = (EMBEDDING, HEAD) if architecture.tied_embeddings else (EMBEDDING,)
        for name, shape in files.shapes.items():
            ours = _PREFIX.sub("model.", name)
            is_linear = len(shape) == 2 and name.endswith(".weight") and ours not in tables
            self._add(ours, Place(name, shape, is_transposed=is_linear))

    def read(self, name: str, index: Index | None = None) -> np.ndarray:
        return self._places[name].read(self._stored, index)

    def stored_name(self, name: str) -> str:
        return self._places[name].name

    def _add(self, name: str, place: Place) -> None:
        shape = place.shape[::-1] if place.is_transposed else place.shape
        joined = next((joined for joined in _JOINED if f".{joined}." in name), None)
        if joined is None or not shape:
            self._places[name], self.shapes[name] = place, shape
            return
        widths = self._qkv if joined == "qkv_proj" else [shape[0] // 2] * 2
        if sum(widths) != shape[0]:
            raise misfit(self.folder, f"{place.name} has {shape[0]} outputs, not {sum(widths)}")
        for part, width, end in zip(_JOINED[joined], widths, accumulate(widths), strict=True):
            own = name.replace(joined, part)
            self._places[own], self.shapes[own] = place._replace(rows=range(end - width, end)), (width, *shape[1:])
