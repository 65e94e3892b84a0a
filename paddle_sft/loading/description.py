"""What can be known about a model, and checked, before Paddle is imported or any weights are fetched."""

import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Literal

from paddle_sft.config.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, DESCRIPTION_FILES, model_folder, read_json_object
from paddle_sft.config.settings import SettingError, SFTConfig
from paddle_sft.data.tokenizer import Tokenizer
from paddle_sft.data.tokenizer_sources import can_read
from paddle_sft.errors import InputError
from paddle_sft.loading.rounded_base import SCHEMES
from paddle_sft.loading.source import ModelSource
from paddle_sft.loading.tokenizer_files import tokenizer_folder
from paddle_sft.models.families import read_architecture
from paddle_sft.models.model_files import fetch_weights, files_decide_tying, tied_as_stored
from paddle_sft.models.shapes import linear_schemes, table_names
from paddle_sft.models.spec import ModelSpec
from paddle_sft.models.switches import check_paddlenlp_computes
from paddle_sft.objectives.registry import OBJECTIVES, objective_of, with_notes
from paddle_sft.peft.freezing import frozen_weights, weights_to_save
from paddle_sft.peft.lora_files import StoredAdapter, read_adapter, recorded_base, with_vocabulary
from paddle_sft.peft.lora_spec import AdapterSpec, check_keys_fit, new_adapter

logger = logging.getLogger(__name__)

_NOT_WHEN_TRAINING = (
    "load_states_in_eval_from_model_path",
    "is for a run that does not train; set do_train false, or to train on from a checkpoint, name it as the model",
)


def read_spec(folder: Path) -> ModelSpec:
    """The spec of the `config.json` in `folder`, with the notes that an objective has stored there."""
    architecture = tied_as_stored(read_architecture(folder, OBJECTIVES), folder)
    try:
        return with_notes(architecture, architecture.notes)
    except InputError as error:
        raise InputError(f"{folder / 'config.json'}: {error}") from None


def settled_spec(name_or_path: str | Path) -> ModelSpec:
    """As `read_spec`, for a model that is about to load. It fetches the weights if they decide on the head's tie."""
    architecture = read_spec(model_folder(name_or_path, DESCRIPTION_FILES))
    return read_spec(fetch_weights(name_or_path, architecture)) if files_decide_tying(architecture) else architecture


def _with_adapters_notes(architecture: ModelSpec, header: Mapping[str, str]) -> ModelSpec:
    return with_notes(architecture, {name: json.loads(header[name]) for name in OBJECTIVES if name in header})


