"""`load_model`: from a name and settings to a model on its device and ranks, and its tokenizer."""

import logging
from dataclasses import replace
from functools import cache
from pathlib import Path

import paddle

from paddle_sft.config.freeze_keys import FreezeKeys
from paddle_sft.config.hub import downloading_into
from paddle_sft.config.lora_keys import ADAPTER_KEYS
from paddle_sft.config.settings import SettingError, SFTConfig, config_from
from paddle_sft.data.tokenizer import Tokenizer
from paddle_sft.kernels.selection import log_chosen_operators
from paddle_sft.loading.description import model_source, trains_base
from paddle_sft.loading.frozen import blaming_key, can_be_split, frozen_config, frozen_source
from paddle_sft.loading.model import LanguageModel
from paddle_sft.loading.precision import use_bfloat16_if_asked
from paddle_sft.loading.source import ModelSource
from paddle_sft.loading.untrained_tokens import untrained_among
from paddle_sft.models.model_files import open_model
from paddle_sft.models.packed_linear import use_weight_only_operators
from paddle_sft.models.shapes import parameter_count, weight_shapes
from paddle_sft.models.storage import Which
from paddle_sft.objectives.registry import objective_of
from paddle_sft.parallel.device import can_multiply, compute_dtype, device_kind
from paddle_sft.parallel.topology import Topology, join_ranks
from paddle_sft.peft.freezing import fingerprint_of_choice

logger = logging.getLogger(__name__)

# They take effect as the model loads.
_LOADING_KEYS: tuple[str, ...] = (
    "lora",
    "lora_path",
    *ADAPTER_KEYS,
    "lora_plus_scale",
    "new_special_tokens",
    "train_unseen_tokens",
)
_LOADING_KEYS += ("lora_modules_to_save", "load_in_4bit", "load_in_8bit", *FreezeKeys.model_fields)
_BEST = "load_states_in_eval_from_model_path"
_SAME_CONFIG = "takes effect as the model loads; give load_model the same SFTConfig"


def load_model(
    model_name_or_path: str | Path, config: SFTConfig | None = None, **settings: object
) -> tuple[LanguageModel, Tokenizer]:
    """The model and the tokenizer of a Hugging Face id or folder, or of an adapter together with its base.

    Settings come from `config`, from keywords such as `device="cpu"`, `lora=True` or `lora_path=...`, or both. On a GPU
    with `bf16` or `fp16`, weights have 16 bits, but for those that are trained under `fp16_opt_level="O1"`.
    On a CPU with `bf16`, the matrices and tables that are not trained keep the type of their files.
    Under a launch each rank gets its own part, so pass the config that the trainer will get.
    """
    config = config_from(config, {**settings, "model_name_or_path": model_name_or_path})
    with downloading_into(config.cache_dir, config.download_hub):
        source = model_source(config, settle="always")
        return _load(source, config, join_ranks(config), _kept_as_stored(config)), source.tokenizer


def _load(source: ModelSource, config: SFTConfig, topology: Topology, as_stored: Which | None) -> LanguageModel:
    _log_rounding(source)
    if config.do_train and config.train_unseen_tokens and not source.trains_base:
        source = _with_unseen_tokens(source)
    dtype = compute_dtype(config)
    log_chosen_operators(device_kind(), dtype)
    trained_dtype = "float32" if config.do_train and config.fp16_opt_level == "O1" else dtype
    is_frozen = source.adapter is not None and not source.trains_base
    if topology.degrees.sharding_stage == 3 and any(map(source.trains, weight_shapes(source.base_architecture))):
        # Its slices are the master weights, so what is trained beside an adapter cannot have 16 bits.
        is_frozen = False
    model = LanguageModel.from_pretrained(
        source.base,
        dtype if is_frozen else trained_dtype,
        topology,
        source,
        trained_dtype,
        as_stored,
    )
    if not (config.bf16 or config.fp16):
        _recommend_bfloat16(paddle.get_device())
    use_bfloat16_if_asked(model, config)
    use_weight_only_operators(model, dtype)
    model.loaded_with = {name: getattr(config, name) for name in (*_LOADING_KEYS, _BEST)}
    model.trained_choice = fingerprint_of_choice(config, source.architecture)
    if source.frozen:
        logger.info(f"training {source.trained_values():,} of {parameter_count(source.architecture):,} values")
    if model.adapter and config.do_train:
        model.adapter.set_rate_of_b(config.lora_plus_scale)
        logger.info(f"LoRA trains {model.adapter.spec.trained_values(source.architecture):,} values")
    return model


