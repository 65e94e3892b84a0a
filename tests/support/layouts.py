"""Rewriting a toy's weights the ways in which real models are published."""

import json

import ml_dtypes
import numpy as np

from paddle_sft.formats.tensor_files import read_header
from paddle_sft.formats.tensor_writing import LazyTensor, write_file
from tests.support import toys

FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def tensors_in(folder):
    """In any type. The library's numpy reader has no FP8."""
    return {e.name: e.read(None) for file in folder.glob("model*.safetensors") for e in read_header(file)[0]}


def contents(folder):
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in tensors_in(folder).items()}


def rewrite(folder, tensors, file_format="pt", **config):
    write_file(folder / "model.safetensors", {n: LazyTensor.of(a) for n, a in tensors.items()}, {"format": file_format})
    toys.edit_json(folder / "config.json", **config)
    return folder


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def to_paddle(tensors, prefix, joins, is_tied):
    """The reverse of the converter that made ERNIE's `-PT` repositories."""
    stored = dict(tensors)
    for joined, parts in {"qkv": "q k v", "up_gate": "gate up"}.items() if joins else ():
        first = f".{parts.split()[0]}_proj."
        for name in [name for name in stored if first in name]:
            pieces = [stored.pop(name.replace(first, f".{part}_proj.")) for part in parts.split()]
            stored[name.replace(first, f".{joined}_proj.")] = np.concatenate(pieces)
    if is_tied:
        stored["lm_head.weight"] = stored["model.embed_tokens.weight"]
    kept = ("embed_tokens.weight", "e_score_correction_bias", *["lm_head.weight"] * is_tied)
    stored = {name.replace("model.", prefix): a if name.endswith(kept) else a.T for name, a in stored.items()}
    return {name: a.view(np.uint16) if a.dtype == ml_dtypes.bfloat16 else a for name, a in stored.items()}


def to_fp8(folder, block, is_scaled=lambda name: name.endswith("_proj.weight"), **described):
    """Gives the floats that the files then stand for."""
    random, stored = np.random.default_rng(0), tensors_in(folder)
    floats = dict(stored)
    for name in filter(is_scaled, list(stored)):
        shape = stored[name].shape
        sizes = block or shape
        scales = random.uniform(0.002, 0.02, [-(-n // size) for n, size in zip(shape, sizes, strict=True)])
        spread = np.kron(scales.astype(np.float32), np.ones(sizes, np.float32))[: shape[0], : shape[1]]
        stored[name] = (stored[name] / spread).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = scales.astype(np.float32).reshape(scales.shape if block else ())
        floats[name] = stored[name].astype(np.float32) * spread
        if described.get("activation_scheme") == "static":
            stored[name.removesuffix("weight") + "activation_scale"] = np.ones((), np.float32)
    rewrite(folder, stored, quantization_config={"quant_method": "fp8", "weight_block_size": block, **described})
    return floats


def to_mxfp4(folder):
    """Draws gpt-oss's experts anew. Gives the floats that the files then stand for."""
    random, stored = np.random.default_rng(0), tensors_in(folder)
    floats = dict(stored)
    for name in [name for name in stored if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        codes = random.integers(0, 16, (experts, outputs, inputs // 32, 32), np.uint8)
        exponents = random.integers(121, 125, codes.shape[:3], np.uint8)
        stored[f"{name}_blocks"], stored[f"{name}_scales"] = codes[..., ::2] + 16 * codes[..., 1::2], exponents
        values = FP4[codes] * 2.0 ** (exponents[..., None] - 127.0)
        floats[name] = values.reshape(experts, outputs, inputs).swapaxes(1, 2).astype(np.float32)
    rewrite(folder, stored, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    return floats
