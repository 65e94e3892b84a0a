"""One decoder layer. Its modules have the names that the spec gives them, which are those of the weight files."""

from dataclasses import dataclass, field

import numpy as np
import paddle
from paddle import nn

from paddle_sft.kernels.rotation import Angles
from paddle_sft.models.layouts import Layout
from paddle_sft.models.modules.attention import Attention, LatentAttention
from paddle_sft.models.modules.basic import add_part
from paddle_sft.models.modules.delta_net import DeltaNet
from paddle_sft.models.modules.experts import Dispatch, MixtureOfExperts
from paddle_sft.models.modules.mlp import GatedMLP
from paddle_sft.models.spec import (
    AttentionSpec,
    Composite,
    DeltaNetSpec,
    ExpertsSpec,
    LatentAttentionSpec,
    LayerSpec,
    MLPSpec,
    NormSpec,
    Weighted,
)
from paddle_sft.models.storage import return_freed_memory
from paddle_sft.parallel.group import Group
from paddle_sft.parallel.tensor import enter_region, leave_region, whole_from_region

_MIXERS: dict[type, type[nn.Layer]] = {
    AttentionSpec: Attention,
    LatentAttentionSpec: LatentAttention,
    DeltaNetSpec: DeltaNet,
}
# The holes between a pass's activations grow as large as they are. Returning them more often would cost speed.
_LAYERS_PER_TRIM = 4


@dataclass(frozen=True)
class Memo:
    """What one pass through a layer shares with its recomputation."""

    # For noise that all tensor-parallel ranks must draw alike.
    seed: int = 0
    dispatch: list[Dispatch] = field(default_factory=list)


class DecoderLayer(nn.Layer):
    def __init__(self, spec: LayerSpec, index: int) -> None:
        super().__init__()
        self.spec, self.index, self.is_lean = spec, index, False
        # The ranks among which each branch is split, and the `Memo.seed` of the running pass.
        self.group, self.seed = Group(), 0
        for part in spec.parts():
            if isinstance(part, Weighted):
                add_part(self, part)
            else:
                self.add_sublayer(part.name, self.module_of(part))

    def module_of(self, part: Composite) -> nn.Layer:
        if isinstance(part, MLPSpec | ExpertsSpec):
            return GatedMLP(part) if isinstance(part, MLPSpec) else MixtureOfExperts(part)
        return _MIXERS[type(part)](part, self.index)

    def forward(
        self, hidden: paddle.Tensor, layout: Layout, angles: Angles | None, memo: Memo | None = None
    ) -> paddle.Tensor | tuple[paddle.Tensor, ...]:
        """The stream `[tokens, hidden_size]` after this layer; then what it `gives`, and any router's statistics."""
        spec, modules, memo = self.spec, self._sub_layers, memo or Memo()
        self.seed = memo.seed
        if self.is_lean and self.index % _LAYERS_PER_TRIM == 0 and paddle.is_grad_enabled():
            return_freed_memory()
        output = modules[spec.attention.name](self.branch_input(hidden, spec.attention_norm), layout, angles)
        hidden = self.add_branch(hidden, output, spec.attention_output_norm, key=0)
        normed = self.branch_input(hidden, spec.mlp_norm)
        if isinstance(spec.mlp, MLPSpec):
            return self.add_branch(hidden, modules[spec.mlp.name](normed), spec.mlp_output_norm, key=1)
        output, statistics = modules[spec.mlp.name](normed, memo.dispatch)
        return self.add_branch(hidden, output, spec.mlp_output_norm, key=1), whole_from_region(statistics, self.group)

    def branch_input(self, hidden: paddle.Tensor, norm: NormSpec | None) -> paddle.Tensor:
        if not norm:
            return enter_region(hidden, self.group)
        normed = (module := self._sub_layers[norm.name])(hidden)
        if self.is_lean and paddle.is_grad_enabled() and not (module._forward_pre_hooks or module._forward_post_hooks):
            # For `linear`. The norm keeps its input anyway.
            normed.recipe = module.forward, hidden
        return enter_region(normed, self.group)

    def add_branch(
        self, hidden: paddle.Tensor, output: paddle.Tensor, norm: NormSpec | None = None, key: int = 0
    ) -> paddle.Tensor:
        """`key` is that of the branch's dropout."""
        output, spec = leave_region(output, self.group).astype(hidden.dtype), self.spec
        if norm and not spec.norms_sums:
            output = self._sub_layers[norm.name](output)
        if spec.residual_dropout and self.training:
            output = self.dropped(output, spec.residual_dropout, key)
        hidden = hidden + (output if spec.residual_scale == 1 else output * spec.residual_scale)
        return self._sub_layers[norm.name](hidden) if norm and spec.norms_sums else hidden

    def dropped(self, hidden: paddle.Tensor, rate: float, key: int) -> paddle.Tensor:
        """Dropout with the same mask on all tensor-parallel ranks, and another for each `key`."""
        seed = int(np.random.default_rng([self.seed, self.index, key]).integers(1, 2**31))
        # `F.dropout` takes no seed.
        return paddle._C_ops.dropout(hidden, None, rate, False, "upscale_in_train", seed, True)
