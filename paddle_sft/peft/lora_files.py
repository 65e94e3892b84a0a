"""An adapter's folder, in peft's format. A peft option that we do not implement is refused. No Paddle here."""

import json
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError
from safetensors import safe_open

from paddle_sft.config.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, TORCH_ADAPTER_WEIGHTS
from paddle_sft.errors import InputError
from paddle_sft.files import write_json
from paddle_sft.formats.tensor_files import TensorFiles
from paddle_sft.formats.tensor_writing import Tensors, Written, write_tensors
from paddle_sft.models.config_fields import read_config_json
from paddle_sft.models.shapes import EMBEDDING, HEAD, linear_shapes, table_names, weight_shapes
from paddle_sft.models.spec import ModelSpec
from paddle_sft.peft.lora_spec import LORA_A, AdapterSpec, LowRank, ends_with_name, rows_name, short_names

FORMAT_VERSION = 1
# In the header of the weights' file, since peft complains of a key in its config that it does not know.
_VERSION_KEY = "paddle_sft_format_version"
_PREFIX = "base_model.model."
_WRAPPERS = re.compile(r"(\.token_adapter)?\.base_layer|\.modules_to_save")
# Which layers are adapted is read from the tensors. The others do not change what a saved adapter computes.
_NOTES = re.compile(
    r"target_modules|exclude_modules|layers_to_transform|layers_pattern|peft_version|auto_mapping|revision"
    r"|inference_mode|megatron_core|qalora_group_size|eva_config|runtime_config|unsloth.*"
)

# Gives the spec what an objective has stored, as JSON, in the header of the weights.
WithNotes = Callable[[ModelSpec, Mapping[str, str]], ModelSpec]


class _Fields(BaseModel):
    """With the defaults of peft's `LoraConfig`."""

    peft_type: Literal["LORA"]
    task_type: Literal["CAUSAL_LM"] | None = None
    base_model_name_or_path: str | None = None
    r: PositiveInt = 8
    lora_alpha: float = Field(8, allow_inf_nan=False)
    lora_dropout: float = Field(0.0, ge=0, lt=1)
    use_rslora: bool = False
    rank_pattern: dict[str, PositiveInt] | None = None
    alpha_pattern: dict[str, float] | None = None
    bias: Literal["none"] = "none"
    # PiSSA, OLoRA, CorDA and LoftQ change the base weights too.
    init_lora_weights: Literal[True, False, "gaussian", "eva", "orthogonal"] = True
    modules_to_save: list[str] | None = None
    trainable_token_indices: list[NonNegativeInt] | dict[str, list[NonNegativeInt]] | None = None
    ensure_weight_tying: bool = False


@dataclass(frozen=True)
class StoredAdapter:
    spec: AdapterSpec
    # The base's, with the vocabulary and the tying that the adapter gives it.
    architecture: ModelSpec
    files: TensorFiles
    # Our name of a tensor -> its name in the file.
    keys: dict[str, str]

    def read(self, name: str, index: tuple[slice, ...] | None = None) -> np.ndarray:
        return self.files.read(self.keys[name], index).astype(np.float32)


def recorded_base(folder: Path) -> str | None:
    return _read_fields(folder / ADAPTER_CONFIG).base_model_name_or_path


def read_adapter(folder: Path, base: ModelSpec, with_notes: WithNotes | None = None) -> StoredAdapter:
    fields, (files, header) = _read_fields(folder / ADAPTER_CONFIG), _open_weights(folder)
    keys = {_WRAPPERS.sub("", key.removeprefix(_PREFIX)): key for key in files.shapes if ".original_module." not in key}
    shapes = {name: files.shapes[key] for name, key in keys.items()}
    architecture = _with_tables_of_adapter(base, fields, shapes)
    architecture = with_notes(architecture, header) if with_notes else architecture
    if architecture.tied_embeddings:
        # peft may store the tied weight under both of its names.
        shapes = {name: shape for name, shape in shapes.items() if name not in (HEAD, rows_name(HEAD))}
    try:
        updates = {module: _update_of(module, fields) for module in linear_shapes(base) if module + LORA_A in shapes}
    except re.error as error:
        raise InputError(f"{folder / ADAPTER_CONFIG}: rank_pattern or alpha_pattern is not valid ({error})") from None
    whole = {name: _is_trained_whole(name, fields) for name in weight_shapes(architecture) if name in shapes}
    rows = {table: tokens for table in table_names(architecture) if (tokens := _tokens_of(table, fields))}
    spec = AdapterSpec(updates, fields.use_rslora, fields.lora_dropout, rows, whole)
    _check_tensors(folder, shapes, spec.shapes(architecture))
    if not updates:
        raise InputError(f"{folder / ADAPTER_WEIGHTS}: holds no LoRA matrices; save the adapter again")
    return StoredAdapter(spec, architecture, files, keys)


def write_adapter(
    folder: Path | None, spec: AdapterSpec, architecture: ModelSpec, base: str, tensors: Tensors
) -> Written:
    """`folder` is None on the ranks that only send their parts."""

    def key(name: str) -> str:
        module, _, kind = name.rpartition(".")
        wrapper = ".token_adapter.base_layer" if name in spec.token_rows else ".base_layer" * (module in spec.updates)
        return f"{_PREFIX}{module}{wrapper}.{kind}"

    header = {_VERSION_KEY: str(FORMAT_VERSION)}
    header |= {name: json.dumps(note) for name, note in architecture.notes.items()}
    # peft reads no shards.
    stored = {key(name): tensor for name, tensor in tensors.items()}
    written = write_tensors(folder, Path(ADAPTER_WEIGHTS).stem, stored, header, may_shard=False)
    if folder:
        write_json(folder / ADAPTER_CONFIG, _peft_config(spec, architecture, base))
    return written


