"""A second model beside the trained one, such as a teacher: its settings and its checks. No Paddle here."""

from collections.abc import Iterator
from contextlib import contextmanager

from paddle_sft.config.combinations import Degrees
from paddle_sft.config.model_keys import ParallelKeys
from paddle_sft.config.settings import SettingError, SFTConfig
from paddle_sft.data.tokenizer import Tokenizer
from paddle_sft.errors import InputError
from paddle_sft.loading.description import model_source
from paddle_sft.loading.source import ModelSource
from paddle_sft.models.spec import ModelSpec
from paddle_sft.models.splitting import check_splits
from paddle_sft.objectives.registry import objective_of

_SHARED_KEYS = {"device", "bf16", "fp16", "cache_dir", "download_hub", *ParallelKeys.model_fields}


def frozen_config(key: str, config: SFTConfig) -> SFTConfig:
    """For the model that `key` names: on the same device and ranks, but never trained."""
    shared = config.model_dump(include=_SHARED_KEYS, exclude_unset=True)
    return SFTConfig(**shared, model_name_or_path=getattr(config, key), do_train=False)


def frozen_source(config: SFTConfig, tokenizer: Tokenizer) -> ModelSource | None:
    """The objective's second model, checked against the trained one. None if the settings name none."""
    key = objective_of(config).frozen_key
    if not (key and (name := getattr(config, key))):
        return None
    with blaming_key(key):
        source = model_source(frozen_config(key, config))
    if not objective_of(SFTConfig(), source.architecture).predicts_next_token:
        raise SettingError(key, f"{name} does not predict the next token; use a model that does")
    if len(source.tokenizer) != len(tokenizer) or not source.tokenizer.agrees_with(tokenizer):
        sizes = f"{len(source.tokenizer):,} tokens" + (
            ", with other ids" if len(source.tokenizer) == len(tokenizer) else f", not {len(tokenizer):,}"
        )
        raise SettingError(key, f"{name} has another vocabulary than the model ({sizes}); use one with its tokenizer")
    if (limit := source.architecture.max_positions) < config.max_length:
        raise SettingError("max_length", f"{config.max_length} is past the {limit} positions of {name}; lower it")
    return source


def check_reference(config: SFTConfig, source: ModelSource) -> None:
    """Before any weights load. Outside training, only an adapter can tell what its model started from."""
    frozen_source(config, source.tokenizer)
    if config.stage == "dpo" and not (config.do_train or (source.adapter and not source.adapter.whole)):
        config.require("ref_model_name_or_path", "the model that this one was tuned from")


def can_be_split(architecture: ModelSpec, degrees: Degrees) -> bool:
    """Otherwise each rank holds the second model whole."""
    try:
        check_splits(architecture, degrees)
    except SettingError:
        return False
    return True


@contextmanager
def blaming_key(key: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise SettingError(key, str(error).removeprefix("model_name_or_path: ")) from None
