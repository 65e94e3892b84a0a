"""Mixtral: Mistral with a mixture of experts in place of each MLP."""

from dataclasses import replace

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat

from paddle_sft.formats.file_layout import FileLayout, Naming
from paddle_sft.models.config_fields import Positions
from paddle_sft.models.families import mistral
from paddle_sft.models.spec import ExpertsSpec, MLPSpec


class Config(mistral.Config):
    class_name = "MixtralForCausalLM"

    rms_norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 1e6
    sliding_window: Positions | None = None
    layer_types: None = None
    num_local_experts: NonNegativeInt = 8
    num_experts_per_tok: NonNegativeInt = 2
    router_aux_loss_coef: NonNegativeFloat = 0.001

    def file_layout(self) -> FileLayout:
        """transformers 5 can also save it under the names that it has in memory."""
        in_memory = Naming(renames=(("layers.*.block_sparse_moe", "layers.*.mlp"),))
        return FileLayout((Naming(), in_memory), has_per_expert_adapters=True)

    def mlp(self, index: int) -> MLPSpec | ExpertsSpec:
        if not self.num_local_experts:
            return self.dense_mlp()
        plain = self.experts("num_local_experts", "num_experts_per_tok", self.intermediate_size)
        return replace(plain, name="block_sparse_moe", expert=replace(plain.expert, names=("w1", "w3", "w2")))
