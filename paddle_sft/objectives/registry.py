"""The objectives, and which of them goes with a model and its settings. Nothing here imports Paddle."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from paddle_sft.config.settings import SettingError, SFTConfig
from paddle_sft.models.spec import ModelSpec
from paddle_sft.objectives.base import CausalLM, Objective
from paddle_sft.objectives.diffusion.objective import SimplexDiffusion
from paddle_sft.objectives.distillation.objective import Distillation
from paddle_sft.objectives.dpo.objective import DPO

OBJECTIVES: dict[str, Objective] = {one.name: one for one in (CausalLM(), Distillation(), DPO(), SimplexDiffusion())}


def objective_of(config: SFTConfig, architecture: ModelSpec | None = None) -> Objective:
    """That of which the model has a note, or else the one that the settings ask for."""
    stored = next(iter(architecture.notes), None) if architecture else None
    if stored and config.objective not in (None, stored):
        raise SettingError("objective", f"is {config.objective}, but this is a {stored} model; remove the key")
    name = stored or config.objective or CausalLM.name
    if name == CausalLM.name:
        name = DPO.name if config.stage == "dpo" else Distillation.name if config.teacher_model_name_or_path else name
    chosen = OBJECTIVES[name]
    for other in OBJECTIVES.values() if architecture else ():
        for key in (key for key in other.keys if key not in chosen.keys):
            if getattr(config, key) != SFTConfig.model_fields[key].default:
                raise SettingError(key, f"has no effect on a {chosen.name} model; set objective: {other.name}")
    return chosen


def with_notes(architecture: ModelSpec, notes: Mapping[str, Any]) -> ModelSpec:
    """As the objectives that wrote these notes had it."""
    for name, note in notes.items():
        architecture = OBJECTIVES[name].restored(replace(architecture, notes={name: note}))
    return architecture


def row_length(architecture: ModelSpec, config: SFTConfig) -> int:
    return objective_of(config, architecture).row_length(architecture, config)


def require_perplexity(architecture: ModelSpec, config: SFTConfig, model_name: str) -> None:
    if not (objective := objective_of(config, architecture)).predicts_next_token:
        raise SettingError(
            "model_name_or_path",
            f"{model_name} is a {objective.name} model, which has no perplexity; measure it with `paddle-sft eval`",
        )
