"""The keys of distillation, of DPO, and of keeping what a model knew."""

from typing import Literal

from pydantic import field_validator, model_validator

from paddle_sft.config.keys import Clash, Keys, key


class DistillationKeys(Keys):
    """Distillation"""

    teacher_model_name_or_path: str | None = key(
        None, "a model with the same tokenizer, whose predictions are learned; it may be quantized, or an adapter"
    )
    kd_ratio: float = key(0.5, "the share of the teacher's term in the loss; the rest is the rows' own", ge=0, le=1)
    kd_temperature: float = key(1.0, "divides the logits of both models in the teacher's term", ge=0.01, le=100)


class PreferenceKeys(Keys):
    """Preference tuning"""

    stage: Literal["sft", "dpo"] = key("sft", "dpo learns from rows with a chosen and a rejected answer")
    dpo_beta: float = key(0.1, "higher keeps the model nearer to its reference", gt=0)
    ref_model_name_or_path: str | None = key(None, "the reference of DPO; unset: the starting model")

    @field_validator("stage", mode="before")
    @classmethod
    def _any_case(cls, value: object) -> object:
        if isinstance(value, str) and value.lower() not in ("", "sft", "dpo"):
            raise ValueError("only sft and dpo are built; for plain text, remove the key")
        return (value.lower() if isinstance(value, str) else value) or "sft"


class RetentionKeys(Keys):
    """Keeping what the model knew"""

    retain_dataset: str | None = key(
        None, "text or chats that the model should stay good at; every evaluation measures them"
    )
    retain_kl_weight: float = key(0.0, "the weight of a KL term that holds the model near its start on them", ge=0)
    max_forgetting: float | None = key(
        None, "the largest rise in their perplexity, as a fraction; the update is scaled back to meet it", ge=0
    )


class ObjectiveKeys(RetentionKeys, PreferenceKeys, DistillationKeys):
    """The group of the keys that bring in a model which is not trained."""

    @property
    def compares_with_start(self) -> bool:
        """Whether a run needs the model as it was before training."""
        return bool(self.retain_dataset or (self.stage == "dpo" and not self.ref_model_name_or_path))

    @model_validator(mode="after")
    def _one_objective(self) -> "ObjectiveKeys":
        if self.teacher_model_name_or_path and self.stage == "dpo":
            raise Clash("teacher_model_name_or_path", "does not work with stage dpo; distil first, in a run of its own")
        if self.ref_model_name_or_path and self.stage != "dpo":
            raise Clash("ref_model_name_or_path", "has no effect without stage dpo; set that too")
        return self
