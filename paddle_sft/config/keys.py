"""What all settings share: strict types, a description for `--help`, and a largest value.

Each key is declared in one section, a subclass of `Keys` whose docstring is its heading in `--help`. A group is one or
more sections: all the keys that one part of the program reads. `SFTConfig` inherits from every group.
"""

import sys
from pathlib import PurePath
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from paddle_sft.config.problems import SettingError

Group = TypeVar("Group", bound="Keys")

# Each is far above real use. Past it, a run would stall or crash.
_LIMITS = {
    1_000: "preprocessing_num_workers num_guidance_steps smooth_k_piece tune_epochs",
    10_000: "gradient_accumulation_steps",
    20_000: "lora_rank",
    100_000: "num_samples ranks tensor_parallel_degree pipeline_parallel_degree sharding_parallel_degree",
    1_000_000: "per_device_train_batch_size per_device_eval_batch_size num_diffusion_steps "
    "num_inference_diffusion_steps ptq_step smooth_step awq_step autoclip_step gptq_step tune_step",
    2_000_000_000: "max_length src_length max_new_tokens stride group_size top_k num_train_epochs max_steps",
}
LIMITS = {name: most for most, names in _LIMITS.items() for name in names.split()}


def key(default: object, description: str, **limits: Any) -> Any:
    return Field(default=default, description=description, **limits)


class Keys(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=(), defer_build=True
    )

    def only(self, group: type[Group]) -> Group:
        """A copy with the keys of `group` and no others, so that a part that is handed it can read nothing else."""
        return group.model_construct(**{name: getattr(self, name) for name in group.model_fields})

    def require(self, name: str, purpose: str) -> str:
        """The value of a key that this run cannot do without."""
        value = getattr(self, name)
        if not value:
            raise SettingError(name, f"is missing; set it to {purpose}, in the config file or as --{name}")
        return str(value)

    @classmethod
    def is_switch(cls, name: str) -> bool:
        annotation = cls.model_fields[name].annotation
        return annotation is bool or bool in get_args(annotation)

    @field_validator("*", mode="before")
    @classmethod
    def _plain_value(cls, value: object, info: ValidationInfo) -> object:
        # pydantic would read `true` as the number 1.
        if isinstance(value, bool) and not cls.is_switch(str(info.field_name)):
            raise ValueError("should not be true or false")
        return str(value) if isinstance(value, PurePath) else value

    @field_validator("*")
    @classmethod
    def _within_limits(cls, value: object, info: ValidationInfo) -> object:
        # A whole number with no limit of its own must still fit in 64 bits.
        most = LIMITS.get(str(info.field_name), sys.maxsize)
        for number in value if isinstance(value, list) else [value]:
            if isinstance(number, int | float if info.field_name in LIMITS else int) and number > most:
                raise ValueError(f"should be at most {most:,}")
        return value


class Clash(ValueError):
    """A key whose value is fine alone, but not beside the other settings."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(problem)
        self.name = name


def comma_list(value: object) -> object:
    """A flag may give a list as one word, with commas or spaces."""
    return value.replace(",", " ").split() if isinstance(value, str) else value


def name_list(value: object) -> object:
    """As `comma_list`, for names that may hold a space."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return [] if value is None else value