def model_source(config: SFTConfig, settle: Literal["always", "for_adapter", "never"] = "for_adapter") -> ModelSource:
    """The spec, tokenizer and adapter that `load_model` would build from `config`.

    It reads only the small files, except when `settle` asks for `settled_spec`. A stored adapter is checked against
    the tie, and whatever goes on to read the weights needs "always".
    """
    base, adapter_folder = _base_and_adapter(config)
    folder = model_folder(base, DESCRIPTION_FILES)
    settles = settle == "always" or (settle == "for_adapter" and adapter_folder is not None)
    architecture = base_architecture = settled_spec(base) if settles else read_spec(folder)
    stored = None
    if adapter_folder:
        stored = read_adapter(adapter_folder, base_architecture, _with_adapters_notes)
        architecture = stored.architecture
        folder = adapter_folder if can_read(adapter_folder) else folder
    tokenizer = Tokenizer(tokenizer_folder(folder))
    known = min(len(tokenizer), architecture.vocab_size)
    if len(tokenizer) > known:
        message = "%s: the tokenizer has %d tokens and the model only %d: its embedding grows, by untrained rows"
        logger.warning(message, folder, len(tokenizer), known)
    if config.new_special_tokens:
        tokenizer = Tokenizer(tokenizer_folder(folder), config.new_special_tokens)
    tokenizer = tokenizer.configured(config)
    _check_eos_token(config, tokenizer)
    if len(tokenizer) > architecture.vocab_size:
        architecture = with_vocabulary(architecture, len(tokenizer))
    new_tokens = range(known, len(tokenizer))
    objective = objective_of(config, architecture)
    architecture = objective.adapted(architecture, config)
    objective.check_frozen_models(config, tokenizer)
    adapter = _adapter(config, stored, architecture)
    if adapter and not stored and architecture.layer_inputs and architecture.vocab_size > base_architecture.vocab_size:
        problem = (
            "cannot add tokens to a model with hidden_size_per_layer_input, since peft would draw their inputs anew"
        )
        raise SettingError("lora", f"{problem}; tune the whole model, or use tokens that it has")
    if adapter:
        adapter = replace(adapter, whole={**adapter.whole, **dict.fromkeys(architecture.extra_weights, True)})
    if adapter and config.do_train:
        for name in config.freezing_keys:
            problem = "is for a run without LoRA; choose with lora_target_modules and lora_modules_to_save"
            raise SettingError(name, problem)
        adapter = adapter.with_whole(weights_to_save(config, architecture))
        named = [tokenizer.encode(text)[-1] for text in config.new_special_tokens]
        adapter = adapter.with_tokens([*named, *new_tokens], architecture)
    frozen = frozen_weights(config, architecture)
    if config.new_special_tokens and new_tokens and frozen.intersection(table_names(architecture)):
        problem = "could not be learned, since the embedding or the head is frozen; train embed_tokens and lm_head"
        raise SettingError("new_special_tokens", problem)
    parts = base_architecture, architecture, tokenizer, adapter, stored, new_tokens
    source = ModelSource(base, *parts, config.seed, trains_base(config), frozen)
    return source.rounded(SCHEMES[bits], f"load_in_{bits}bit") if (bits := config.load_bits) else source


def check_trainable(config: SFTConfig, architecture: ModelSpec, has_adapter: bool) -> None:
    if config.load_states_in_eval_from_model_path:
        raise SettingError(*_NOT_WHEN_TRAINING)
    if config.rejected_field and config.stage != "dpo":
        raise SettingError("rejected_field", "has no effect on training without stage dpo; set that, or remove the key")
    if config.save_format == "paddlenlp":
        if has_adapter:
            raise SettingError(
                "save_format", "an adapter is always in peft's format; give the key to `paddle-sft merge`"
            )
        check_paddlenlp_computes(architecture)
    if config.load_bits and not has_adapter:
        raise SettingError(f"load_in_{config.load_bits}bit", "makes weights that cannot be trained; set lora: true")
    if architecture.quantization and not has_adapter:
        raise SettingError(
            "model_name_or_path", "is quantized, so its weights cannot be trained; set lora, or use the float model"
        )
    schemes = linear_schemes(architecture)
    for name in (name for name in weights_to_save(config, architecture) if name.removesuffix(".weight") in schemes):
        raise SettingError("lora_modules_to_save", f"{name} is quantized, so it cannot be trained; leave it to LoRA")
    if architecture.quantization and trains_base(config):
        raise SettingError("optim", f"{config.optim} trains the base too, which is quantized; use adamw or lora_only")


def trains_base(config: SFTConfig) -> bool:
    """Whether the base is trained beside an adapter, as with LoRA under LOMO."""
    return config.do_train and config.fuses_update and not config.lora_only


def within_context(config: SFTConfig, architecture: ModelSpec) -> SFTConfig:
    """With the objective's defaults. A default `max_length` shrinks to the model's context. A chosen one must fit."""
    config = objective_of(config, architecture).with_defaults(config, architecture)
    limit = architecture.max_positions
    if config.max_length <= limit:
        return config
    if "max_length" in config.model_fields_set:
        raise SettingError("max_length", f"{config.max_length} is past the model's {limit} positions; lower it")
    return config.replace(max_length=limit)


