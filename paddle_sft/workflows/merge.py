"""`merge`. It goes through the weights one at a time, and needs neither Paddle nor the model in memory."""

from pathlib import Path
from typing import TYPE_CHECKING

from paddle_sft.checkpoint.claim import check_may_replace, command_of, writing_into
from paddle_sft.checkpoint.disk_space import model_bytes
from paddle_sft.checkpoint.run_folder import VERDICTS, check_room, check_writable
from paddle_sft.config.settings import SettingError, SFTConfig, config_from
from paddle_sft.exporting.folders import on_chosen_base, write_merged
from paddle_sft.exporting.publishing import check_upload, upload, write_card
from paddle_sft.formats.model_folder import replacing_model
from paddle_sft.loading.description import model_source
from paddle_sft.models.model_files import open_model
from paddle_sft.models.switches import check_paddlenlp_computes
from paddle_sft.results import MergeResult
from paddle_sft.workflows.caller import PROGRAM, Caller, launched_ranks, running

if TYPE_CHECKING:
    from paddle_sft.parallel.topology import Topology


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
    layers, source = len(source.stored.spec.updates), on_chosen_base(source, config)
    check_may_replace(folder, config, "merge", source.folders())
    architecture = source.architecture.with_quantization(None)
    if config.save_format == "paddlenlp":
        check_paddlenlp_computes(architecture)
    files, dtype = open_model(source.base, source.base_architecture), config.save_dtype or "float32"
    check_room(folder, model_bytes(architecture, dtype) + files.form.carried_bytes(dtype), "the model")
    check_upload(config, source.base)
    weights = "quantized" if source.architecture.quantization else "float"
    result = MergeResult(output_dir=str(folder), base=source.base, base_weights=weights, merged_layers=layers)
    with writing_into(folder, command_of("merge", config)):
        with replacing_model(folder, also=VERDICTS) as scratch:
            write_merged(scratch, source, files, dtype, config.save_format)
        write_card(folder, "merge", config, source, result)
    upload(folder, config)
    return result
