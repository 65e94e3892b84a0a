"""Writing a GGUF file, with one tensor in memory at a time."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType

from paddle_sft.exporting.llama_cpp.architectures import architecture_name, describe_model
from paddle_sft.models.spec import ModelSpec

MODELFILE = "Modelfile"


def gguf_name(gguf_type: str) -> str:
    return f"model-{gguf_type}.gguf"


class Stored(NamedTuple):
    """A tensor of the file. `read` gives its floats, or for a type with blocks the bytes of each row."""

    shape: tuple[int, ...]
    kind: GGMLQuantizationType
    read: Callable[[], np.ndarray]

    @property
    def bytes(self) -> int:
        return math.prod(gguf.quant_shape_to_byte_shape(self.shape, self.kind))


def write_gguf(
    path: Path, architecture: ModelSpec, tensors: Mapping[str, Stored], describe: Callable[[gguf.GGUFWriter], None]
) -> None:
    """`describe` adds what does not follow from the architecture, such as the tokenizer."""
    writer = gguf.GGUFWriter(path, architecture_name(architecture))
    try:
        describe_model(writer, architecture)
        describe(writer)
        for name, tensor in tensors.items():
            writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), tensor.bytes, tensor.kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in tensors.values():
            array = tensor.read()
            writer.write_tensor_data(array if array.dtype == np.uint8 else gguf.quantize(array, tensor.kind))
    finally:
        writer.close()
