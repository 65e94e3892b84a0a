"""From a Hugging Face `config.json`, of transformers 4 or 5, to a spec. A field that we do not implement is refused."""

from collections.abc import Collection
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from paddle_sft.errors import InputError
from paddle_sft.formats.paddlenlp_config import in_our_terms
from paddle_sft.formats.scaled_weights import parse_scaling
from paddle_sft.models.config_fields import read_config_json
from paddle_sft.models.families.base import Family
from paddle_sft.models.spec import ModelSpec

# The registry. Each `model_type` has a file of its name in this folder, which defines `Config`.
_MODEL_TYPES = (
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "mixtral",
    "granite",
    "ernie4_5",
    "ernie4_5_moe",
    "qwen2_moe",
    "qwen3_moe",
    "smollm3",
    "phi3",
    "ministral",
    "ministral3",
    "gemma2",
    "gemma3_text",
    "glm4",
    "glm4_moe",
    "olmo2",
    "olmo3",
    "deepseek_v3",
    "gpt_oss",
)
FAMILIES: dict[str, type[Family]] = {name: import_module(f"{__name__}.{name}").Config for name in _MODEL_TYPES}


def read_architecture(folder: Path, note_names: Collection[str] = ()) -> ModelSpec:
    """The fields `note_names` belong to objectives, and become the spec's `notes`."""
    file = folder / "config.json"
    source = read_config_json(file)
    notes = {name: note for name in note_names if (note := source.pop(name, None)) is not None}
    try:
        return replace(parse_architecture(in_our_terms(source)), notes=notes)
    except InputError as error:
        raise InputError(f"{file}: {error}") from None


def parse_architecture(source: dict[str, Any]) -> ModelSpec:
    if source.get("model_type") == "gpt2":
        raise InputError(f"model_type: gpt2 can only be scored, by `paddle-sft ppl`; use one of {', '.join(FAMILIES)}")
    family = FAMILIES.get(str(source.get("model_type")))
    if family is None:
        raise InputError(f"model_type: {repr(source.get('model_type'))[:60]} is not one of {', '.join(FAMILIES)}")
    if (classes := source.get("architectures")) and classes != [family.class_name]:
        raise InputError(f"architectures: {str(classes)[:80]} is not supported, only {family.class_name}")
    described = source.get("quantization_config")
    scaling = parse_scaling(described)
    source = {name: value for name, value in source.items() if name != "quantization_config"}
    architecture = family.read(source).model(source)
    architecture = replace(architecture, layout=replace(architecture.layout, scaling=scaling))
    return architecture if scaling else architecture.with_quantization(described)
