"""Weights as transformers and peft saved them before safetensors: `pytorch_model.bin`, or shards listed in an index."""

from pathlib import Path

from paddle_sft.config.hub import TORCH_ADAPTER_WEIGHTS, TORCH_INDEX, TORCH_WEIGHTS, read_json_object
from paddle_sft.errors import InputError


def torch_files(folder: Path, stem: str = "model") -> list[Path]:
    """Those that stand for `STEM.safetensors`, if the folder has any."""
    single = {"model": TORCH_WEIGHTS, "adapter_model": TORCH_ADAPTER_WEIGHTS}.get(stem)
    if single and (folder / single).exists():
        return [folder / single]
    if stem != "model" or not (folder / TORCH_INDEX).exists():
        return []
    weight_map = read_json_object(folder / TORCH_INDEX).get("weight_map")
    if not isinstance(weight_map, dict):
        raise InputError(f"{folder / TORCH_INDEX}: weight_map is missing; fetch or copy the file again")
    return [folder / name for name in sorted(set(map(str, weight_map.values())))]
