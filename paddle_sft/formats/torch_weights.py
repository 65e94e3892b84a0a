"""Weights as transformers and peft saved them before safetensors: `pytorch_model.bin`, or shards listed in an index."""

from pathlib import Path

from paddle_sft.config.hub import TORCH_ADAPTER_WEIGHTS, TORCH_INDEX, TORCH_WEIGHTS
from paddle_sft.formats.shard_index import listed_shards


def torch_files(folder: Path, stem: str = "model") -> list[Path]:
    """Those that stand for `STEM.safetensors`, if the folder has any."""
    single = {"model": TORCH_WEIGHTS, "adapter_model": TORCH_ADAPTER_WEIGHTS}.get(stem)
    if single and (folder / single).exists():
        return [folder / single]
    if stem != "model" or not (folder / TORCH_INDEX).exists():
        return []
    return listed_shards(folder / TORCH_INDEX)
