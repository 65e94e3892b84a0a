"""`quantize`: its checks, the training that may come first, and its results. `quantizing.py` has the Paddle part."""

import json
import logging
import math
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
from paddle_sft.config.combinations import degrees_for
from paddle_sft.config.quantization_keys import QuantizationKeys
from paddle_sft.config.settings import SettingError, SFTConfig, config_from
from paddle_sft.data.tokenizer import Tokenizer
from paddle_sft.files import JsonObject, write_json, write_text
from paddle_sft.formats.model_folder import holds_model
from paddle_sft.loading.description import model_source, within_context
from paddle_sft.models.model_files import ModelFiles, open_model
from paddle_sft.objectives.registry import require_perplexity
from paddle_sft.quantization.data import QuantizationData, quantization_data
from paddle_sft.quantization.layer_plan import LayerPlan, plan_layers
from paddle_sft.quantization.recipe import recipe_of
from paddle_sft.reports.quantization_page import render_quantization_page
from paddle_sft.results import BudgetResult, GainResult, QuantizationResult, QuantizedLayer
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
    _check_ranks(given)
    check_writable(given)
    # These keys are for the training, if there is one. Calibration starts from the float weights.
    config = given.replace(load_in_4bit=False, load_in_8bit=False)
    source, recipe = model_source(config), recipe_of(given)
    architecture, tokenizer = source.architecture, source.tokenizer
    require_perplexity(architecture, given, str(given.model_name_or_path))
    plan, config = plan_layers(architecture, given), within_context(config, architecture).replace(do_train=False)
    wanted_packs = recipe.step_counts[-1] * config.per_device_train_batch_size * launched_ranks()

    def prepare() -> QuantizationData:
        check_may_replace(folder, given, "quantize", source.folders())
        bits = {name: scheme.bits for name, scheme in plan.schemes.items()}
        check_room(folder, model_bytes(architecture, config.save_dtype or "float16", bits), "the model")
        return quantization_data(config, tokenizer, wanted_packs)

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
        result = cast(QuantizationResult, {**trained, **_quantize(config, folder, data, plan, tokenizer, topology)})
        topology.on_main(lambda: _write(folder, given, result, data))
    logger.info("saved the model and report.html in %s", folder)
    return result


def _train_once(
    config: SFTConfig, caller: Caller, folder: Path, noted: JsonObject | None, topology: "Topology"
) -> Metrics:
    """A run that was stopped while it quantized has its tuned model already. `noted` is that training's record."""
    unset = {name: field.default for name, field in QuantizationKeys.model_fields.items()}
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
    config: SFTConfig, folder: Path, data: QuantizationData, plan: LayerPlan, tokenizer: Tokenizer, topology: "Topology"
) -> QuantizationResult:
    from paddle_sft.workflows.quantizing import QuantizationRun

    recipe, examples = recipe_of(config), [example for pack in data.calibration.packs for example in pack]
    tokens = sum(map(len, examples))
    logger.info(
        f"{config.chosen_quant_type} by {', '.join(recipe.methods)}: calibrating on {len(examples):,} "
        f"rows ({tokens:,} tokens), measuring on {data.measured_on}"
    )
    described = model_source(config, settle="always")
    source = open_model(described.base, described.base_architecture)
    dtype = config.save_dtype or _float_type(source)
    run = QuantizationRun(config, tokenizer, data, recipe, topology, dtype)
    base_loss = run.measure_base().metrics()["loss"] if described.stored else None
    float_model, attempts = run.run(plan, folder)
    last = attempts[-1]
    notes = [*last.outcome.notes(), *last.plan.notes()]
    for note in notes:
        logger.warning(note)
    before, after, comparison = float_model.metrics(), last.measured.metrics(), last.measured.compared_with(float_model)
    ratios = comparison.get("ppl_ratio_ci95") if comparison else None
    return {
        "format_version": _FORMAT_VERSION,
        "quant_type": config.chosen_quant_type,
        "group_size": plan.scheme.group_size,
        "methods": recipe.methods,
        "ppl_before": before["ppl"],
        "ppl_after": after["ppl"],
        "ppl_increase": math.expm1(min(after["loss"] - before["loss"], 700)),
        "ppl_increase_ci95": ratios and [ratio - 1 for ratio in ratios],
        "measured_on": data.measured_on,
        "scored_tokens": after["scored_tokens"],
        "bytes_before": source.bytes,
        "bytes_after": last.bytes,
        "calibration_rows": len(examples),
        "calibration_tokens": tokens,
        "quantize_seconds": sum(attempt.seconds for attempt in attempts),
        **_budget(config.max_ppl_increase, plan, before["ppl"], attempts),
        **_gain(base_loss, before["loss"], after["loss"]),
        "notes": notes,
        "layers": _layers(last),
    }


