"""Reading an adapter's folder, in peft's format. A peft option that we do not implement is refused. No Paddle here."""

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError
from safetensors import safe_open

from paddle_sft.config.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, TORCH_ADAPTER_WEIGHTS
from paddle_sft.errors import InputError
from paddle_sft.formats.file_layout import FileLayout, Naming
from paddle_sft.formats.quantized_config import Scheme
from paddle_sft.formats.scaled_weights import FloatFiles, Index
from paddle_sft.formats.tensor_files import TensorFiles
from paddle_sft.models.config_fields import read_config_json
from paddle_sft.models.places import stacks_of
from paddle_sft.models.shapes import EMBEDDING, HEAD, constant_names, linear_shapes, table_names, weight_shapes
from paddle_sft.models.spec import ModelSpec
from paddle_sft.peft.expert_stacks import ExpertStack, Read, expert_stacks
from paddle_sft.peft.lora_spec import LORA_A, LORA_B, AdapterSpec, LowRank, ends_with_name, rows_name

logger = logging.getLogger(__name__)

# Format 2 has stacked experts, or one of the two keys after the version's.
FORMAT_VERSION = 2
# In the header of the weights' file, since peft complains of a key in its config that it does not know.
VERSION_KEY = "paddle_sft_format_version"
# Followed by a stack's name: the parts whose updates lie side by side in it.
PARTS_KEY = "paddle_sft_parts."
# The dropout that the config cannot have.
DROPOUT_KEY = "paddle_sft_lora_dropout"
# How the float base was quantized as it loaded for training.
ROUNDING_KEY = "paddle_sft_base_quantization"
PREFIX = "base_model.model."
_WRAPPERS = re.compile(r"(\.token_adapter)?\.base_layer|\.modules_to_save")
# Which layers are adapted is read from the tensors. The others do not change what a saved adapter computes.
_NOTES = re.compile(
    r"target_modules|exclude_modules|layers_to_transform|layers_pattern|auto_mapping|revision"
    r"|inference_mode|megatron_core|qalora_group_size|eva_config|runtime_config|unsloth.*"
)

# Gives the spec what an objective has stored, as JSON, in the header of the weights.
WithNotes = Callable[[ModelSpec, Mapping[str, str]], ModelSpec]


class _Fields(BaseModel):
    """With the defaults of peft's `LoraConfig`."""

    peft_type: Literal["LORA"]
    task_type: Literal["CAUSAL_LM"] | None = None
    peft_version: str | None = None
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
    target_parameters: list[str] | None = None
    modules_to_save: list[str] | None = None
    trainable_token_indices: list[NonNegativeInt] | dict[str, list[NonNegativeInt]] | None = None
    ensure_weight_tying: bool = False


class Rounding(BaseModel):
    """The JSON under `ROUNDING_KEY`."""

    bits: Literal[4, 8]
    group_size: PositiveInt | None
    symmetric: bool


@dataclass(frozen=True)
class StoredAdapter:
    spec: AdapterSpec
    # The base's, with the vocabulary and the tying that the adapter gives it.
    architecture: ModelSpec
    files: TensorFiles
    # By our name of a tensor.
    readers: dict[str, Callable[[Index | None], np.ndarray]]
    base_rounding: Scheme | None = None

    def read(self, name: str, index: Index | None = None) -> np.ndarray:
        return self.readers[name](index).astype(np.float32)


def recorded_base(folder: Path) -> str | None:
    return _read_fields(folder / ADAPTER_CONFIG).base_model_name_or_path


def read_adapter(folder: Path, base: ModelSpec, with_notes: WithNotes | None = None) -> StoredAdapter:
    fields, (files, header) = _read_fields(folder / ADAPTER_CONFIG), _open_weights(folder)
    if DROPOUT_KEY in header and not fields.lora_dropout:
        fields = _read_fields(folder / ADAPTER_CONFIG, lora_dropout=header[DROPOUT_KEY])
    try:
        found = _Contents(files, header, fields, base)
    except re.error as error:
        raise InputError(f"{folder / ADAPTER_CONFIG}: rank_pattern or alpha_pattern is not valid ({error})") from None
    shapes, layout = found.shapes, base.layout
    architecture = _with_tables_of_adapter(base, fields, shapes)
    architecture = with_notes(architecture, header) if with_notes else architecture
    if architecture.tied_embeddings:
        # peft may store the tied weight under both of its names.
        shapes = {name: shape for name, shape in shapes.items() if name not in (HEAD, rows_name(HEAD))}
    constants = constant_names(base)
    held = (name for name in weight_shapes(architecture) if name in shapes)
    whole = {name: name not in constants and _is_trained_whole(name, fields, layout) for name in held}
    rows = {table: tokens for table in table_names(architecture) if (tokens := _tokens_of(table, fields, layout))}
    spec = AdapterSpec(found.updates, fields.use_rslora, fields.lora_dropout, rows, whole)
    _check_tensors(folder, shapes, spec.shapes(architecture))
    if not spec.updates:
        raise InputError(f"{folder / ADAPTER_WEIGHTS}: holds no LoRA matrices; save the adapter again")
    return StoredAdapter(spec, architecture, files, found.readers, _base_rounding(folder, header))


