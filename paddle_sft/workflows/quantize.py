"""`quantize`: its checks, the training that may come first, and its results. `quantizing.py` has the Paddle part."""

import json
import logging
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, cast

from paddle_sft.checkpoint.claim import (
    check_may_replace,
    command_of,
    is_repeat,
    mark_unfinished,
    read_note,
    writing_into,
)
from paddle_sft.checkpoint.disk_space import model_bytes
from paddle_sft.checkpoint.run_folder import check_room, check_writable, checksums_of_data, write_run_config
from paddle_sft.config.combinations import check_whole_on_each_rank
from paddle_sft.config.quantization_keys import QuantizationKeys
from paddle_sft.config.settings import SettingError, SFTConfig, config_from
from paddle_sft.config.upload_keys import UploadKeys
from paddle_sft.data.tokenizer import Tokenizer
from paddle_sft.exporting.folders import stored_float_type
from paddle_sft.exporting.fp8 import Fp8Plan, plan_fp8
from paddle_sft.exporting.publishing import check_upload, upload, write_card
from paddle_sft.files import JsonObject, write_json, write_text
from paddle_sft.formats.model_folder import holds_model
from paddle_sft.loading.description import model_source, within_context
from paddle_sft.loading.source import ModelSource
from paddle_sft.models.model_files import open_model
from paddle_sft.models.spec import ModelSpec
from paddle_sft.objectives.registry import require_perplexity
from paddle_sft.quantization.data import QuantizationData, measuring_data, quantization_data
from paddle_sft.quantization.layer_plan import LayerPlan, plan_layers
from paddle_sft.quantization.recipe import recipe_of
from paddle_sft.reports.quantization_page import render_quantization_page
from paddle_sft.results import BudgetResult, GainResult, QuantizationResult
from paddle_sft.workflows.caller import PROGRAM, Caller, launched_ranks, prepare_and_join, running
from paddle_sft.workflows.evaluate import Metrics
from paddle_sft.workflows.train import train

if TYPE_CHECKING:
    from paddle_sft.parallel.topology import Topology
    from paddle_sft.workflows.quantizing import Attempt

logger = logging.getLogger(__name__)

_FORMAT_VERSION = 1
# Where a run that trains first keeps the tuned float model.
_TRAINED = "float"
_FP8_KEYS = {"quant_type", "skip_list_names", "do_ptq"}


def quantize(config: SFTConfig | None = None, *, caller: Caller = PROGRAM, **settings: object) -> QuantizationResult:
    """Calibrates on `dataset_name_or_path`, saves the quantized model in `output_dir`, and measures it.

    Settings come from `config`, from keywords, or both; the keywords win. If they say `do_train=True`, the model is
    tuned first, and kept in `output_dir/float`. The result is what `paddle-sft quantize --json` prints. Under a launch,
    call it on every rank.
    """
    config = config_from(config, settings)
    trains = config.trains_before_quantizing
    if trains and not config.asks_to_quantize:
        # So that `paddle-sft train run_config.yaml` repeats the run.
        config = config.replace(do_ptq=True)
    with running("train" if trains else "quantize", config, settings, caller) as checked:
        return _run(checked, caller)


def _run(given: SFTConfig, caller: Caller) -> QuantizationResult:
    """All settings and calibration rows are checked before any training."""
    folder = Path(given.require("output_dir", "the folder for the quantized model")).expanduser()
    if given.save_format == "paddlenlp":
        raise SettingError("save_format", "PaddleNLP does not load a quantized model of this kind; remove the key")
    check_whole_on_each_rank(given, launched_ranks())
    check_writable(given)
    # These keys are for the training, if there is one. Calibration starts from the float weights.
    config = given.replace(load_in_4bit=False, load_in_8bit=False).for_plain_scoring()
    source, recipe = model_source(config), recipe_of(given)
    architecture, tokenizer = source.architecture, source.tokenizer
    require_perplexity(architecture, config, str(given.model_name_or_path))
    plan, config = _plan(architecture, given), within_context(config, architecture).replace(do_train=False)
    wanted_packs = recipe.most_steps * config.per_device_train_batch_size * launched_ranks()

    def prepare() -> QuantizationData:
        check_may_replace(folder, given, "quantize", source.folders())
        check_upload(given, source.base)
        is_fp8 = isinstance(plan, Fp8Plan)
        bits = (
            dict.fromkeys(plan.layers, 8) if isinstance(plan, Fp8Plan) else {n: s.bits for n, s in plan.schemes.items()}
        )
        check_room(folder, model_bytes(architecture, config.save_dtype or "float16", bits), "the model")
        return measuring_data(config, tokenizer) if is_fp8 else quantization_data(config, tokenizer, wanted_packs)

    data, topology = prepare_and_join(config, caller, prepare)
    noted = topology.on_main(lambda: read_note(folder).get("trained"))
    with ExitStack() as stack:
        holding_folder = writing_into(folder, command_of("quantize", given), trained=noted)
        topology.on_main(lambda: stack.enter_context(holding_folder))
        trained: Metrics = {}
        if given.do_train:
            trained = _train_once(given, caller, folder, noted, topology)
            lora = bool(config.lora or config.lora_path)
            config = config.replace(model_name_or_path=str(folder / _TRAINED), lora_path=None, lora=lora)
        source = model_source(config, settle="always")
        run = _quantize(config, folder, source, data, plan, tokenizer, topology)
        result = cast(QuantizationResult, {**trained, **run})
        topology.on_main(lambda: _write(folder, given, source, result, data))
    logger.info("saved the model and report.html in %s", folder)
    upload(folder, given)
    return result


