"""Mixtral: Mistral with a mixture of experts in place of each MLP."""

from dataclasses import replace
from typing import Any

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat

from paddle_sft.errors import InputError
from paddle_sft.formats.file_layout import FileLayout, Naming
from paddle_sft.models.config_fields import MAX_EXPERTS, Positions
from paddle_sft.models.families import mistral
from paddle_sft.models.spec import ExpertsSpec, MLPSpec, ModelSpec

# transformers 5 can also save it under the names that it has in memory.
_LAYOUT = FileLayout((Naming(), Naming(renames=(("layers.*.block_sparse_moe", "layers.*.mlp"),))))


class Config(mistral.Config):
    class_name = "MixtralForCausalLM"

    rms_norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 1e6
    sliding_window: Positions | None = None
    num_local_experts: NonNegativeInt = 8
    num_experts_per_tok: NonNegativeInt = 2
    router_aux_loss_coef: NonNegativeFloat = 0.001

    def model(self, source: dict[str, Any]) -> ModelSpec:
        if self.num_local_experts * self.num_hidden_layers > MAX_EXPERTS:
            raise InputError(f"num_local_experts: is past the limit of {MAX_EXPERTS:,} in all layers; restore the file")
        if self.num_local_experts and not 0 < self.num_experts_per_tok <= self.num_local_experts:
            raise InputError("num_experts_per_tok: must be from 1 to num_local_experts")
        return replace(super().model(source), aux_loss_weight=self.router_aux_loss_coef, layout=_LAYOUT)

    def mlp(self, index: int) -> MLPSpec | ExpertsSpec:
        if not self.num_local_experts:
            return self.dense_mlp()
        expert = replace(self.dense_mlp(), name="experts", names=("w1", "w3", "w2"))
        return ExpertsSpec("block_sparse_moe", self.num_local_experts, self.num_experts_per_tok, expert)