def _peft_config(spec: AdapterSpec, architecture: ModelSpec, base: str) -> dict[str, Any]:
    """Options that are not in use are left out, so that older versions of peft read it too."""
    ((rank, alpha), _), *_ = Counter(spec.updates.values()).most_common(1)
    names = short_names(spec.updates)
    named = {module for module in linear_shapes(architecture) if module.rpartition(".")[2] in names}
    trained_whole = dict.fromkeys(name.rpartition(".")[0] for name, is_trained in spec.whole.items() if is_trained)
    optional = {
        "rank_pattern": {module: update.rank for module, update in spec.updates.items() if update.rank != rank},
        "alpha_pattern": {module: update.alpha for module, update in spec.updates.items() if update.alpha != alpha},
        # peft cannot both adapt a module and train it whole. It loads that weight from the file all the same.
        "modules_to_save": [module for module in trained_whole if module not in spec.updates],
        "ensure_weight_tying": architecture.tied_embeddings and spec.whole.get(EMBEDDING),
        "trainable_token_indices": {table.split(".")[-2]: tokens for table, tokens in spec.token_rows.items()},
    }
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "lora_dropout": spec.dropout,
        "use_rslora": spec.rslora,
        "bias": "none",
        "target_modules": names if named == set(spec.updates) else list(spec.updates),
        "inference_mode": True,
        **{name: value for name, value in optional.items() if value},
    }


def _read_fields(file: Path) -> _Fields:
    source = read_config_json(file)
    remedy = "merge the adapter with peft, and give the merged model"
    try:
        fields = _Fields.model_validate(source)
    except ValidationError as error:
        first = error.errors()[0]
        advice = remedy if first["type"] == "literal_error" else "restore the file"
        raise InputError(f"{file}: {first['loc'][0]}: {first['msg']}; {advice}") from None
    for name, value in source.items():
        if value and name not in _Fields.model_fields and not _NOTES.fullmatch(name):
            raise InputError(f"{file}: {name}: {repr(value)[:60]} is not implemented; {remedy}")
    return fields


def _open_weights(folder: Path) -> tuple[TensorFiles, dict[str, str]]:
    file = folder / ADAPTER_WEIGHTS
    if not (file.exists() or (folder / TORCH_ADAPTER_WEIGHTS).exists()):
        raise InputError(f"{file} is missing, and so is {TORCH_ADAPTER_WEIGHTS}; fetch or copy the adapter again")
    files = TensorFiles(folder, file.stem)
    files.refuse_integers()
    if not file.exists():
        return files, {}
    with safe_open(file, "np") as opened:
        header = opened.metadata() or {}
    if (version := header.get(_VERSION_KEY, str(FORMAT_VERSION))) != str(FORMAT_VERSION):
        raise InputError(f"{file}: has format {version}, and this version reads {FORMAT_VERSION}; upgrade paddle_sft")
    return files, header


def _with_tables_of_adapter(base: ModelSpec, fields: _Fields, shapes: dict[str, tuple[int, ...]]) -> ModelSpec:
    sizes = [shapes[table][0] for table in (EMBEDDING, HEAD) if shapes.get(table)] or [base.vocab_size]
    tokens = [token for table in (EMBEDDING, HEAD) for token in _tokens_of(table, fields)]
    # peft trains a copy of each module in `modules_to_save`, which ends the tie.
    is_untied = any(_is_trained_whole(table, fields) for table in (EMBEDDING, HEAD)) and not fields.ensure_weight_tying
    architecture = with_vocabulary(base, max([*sizes, *(token + 1 for token in tokens)]))
    if not (base.tied_embeddings and is_untied):
        return architecture
    return replace(architecture, tied_embeddings=False, source={**architecture.source, "tie_word_embeddings": False})


def with_vocabulary(architecture: ModelSpec, size: int) -> ModelSpec:
    return replace(architecture, vocab_size=size, source={**architecture.source, "vocab_size": size})


def _update_of(module: str, fields: _Fields) -> LowRank:
    def chosen(patterns: dict[str, Any] | None, default: Any) -> Any:
        matching = (value for name, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({name})", module))
        return next(matching, default)

    return LowRank(chosen(fields.rank_pattern, fields.r), chosen(fields.alpha_pattern, fields.lora_alpha))


def _is_trained_whole(name: str, fields: _Fields) -> bool:
    return any(f"{module}." in name for module in fields.modules_to_save or [])


def _tokens_of(table: str, fields: _Fields) -> list[int]:
    given = fields.trainable_token_indices or {}
    by_module = given if isinstance(given, dict) else {"embed_tokens": given}
    return next((tokens for name, tokens in by_module.items() if ends_with_name(table, f"{name}.weight")), [])


def _check_tensors(folder: Path, found: dict[str, tuple[int, ...]], expected: dict[str, tuple[int, ...]]) -> None:
    def refuse(problem: str, remedy: str = "set model_name_or_path to the model that it was trained on") -> None:
        raise InputError(f"{folder / ADAPTER_WEIGHTS}: {problem}; {remedy}")

    for name in sorted(set(found) - set(expected)):
        if name.startswith(("lm_head.lora_", "model.embed_tokens.lora_")):
            refuse("LoRA on the embedding or the head is not implemented", "merge the adapter with peft")
        refuse(f"{name} has no place in the model")
    for name, shape in expected.items():
        if name not in found:
            refuse(f"{name} is missing", "fetch or copy the adapter again")
        if found[name] != shape:
            refuse(f"{name} has the shape {list(found[name])}, not {list(shape)}")
