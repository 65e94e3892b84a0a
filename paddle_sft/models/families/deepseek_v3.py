"""DeepSeek-V3 and R1: latent attention, and experts that are chosen by groups. GLM builds on `Mixture`."""

from dataclasses import replace

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from paddle_sft.errors import InputError
from paddle_sft.formats.file_layout import FileLayout
from paddle_sft.models.config_fields import Positions, Width
from paddle_sft.models.families.base import Family
from paddle_sft.models.rope_fields import yarn_gain
from paddle_sft.models.spec import (
    AttentionSpec,
    ExpertsSpec,
    LatentAttentionSpec,
    MLPSpec,
    RouterSpec,
    TensorSpec,
)


class Mixture(Family):
    fixed = Family.fixed | {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1, "ep_size": 1}

    n_routed_experts: PositiveInt = 256
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: Width = 2048
    n_shared_experts: int = Field(1, ge=0, le=1000)
    n_group: PositiveInt = 8
    topk_group: PositiveInt = 4
    norm_topk_prob: bool = True
    routed_scaling_factor: PositiveFloat = 2.5
    first_k_dense_replace: NonNegativeInt = 3
    # Layers that predict further tokens. They are not trained.
    num_nextn_predict_layers: int | None = Field(None, ge=0, le=100)
    num_mtp_layers: NonNegativeInt | None = None
    # Of a loss for pretraining, which transformers does not compute either.
    aux_loss_alpha: float | None = None
    seq_aux: bool | None = None

    def file_layout(self) -> FileLayout:
        """A layer that predicts further tokens has the number after the last."""
        further = range(self.num_hidden_layers, self.num_hidden_layers + (self.num_nextn_predict_layers or 1))
        return FileLayout(carried=tuple(rf"model\.layers\.{index}\." for index in further))

    def mlp(self, index: int) -> MLPSpec | ExpertsSpec:
        if index < self.first_k_dense_replace:
            return self.dense_mlp()
        plain = self.experts("n_routed_experts", "num_experts_per_tok", self.moe_intermediate_size)
        in_group, left_over = divmod(plain.count, self.n_group)
        if left_over or in_group < 2:
            raise InputError("n_group: must divide n_routed_experts into groups of two or more")
        if self.topk_group > self.n_group or self.topk_group * in_group < plain.per_token:
            raise InputError("topk_group: must be at most n_group, and hold num_experts_per_tok experts")
        router = RouterSpec(
            in_float32=True,
            scores="sigmoid",
            choice_bias=TensorSpec("gate.e_score_correction_bias", (plain.count,), is_constant=True),
            groups=self.n_group,
            groups_per_token=self.topk_group,
            renormalizes=self.norm_topk_prob,
            least_sum=1e-20,
            factor=self.routed_scaling_factor,
        )
        shared = self.shared_expert("shared_experts", self.n_shared_experts * self.moe_intermediate_size)
        return replace(plain, router=router, shared=shared)


class Config(Mixture):
    class_name = "DeepseekV3ForCausalLM"

    max_position_embeddings: Positions = 4096
    q_lora_rank: Width | None = 1536
    kv_lora_rank: Width = 512
    qk_nope_head_dim: Width = 128
    qk_rope_head_dim: Width = 64
    v_head_dim: Width = 128
    rope_interleave: bool = True
    attention_bias: bool = False
    # transformers saves this sum, and computes it anew.
    qk_head_dim: int | None = None

    def attention(self, index: int) -> AttentionSpec:
        heads, size = self.num_attention_heads, self.qk_nope_head_dim + self.qk_rope_head_dim
        if self.num_key_value_heads not in (None, heads):
            raise InputError("num_key_value_heads: must equal num_attention_heads under latent attention")
        return LatentAttentionSpec(
            self.hidden_size,
            heads,
            heads,
            size,
            rotary=replace(self.rotary(index, self.qk_rope_head_dim), pairs_neighbours=self.rope_interleave),
            score_scale=size**-0.5 * yarn_gain(self.rope.get("factor", 1), self.rope.get("mscale_all_dim", 0)) ** 2,
            dropout=self.attention_dropout,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            query_rank=self.q_lora_rank,
            kv_rank=self.kv_lora_rank,
            value_dim=self.v_head_dim,
        )
