"""Running one block on all calibration passes, stopping before each set of linear layers that share an input."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import paddle

from paddle_sft.models.layouts import Segments
from paddle_sft.models.modules.layer import DecoderLayer
from paddle_sft.models.modules.mlp import GatedMLP
from paddle_sft.models.modules.rotary import rotary_angles
from paddle_sft.models.modules.router import route
from paddle_sft.models.packed_linear import layer_in
from paddle_sft.models.spec import AttentionSpec, ExpertsSpec, MLPSpec
from paddle_sft.quantization.calibration import Calibration

Tensors = list[paddle.Tensor]


@dataclass(frozen=True)
class Site:
    # Names are relative to the block. The inputs are `[tokens, width]` for each pass.
    readers: list[str]
    inputs: Tensors
    # The layer whose outputs a scale on these inputs folds into. Each of its channels may feed several inputs.
    source: str | None
    source_channels: np.ndarray | None = None
    # The residual stream, at the two norms and where the reader adds to it. None inside a mixture of experts.
    residual: Tensors | None = None
    adds_to_residual: bool = False
    # What the reader's output is multiplied by before it is added.
    residual_scale: float = 1.0
    # For an expert, which tokens of each pass it gets.
    tokens: Tensors | None = None
    # The input of all experts together can be scaled. It is quantized expert by expert.
    is_only_scaled: bool = False


@dataclass
class Walk:
    """The hidden states between two blocks. Whatever replaces a site's readers is what the walk goes on through."""

    calibration: Calibration
    hidden: Tensors
    # An expert counts as idle if these first batches give it no token.
    fewest_steps: int
    idle_experts: list[str] = field(default_factory=list)

    def through(self, block: DecoderLayer) -> Iterator[Site]:
        """The block's sites, in the order in which it reaches them. `hidden` ends as the block's output."""
        assert block.spec.attention_norm
        assert block.spec.mlp_norm
        assert isinstance(block.spec.attention, AttentionSpec)
        yield from self._through_attention(block, block.spec.attention, block.spec.attention_norm.name)
        mlp, norm = block.spec.mlp, block.spec.mlp_norm.name
        inputs = [layer_in(block, norm)(hidden) for hidden in self.hidden]
        if isinstance(mlp, ExpertsSpec):
            yield from self._through_experts(block, mlp, norm, inputs)
            self._add(block, (layer_in(block, mlp.name)(x)[0] for x in inputs))
            return
        gate, up, down = (f"{mlp.name}.{name}" for name in mlp.names)
        yield Site([gate, up], inputs, norm, residual=self.hidden)
        inputs = [layer_in(block, mlp.name).gated(x) for x in inputs]
        yield from self._through_output(block, down, inputs, up)

    def _through_attention(self, block: DecoderLayer, spec: AttentionSpec, norm: str) -> Iterator[Site]:
        query, key, value, output = (f"{spec.name}.{part.name}" for part in spec.parts()[:4])

        def attend(normed: paddle.Tensor, layout: Segments) -> paddle.Tensor:
            return layer_in(block, spec.name).attended(normed, layout, rotary_angles(spec.rotary, layout))

        inputs = [layer_in(block, norm)(hidden) for hidden in self.hidden]
        yield Site([query, key, value], inputs, norm, residual=self.hidden)
        inputs = [attend(x, Segments(p.batch.lengths)) for x, p in zip(inputs, self.calibration.passes, strict=True)]
        values = np.arange(spec.kv_heads * spec.head_dim).reshape(spec.kv_heads, -1)
        channels = values.repeat(spec.heads // spec.kv_heads, axis=0).ravel()
        yield from self._through_output(block, output, inputs, value, channels)

    def _through_output(
        self, block: DecoderLayer, name: str, inputs: Tensors, source: str, channels: np.ndarray | None = None
    ) -> Iterator[Site]:
        """The linear layer that ends a branch."""
        scale = block.spec.residual_scale
        yield Site([name], inputs, source, channels, self.hidden, adds_to_residual=True, residual_scale=scale)
        self._add(block, map(layer_in(block, name), inputs))

    def _add(self, block: DecoderLayer, outputs: Iterable[paddle.Tensor]) -> None:
        self.hidden = [block.add_branch(*pair) for pair in zip(self.hidden, outputs, strict=True)]

    def _through_experts(self, block: DecoderLayer, spec: ExpertsSpec, norm: str, normed: Tensors) -> Iterator[Site]:
        router, *experts = (f"{spec.name}.{part.name}" for part in spec.parts())
        readers = [router, *(f"{expert}.{name}" for expert in experts for name in spec.expert.names[:2])]
        yield Site(readers, normed, norm, is_only_scaled=True)
        choices = [route(layer_in(block, router)(x), spec).chosen for x in normed]
        first_choices = self.calibration.within(self.fewest_steps, choices)
        counts = self.calibration.total((chosen.sum(0) for chosen in first_choices), [spec.count]).tolist()
        for index, expert in enumerate(experts):
            if counts[index]:
                tokens = [chosen[:, index].nonzero().flatten() for chosen in choices]
            else:
                self.idle_experts.append(expert)
                tokens = [paddle.arange(len(chosen)) for chosen in choices]
            inputs = [x.index_select(t) if len(t) else x[:0] for x, t in zip(normed, tokens, strict=True)]
            gate, up, down = (f"{expert}.{name}" for name in spec.expert.names)
            yield Site([gate, up], inputs, None, tokens=tokens)
            yield Site([down], [_gated(layer_in(block, expert), spec.expert, x) for x in inputs], up, tokens=tokens)


def _gated(expert: GatedMLP, spec: MLPSpec, inputs: paddle.Tensor) -> paddle.Tensor:
    return expert.gated(inputs) if len(inputs) else paddle.zeros([0, spec.intermediate_size], inputs.dtype)
