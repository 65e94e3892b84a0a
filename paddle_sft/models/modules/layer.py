"""One decoder layer. Its modules have the names that the spec gives them, which are those of the weight files."""

from dataclasses import dataclass, field

import paddle
from paddle import nn

from paddle_sft.kernels.rotation import Angles
from paddle_sft.models.layouts import Layout
from paddle_sft.models.modules.attention import Attention
from paddle_sft.models.modules.basic import RMSNorm
from paddle_sft.models.modules.experts import Dispatch, MixtureOfExperts
from paddle_sft.models.modules.mlp import GatedMLP
from paddle_sft.models.spec import LayerSpec, MLPSpec
from paddle_sft.parallel.group import Group
from paddle_sft.parallel.tensor import enter_region, leave_region, whole_from_region


@dataclass(frozen=True)
class Memo:
    """What one pass through a layer shares with its recomputation."""

    # For noise that all tensor-parallel ranks must draw alike.
    seed: int = 0
    dispatch: list[Dispatch] = field(default_factory=list)


class DecoderLayer(nn.Layer):
    def __init__(self, spec: LayerSpec, index: int) -> None:
        super().__init__()
        self.spec, mlp = spec, spec.mlp
        # The ranks among which each branch is split, and the `Memo.seed` of the running pass.
        self.group, self.seed = Group(), 0
        self.add_sublayer(spec.attention_norm.name, RMSNorm(spec.attention_norm))
        self.add_sublayer(spec.attention.name, Attention(spec.attention, index))
        self.add_sublayer(spec.mlp_norm.name, RMSNorm(spec.mlp_norm))
        self.add_sublayer(mlp.name, GatedMLP(mlp) if isinstance(mlp, MLPSpec) else MixtureOfExperts(mlp))

    def forward(
        self, hidden: paddle.Tensor, layout: Layout, angles: Angles, memo: Memo | None = None
    ) -> paddle.Tensor | tuple[paddle.Tensor, paddle.Tensor]:
        """The residual stream `[tokens, hidden_size]` after this layer; with experts, also the router's statistics."""
        spec, modules, group, memo = self.spec, self._sub_layers, self.group, memo or Memo()
        self.seed = memo.seed
        normed = enter_region(modules[spec.attention_norm.name](hidden), group)
        hidden = self.add_branch(hidden, modules[spec.attention.name](normed, layout, angles))
        normed = enter_region(modules[spec.mlp_norm.name](hidden), group)
        if isinstance(spec.mlp, MLPSpec):
            return self.add_branch(hidden, modules[spec.mlp.name](normed))
        output, statistics = modules[spec.mlp.name](normed, memo.dispatch)
        return self.add_branch(hidden, output), whole_from_region(statistics, group)

    def add_branch(self, hidden: paddle.Tensor, output: paddle.Tensor) -> paddle.Tensor:
        output, scale = leave_region(output, self.group).astype(hidden.dtype), self.spec.residual_scale
        return hidden + (output if scale == 1 else output * scale)
