"""A layer of Gemma 4: keys and values that later layers borrow, experts beside the MLP, and an input of its own."""

import paddle
import paddle.nn.functional as F
from paddle import nn

from paddle_sft.kernels.norm import rms_norm
from paddle_sft.kernels.rotation import Angles
from paddle_sft.models.gemma4_spec import Gemma4LayerSpec, SharingAttentionSpec, SideExpertsSpec
from paddle_sft.models.layouts import Layout
from paddle_sft.models.modules.attention import Attention
from paddle_sft.models.modules.layer import DecoderLayer, Memo
from paddle_sft.models.modules.rotary import rotated
from paddle_sft.models.modules.router import Routing
from paddle_sft.models.spec import Composite
from paddle_sft.parallel.tensor import copy_to_region, enter_region, leave_region, whole_from_region


class SharingAttention(Attention):
    spec: SharingAttentionSpec

    def keys_and_values(self, hidden: paddle.Tensor, angles: Angles | None) -> list[paddle.Tensor]:
        """Each `[tokens, kv_heads * head_dim]`, as attention reads them."""
        spec, key = self.spec, self.k_proj(hidden)
        value = self._by_head(key if spec.values_are_keys else self.v_proj(hidden))
        value = rms_norm(value, paddle.ones([spec.head_dim], "float32"), spec.qk_norms[1].epsilon)
        return [rotated(self._normed(key, 1), spec.rotary, angles).flatten(1), value.flatten(1)]

    def forward(
        self, hidden: paddle.Tensor, layout: Layout, angles: Angles | None, *pair: paddle.Tensor
    ) -> paddle.Tensor:
        """`pair` is what `keys_and_values` has given, here or in the layer that this one borrows from."""
        spec = self.spec
        query = rotated(self._normed(self.q_proj(hidden), 0), spec.rotary, angles, self.query_scale)
        key, value = (self._by_head(one).astype(query.dtype) for one in pair)
        # Under the lender's number, a cache holds them only once.
        owner = self.index if spec.borrows_from is None else spec.borrows_from
        return self.o_proj(layout.attend(owner, query, key, value, self._softmax()))


class Gemma4Layer(DecoderLayer):
    spec: Gemma4LayerSpec

    def module_of(self, part: Composite) -> nn.Layer:
        return SharingAttention(part, self.index) if isinstance(part, SharingAttentionSpec) else super().module_of(part)

    def forward(
        self,
        hidden: paddle.Tensor,
        layout: Layout,
        angles: Angles | None,
        memo: Memo | None = None,
        *taken: paddle.Tensor,
    ) -> paddle.Tensor | tuple[paddle.Tensor, ...]:
        spec, memo = self.spec, memo or Memo()
        self.seed, normed = memo.seed, self.branch_input(hidden, spec.attention_norm)
        pair = self.self_attn.keys_and_values(normed, angles) if spec.attention.borrows_from is None else taken[:2]
        hidden = self.add_branch(hidden, self.self_attn(normed, layout, angles, *pair), spec.attention_output_norm)
        hidden, statistics = self.after_mlps(hidden, memo)
        if spec.input_branch:
            output = self.per_layer_projection(self.gated_input(hidden, taken[-1]))
            hidden = self.add_branch(hidden, output, spec.input_branch.output_norm)
        hidden, others = self.scaled(hidden), [*(pair if spec.gives else ()), *statistics]
        return (hidden, *others) if others else hidden

    def after_mlps(self, hidden: paddle.Tensor, memo: Memo) -> tuple[paddle.Tensor, list[paddle.Tensor]]:
        """The stream after the second branch; and the router's statistics, if there is one."""
        spec, modules, side = self.spec, self._sub_layers, self.spec.experts
        dense = self.mlp(self.branch_input(hidden, spec.mlp_norm))
        if side is None:
            return self.add_branch(hidden, dense, spec.mlp_output_norm), []
        normed = self.branch_input(hidden, side.input_norm)
        mixed, statistics = modules[side.mixture.name](normed, memo.dispatch, self.routing(hidden, side))
        dense, mixed = (
            modules[norm.name](leave_region(output, self.group).astype(hidden.dtype))
            for output, norm in ((dense, side.dense_output_norm), (mixed, side.output_norm))
        )
        return hidden + self.post_feedforward_layernorm(dense + mixed), [whole_from_region(statistics, self.group)]

    def routing(self, hidden: paddle.Tensor, side: SideExpertsSpec) -> Routing:
        gain = self.router.scale.astype("float32") * side.input_norm.size**-0.5
        normed = enter_region(rms_norm(hidden, gain, side.input_norm.epsilon), self.group)
        routing = self._sub_layers[side.mixture.name].routing(normed)
        scales = copy_to_region(self.router.per_expert_scale.astype("float32"), self.group)
        return routing._replace(weights=routing.weights * (routing.chosen * scales).index_sample(routing.experts))

    def gated_input(self, hidden: paddle.Tensor, own_input: paddle.Tensor) -> paddle.Tensor:
        """What `per_layer_projection` reads. A tensor-parallel rank has its share of the channels."""
        gate = F.gelu(self.per_layer_input_gate(self.branch_input(hidden, None)), approximate=True)
        if self.group.size > 1:
            own_input = enter_region(own_input, self.group).split(self.group.size, axis=1)[self.group.rank]
        return gate * own_input.astype(gate.dtype)

    def scaled(self, hidden: paddle.Tensor) -> paddle.Tensor:
        return hidden * self.layer_scalar.astype(hidden.dtype)
