"""`export`: its checks and its results. `exporting.py` has the Paddle part."""

import logging
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import cast

from paddle_sft.checkpoint.claim import check_may_replace, command_of, is_free_to_replace, writing_into
from paddle_sft.checkpoint.disk_space import model_bytes
from paddle_sft.checkpoint.run_folder import check_room, check_writable, write_run_config
from paddle_sft.config.combinations import check_whole_on_each_rank
from paddle_sft.config.quantization_keys import METHOD_KEYS
from paddle_sft.config.settings import SettingError, SFTConfig, config_from
from paddle_sft.data.chat.conversation import Conversation
from paddle_sft.data.chat.formats import parse_row
from paddle_sft.datasets.splits import named_paths, read_rows
from paddle_sft.errors import InputError
from paddle_sft.evaluation.scored import is_text
from paddle_sft.exporting.folders import on_chosen_base
from paddle_sft.exporting.llama_cpp.architectures import context_length
from paddle_sft.exporting.llama_cpp.gguf_file import MODELFILE, gguf_name
from paddle_sft.exporting.llama_cpp.server import SPARE_TOKENS, find_server
from paddle_sft.exporting.llama_cpp.tensor_types import GgufPlan, plan_gguf
from paddle_sft.exporting.llama_cpp.vocabulary import check_vocabulary
from paddle_sft.exporting.publishing import check_upload, upload, write_card
from paddle_sft.files import write_json
from paddle_sft.formats.model_folder import holds_model
from paddle_sft.loading.description import model_source, within_context
from paddle_sft.loading.source import ModelSource
from paddle_sft.models.model_files import open_model
from paddle_sft.models.quantizable import check_skip_list
from paddle_sft.models.spec import ModelSpec
from paddle_sft.objectives.registry import objective_of
from paddle_sft.quantization.data import QuantizationData, measuring_data, quantization_data
from paddle_sft.quantization.recipe import Recipe, recipe_of
from paddle_sft.results import ExportResult
from paddle_sft.workflows.caller import PROGRAM, Caller, launched_ranks, prepare_and_join, running

logger = logging.getLogger(__name__)

_FORMAT_VERSION = 1
_CHATS_OF_A_FILE = 8
_MEASURED_TOKENS = 2**14


def export(config: SFTConfig | None = None, *, caller: Caller = PROGRAM, **settings: object) -> ExportResult:
    """Saves a model, an adapter, a checkpoint or a quantized folder in `output_dir`, as `export_format` says.

    It reads back what it wrote, and compares that with the source. If they differ by more than the type's rounding,
    it raises an error and keeps no file. Settings come from `config`, from keywords, or both; the keywords win. The
    result is what `paddle-sft export --json` prints. Under a launch, call it on every rank.
    """
    with running("export", config_from(config, settings), settings, caller) as checked:
        return _export(checked, caller)


def _export(given: SFTConfig, caller: Caller) -> ExportResult:
    folder = Path(given.require("output_dir", "the folder for the exported model")).expanduser()
    if given.save_format == "paddlenlp":
        raise SettingError("save_format", "is for `merge` and `train`; remove the key, and see export_format")
    check_whole_on_each_rank(given, launched_ranks())
    check_writable(given)
    config = given.replace(load_in_4bit=False, load_in_8bit=False)
    source, is_gguf = model_source(config), given.chosen_export_format == "gguf"
    if not objective_of(given, source.architecture).predicts_next_token:
        raise SettingError("model_name_or_path", "is a diffusion model, which no engine runs; `merge` saves its folder")
    plan = _plan(source, given) if is_gguf else None
    config = _within_limits(config, source.architecture, is_gguf)
    recipe, server = (_recipe(plan, source, given), find_server(given.llama_cpp)) if plan else (None, None)

    def prepare() -> QuantizationData:
        _check_folder(folder, given, source, plan)
        check_upload(given, source.base)
        if not recipe:
            return measuring_data(config, source.tokenizer)
        packs = recipe.most_steps * config.per_device_train_batch_size * launched_ranks()
        return quantization_data(config, source.tokenizer, packs)

    data, topology = prepare_and_join(config, caller, prepare)
    from paddle_sft.workflows.exporting import ExportRun

    # Only the weights tell for sure whether the head is tied.
    settled = on_chosen_base(model_source(config, settle="always"), config)
    files = open_model(settled.base, settled.base_architecture)
    run = ExportRun(config, settled.tokenizer, topology, settled, files, data, _first_chats(config), folder)
    with ExitStack() as stack:
        topology.on_main(lambda: stack.enter_context(writing_into(folder, command_of("export", given))))
        found = run.gguf(_plan(settled, given), recipe, server) if is_gguf else topology.on_main(run.merged_folder)
        about = {"format_version": _FORMAT_VERSION, "export_format": given.chosen_export_format}
        result = cast(ExportResult, {**about, "output_dir": str(folder), **found, **data.figures()})
        topology.on_main(lambda: _write(folder, given, settled, result))
    for note in result["notes"]:
        logger.warning(note)
    upload(folder, given)
    return result