def _log_rounding(source: ModelSource) -> None:
    trained_on = source.stored and source.stored.base_rounding
    if source.rounding:
        logger.info("rounding the linear layers to %d bits as they load", source.rounding.bits)
    if trained_on and trained_on != source.rounding:
        now = f"{source.rounding.bits}-bit" if source.rounding else "float"
        message = "the adapter was trained on a %d-bit base, and is used on a %s one; set load_in_%dbit for the former"
        logger.warning(message, trained_on.bits, now, trained_on.bits)


def _kept_as_stored(config: SFTConfig) -> Which | None:
    if device_kind() != "cpu" or not config.keeps_16_bits:
        return None
    return "frozen" if config.do_train else "all"


@cache
def _recommend_bfloat16(device: str) -> None:
    if device != "cpu" and can_multiply("bfloat16"):
        logger.warning(
            "computing in float32; with bf16, this device would multiply in 16 bits, use flash attention, and need "
            "half the memory for activations and for weights that are not trained"
        )


def _with_unseen_tokens(source: ModelSource) -> ModelSource:
    """LoRA leaves the embedding frozen, so a token that pretraining never saw could not be learned."""
    if source.adapter is None:
        return source
    files = open_model(source.base, source.base_architecture)
    tokens = untrained_among(source.tokenizer.template_token_ids(), files, source.base_architecture)
    if (adapter := source.adapter.with_tokens(tokens, source.architecture)) == source.adapter:
        return source
    names = ", ".join(source.tokenizer.decode([token]) for token in tokens)
    logger.warning("the chat template writes %s, which the model has never learned: LoRA trains their rows too", names)
    return replace(source, adapter=replace(adapter, unseen_tokens=tokens))


def load_frozen(key: str, config: SFTConfig, tokenizer: Tokenizer) -> LanguageModel:
    """The second model that `key` names. On a CPU it keeps the type of its files, which changes no result."""
    own, topology = frozen_config(key, config), join_ranks(config)
    with downloading_into(config.cache_dir, config.download_hub):
        frozen_source(config, tokenizer)
        with blaming_key(key):
            source = model_source(own, settle="always")
            if not can_be_split(source.architecture, topology.degrees):
                logger.warning("%s: this model cannot be split as the trained one is, so each rank holds it whole", key)
                topology = Topology()
            model = _load(source, own, topology, "all" if device_kind() == "cpu" else None)
    for parameter in model.parameters():
        parameter.stop_gradient = True
    return model


def check_loaded_for(model: LanguageModel, config: SFTConfig) -> None:
    """Without this, a trainer that is asked for LoRA would silently train all weights of a plain model."""
    if config.load_states_in_eval_from_model_path and not model.loaded_with.get(_BEST):
        raise SettingError(_BEST, f"{_SAME_CONFIG}, with do_train false")
    for name in _LOADING_KEYS:
        asked, unset = getattr(config, name), SFTConfig.model_fields[name].default
        loaded = model.adapter is not None if name == "lora" else model.loaded_with.get(name, unset)
        if config.do_train and asked not in (unset, loaded or False):
            raise SettingError(name, _SAME_CONFIG)
    if (
        objective_of(config, model.architecture).adapted(model.architecture, config).notes
        and not model.architecture.notes
    ):
        raise SettingError("objective", _SAME_CONFIG)
    if config.do_train and model.adapter and model.adapter.trains_base != trains_base(config):
        raise SettingError("optim", _SAME_CONFIG)
