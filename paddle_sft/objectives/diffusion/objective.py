"""Simplex diffusion as an `Objective`. Nothing here imports Paddle."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from paddle_sft.config.diffusion_keys import DiffusionKeys
from paddle_sft.config.hub import DESCRIPTION_FILES, model_folder
from paddle_sft.config.settings import SettingError, SFTConfig
from paddle_sft.data.encoding import EncodeRow
from paddle_sft.data.examples import Example
from paddle_sft.data.rows import Row
from paddle_sft.data.tokenizer import Tokenizer
from paddle_sft.errors import InputError
from paddle_sft.models.spec import DeltaNetSpec, ModelSpec
from paddle_sft.objectives.base import AnswerSampler, LoadFrozen, Objective
from paddle_sft.objectives.diffusion import spans
from paddle_sft.objectives.diffusion.settings import (
    FIELD,
    TIMESTEP,
    Diffusion,
    field_against_spans,
    read_reward_architecture,
    settings_of,
)

if TYPE_CHECKING:
    from paddle_sft.models.parallelize import ParallelDecoder
    from paddle_sft.objectives.criterion import Criterion

# What only a causal model has a use for, with the values that ask for nothing.
_CAUSAL_ONLY = {"top_k": (None, 0, 1), "typical_p": (None, 1), "repetition_penalty": (1,), "copy_question": (False,)}


class SimplexDiffusion(Objective[spans.SpanKeys]):
    name = examples_of = FIELD
    predicts_next_token = False
    keys = tuple(DiffusionKeys.model_fields)
    example_keys = spans.SpanKeys

    def adapted(self, architecture: ModelSpec, config: SFTConfig) -> ModelSpec:
        _check_keys(config, architecture)
        given = config.model_dump(include=set(Diffusion.model_fields), exclude_unset=True, exclude_none=True)
        start = architecture.notes.get(FIELD, {"max_length": min(config.max_length, architecture.max_positions)})
        return self.restored(replace(architecture, notes={FIELD: {**start, **given}}))

    def restored(self, architecture: ModelSpec) -> ModelSpec:
        if any(isinstance(layer.attention, DeltaNetSpec) for layer in architecture.layers):
            problem = "simplex_diffusion lets tokens see later ones, which this model's gated delta nets cannot"
            raise SettingError("objective", f"{problem}; use a model with attention in every layer")
        if field := field_against_spans(architecture):
            raise SettingError("objective", f"simplex_diffusion does not work on a model with {field}; use another")
        settings = settings_of(architecture)
        timestep = {} if settings.disable_timestep_embed else {TIMESTEP: (architecture.hidden_size,)}
        return replace(architecture, is_causal=False, extra_weights=timestep, notes={FIELD: settings.model_dump()})

    def check_loaded(self, architecture: ModelSpec, config: SFTConfig) -> None:
        own = architecture.notes.get(FIELD, {})
        for name, value in self.adapted(architecture, config).notes[FIELD].items():
            if name != "max_length" and value != own.get(name):
                problem = "takes effect as the model loads; give it to load_model"
                raise SettingError(name if own else "objective", problem)

    def check_frozen_models(self, config: SFTConfig, tokenizer: Tokenizer) -> None:
        if name := config.reward_model_name_or_path:
            try:
                folder = model_folder(name, DESCRIPTION_FILES)
            except InputError as error:
                problem = str(error).removeprefix("model_name_or_path: ")
                raise SettingError("reward_model_name_or_path", problem) from None
            read_reward_architecture(folder)
            if not tokenizer.agrees_with(Tokenizer(folder)):
                problem = "has another tokenizer than the model; both need the same"
                raise SettingError("reward_model_name_or_path", problem)

    def with_defaults(self, config: SFTConfig, architecture: ModelSpec) -> SFTConfig:
        return config.replace(objective=self.name, max_length=self.row_length(architecture, config))

    def row_length(self, architecture: ModelSpec, config: SFTConfig) -> int:
        return config.max_length if "max_length" in config.model_fields_set else settings_of(architecture).max_length

    def examples(self, row: Row, encode: EncodeRow, tokenizer: Tokenizer, config: spans.SpanKeys) -> list[Example]:
        encoded = encode(row)
        if encoded.is_text:
            return [spans.corrupted(example, config) for example in encoded.examples]
        return [spans.padded(example, tokenizer.pad_token_id, config) for example in encoded.examples]

    def criterion(self, model: "ParallelDecoder", config: SFTConfig, load: LoadFrozen) -> "Criterion":
        from paddle_sft.objectives.diffusion.criterion import DenoisingLoss

        return DenoisingLoss(model, config)

    def samplers(self, model: "ParallelDecoder", config: SFTConfig) -> dict[str, AnswerSampler]:
        from paddle_sft.objectives.diffusion.denoising import Denoiser
        from paddle_sft.objectives.diffusion.guidance import RewardModel

        name = config.reward_model_name_or_path
        reward = RewardModel(name) if name and config.guidance_scale else None
        denoiser = Denoiser(model, config, reward, self.row_length(model.architecture, config))
        counts = sorted(set(config.num_inference_diffusion_steps))
        return {f"inference_{steps}_": partial(denoiser.answers, steps) for steps in counts}


def _check_keys(config: SFTConfig, architecture: ModelSpec) -> None:
    stored = settings_of(architecture) if FIELD in architecture.notes else None
    if stored and config.disable_timestep_embed not in (None, stored.disable_timestep_embed):
        raise SettingError("disable_timestep_embed", "differs from how the model was trained; remove the key")
    for name in ("teacher_model_name_or_path", "retain_dataset", *["stage"] * (config.stage != "sft")):
        if getattr(config, name):
            raise SettingError(name, "needs a model that predicts the next token, which simplex_diffusion does not")
    if architecture.quantization:
        raise SettingError("objective", "simplex_diffusion does not work on a quantized model; use the float one")
    if config.pipeline_parallel_degree > 1:
        raise SettingError(
            "pipeline_parallel_degree",
            "does not work with simplex diffusion, whose input needs the head's output; use sharding",
        )
    if config.timestep_embed_lr and (config.disable_timestep_embed or not config.learning_rate):
        raise SettingError("timestep_embed_lr", "needs a timestep vector and a learning_rate above 0; remove the key")
    for name, off in _CAUSAL_ONLY.items():
        if getattr(config, name) not in off:
            raise SettingError(name, "does not apply to a diffusion model; remove the key")
