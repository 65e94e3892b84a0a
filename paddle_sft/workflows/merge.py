"""`merge`. It goes through the weights one at a time, and needs neither Paddle nor the model in memory."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from paddle_sft.checkpoint.claim import check_may_replace, command_of, writing_into
from paddle_sft.checkpoint.disk_space import model_bytes
from paddle_sft.checkpoint.run_folder import VERDICTS, check_room, check_writable
from paddle_sft.config.settings import SettingError, SFTConfig, config_from
from paddle_sft.formats.model_folder import listed_stop_tokens, replacing_model, write_generation_config
from paddle_sft.loading.description import model_source
from paddle_sft.loading.source import ModelSource, SourceWeights
from paddle_sft.models.model_files import open_model
from paddle_sft.models.switches import check_paddlenlp_computes
from paddle_sft.results import MergeResult
from paddle_sft.workflows.caller import PROGRAM, Caller, launched_ranks, running

if TYPE_CHECKING:
    from paddle_sft.parallel.topology import Topology

logger = logging.getLogger(__name__)


def merge(config: SFTConfig | None = None, *, caller: Caller = PROGRAM, **settings: object) -> MergeResult:
    """Folds the adapter `lora_path` into its base, and saves a plain model in `output_dir`.

    Settings come from `config`, from keywords, or both; the keywords win. The result is what `paddle-sft merge --json`
    prints. Under a launch, call it on every rank: the first one merges while the others wait.
    """
    with running("merge", config_from(config, settings), settings, caller) as checked:
        if launched_ranks() == 1:
            return _merge(checked)
        caller.start_paddle()
        return _all_ranks(checked).on_main(lambda: _merge(checked))


def _all_ranks(config: SFTConfig) -> "Topology":
    """Ranks that have just trained are already set up, with degrees that `config` need not repeat."""
    import paddle.distributed as dist

    from paddle_sft.parallel.group import Group
    from paddle_sft.parallel.topology import Topology, join_ranks

    return Topology(world=Group.of(dist.get_group())) if dist.is_initialized() else join_ranks(config)


def _merge(config: SFTConfig) -> MergeResult:
    folder = Path(config.require("output_dir", "the folder for the merged model")).expanduser()
    if not config.model_name_or_path:
        config.require("lora_path", "the adapter to merge")
    check_writable(config)
    source = model_source(config.replace(load_in_4bit=False, load_in_8bit=False), settle="always")
    if source.stored is None:
        raise SettingError(
            "lora_path", "is missing; set it to the adapter to merge, in the config file or as --lora_path"
        )
    layers, source = len(source.stored.spec.updates), _on_chosen_base(source, config)
    check_may_replace(folder, config, "merge", source.folders())
    if config.save_format == "paddlenlp":
        check_paddlenlp_computes(source.architecture.with_quantization(None))
    files, dtype = open_model(source.base, source.base_architecture), config.save_dtype or "float32"
    architecture, settings = source.architecture.with_quantization(None), source.generation_settings(files.folder)
    check_room(folder, model_bytes(architecture, dtype) + files.form.carried_bytes(dtype), "the model")
    with writing_into(folder, command_of("merge", config)), replacing_model(folder, also=VERDICTS) as scratch:
        source.tokenizer.save_pretrained(scratch)
        files.form.write(scratch, architecture, SourceWeights(source, files).merged(dtype), dtype, config.save_format)
        stop_tokens = listed_stop_tokens(architecture.source, settings).union(source.tokenizer.stop_token_ids())
        write_generation_config(scratch, settings, stop_tokens)
    weights = "quantized" if source.architecture.quantization else "float"
    return {"output_dir": str(folder), "base": source.base, "base_weights": weights, "merged_layers": layers}


def _on_chosen_base(source: ModelSource, config: SFTConfig) -> ModelSource:
    trained_on = source.stored.base_rounding if source.stored else None
    if source.architecture.quantization:
        if config.merge_base == "float" and "merge_base" in config.model_fields_set:
            raise SettingError("merge_base", f"{source.base} is quantized; give its float source as model_name_or_path")
        logger.info("merging into the quantized weights of %s", source.base)
    elif config.merge_base == "quantized":
        if not trained_on:
            raise SettingError(
                "merge_base", "the adapter was not trained with load_in_4bit or load_in_8bit; remove the key"
            )
        logger.info("merging into %s, rounded to %d bits as it was in training", source.base, trained_on.bits)
        return source.rounded(trained_on, "merge_base")
    elif trained_on:
        message = "merging into the float weights of %s; for the %d-bit ones of the training, set merge_base quantized"
        logger.warning(message, source.base, trained_on.bits)
    else:
        logger.info("merging into the float weights of %s", source.base)
    return source
