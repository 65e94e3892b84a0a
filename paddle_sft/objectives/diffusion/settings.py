"""What makes a decoder a simplex-diffusion model, as its `config.json` says it. Nothing here imports Paddle."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, ValidationError

from paddle_sft.config.diffusion_keys import Mix, Schedule
from paddle_sft.errors import InputError
from paddle_sft.models.config_fields import at_most, read_config_json
from paddle_sft.models.families import parse_architecture
from paddle_sft.models.spec import ModelSpec

FIELD, FORMAT_VERSION = "simplex_diffusion", 1
TIMESTEP = "model.timestep_embed.weight"
_Size = Annotated[PositiveInt, at_most(10_000_000)]


class Diffusion(BaseModel):
    """The fields are named like the keys that set them."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    format_version: int = FORMAT_VERSION
    # Of the prompt and the span together.
    max_length: _Size
    simplex_value: PositiveFloat = 5.0
    num_diffusion_steps: _Size = 5000
    beta_schedule: Schedule = "squaredcos_improved_ddpm"
    self_condition: Mix = "none"
    disable_timestep_embed: bool = False


def settings_of(architecture: ModelSpec) -> Diffusion:
    given = architecture.notes[FIELD]
    if isinstance(given, dict) and (version := given.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise InputError(f"{FIELD}: has format {version}, and this version reads {FORMAT_VERSION}; upgrade paddle_sft")
    try:
        return Diffusion.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        problem = first["msg"].removeprefix("Value error, ").removesuffix("; restore the file") + "; restore the file"
        raise InputError(f"{'.'.join([FIELD, *map(str, first['loc'])])}: {problem}") from None


def field_against_spans(architecture: ModelSpec) -> str | None:
    """A span's input is a mixture of embeddings, as wide as the stream. No layer may look its tokens up."""
    if architecture.layer_inputs:
        return "hidden_size_per_layer_input"
    return "a word_embed_proj_dim of its own" if architecture.projected_width else None


def read_reward_architecture(folder: Path) -> ModelSpec:
    """Of a sequence classifier, as the causal model that has the same body and no head of its own."""
    source = read_config_json(file := folder / "config.json")
    if not str(source.get("architectures")).endswith("ForSequenceClassification']"):
        raise InputError(f"{file}: architectures: a reward model must be a ...ForSequenceClassification")
    source = {name: value for name, value in source.items() if name not in ("num_labels", "problem_type")}
    try:
        body = parse_architecture({**source, "architectures": None, "tie_word_embeddings": True})
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    if field := field_against_spans(body):
        raise InputError(f"{file}: a reward model with {field} cannot score a noisy span; use another")
    # That factor belongs to the language model's head, which the score replaces.
    return replace(body, logit_scale=1.0)