def _base_and_adapter(config: SFTConfig) -> tuple[str, Path | None]:
    """An adapter may also be given as the model, since its config names its base."""
    name, lora_path = config.require("model_name_or_path", "a Hugging Face id or a model folder"), config.lora_path
    if config.load_states_in_eval_from_model_path:
        if config.do_train:
            raise SettingError(*_NOT_WHEN_TRAINING)
        # With an adapter, it is the adapter's run that has the checkpoints.
        best = str(_best_checkpoint(lora_path or name))
        name, lora_path = best if lora_path in (None, name) else name, lora_path and best
    adapter = _adapter_folder(lora_path, "lora_path") if lora_path else None
    folder = model_folder(name, DESCRIPTION_FILES)
    if (folder / "config.json").exists() or not (folder / ADAPTER_CONFIG).exists():
        return _from_anywhere(name), adapter
    if adapter and adapter.resolve() != folder.resolve():
        raise SettingError("lora_path", f"model_name_or_path ({name}) is an adapter too; merge that one first")
    base = recorded_base(folder) or ""
    try:
        if base and (model_folder(base, DESCRIPTION_FILES) / "config.json").exists():
            return _from_anywhere(base), _adapter_folder(name, "model_name_or_path")
    except InputError:
        pass
    raise InputError(
        f"{folder / ADAPTER_CONFIG}: base_model_name_or_path: cannot find the model {base!r}; "
        f"give it as model_name_or_path, with lora_path {name}"
    )


def best_checkpoint_name(run: str) -> str | None:
    """What the `trainer_state.json` in a run's folder names as its best checkpoint."""
    named = read_json_object(Path(run).expanduser() / "trainer_state.json", optional=True).get("best_model_checkpoint")
    return named if isinstance(named, str) else None


def _best_checkpoint(run: str) -> Path:
    folder, named = Path(run).expanduser(), best_checkpoint_name(run)
    key, file = "load_states_in_eval_from_model_path", folder / "trainer_state.json"
    if named is None:
        problem = f"{file} is missing, or names no best checkpoint; train with metric_for_best_model, or remove the key"
        raise SettingError(key, problem)
    # The run's folder may have been moved since. `folder` may itself be one of its checkpoints.
    beside = folder.parent if folder.name.startswith("checkpoint-") else folder
    # Where the last step is the best, the run's own folder is named.
    moved = beside / Path(named).name if Path(named).name.startswith("checkpoint-") else beside
    for path in (path for path in (moved, Path(named)) if path.is_dir()):
        logger.info("using %s, the best checkpoint by %s", path, file)
        return path
    raise SettingError(key, f"{file} names {named}, which is gone; remove the key")


def _from_anywhere(name: str) -> str:
    path = Path(name).expanduser()
    return str(path.resolve()) if path.is_dir() else name


def _adapter_folder(name: str, key: str) -> Path:
    try:
        folder = model_folder(name, [*DESCRIPTION_FILES, ADAPTER_WEIGHTS])
    except InputError as error:
        problem = str(error).removeprefix("model_name_or_path: ").replace("config.json", ADAPTER_CONFIG)
        raise SettingError(key, problem) from None
    if not (folder / ADAPTER_CONFIG).exists():
        raise SettingError(key, f"{name} has no {ADAPTER_CONFIG}; give the output_dir or a checkpoint of a LoRA run")
    return folder


def _adapter(config: SFTConfig, stored: StoredAdapter | None, architecture: ModelSpec) -> AdapterSpec | None:
    if stored is None:
        # A new adapter changes nothing until it is trained.
        return new_adapter(config, architecture) if config.lora and config.do_train else None
    check_keys_fit(config, stored.spec, architecture)
    if not config.do_train:
        return stored.spec
    if config.lora is False:
        raise SettingError(
            "lora", "is false, but an adapter is given; to train all weights, `paddle-sft merge` it first"
        )
    return stored.spec if config.lora_dropout is None else replace(stored.spec, dropout=config.lora_dropout)


def _check_eos_token(config: SFTConfig, tokenizer: Tokenizer) -> None:
    """`eos_token` changes nothing: the template's end of a turn is always trained. It is only checked against that."""
    if not config.eos_token:
        return
    written, stops = tokenizer.answers.end_of_turn, tokenizer.stop_token_ids()
    if config.eos_token not in [tokenizer.decode([token], False) for token in stops]:
        raise SettingError(
            "eos_token", f"the chat template ends an answer with {written!r}; remove the key, or change chat_template"
        )
