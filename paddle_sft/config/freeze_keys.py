"""The keys that train only a part of a model."""

from pydantic import field_validator, model_validator

from paddle_sft.config.keys import Clash, Keys, key, name_list


class FreezeKeys(Keys):
    """Training a part of the model"""

    trainable_modules: list[str] = key([], "train only these modules, by name (mlp norm) or pattern; unset: all")
    freeze_modules: list[str] = key([], "do not train these modules, whatever the other keys say")
    freeze_trainable_layers: int | None = key(
        None, "train only the last N layers, or the first N if negative, and any trainable_modules"
    )
    freeze_trainable_modules: list[str] = key(["all"], "the modules to train within those layers")

    @field_validator("trainable_modules", "freeze_modules", "freeze_trainable_modules", mode="before")
    @classmethod
    def _module_list(cls, value: object) -> object:
        return [] if value == "" else name_list(value)

    @model_validator(mode="after")
    def _layers_are_chosen(self) -> "FreezeKeys":
        if self.freeze_trainable_modules not in ([], ["all"]) and self.freeze_trainable_layers is None:
            problem = "has no effect without freeze_trainable_layers; set that, or use trainable_modules"
            raise Clash("freeze_trainable_modules", problem)
        return self

    @property
    def freezing_keys(self) -> list[str]:
        """Those that are set."""
        names = ("freeze_trainable_layers", "trainable_modules", "freeze_modules")
        return [name for name in names if getattr(self, name) not in (None, [])]