def _base_rounding(folder: Path, header: Mapping[str, str]) -> Scheme | None:
    try:
        return Scheme(**dict(Rounding.model_validate_json(header[ROUNDING_KEY]))) if ROUNDING_KEY in header else None
    except ValidationError:
        raise InputError(
            f"{folder / ADAPTER_WEIGHTS}: {ROUNDING_KEY} in its header is damaged; copy it again"
        ) from None


class _Contents:
    """The tensors of an adapter's file under our names, with the experts taken out of their stacks."""

    def __init__(self, files: TensorFiles, header: Mapping[str, str], fields: _Fields, base: ModelSpec) -> None:
        self._files, self._fields, self._layout = files, fields, base.layout
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.readers: dict[str, Callable[[Index | None], np.ndarray]] = {}
        self._updates: dict[str, LowRank] = {}
        # Every expert of a layer takes its share of the same four tensors.
        self._whole = lru_cache(4)(files.read)
        keys = {key.removeprefix(PREFIX): key for key in files.shapes if ".original_module." not in key}
        if self._layout.wrapper is not None:
            keys = self._without_idle_towers(keys)
        self._take_stacked_updates(keys, expert_stacks(base), header)
        self._take_stacked_weights(keys, base)
        for bare, key in keys.items():
            theirs = _WRAPPERS.sub("", bare)
            name = self._our_name(theirs)
            self.shapes[name], self.readers[name] = files.shapes[key], partial(files.read, key)
            if name.endswith(LORA_A):
                module = theirs.removesuffix(LORA_A)
                target = f"{module}.weight" if self._is_targeted(f"{module}.weight") else module
                self._updates[name.removesuffix(LORA_A)] = _update_of(target, fields)
        self.updates = {module: self._updates[module] for module in linear_shapes(base) if module in self._updates}

    def _our_name(self, theirs: str) -> str:
        """A multimodal folder may have been loaded as a text model, whose names are ours."""
        return self._layout.in_memory.ours(theirs) or self._layout.our_name(theirs) or theirs

    def _is_targeted(self, parameter: str) -> bool:
        return any(ends_with_name(parameter, target) for target in self._fields.target_parameters or [])

    def _without_idle_towers(self, keys: dict[str, str]) -> dict[str, str]:
        """`q_proj` makes peft adapt the vision tower too. Trained on text, its B matrices stay zero."""
        outside = [bare for bare in keys if not self._our_name(bare).startswith(("model.layers.", "lm_head."))]
        idle = [b.removesuffix(LORA_B) for b in outside if b.endswith(LORA_B) and not self._files.read(keys[b]).any()]
        if idle:
            message = "%s: %d untrained updates outside the text model, such as %s, are left out"
            logger.info(message, self._files.folder, len(idle), idle[0])
        left_out = {module + end for module in idle for end in (LORA_A, LORA_B)}
        return {bare: key for bare, key in keys.items() if bare not in left_out}

    def _take_stacked_updates(self, keys: dict[str, str], stacks: list[ExpertStack], header: Mapping[str, str]) -> None:
        outermost = (bare.removesuffix(LORA_A) for bare in keys if bare.endswith(LORA_A) and "base_layer" not in bare)
        theirs = {self._our_name(module): module for module in outermost}
        wrappers = dict(theirs)
        for stack in reversed(stacks):
            if stack.module in theirs and self._is_targeted(parameter := f"{theirs[stack.module]}.{stack.parameter}"):
                self._check_not_transposed(stack)
                update = _update_of(parameter, self._fields)
                names = [wrappers[stack.module] + end for end in (LORA_A, LORA_B)]
                wrappers[stack.module] += ".base_layer"
                found = {name: self._files.shapes[keys[name]] for name in names if name in keys}
                _check_tensors(self._files.folder, found, dict(zip(names, stack.shapes(update.rank), strict=True)))
                a, b = (partial(self._whole, keys.pop(name)) for name in names)
                apart = [part for part in stack.parts if part in header.get(PARTS_KEY + stack.name, "").split(",")]
                self._add_experts(stack, update.one_of(len(apart) or 1, self._fields.use_rslora), a, b, apart)

    def _check_not_transposed(self, stack: ExpertStack) -> None:
        """Early versions took every stack for [experts, inputs, outputs]. A square one would not show it."""
        version = self._fields.peft_version or ""
        if not stack.is_interleaved and re.match(r"0\.(18\.|19\.0)", version):
            raise InputError(
                f"{self._files.folder / ADAPTER_CONFIG}: target_parameters: experts are read as peft 0.19.1 and later "
                f"save them, not {version[:20]}; merge the adapter with that version, and give the merged model"
            )

    def _add_experts(self, stack: ExpertStack, update: LowRank, a: Read, b: Read, apart: list[str]) -> None:
        for linear, own_a, own_b in stack.split(a, b, apart):
            self._updates[linear] = update
            self.shapes |= {linear + LORA_A: (update.rank, stack.inputs), linear + LORA_B: (stack.outputs, update.rank)}
            self.readers |= {linear + LORA_A: partial(_part_of, own_a), linear + LORA_B: partial(_part_of, own_b)}

    def _take_stacked_weights(self, keys: dict[str, str], base: ModelSpec) -> None:
        bare_names = {self._our_name(_WRAPPERS.sub("", bare)): bare for bare in keys if not bare.endswith(".weight")}
        shapes, files = weight_shapes(base) if bare_names else {}, FloatFiles(self._files, None)
        for stack in stacks_of(base, shapes):
            if stack.name in bare_names:
                key, shape = keys.pop(bare_names[stack.name]), shapes[stack.members[0][0]]
                _check_tensors(files.folder, {key: files.shapes[key]}, {key: stack.shape(shape)})
                for name, place in stack.places(Naming(), shape):
                    self.shapes[name], self.readers[name] = shape, partial(place._replace(name=key).read, files)