def _plan(architecture: ModelSpec, keys: QuantizationKeys) -> LayerPlan | Fp8Plan:
    if keys.quant_type != "fp8":
        return plan_layers(architecture, keys)
    for name in keys.only(QuantizationKeys).model_dump(exclude_defaults=True).keys() - _FP8_KEYS:
        if getattr(keys, name) or name == "symmetric":
            raise SettingError(name, "fp8 rounds square blocks of weights, with no calibration; remove the key")
    return plan_fp8(architecture, keys.skip_list_names)


def _train_once(
    config: SFTConfig, caller: Caller, folder: Path, noted: JsonObject | None, topology: "Topology"
) -> Metrics:
    """A run that was stopped while it quantized has its tuned model already. `noted` is that training's record."""
    unset = {
        name: field.default for keys in (QuantizationKeys, UploadKeys) for name, field in keys.model_fields.items()
    }
    own = config.replace(output_dir=str(folder / _TRAINED), **unset)
    job: JsonObject = topology.on_main(lambda: {"command": command_of("train", own), "data": checksums_of_data(own)})

    def is_tuned() -> bool:
        is_same = noted and is_repeat(noted["job"], job["command"]) and noted["job"]["data"] == job["data"]
        return bool(is_same) and holds_model(folder / _TRAINED) and not read_note(folder / _TRAINED)

    if noted and config.resume_from_checkpoint is not False and topology.on_main(is_tuned):
        logger.warning("the model in %s is already tuned: going on to quantize it", folder / _TRAINED)
        return noted["results"]
    command = command_of("quantize", config)
    return train(
        own, caller, lambda results: mark_unfinished(folder, command, trained={"job": job, "results": results})
    )


def _quantize(
    config: SFTConfig,
    folder: Path,
    source: ModelSource,
    data: QuantizationData,
    plan: LayerPlan | Fp8Plan,
    tokenizer: Tokenizer,
    topology: "Topology",
) -> JsonObject:
    from paddle_sft.workflows.quantizing import QuantizationRun

    methods = recipe_of(config).methods if isinstance(plan, LayerPlan) else ["rounding"]
    logger.info(f"{config.chosen_quant_type} by {', '.join(methods)}: {data.description()}")
    files = open_model(source.base, source.base_architecture)
    run = QuantizationRun(config, tokenizer, topology, source, data, config.save_dtype or stored_float_type(files))
    base_loss = run.base_loss() if source.stored else None
    if isinstance(plan, LayerPlan):
        float_loss, attempts = run.run(plan, recipe_of(config), folder)
    else:
        float_loss, attempts = run.run_fp8(plan, files, folder)
    last = attempts[-1]
    for note in last.notes:
        logger.warning(note)
    return {
        "format_version": _FORMAT_VERSION,
        "quant_type": config.chosen_quant_type,
        "group_size": plan.scheme.group_size if isinstance(plan, LayerPlan) else None,
        "methods": methods,
        **last.figures,
        "bytes_before": files.bytes,
        "bytes_after": last.bytes,
        **data.figures(),
        "quantize_seconds": sum(attempt.seconds for attempt in attempts),
        **_budget(config.max_ppl_increase, attempts),
        **_gain(base_loss, float_loss, last.loss),
        "notes": last.notes,
        "layers": last.layers,
    }


def _gain(base: float | None, tuned: float, quantized: float) -> GainResult:
    if base is None:
        return {}
    kept = (base - quantized) / (base - tuned) if tuned < base else None
    return {"loss_base": base, "loss_tuned": tuned, "loss_quantized": quantized, "gain_kept": kept}


def _budget(budget: float | None, attempts: list["Attempt"]) -> BudgetResult:
    if budget is None:
        return {}
    first, last = attempts[0], attempts[-1]
    is_met = last.figures["ppl_after"] <= last.figures["ppl_before"] * (1 + budget) * (1 + 1e-9)
    if not is_met or all(layer["scheme"] == "float" for layer in last.layers):
        logger.warning("no quantized model was within max_ppl_increase, so all layers stay float; raise it")
    return {
        "max_ppl_increase": budget,
        "budget_met": is_met,
        "raised_layers": {
            layer["name"]: "float" if layer["scheme"] == "float" else "int8"
            for asked, layer in zip(first.layers, last.layers, strict=True)
            if layer["scheme"] != asked["scheme"]
        },
        "attempts": [{"ppl": attempt.figures["ppl_after"], "bytes": attempt.bytes} for attempt in attempts],
    }


def _write(
    folder: Path, config: SFTConfig, source: ModelSource, result: QuantizationResult, data: QuantizationData
) -> None:
    write_json(folder / "all_results.json", result)
    training_log = (folder / _TRAINED / "metrics.jsonl").read_text(encoding="utf-8") if config.do_train else ""
    logged = ("ppl_", "kl", "top_token_", "bytes_", "calibration_", "gain_")
    figures = {name: value for name, value in result.items() if name.startswith(logged)}
    line = json.dumps({"global_step": result.get("global_step", 0), **figures})
    write_text(folder / "metrics.jsonl", f"{training_log}{line}\n")
    write_run_config(folder, config)
    settings = config.model_dump(exclude_defaults=True)
    write_text(folder / "report.html", render_quantization_page(result, data.changed_rows, settings))
    write_card(folder, "quantize", config, source, result)
