"""The keys of a training run: its batches, optimizer and schedule, and what it logs and saves."""

from typing import Any, Literal

from pydantic import field_validator, model_validator

from paddle_sft.config.data_keys import SeedKeys
from paddle_sft.config.keys import Clash, Keys, comma_list, key
from paddle_sft.config.model_keys import PrecisionKeys

Interval = Literal["no", "steps", "epoch"]
Schedule = Literal["linear", "cosine", "cosine_with_min_lr", "constant", "constant_with_warmup", "polynomial"]
# Beside a base that one of the fused rules trains, an adapter has AdamW and a schedule of its own.
ADAPTER_SCHEDULE_KEYS = ("lora_learning_rate", "lora_lr_scheduler_type", "lora_warmup_ratio")
_FUSED_RULES = ("lomo", "adalomo")
_ADAMW_NAMES = ("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused", "paged_adamw_32bit")
_8BIT_NAMES = ("adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit")


class BatchKeys(Keys):
    """Batches and epochs"""

    per_device_train_batch_size: int = key(8, "rows, or packs when packing is on, per rank and micro-batch", gt=0)
    gradient_accumulation_steps: int = key(1, "micro-batches per update", gt=0)
    per_device_eval_batch_size: int = key(
        8, "the same for evaluation and generation; changes a result only by rounding", gt=0
    )
    num_train_epochs: float = key(1.0, "passes over the data; a fraction rounds up to a whole step", gt=0)
    max_steps: int = key(-1, "updates to run, in place of num_train_epochs; -1 is off", ge=-1)
    dataloader_drop_last: bool = key(False, "skip the short last step of each epoch")

    @model_validator(mode="after")
    def _trains_something(self) -> "BatchKeys":
        if self.max_steps == 0:
            raise Clash("max_steps", "0 would train nothing; use -1 for whole epochs, or do_train: false")
        return self


class RuleKeys(Keys):
    """Optimizer"""

    optim: Literal["adamw", "adamw_8bit", "lomo", "adalomo"] = key(
        "adamw", "the update rule; adamw_8bit has a quarter of the state, and the last two keep no gradients"
    )
    weight_decay: float = key(0.0, "decay of matrices; biases and norm weights are exempt", ge=0)
    adam_beta1: float = key(0.9, "AdamW's first-moment decay", ge=0, lt=1)
    adam_beta2: float = key(0.999, "AdamW's second-moment decay", ge=0, lt=1)
    adam_epsilon: float = key(1e-8, "AdamW's epsilon", gt=0)
    max_grad_norm: float = key(1.0, "clip the gradient to this norm; 0 is off", ge=0)
    clip_grad_value: float | None = key(None, "clamp each element of the gradient to this size; 0 is off", ge=0)
    clip_loss_value: float | None = key(None, "a token whose loss is above this gives no gradient; 0 is off", ge=0)
    scale_loss: float = key(32768.0, "first loss scale under fp16", gt=0)

    @field_validator("optim", mode="before")
    @classmethod
    def _torchs_names_for_adamw(cls, value: object) -> object:
        return "adamw" if value in _ADAMW_NAMES else "adamw_8bit" if value in _8BIT_NAMES else value

    @property
    def moment_bytes(self) -> float:
        """Of AdamW's state for one value. In 8 bits, each block of 256 has two float32 scales."""
        return 2 + 8 / 256 if self.optim == "adamw_8bit" else 8

    @property
    def fuses_update(self) -> bool:
        """Whether each weight is updated inside the backward pass, so that no gradient is kept."""
        return self.optim in _FUSED_RULES


class ScheduleKeys(Keys):
    """Learning rate"""

    learning_rate: float = key(2e-5, "the peak rate; under lomo and adalomo its default is 1e-3", ge=0)
    lr_scheduler_type: Schedule = key("linear", "how the rate changes after the warm-up")
    use_wsd: bool = key(False, "warm-up, stable, decay, in place of lr_scheduler_type; keeps a checkpoint to extend")
    stable_ratio: float | None = key(None, "share of the updates before the decay of use_wsd; unset: 0.9", ge=0, le=1)
    warmup_steps: int = key(0, "updates over which the rate rises from 0", ge=0)
    warmup_ratio: float = key(0.0, "the same as a share of all updates; warmup_steps wins", ge=0, le=1)
    decay_steps: int = key(0, "the update at which the decay ends; 0 is the last", ge=0)
    num_cycles: float = key(0.5, "waves of the cosine schedule", gt=0)
    min_lr: float | None = key(None, "the rate to which a cosine schedule falls; unset: 0", ge=0)
    min_lr_rate: float | None = key(None, "the same as a share of learning_rate", ge=0, le=1)
    lr_end: float = key(1e-7, "final rate of the polynomial schedule", ge=0)
    power: float = key(1.0, "exponent of the polynomial schedule", gt=0)
    lora_learning_rate: float | None = key(None, "under lomo or adalomo, the adapter's AdamW rate; unset: 5e-4", ge=0)
    lora_lr_scheduler_type: Literal["linear", "cosine", "constant"] | None = key(
        None, "the schedule of that rate; unset: the base's"
    )
    lora_warmup_ratio: float | None = key(None, "the warm-up of that rate; unset: the base's", ge=0, le=1)

    @model_validator(mode="after")
    def _schedule_keys_agree(self) -> "ScheduleKeys":
        if self.stable_ratio is not None and not self.use_wsd:
            raise Clash("stable_ratio", "has no effect without use_wsd; set that too")
        if self.lr_scheduler_type == "polynomial" and self.lr_end >= self.learning_rate:
            raise Clash("lr_end", f"must be below learning_rate ({self.learning_rate})")
        return self

    @model_validator(mode="after")
    def _floor_fits_the_schedule(self) -> "ScheduleKeys":
        given = [name for name in ("min_lr", "min_lr_rate") if getattr(self, name) is not None]
        if len(given) > 1:
            raise Clash("min_lr", "cannot be set together with min_lr_rate; keep one")
        if not given and self.lr_scheduler_type == "cosine_with_min_lr":
            raise Clash("lr_scheduler_type", "cosine_with_min_lr needs min_lr or min_lr_rate; set one")
        if (self.min_lr or self.min_lr_rate) and (self.use_wsd or not self.lr_scheduler_type.startswith("cosine")):
            raise Clash(given[0], "has no effect unless lr_scheduler_type is cosine; set that, or remove the key")
        if (self.min_lr or 0) > self.learning_rate:
            raise Clash("min_lr", f"must not be above learning_rate ({self.learning_rate})")
        return self


