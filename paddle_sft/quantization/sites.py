"""Running one block on all calibration passes, stopping before each set of linear layers that share an input."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import paddle

from paddle_sft.models.decoder import CarriedTensors
from paddle_sft.models.layouts import Segments
from paddle_sft.models.modules.layer import DecoderLayer
from paddle_sft.models.modules.mlp import GatedMLP
from paddle_sft.models.modules.rotary import rotary_angles
from paddle_sft.models.packed_linear import layer_in
from paddle_sft.models.spec import ExpertsSpec, MLPSpec
from paddle_sft.models.wiring import Branch, Source, Tap, branches_of, mlp_taps, mlps_of
from paddle_sft.quantization.calibration import Calibration
from paddle_sft.quantization.replay import Replay, Tensors

# What refinement aims at, under a site's first reader. For a site that ends a branch, it is the residual stream that
# the branch leaves behind, or the branch's output if a norm follows. For others, the input of its norm, or its own.
Aims = dict[str, Tensors]


@dataclass(frozen=True)
class Site:
    """A tap with its inputs, `[tokens, width]` for each pass."""

    readers: list[str]
    source: Source | None
    inputs: Tensors
    ends_branch: bool = False
    # The residual stream, where the reader's output is added to it, times `residual_scale`.
    residual: Tensors | None = None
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
    # For each pass, what reaches later blocks beside the residual stream.
    carried: list[CarriedTensors]
    # An expert counts as idle if these first batches give it no token.
    fewest_steps: int
    idle_experts: list[str] = field(default_factory=list)

    def through(self, block: DecoderLayer, aims: Aims | None = None) -> Iterator[Site]:
        """The block's sites, in the order in which it reaches them. `hidden` ends as its output, and `aims` filled."""
        spec, arguments = block.spec, []
        for one, hidden, carried in zip(self.calibration.passes, self.hidden, self.carried, strict=True):
            layout = Segments(one.batch.lengths)
            angles = rotary_angles(spec.attention.rotary, layout)
            arguments.append((hidden, layout, angles, None, *(carried[taken] for taken in spec.takes)))
        with Replay(block, arguments) as replay:
            for branch in branches_of(spec):
                if branch.mixture:
                    yield from self._through_experts(replay, branch.mixture, *branch.taps)
                else:
                    yield from _through_branch(replay, branch, aims)
            outputs = replay.outputs()
        self.hidden = [output[0] for output in outputs]
        given = (dict(zip(spec.gives, output[1:], strict=False)) for output in outputs)
        self.carried = [old | new for old, new in zip(self.carried, given, strict=True)]

    def _through_experts(self, replay: Replay, spec: ExpertsSpec, tap: Tap) -> Iterator[Site]:
        """Each expert runs by itself, on its own tokens."""
        (normed,) = replay.inputs_of(spec.name)
        yield Site(tap.readers, tap.source, normed, is_only_scaled=True)
        mixture, router = layer_in(replay.block, spec.name), f"{spec.name}.{spec.router.name}"
        (routed,) = [normed] if router in tap.readers else replay.inputs_of(router)
        choices = [mixture.routing(x).chosen for x in routed]
        first_choices = self.calibration.within(self.fewest_steps, choices)
        counts = self.calibration.total((chosen.sum(0) for chosen in first_choices), [spec.count]).tolist()
        for index, (path, mlp) in enumerate(mlps_of(spec).items()):
            tokens, inputs = None, normed
            if index < spec.count and counts[index]:
                tokens = [chosen[:, index].nonzero().flatten() for chosen in choices]
                inputs = [x.index_select(t) if len(t) else x[:0] for x, t in zip(normed, tokens, strict=True)]
            elif index < spec.count:
                self.idle_experts.append(path)
            widening, down = mlp_taps(mlp, path)
            yield Site(widening.readers, None, inputs, tokens=tokens)
            inputs = [_gated(layer_in(replay.block, path), mlp, x) for x in inputs]
            yield Site(down.readers, down.source, inputs, tokens=tokens)


def _through_branch(replay: Replay, branch: Branch, aims: Aims | None) -> Iterator[Site]:
    block, (*taps, last), residual = replay.block, branch.taps, None
    for tap in taps:
        seen = replay.inputs_of(*([tap.source.name] if tap.source else []), tap.readers[0])
        if tap is taps[0] and not branch.is_normed:
            residual = seen[0]
        if aims is not None:
            aims[tap.readers[0]] = seen[0]
        yield Site(tap.readers, tap.source, seen[-1])
    del seen
    (name,), (inputs,) = last.readers, replay.inputs_of(*last.readers)
    yield Site([name], last.source, inputs, True, residual, block.spec.residual_scale)
    outputs = [layer_in(block, name)(x) for x in inputs]
    replay.settle(branch.name, outputs)
    if aims is not None:
        aims[name] = outputs if residual is None else list(map(block.add_branch, residual, outputs))


def _gated(expert: GatedMLP, spec: MLPSpec, inputs: paddle.Tensor) -> paddle.Tensor:
    return expert.gated(inputs) if len(inputs) else paddle.zeros([0, spec.intermediate_size], inputs.dtype)
