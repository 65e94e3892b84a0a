"""The work of `inspect`: what a run would train on, found without Paddle or any weights."""

import logging
import os
import re
import sys
from importlib.metadata import distributions

from paddle_sft.config.combinations import degrees_for
from paddle_sft.config.hub import ADAPTER_CONFIG, DESCRIPTION_FILES, model_folder
from paddle_sft.config.settings import SFTConfig
from paddle_sft.data.tokenizer import Tokenizer
from paddle_sft.datasets.packed import PackedDataset
from paddle_sft.datasets.retained import retained_set
from paddle_sft.datasets.splits import whole_training_set
from paddle_sft.datasets.survey import overlap, survey
from paddle_sft.evaluation.sets import EvaluationSet, SetMaker, held_out_rows, with_task_defaults
from paddle_sft.files import JsonObject
from paddle_sft.loading.description import model_source, within_context
from paddle_sft.loading.source import ModelSource
from paddle_sft.models.shapes import parameter_count
from paddle_sft.training.fitting import lack_of_memory
from paddle_sft.training.memory import Counts, estimate_memory

logger = logging.getLogger(__name__)


def inspect(config: SFTConfig) -> JsonObject:
    config.require("dataset_name_or_path", "your data file")
    config, tokenizer, source = _as_training_would(config)
    train = whole_training_set(config, tokenizer)
    train.require_weights()
    result = {**survey(train, config.show), "eval_sets": {}, "overlapping_rows": 0, "overlaps": []}
    for member in _held_out(config, tokenizer):
        name, held_out = member.name or "eval", member.dataset
        result["notices"] += [f"{name}: {notice}" for notice in member.notices()]
        if not held_out:
            continue
        count, places = overlap(train, held_out)
        result["eval_sets"][name] = {**held_out.stat(), "overlapping_rows": count}
        result["overlapping_rows"] += count
        result["overlaps"] += places
    if retained := retained_set(config, tokenizer):
        result["eval_sets"]["retain"] = {**retained.stat(), "overlapping_rows": overlap(train, retained)[0]}
    if source is None:
        return result
    return result | {"parameters": parameter_count(source.base_architecture), "memory": _memory(source, train, config)}


def _as_training_would(config: SFTConfig) -> tuple[SFTConfig, Tokenizer, ModelSource | None]:
    folder = model_folder(
        config.require("model_name_or_path", "a Hugging Face id or a model folder"), DESCRIPTION_FILES
    )
    if not any((folder / name).exists() for name in ("config.json", ADAPTER_CONFIG)):
        return config, Tokenizer(folder), None
    source = model_source(config, settle="never")
    return within_context(config, source.architecture), source.tokenizer, source


def _memory(source: ModelSource, train: PackedDataset, config: SFTConfig) -> JsonObject:
    fewest = config.tensor_parallel_degree * config.pipeline_parallel_degree * (config.sharding_parallel_degree or 1)
    ranks = config.ranks or fewest
    on_cpu = config.device == "cpu" or (config.device == "auto" and not _has_accelerator_build())
    degrees, counts = degrees_for(config, ranks), Counts.of(source, config)
    parts = estimate_memory(source, train, config, degrees, on_cpu, counts)
    if warning := lack_of_memory(source, train, config, degrees, on_cpu, ranks, counts):
        logger.warning(warning)
    return {"bytes": sum(parts), "ranks": ranks, "device": "cpu" if on_cpu else "gpu", "parts": parts._asdict()}


def _held_out(config: SFTConfig, tokenizer: Tokenizer) -> list[EvaluationSet]:
    rows = held_out_rows(config)
    # No prompt is answered here, so none is too long.
    return SetMaker(tokenizer, with_task_defaults(config), sys.maxsize).make(rows).members if rows else []


def _has_accelerator_build() -> bool:
    """By what is installed, since importing Paddle takes seconds. A plug-in device is a package or a folder."""
    names = (str(package.metadata["Name"]).lower().replace("_", "-") for package in distributions())
    is_build = re.compile(r"paddlepaddle-.+|paddle-(custom-.+|intel-hpu|sdaa|metax-gpu|iluvatar-gpu)").fullmatch
    builds = set(filter(is_build, names))
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        builds.discard("paddlepaddle-gpu")
    return bool(os.environ.get("CUSTOM_DEVICE_ROOT") or builds)