def _part_of(read: Read, index: Index | None) -> np.ndarray:
    return read()[index or ...]


def _read_fields(file: Path, **changes: str) -> _Fields:
    source = read_config_json(file) | changes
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
    if (version := header.get(VERSION_KEY, "1")) not in map(str, range(1, FORMAT_VERSION + 1)):
        raise InputError(f"{file}: has format {version}, and this version reads {FORMAT_VERSION}; upgrade paddle_sft")
    return files, header


def _with_tables_of_adapter(base: ModelSpec, fields: _Fields, shapes: dict[str, tuple[int, ...]]) -> ModelSpec:
    sizes = [shapes[table][0] for table in (EMBEDDING, HEAD) if shapes.get(table)] or [base.vocab_size]
    tokens = [token for table in (EMBEDDING, HEAD) for token in _tokens_of(table, fields, base.layout)]
    # peft trains a copy of each module in `modules_to_save`, which ends the tie.
    is_copied = any(_is_trained_whole(table, fields, base.layout) for table in (EMBEDDING, HEAD))
    is_untied = is_copied and not fields.ensure_weight_tying
    architecture = with_vocabulary(base, max([*sizes, *(token + 1 for token in tokens)]))
    if not (base.tied_embeddings and is_untied):
        return architecture
    return replace(architecture, tied_embeddings=False, source={**architecture.source, "tie_word_embeddings": False})


def with_vocabulary(architecture: ModelSpec, size: int) -> ModelSpec:
    sizes = dict.fromkeys(["vocab_size", *["vocab_size_per_layer_input"] * bool(architecture.layer_inputs)], size)
    return replace(architecture, vocab_size=size, source={**architecture.source, **sizes})


def _update_of(module: str, fields: _Fields) -> LowRank:
    def chosen(patterns: dict[str, Any] | None, default: Any) -> Any:
        matching = (value for name, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({name})", module))
        return next(matching, default)

    return LowRank(chosen(fields.rank_pattern, fields.r), chosen(fields.alpha_pattern, fields.lora_alpha))


def _is_trained_whole(name: str, fields: _Fields, layout: FileLayout) -> bool:
    return any(f"{module}." in own for module in fields.modules_to_save or [] for own in _names_of(name, layout))


def _names_of(name: str, layout: FileLayout) -> list[str]:
    return [name, *layout.module_names(name)]


def _tokens_of(table: str, fields: _Fields, layout: FileLayout) -> list[int]:
    given = fields.trainable_token_indices or {}
    by_module = given if isinstance(given, dict) else {"embed_tokens": given}
    names = [name.removesuffix(".weight") for name in _names_of(table, layout)]
    return next((tokens for end, tokens in by_module.items() if any(ends_with_name(name, end) for name in names)), [])


def _check_tensors(folder: Path, found: dict[str, tuple[int, ...]], expected: dict[str, tuple[int, ...]]) -> None:
    def refuse(problem: str, remedy: str = "set model_name_or_path to the model that it was trained on") -> None:
        raise InputError(f"{folder / ADAPTER_WEIGHTS}: {problem}; {remedy}")

    for name in sorted(set(found) - set(expected)):
        if name.startswith(("lm_head.lora_", "model.embed_tokens.lora_")):
            refuse("LoRA on the embedding or the head is not implemented", "merge the adapter with peft")
        if name.endswith((LORA_A, LORA_B)) and not name.startswith("model.layers."):
            refuse(f"{name} lies outside the text model's layers, where LoRA is not implemented", "merge it with peft")
        refuse(f"{name} has no place in the model")
    for name, shape in expected.items():
        if name not in found:
            refuse(f"{name} is missing", "fetch or copy the adapter again")
        if found[name] != shape:
            refuse(f"{name} has the shape {list(found[name])}, not {list(shape)}")
