"""Our settings as the `TrainingArguments` that PaddleNLP's loop and callbacks read, and the other way round."""

import logging
from enum import Enum
from pathlib import Path
from typing import Any

from paddle.distributed import get_rank
from paddlenlp.trainer import TrainingArguments

from paddle_sft.checkpoint.run_folder import dashboards, output_folder
from paddle_sft.config.combinations import Degrees
from paddle_sft.config.settings import SFTConfig, config_from
from paddle_sft.parallel.device import compute_dtype, device_kind

# PaddleNLP fills these in as it starts.
_REWRITTEN = {
    "device",
    "logging_dir",
    "run_name",
    "output_signal_dir",
    "metrics_output_path",
}
# A value that equals PaddleNLP's default may have been asked for, and here the default is another.
_OTHER_DEFAULTS = ("learning_rate", "logging_steps")


class _Arguments(TrainingArguments):
    def to_sanitized_dict(self) -> dict[str, Any]:
        """VisualDL stores a boolean in an integer field, which recent protobuf refuses."""
        return {name: str(v) if isinstance(v, bool) else v for name, v in super().to_sanitized_dict().items()}


def training_arguments(config: SFTConfig, degrees: Degrees) -> TrainingArguments:
    if config.log_level and get_rank() == 0:
        logging.getLogger("paddle_sft").setLevel(config.log_level.upper())
    same_name = {name: value for name, value in config if name in TrainingArguments.__dataclass_fields__}
    dtype = compute_dtype(config)
    translated = {
        # It insists on a folder. Without one of ours, nothing is written there.
        "output_dir": str(output_folder(config) or "."),
        "save_strategy": config.save_strategy if config.output_dir else "no",
        "device": device_kind(),
        "bf16": dtype == "bfloat16",
        "fp16": dtype == "float16",
        # Under O2, gradients would otherwise be summed over the passes in 16 bits.
        "amp_master_grad": dtype != "float32" and config.fp16_opt_level == "O2" and not config.fuses_update,
        "evaluation_strategy": config.evaluation_interval,
        # To PaddleNLP, do_eval means "during training".
        "do_eval": config.evaluation_interval != "no",
        "eval_steps": config.eval_steps or config.logging_steps,
        # It knows no other name of ours, and the trainer makes the optimizer itself.
        "optim": "adamw",
        # It has no callback for SwanLab, so the trainer adds ours.
        "report_to": [name for name in dashboards(config) if name != "swanlab"],
        "sharding": config.sharding if degrees.sharding_stage else "",
        "sharding_parallel_degree": degrees.shards if degrees.sharding_stage else -1,
        # Set below, past PaddleNLP's demand that saving and evaluating share one schedule.
        "load_best_model_at_end": False,
        "metric_for_best_model": config.best_metric_name,
        "greater_is_better": config.best_is_greatest if config.best_metric_name else None,
        # Every parameter gets a gradient in every pass.
        "ddp_find_unused_parameters": False,
        # It lacks the floor, and the trainer of our models makes the schedule itself.
        "lr_scheduler_type": config.lr_scheduler_type.removesuffix("_with_min_lr"),
    }
    arguments = _Arguments(**{**same_name, **translated})
    arguments.load_best_model_at_end = config.load_best_model_at_end
    arguments.data_seed = config.data_seed
    return arguments


def config_of(
    args: SFTConfig | TrainingArguments | None, do_generation: bool, gen_args: object, data_args: object
) -> SFTConfig:
    """Of the arguments that PaddleNLP's own `SFTTrainer` takes."""
    settings = {**_changed_fields(data_args), **({"eval_with_do_generation": True} if do_generation else {})}
    settings |= {name: getattr(gen_args, name) for name in ("top_k", "top_p") if hasattr(gen_args, name)}
    if not isinstance(args, TrainingArguments):
        return config_from(args, settings)
    own = {name: value for name, value in _changed_fields(args).items() if name not in _REWRITTEN}
    own |= {name: getattr(args, name) for name in _OTHER_DEFAULTS} | _log_settings(args)
    own |= {"sharding": next((option.value for option in args.sharding), None), "do_eval": args.do_eval or None}
    return SFTConfig(**{**own, **settings})


def _log_settings(args: TrainingArguments) -> dict[str, Any]:
    """Those that PaddleNLP did not make up from `output_dir`."""
    made_up = Path(args.logging_dir).parent == Path(args.output_dir, "runs")
    settings = {} if made_up else {"logging_dir": args.logging_dir}
    return settings if args.run_name == args.output_dir else {**settings, "run_name": args.run_name}


def _changed_fields(given: Any) -> dict[str, Any]:
    fields = getattr(given, "__dataclass_fields__", None)
    values = {name: getattr(given, name) for name in fields} if fields else vars(given) if given else {}
    plain = {name: value.value if isinstance(value, Enum) else value for name, value in values.items()}
    return {name: value for name, value in plain.items() if not fields or value != fields[name].default}
