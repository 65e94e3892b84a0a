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
from paddle_sft.models.families.multimodal import Wrapper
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
    "gemma4_text",
    "opt",
    "glm4",
    "glm4_moe",
    "olmo2",
    "olmo3",
    "deepseek_v3",
    "gpt_oss",
    "qwen3_next",
    "qwen3_5_text",
    "qwen3_5_moe_text",
)
FAMILIES: dict[str, type[Family]] = {name: import_module(f"{__name__}.{name}").Config for name in _MODEL_TYPES}
# Multimodal folders, whose text model is of one of those.
_WRAPPER_TYPES = ("gemma3", "gemma4", "mistral3", "qwen3_5", "qwen3_5_moe")
WRAPPERS: dict[str, type[Wrapper]] = {name: import_module(f"{__name__}.{name}").Config for name in _WRAPPER_TYPES}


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
    inner = source.get("text_config")
    described = source.get("quantization_config") or (
        inner.get("quantization_config") if isinstance(inner, dict) else None
    )
    architecture = _float_model(source)
    if scaling := parse_scaling(described):
        return replace(architecture, layout=replace(architecture.layout, scaling=scaling))
    return architecture.with_quantization(described)


def _float_model(given: dict[str, Any]) -> ModelSpec:
    source = {name: value for name, value in given.items() if name != "quantization_config"}
    model_type, known = str(source.get("model_type")), ", ".join([*FAMILIES, *WRAPPERS])
    if model_type == "gpt2":
        raise InputError(f"model_type: gpt2 can only be scored, by `paddle-sft ppl`; use one of {known}")
    if wrapper := WRAPPERS.get(model_type):
        _check_class(source, wrapper.class_name)
        return wrapper.model(source, _float_model)
    family = FAMILIES.get(model_type)
    if family is None:
        raise InputError(f"model_type: {repr(source.get('model_type'))[:60]} is not one of {known}")
    source = family.translated(source)
    _check_class(source, family.class_name)
    return family.read(source).model(source)


def _check_class(source: dict[str, Any], name: str) -> None:
    if (classes := source.get("architectures")) and classes != [name]:
        raise InputError(f"architectures: {str(classes)[:80]} is not supported, only {name}")
