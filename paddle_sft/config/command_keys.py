"""All commands take all keys, so that one file serves them all. This says which keys a command does not use."""

from collections.abc import Collection, Iterator

from paddle_sft.config.data_keys import DataKeys, OrderKeys
from paddle_sft.config.evaluation_keys import EvaluationKeys, PerplexityKeys, SamplingKeys, TaskKeys
from paddle_sft.config.export_keys import ExportKeys
from paddle_sft.config.freeze_keys import FreezeKeys
from paddle_sft.config.objective_keys import ObjectiveKeys
from paddle_sft.config.quantization_keys import METHOD_KEYS, QuantizationKeys
from paddle_sft.config.settings import SettingError, SFTConfig
from paddle_sft.config.token_keys import LengthKeys, MaskKeys, RowKeys
from paddle_sft.config.training_keys import UpdateKeys
from paddle_sft.config.upload_keys import UploadKeys

_DASHBOARDS = {"report_to", "logging_dir", "run_name"}
_ORDER = {"per_device_train_batch_size", "data_seed"}
_TRAINING = {
    *(UpdateKeys.model_fields.keys() - {"seed", "per_device_eval_batch_size", *_ORDER}),
    *("evaluation_strategy", "eval_steps", "logging_strategy", "logging_steps", "logging_first_step", "eval_on_start"),
    *("save_strategy", "save_steps", "save_total_limit", "metric_for_best_model", "greater_is_better"),
    *("load_best_model_at_end", "early_stopping_patience", "early_stopping_threshold", "neftune"),
    *("neftune_noise_alpha", "lora_plus_scale", "lora_modules_to_save", *FreezeKeys.model_fields),
    *("retain_kl_weight", "max_forgetting"),
}
_ROUNDING = {"load_in_4bit", "load_in_8bit"}
_SAVING = {"save_dtype", "save_format"}
_DECODING = {"max_new_tokens", "num_samples", "do_sample", "temperature", "top_k", "top_p", "typical_p"}
_DECODING |= {"repetition_penalty", "skip_special_tokens", "tools"}
_ANSWERING = {"eval_with_do_generation", "do_predict", "test_dataset", *TaskKeys.model_fields}
_QUANTIZING, _WINDOWS = set(QuantizationKeys.model_fields), set(PerplexityKeys.model_fields)
_SCORING_ONLY = _TRAINING | _ORDER | _SAVING | _QUANTIZING | {"show"}
_NOT_QUANTIZING = {"show", *_ROUNDING, *_TRAINING, *_DASHBOARDS, *_ANSWERING, *SamplingKeys.model_fields}
# A GGUF file's type says all that these would.
_SCHEMES = {"quant_type", "group_size", "weight_quant_method", "symmetric", "act_quant_method", "max_ppl_increase"}
_UNUSED = {
    "train": {"prompt", "show", *_WINDOWS},
    "eval": {"prompt", *_SCORING_ONLY, *_WINDOWS} - {"compare_with"},
    "ppl": {*_SCORING_ONLY, *_DASHBOARDS, *_ANSWERING, *SamplingKeys.model_fields},
    "generate": {*_SCORING_ONLY, *_DASHBOARDS, *_WINDOWS, *_ANSWERING} - {"eval_with_do_generation"},
    "quantize": _NOT_QUANTIZING,
    "export": {*_NOT_QUANTIZING, *_SCHEMES, "do_ptq", "save_scales_json"},
    "merge": {
        *(_SCORING_ONLY - _SAVING),
        *(_DASHBOARDS | _WINDOWS | _ANSWERING | _DECODING),
        *("prompt", *_ROUNDING, *DataKeys.model_fields, *OrderKeys.model_fields, *EvaluationKeys.model_fields),
        *(*RowKeys.model_fields, *MaskKeys.model_fields, *LengthKeys.model_fields),
    }
    - {"max_length", "load_states_in_eval_from_model_path"},
}
# Keys that ask for a result of its own -> the command that gives it.
_REQUESTS = {
    **dict.fromkeys(["eval_with_do_generation", "do_predict", "eval_task"], "eval"),
    **dict.fromkeys(["do_ptq", "quant_type", "max_ppl_increase", "tune_scales", *METHOD_KEYS], "quantize"),
    "gguf_type": "export",
    "push_to_hub": "export",
    **dict.fromkeys(["stride", "max_tokens"], "ppl"),
    "prompt": "generate",
    "self_test": "doctor",
}
# A key -> the one that turns its feature on.
_NEEDS = {
    **dict.fromkeys(["kd_ratio", "kd_temperature"], "teacher_model_name_or_path"),
    "retain_kl_weight": "retain_dataset",
}
_SCHEDULE_OF = {"num_cycles": "cosine", "lr_end": "polynomial", "power": "polynomial"}