class OptimizerKeys(ScheduleKeys, RuleKeys, PrecisionKeys):
    """The group of `optim/`: all that turns gradients into new weights."""

    @model_validator(mode="before")
    @classmethod
    def _default_rate_of_the_rule(cls, values: dict[str, object]) -> dict[str, object]:
        return {"learning_rate": 1e-3, **values} if values.get("optim") in _FUSED_RULES else values

    @model_validator(mode="after")
    def _adapter_schedule_is_used(self) -> "OptimizerKeys":
        for name in ADAPTER_SCHEDULE_KEYS:
            if getattr(self, name) is not None and not self.fuses_update:
                raise Clash(name, f"has no effect under optim {self.optim}; use {name.removeprefix('lora_')}")
        return self


class UpdateKeys(ScheduleKeys, RuleKeys, BatchKeys, SeedKeys):
    """What decides the course of training, given the model and the data. A run that resumes must keep these."""


class RunKeys(Keys):
    """Output, logs and checkpoints"""

    output_dir: str | None = key(None, "where the model and the results go")
    overwrite_output_dir: bool = key(False, "replace the model and the checkpoints that output_dir already holds")
    do_train: bool = key(True, "false makes `train` only evaluate")
    do_eval: bool | None = key(None, "evaluate after training; unset: `train` does if there are evaluation rows")
    evaluation_strategy: Interval | None = key(None, "when to evaluate during training; unset: by eval_steps, if set")
    eval_steps: int | None = key(None, "updates between evaluations; unset: logging_steps", gt=0)
    logging_strategy: Interval = key("steps", "when to log the training loss")
    logging_steps: int = key(10, "updates between log lines; the last update is always logged", gt=0)
    logging_first_step: bool = key(False, "also log the first update")
    save_strategy: Interval = key("steps", "when to write a checkpoint; the final model is always saved")
    save_steps: int = key(500, "updates between checkpoints", gt=0)
    save_total_limit: int | None = key(None, "keep the newest N checkpoints, the best, and that of use_wsd", gt=0)
    resume_from_checkpoint: bool | str | None = key(
        None,
        "a checkpoint-N folder, or true for output_dir's newest; unset: a run that was cut resumes",
        union_mode="left_to_right",
    )
    report_to: list[Literal["visualdl", "tensorboard", "wandb", "swanlab", "all"]] = key(
        [], "dashboards that get the logs"
    )
    logging_dir: str | None = key(None, "where the dashboards' files go; unset: output_dir/runs")
    run_name: str | None = key(None, "the run's name in wandb and SwanLab")
    disable_tqdm: bool = key(False, "no progress bars")
    log_level: Literal["debug", "info", "warning", "error", "critical"] | None = key(
        None, "log only messages of this level and above; unset: info for a command, and Python's own in Python"
    )

    @field_validator("log_level", mode="before")
    @classmethod
    def _level_in_any_case(cls, value: object) -> object:
        return None if value in ("passive", -1) else value.lower() if isinstance(value, str) else value

    @field_validator("disable_tqdm", mode="before")
    @classmethod
    def _bars_unless_declined(cls, value: object) -> object:
        return False if value is None else value

    @field_validator("save_total_limit", mode="before")
    @classmethod
    def _zero_is_no_limit(cls, value: object) -> object:
        return None if value in (0, "0") else value

    @field_validator("save_steps", "eval_steps", "logging_steps", mode="before")
    @classmethod
    def _not_a_share(cls, value: Any) -> object:
        try:
            is_share = 0 < float(value) < 1
        except (TypeError, ValueError, OverflowError):
            return value
        if is_share:
            raise ValueError(
                "should be a number of updates, and not a share of the run; "
                "multiply it by the run's updates, so that 0.1 of 500 becomes 50"
            )
        return value

    @field_validator("report_to", mode="before")
    @classmethod
    def _dashboard_list(cls, value: object) -> object:
        names = comma_list(value)
        return [] if names in (None, ["none"]) else names

    @property
    def evaluation_interval(self) -> Interval:
        return self.evaluation_strategy or ("steps" if self.eval_steps else "no")

    @model_validator(mode="after")
    def _run_keys_agree(self) -> "RunKeys":
        if self.do_eval is False and self.evaluation_interval != "no":
            raise Clash("do_eval", "is false, but evaluation_strategy or eval_steps asks for evaluation; keep one")
        if self.report_to and not (self.output_dir or self.logging_dir):
            raise Clash("report_to", "needs output_dir or logging_dir to write to")
        return self
