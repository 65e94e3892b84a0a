"""Writes a model of a `config.json`'s shape with random bfloat16 weights, one tensor at a time, for measuring at sizes
whose real weights are not at hand.

    python tools/benchmark/random_model.py CONFIG FOLDER [--tokenizer ID_OR_FOLDER]
"""

import argparse
import json
import math
import zlib
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np

from paddle_sft.config.hub import DESCRIPTION_FILES, model_folder
from paddle_sft.data.tokenizer import Tokenizer
from paddle_sft.formats.tensor_writing import LazyTensor
from paddle_sft.models.families import parse_architecture
from paddle_sft.models.model_files import FolderForm
from paddle_sft.models.shapes import constant_names, weight_shapes

# Drawing billions of values would take minutes, so one block is repeated. Its length is prime, so that rows differ.
_BLOCK = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(ml_dtypes.bfloat16)


def random_tensor(name: str, shape: tuple[int, ...]) -> np.ndarray:
    if len(shape) == 1:
        return np.full(shape, name.endswith(".weight"), _BLOCK.dtype)
    block, size = np.roll(_BLOCK.view(np.uint16), zlib.crc32(name.encode())), math.prod(shape)
    return np.resize(block, size).view(_BLOCK.dtype).reshape(shape)


def write_random_model(config: Path, folder: Path, tokenizer: str) -> None:
    architecture = parse_architecture(json.loads(config.read_text())).with_quantization(None)
    constants = constant_names(architecture)
    tensors = {
        name: LazyTensor(shape, "float32" if name in constants else "bfloat16", partial(random_tensor, name, shape))
        for name, shape in weight_shapes(architecture).items()
    }
    folder.mkdir(parents=True)
    Tokenizer(model_folder(tokenizer, DESCRIPTION_FILES)).save_pretrained(folder)
    FolderForm(architecture.layout.namings[0]).write(folder, architecture, tensors, "bfloat16", "huggingface")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", type=Path)
    parser.add_argument("folder", type=Path, help="it must not exist yet")
    parser.add_argument(
        "--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="any that fits the vocabulary"
    )
    write_random_model(**vars(parser.parse_args()))