def _within_limits(config: SFTConfig, architecture: ModelSpec, is_gguf: bool) -> SFTConfig:
    if config.eval_dataset or config.dataset_name_or_path:
        config = config.replace(max_tokens=config.max_tokens or _MEASURED_TOKENS)
    if not is_gguf:
        return within_context(config, architecture)
    config = within_context(config, replace(architecture, max_positions=context_length(architecture)))
    # With a longer context, the server would turn to LongRoPE's long factors.
    short = architecture.longest_short_row
    return config.replace(max_length=min(config.max_length, short - SPARE_TOKENS)) if short else config


def _plan(source: ModelSource, config: SFTConfig) -> GgufPlan:
    if config.merge_base == "quantized" and config.gguf_type in ("q4_0", "iq4_nl", "q4_k_m"):
        raise SettingError("merge_base", f"{config.gguf_type} would round the base twice; remove the key, or use q8_0")
    check_vocabulary(source.tokenizer)
    check_skip_list(source.architecture, config.skip_list_names)
    plan = plan_gguf(source, config.gguf_type, config.skip_list_names)
    if not (plan.is_float or plan.types):
        raise SettingError("gguf_type", f"{plan.gguf_type} needs rows that 32 divides, and there are none; use f16")
    return plan


def _recipe(plan: GgufPlan, source: ModelSource, config: SFTConfig) -> Recipe | None:
    """None if nothing is calibrated."""
    is_quantized = source.architecture.quantization or config.merge_base == "quantized"
    if plan.layers and config.dataset_name_or_path and not is_quantized:
        return recipe_of(config.replace(quant_type="weight_only_int4", act_quant_method="dynamic"))
    for name in (name for name in (*METHOD_KEYS, "gptq_refine", "tune_scales") if getattr(config, name)):
        if is_quantized and not plan.is_float:
            raise SettingError(name, "needs the float model, and this one is already quantized; remove the key")
        if plan.layers:
            raise SettingError(name, "needs data to calibrate on; set dataset_name_or_path")
    return None


def _first_chats(config: SFTConfig) -> list[Conversation]:
    chats = []
    for path in named_paths(config.eval_dataset or config.dataset_name_or_path).values():
        # The rows have been read before, where a bad one was reported.
        with suppress(InputError):
            rows = [] if is_text(path) else islice(read_rows(path, config), _CHATS_OF_A_FILE)
            chats += [parse_row(row, config) for row in rows]
    return [chat for chat in chats if isinstance(chat, Conversation)]


def _check_folder(folder: Path, config: SFTConfig, source: ModelSource, plan: GgufPlan | None) -> None:
    if plan and holds_model(folder):
        raise SettingError("output_dir", f"{folder} holds a model; give the GGUF file a folder of its own")
    check_may_replace(folder, config, "export", source.folders())
    is_free = is_free_to_replace(folder, config, "export")
    names = [gguf_name(plan.gguf_type), MODELFILE] if plan and not is_free else []
    if taken := " and ".join(name for name in names if (folder / name).exists()):
        raise SettingError("output_dir", f"{folder} already holds {taken}; choose another, or set overwrite_output_dir")
    dtype = "float32" if plan and plan.gguf_type == "f32" else config.save_dtype or "float16"
    bits = dict.fromkeys(plan.layers, 8 if plan.gguf_type == "q8_0" else 5) if plan else {}
    check_room(folder, model_bytes(source.architecture.with_quantization(None), dtype, bits), "the model")


def _write(folder: Path, config: SFTConfig, source: ModelSource, result: ExportResult) -> None:
    write_json(folder / "all_results.json", result)
    write_run_config(folder, config)
    write_card(folder, "export", config, source, result)