def answers_rows(config: SFTConfig) -> bool:
    """Several models are compared by their answers, unless `eval_with_do_generation` is turned off."""
    is_unset = "eval_with_do_generation" not in config.model_fields_set
    return config.eval_with_do_generation or (is_unset and bool(config.compare_with))


def unused_keys(command: str, config: SFTConfig) -> dict[str, str]:
    """The keys that were changed from their defaults and that this run does not use, each with the reason."""
    unused = _UNUSED.get(command, set())
    if command == "train" and config.asks_to_quantize:
        unused = _UNUSED["quantize"] & unused if config.trains_before_quantizing else _UNUSED["quantize"]
    elif command == "train":
        unused = unused | (_QUANTIZING - _REQUESTS.keys()) if config.do_train else _UNUSED["eval"] - _REQUESTS.keys()
    only_quantizes = command == "train" and config.asks_to_quantize and not config.trains_before_quantizing
    if command not in ("train", "eval", "inspect") or only_quantizes:
        unused = unused | ObjectiveKeys.model_fields.keys()
    if command != "doctor":
        unused = unused | {"self_test"}
    if command not in ("merge", "export"):
        unused = unused | {"merge_base"}
    if command not in ("train", "merge", "quantize", "export"):
        unused = unused | UploadKeys.model_fields.keys()
    if command != "export":
        unused = unused | ExportKeys.model_fields.keys()
    elif config.chosen_export_format != "gguf":
        unused = unused | _QUANTIZING | {"llama_cpp"}
    else:
        unused = unused | {"save_dtype"} | (_QUANTIZING if config.gguf_type in ("f32", "f16", "bf16") else set())
    reasons = dict.fromkeys(unused, f"this run of `{command}` does not use it")
    if command == "eval" and config.compare_with:
        reasons |= dict.fromkeys(_DASHBOARDS, "a comparison of models is not sent to a dashboard")
    if command in ("train", "eval") and not (answers_rows(config) or config.eval_task or config.do_predict):
        reasons = dict.fromkeys(_DECODING, "nothing is generated without eval_with_do_generation") | reasons
    for name in (name for name, needed in _NEEDS.items() if not getattr(config, needed)):
        reasons.setdefault(name, f"{_NEEDS[name]} is not set")
    if config.stage != "dpo":
        reasons.setdefault("dpo_beta", "it belongs to stage dpo")
    if config.tune_scales is False:
        reasons = dict.fromkeys(["tune_step", "tune_epochs", "tune_learning_rate"], "tune_scales is off") | reasons
    if not config.push_to_hub:
        reasons = dict.fromkeys(UploadKeys.model_fields, "nothing is uploaded without push_to_hub") | reasons
    if unused >= _TRAINING and not config.validation_split:
        reasons |= dict.fromkeys(["dataset_fractions", "dataset_columns", "dataset_weights"], "it is for training rows")
    for name, schedule in _SCHEDULE_OF.items():
        if command == "train" and (config.use_wsd or not config.lr_scheduler_type.startswith(schedule)):
            reasons.setdefault(name, f"it belongs to the {schedule} schedule")
    changed = config.model_dump(exclude_defaults=True, exclude_unset=True)
    return {name: reasons[name] for name in changed if name in reasons}


def unmet_requests(command: str, config: SFTConfig, flagged: Collection[str]) -> Iterator[SettingError]:
    """Errors for the keys that ask for a result which this command does not give.

    One config file serves several commands, so such a key in a file is only logged. It is an error as a flag, and in
    a file that quantizes and asks for answers too.
    """
    if config.compare_with and command not in ("eval", "ppl"):
        problem = f"{command} takes one model_name_or_path and no compare_with; only eval and ppl compare models"
        yield SettingError("compare_with", problem)
    if config.compare_with and command == "eval" and config.do_predict:
        problem = "is for one model; to compare several, remove it and give the rows as eval_dataset"
        yield SettingError("do_predict", problem)
    quantizes = command == "quantize" or (command == "train" and config.asks_to_quantize)
    unused = unused_keys(command, config)
    if command != "export" and "export_format" in flagged and config.export_format not in (None, "huggingface"):
        yield SettingError("export_format", f"is not done by `{command}`; run `paddle-sft export` on its result")
    if command == "train" and config.do_train and config.tools and "tools" not in unused:
        yield SettingError("tools", 'reaches sampled answers but no training row; give the rows "tools" instead')
    for name in unused:
        is_meant = name in flagged or (quantizes and _REQUESTS.get(name) == "eval")
        if name in _REQUESTS and getattr(config, name) and is_meant:
            cure = f"remove the key, and use `paddle-sft {_REQUESTS[name]}` for that"
            yield SettingError(name, f"is not done by this run of `{command}`; {cure}")
