"""The index of weights that lie in several files. safetensors, torch and PaddleNLP all have this form."""

from pathlib import Path

from paddle_sft.config.hub import read_json_object
from paddle_sft.errors import InputError


def listed_shards(index: Path) -> list[Path]:
    weight_map = read_json_object(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise InputError(f"{index}: weight_map is missing; fetch or copy the file again")
    return [index.parent / name for name in sorted(set(map(str, weight_map.values())))]
