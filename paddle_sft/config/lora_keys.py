"""The keys of LoRA, of new tokens, and of noise on the embeddings."""

import os

from pydantic import field_validator, model_validator

from paddle_sft.config.keys import Clash, Keys, key, name_list
from paddle_sft.config.training_keys import ADAPTER_SCHEDULE_KEYS

# They describe a new adapter. One that is loaded brings its own.
ADAPTER_KEYS = ("lora_rank", "lora_alpha", "lora_dropout", "lora_target_modules", "rslora")
# Of `load_in_4bit`: the inputs that share a scale and a zero point.
GROUP_SIZE = 32


class LoraKeys(Keys):
    """LoRA, new tokens and NEFTune"""

    lora: bool | None = key(None, "freeze the model, and train a low-rank adapter; unset: only with lora_path")
    lora_path: str | None = key(None, "an adapter in peft's format, as a folder or an id; `train` goes on training it")
    lora_rank: int | None = key(None, "the rank of each update; unset: 8", gt=0)
    lora_alpha: float | None = key(None, "updates are scaled by alpha / rank; unset: 2 x rank, or 4 with rslora", gt=0)
    lora_dropout: float | None = key(None, "dropout on the adapter's input; unset: none", ge=0, lt=1)
    lora_target_modules: list[str] = key([], "linear layers to adapt, by name (q_proj v_proj) or pattern; unset: all")
    lora_modules_to_save: list[str] = key([], "modules to train whole beside the adapter, by name (lm_head) or pattern")
    rslora: bool | None = key(None, "scale by alpha / sqrt(rank), which keeps high ranks learning")
    lora_plus_scale: float = key(1.0, "LoRA+: the B matrices learn at this multiple of learning_rate", gt=0)
    lora_only: bool = key(False, "under optim lomo or adalomo, freeze the base; otherwise it is trained by that rule")
    load_in_4bit: bool = key(False, "QLoRA: round the model's linear layers to 4 bits as it loads; tables stay float")
    load_in_8bit: bool = key(False, "the same with 8 bits, which loses next to nothing")
    new_special_tokens: list[str] = key([], "tokens to add to the tokenizer and the embedding, and to train")
    train_unseen_tokens: bool = key(True, "with LoRA, also train the template's tokens that the model never learned")
    neftune: bool | None = key(None, "add noise to the embeddings in training; unset: if neftune_noise_alpha is set")
    neftune_noise_alpha: float | None = key(None, "the size of that noise; unset: 5", gt=0)

    @property
    def load_bits(self) -> int | None:
        return 4 if self.load_in_4bit else 8 if self.load_in_8bit else None

    @property
    def neftune_alpha(self) -> float:
        """0 is off."""
        return 0.0 if self.neftune is False else self.neftune_noise_alpha or (5.0 if self.neftune else 0.0)

    @model_validator(mode="before")
    @classmethod
    def _an_adapter_names_its_base(cls, settings: dict[str, object]) -> dict[str, object]:
        if settings.get("lora_path") and not settings.get("model_name_or_path"):
            return {**settings, "model_name_or_path": settings["lora_path"]}
        return settings

    @field_validator("load_in_4bit", "load_in_8bit", mode="before")
    @classmethod
    def _empty_is_off(cls, value: object) -> object:
        return value or False

    @field_validator("lora_target_modules", "new_special_tokens", mode="before")
    @classmethod
    def _one_or_several_with_commas(cls, value: object) -> object:
        return name_list(value)

    @field_validator("lora_modules_to_save", mode="before")
    @classmethod
    def _empty_is_none(cls, value: object) -> object:
        return [] if value == "" else name_list(value)

    @field_validator("lora_target_modules", "lora_modules_to_save", "new_special_tokens")
    @classmethod
    def _each_once(cls, names: list[str]) -> list[str]:
        if not all(name.strip() for name in names):
            raise ValueError("should have no empty entry")
        return list(dict.fromkeys(names))

    @model_validator(mode="after")
    def _lora_keys_agree(self) -> "LoraKeys":
        if self.load_in_4bit and self.load_in_8bit:
            raise Clash("load_in_8bit", "cannot be true together with load_in_4bit; keep one")
        for name in (*ADAPTER_KEYS, *ADAPTER_SCHEDULE_KEYS, "lora_modules_to_save", "lora_plus_scale", "lora_only"):
            is_given = getattr(self, name) not in (type(self).model_fields[name].default, False)
            if is_given and self.lora is None and not self._continues_an_adapter():
                raise Clash(name, "has no effect without LoRA; set lora: true, or give an adapter as lora_path")
        return self

    def _continues_an_adapter(self) -> bool:
        folder = os.path.expanduser(getattr(self, "model_name_or_path", None) or "")
        is_adapter, is_model = (os.path.isfile(f"{folder}/{name}") for name in ("adapter_config.json", "config.json"))
        return bool(self.lora_path) or (is_adapter and not is_model)
