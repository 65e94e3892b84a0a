"""ERNIE 4.5 with experts, which are chosen with a bias, and shared ones beside them."""

from dataclasses import replace
from typing import Any

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from paddle_sft.errors import InputError
from paddle_sft.formats.file_layout import FileLayout
from paddle_sft.models.config_fields import Heads, Width
from paddle_sft.models.families import ernie4_5
from paddle_sft.models.spec import ExpertsSpec, MLPSpec, ModelSpec, RouterSpec, TensorSpec


class Config(ernie4_5.Config):
    class_name = "Ernie4_5_MoeForCausalLM"

    num_key_value_heads: Heads | None = 4
    head_dim: Width | None = None
    moe_intermediate_size: Width = 1536
    moe_k: PositiveInt = 6
    moe_num_experts: PositiveInt = 64
    moe_num_shared_experts: int = Field(2, ge=0, le=1000)
    moe_layer_start_index: int = 1
    moe_layer_end_index: int = -1
    moe_layer_interval: PositiveInt = 1
    moe_norm_min: NonNegativeFloat = 1e-12
    router_aux_loss_coef: NonNegativeFloat = 0.001
    # Layers that predict further tokens. They are not trained.
    num_nextn_predict_layers: NonNegativeInt | None = None
    num_mtp_layers: NonNegativeInt | None = None

    def model(self, source: dict[str, Any]) -> ModelSpec:
        if self.use_bias:
            raise InputError("use_bias: True is not implemented for ernie4_5_moe, where it gives the head a bias too")
        return super().model(source)

    def file_layout(self) -> FileLayout:
        return replace(super().file_layout(), carried=(r"model\.mtp_",))

    def mlp(self, index: int) -> MLPSpec | ExpertsSpec:
        last = index if self.moe_layer_end_index == -1 else self.moe_layer_end_index
        if not self.moe_layer_start_index <= index <= last or (index + 1) % self.moe_layer_interval:
            return self.dense_mlp()
        bias = TensorSpec("moe_statics.e_score_correction_bias", (1, self.moe_num_experts), is_constant=True)
        return replace(
            self.experts("moe_num_experts", "moe_k", self.moe_intermediate_size),
            router=RouterSpec(in_float32=True, choice_bias=bias, least_sum=self.moe_norm_min),
            shared=self.shared_expert("shared_experts", self.moe_num_shared_experts * self.moe_intermediate_size),
        )