def _check_ranks(config: SFTConfig) -> None:
    degrees = degrees_for(config, launched_ranks())
    splits = {
        "tensor_parallel_degree": degrees.tensor > 1,
        "pipeline_parallel_degree": degrees.pipeline > 1,
        "sharding": degrees.sharding_stage == 3,
    }
    for name in (name for name, is_split in splits.items() if is_split):
        raise SettingError(name, "splits the model, and quantizing needs it whole on each rank; remove the key")


def _float_type(source: ModelFiles) -> str:
    """The source's own, so that what stays float neither grows nor loses anything."""
    last_norm = [name for name in source.shapes if name.endswith("norm.weight")][-1]
    name = str(source.read(last_norm).dtype)
    return "float32" if name == "float64" else name


def _gain(base: float | None, tuned: float, quantized: float) -> GainResult:
    if base is None:
        return {}
    kept = (base - quantized) / (base - tuned) if tuned < base else None
    return {"loss_base": base, "loss_tuned": tuned, "loss_quantized": quantized, "gain_kept": kept}


def _budget(budget: float | None, asked: LayerPlan, ppl_before: float, attempts: list["Attempt"]) -> BudgetResult:
    if budget is None:
        return {}
    schemes, ppl = attempts[-1].plan.schemes, attempts[-1].measured.metrics()["ppl"]
    is_met = ppl <= ppl_before * (1 + budget) * (1 + 1e-9)
    if not (schemes and is_met):
        logger.warning("no quantized model was within max_ppl_increase, so all layers stay float; raise it")
    return {
        "max_ppl_increase": budget,
        "budget_met": is_met,
        "raised_layers": {
            name: "int8" if name in schemes else "float"
            for name, scheme in asked.schemes.items()
            if schemes.get(name) != scheme
        },
        "attempts": [{"ppl": attempt.measured.metrics()["ppl"], "bytes": attempt.bytes} for attempt in attempts],
    }


def _layers(attempt: "Attempt") -> list[QuantizedLayer]:
    rows = []
    for name in (linear.name for linear in attempt.plan.linears):
        scheme, result = attempt.plan.schemes.get(name), attempt.outcome.layers.get(name)
        error, rounding_error = (result.error, result.rounding_error) if result else (0.0, 0.0)
        label = scheme.label if scheme else "float"
        rows.append(QuantizedLayer(name=name, scheme=label, error=error, rounding_error=rounding_error))
    return rows


def _write(folder: Path, config: SFTConfig, result: QuantizationResult, data: QuantizationData) -> None:
    write_json(folder / "all_results.json", result)
    training_log = (folder / _TRAINED / "metrics.jsonl").read_text(encoding="utf-8") if config.do_train else ""
    figures = {
        name: value for name, value in result.items() if name.startswith(("ppl_", "bytes_", "calibration_", "gain_"))
    }
    line = json.dumps({"global_step": result.get("global_step", 0), **figures})
    write_text(folder / "metrics.jsonl", f"{training_log}{line}\n")
    write_run_config(folder, config)
    settings = config.model_dump(exclude_defaults=True)
    write_text(folder / "report.html", render_quantization_page(result, data.changed_rows, settings))
