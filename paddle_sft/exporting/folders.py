"""A plain float folder from a model, an adapter, a checkpoint or a quantized folder, written one tensor at a time."""

import logging
from pathlib import Path

from paddle_sft.config.settings import SettingError, SFTConfig
from paddle_sft.formats.model_folder import listed_stop_tokens, write_generation_config
from paddle_sft.loading.source import ModelSource, SourceWeights
from paddle_sft.models.model_files import ModelFiles

logger = logging.getLogger(__name__)


def stored_float_type(files: ModelFiles) -> str:
    """The base's own precision, so that what stays float neither grows nor loses anything."""
    last_norm = [name for name in files.shapes if name.endswith("norm.weight")][-1]
    name = str(files.read(last_norm).dtype)
    return "float32" if name == "float64" else name


def stop_tokens_of(source: ModelSource, files: ModelFiles) -> set[int]:
    """Those that the configs list, and those that the template ends an answer with."""
    listed = listed_stop_tokens(source.architecture.source, source.generation_settings(files.folder))
    return listed.union(source.tokenizer.stop_token_ids())


def on_chosen_base(source: ModelSource, config: SFTConfig) -> ModelSource:
    """With the weights that `merge_base` asks for under its adapter, if it has one."""
    trained_on = source.stored.base_rounding if source.stored else None
    if source.architecture.quantization:
        if config.merge_base == "float" and "merge_base" in config.model_fields_set:
            raise SettingError("merge_base", f"{source.base} is quantized; give its float source as model_name_or_path")
        if source.stored:
            logger.info("merging into the quantized weights of %s", source.base)
    elif config.merge_base == "quantized":
        if not source.stored:
            raise SettingError("merge_base", "there is no adapter to merge; remove the key, or set lora_path")
        if not trained_on:
            raise SettingError(
                "merge_base", "the adapter was not trained with load_in_4bit or load_in_8bit; remove the key"
            )
        logger.info("merging into %s, rounded to %d bits as it was in training", source.base, trained_on.bits)
        return source.rounded(trained_on, "merge_base")
    elif trained_on:
        message = "merging into the float weights of %s; for the %d-bit ones of the training, set merge_base quantized"
        logger.warning(message, source.base, trained_on.bits)
    elif source.stored:
        logger.info("merging into the float weights of %s", source.base)
    return source


def write_merged(
    folder: Path, source: ModelSource, files: ModelFiles, dtype: str, save_format: str = "huggingface"
) -> None:
    """The weights, the configs and the tokenizer, into an empty folder. `files` are those of the source's base."""
    architecture = source.architecture.with_quantization(None)
    write_text_files(folder, source, files)
    files.form.write(folder, architecture, SourceWeights(source, files).merged(dtype), dtype, save_format)


def write_text_files(folder: Path, source: ModelSource, files: ModelFiles) -> None:
    """The tokenizer with its template, and the settings for generation with the stop tokens."""
    source.tokenizer.save_pretrained(folder)
    write_generation_config(folder, source.generation_settings(files.folder), stop_tokens_of(source, files))
