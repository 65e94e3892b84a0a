"""Dividing a whole decoder among ranks, by the plan that its spec gives, and running the parts as one model."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import paddle
from paddle import nn

from paddle_sft.models.decoder import CarriedTensors, Decoder, Scores, Span
from paddle_sft.models.layouts import Layout, Segments
from paddle_sft.models.modules.basic import ZEROS, Linear, RMSNorm, add_tensor
from paddle_sft.models.modules.experts import MixtureOfExperts
from paddle_sft.models.modules.head import NO_TOKEN, Columns, Head, SoftTargets, Targets, pick
from paddle_sft.models.packed_linear import layer_in
from paddle_sft.models.shapes import EMBEDDING, LAYER_EMBEDDING, input_modules, input_tables, output_modules
from paddle_sft.models.spec import Carried, LinearSpec, ModelSpec, NormSpec, TensorSpec, Weighted
from paddle_sft.models.splitting import layers_of_stage, tensor_parallel_plan
from paddle_sft.parallel.device import is_alone_on_cpu
from paddle_sft.parallel.group import Group
from paddle_sft.parallel.pipeline import Activations, send_on
from paddle_sft.parallel.tensor import (
    Vocabulary,
    copy_to_region,
    enter_region,
    mark_as_split,
    sum_gradient_of,
    sum_within_region,
)
from paddle_sft.parallel.topology import Topology


def parallelize(model: Decoder, topology: Topology) -> None:
    """Leaves only this rank's part in `model`. Under `paddle.LazyGuard`, the other parts never take any memory."""
    spec, body, group, stage = model.architecture, model.model, topology.tensor, topology.pipeline
    tables = input_tables(spec)
    if group.size > 1:
        for name, part in tensor_parallel_plan(spec).items():
            _replace_by_share(model, name, part, group)
        for layer in body.layers.values():
            layer.group = group
        vocabulary = Vocabulary(spec.vocab_size, group)
        body.embed_tokens = vocabulary.embedding(spec.embedding_width, ZEROS)
        if spec.layer_inputs:
            body.embed_tokens_per_layer = vocabulary.embedding(tables[LAYER_EMBEDDING][1], ZEROS)
        head = body.embed_tokens if spec.tied_embeddings else vocabulary.embedding(spec.embedding_width, ZEROS)
        model.lm_head = VocabParallelHead(head.weight, vocabulary, spec.logit_cap)
    elif spec.tied_embeddings and is_alone_on_cpu(topology.world):
        # Its rows' gradients are then added into the head's, with no second table. Ranks need dense ones.
        body.embed_tokens._sparse = True
    for layer in body.layers.values():
        for mixture in (part for part in layer.children() if isinstance(part, MixtureOfExperts)):
            mixture.sharding_stage = topology.degrees.sharding_stage
    for index in set(range(spec.num_layers)) - set(layers_of_stage(spec, stage.rank, stage.size)):
        del body.layers[str(index)]
    elsewhere = [] if stage.is_first else [*tables, *input_modules(spec)]
    if not stage.is_last:
        elsewhere += output_modules(spec)
        del model.lm_head
    for name in elsewhere:
        if not (name == EMBEDDING and stage.is_last and spec.tied_embeddings):
            delattr(body, name.split(".")[1])


def _replace_by_share(model: Decoder, name: str, part: Weighted, group: Group) -> None:
    if not isinstance(part, TensorSpec):
        share = linear_share(part, group) if isinstance(part, LinearSpec) else _norm_share(part, group)
        setattr(layer_in(model, name.rpartition(".")[0]), part.name, share)
    elif part.is_split:
        tensor = add_tensor(model, name, replace(part, shape=(part.shape[0] // group.size, *part.shape[1:])))
        mark_as_split(tensor, int(len(part.shape) == 2), part.sections)
    else:
        # The layer that held it may just have been replaced.
        tensor = add_tensor(model, name, part)
        if not part.is_constant:
            sum_gradient_of(tensor, group)


def _norm_share(spec: NormSpec, group: Group) -> nn.Layer:
    return _NormOverRanks(spec, group) if spec.spans_heads else _NormInBranch(spec, group)


def linear_share(spec: LinearSpec, group: Group) -> nn.Layer:
    """This tensor-parallel rank's share of a linear layer inside a branch."""
    return Linear(spec) if group.size == 1 else _LinearInBranch(spec, group)


class ParallelDecoder(Decoder):
    """This rank's part of a decoder. All ranks that share one call it together, and all get the whole result."""

    def __init__(self, architecture: ModelSpec, topology: Topology) -> None:
        super().__init__(architecture)
        self.topology, self._is_sliced = topology, topology.degrees.sharding_stage == 3
        parallelize(self, topology)
        own = layers_of_stage(architecture, topology.pipeline.rank, topology.pipeline.size)
        # Between pipeline stages, these travel as more columns of the residual stream.
        self._received, self._sent = architecture.carried_into(own.start), architecture.carried_into(own.stop)

    def forward(
        self,
        input_ids: paddle.Tensor,
        layout: Layout,
        outputs_at: paddle.Tensor | None = None,
        targets: Targets | None = None,
        span: Span | None = None,
        stops_at_head: bool = False,
    ) -> paddle.Tensor | Scores:
        if self.topology.pipeline.size > 1:
            return self._relay(input_ids, layout, outputs_at, targets, stops_at_head)
        if not self._is_sliced:
            return super().forward(input_ids, layout, outputs_at, targets, span, stops_at_head)
        if not paddle.is_grad_enabled():
            # Tells the shards that wait in `evaluating` to join one more pass.
            self.topology.shards.gather(True)
        with self.sliced.training_pass() if paddle.is_grad_enabled() else nullcontext():
            output = super().forward(input_ids, layout, outputs_at, targets, span, stops_at_head)
            if stops_at_head:
                # Every shard must run every layer.
                self.lm_head(output[:1])
        return output

    def run_stage(
        self,
        received: Activations | None,
        input_ids: paddle.Tensor,
        layout: Layout,
        outputs_at: paddle.Tensor | None = None,
        targets: Targets | None = None,
        span: Span | None = None,
        stops_at_head: bool = False,
    ) -> Any:
        """This pipeline stage's layers, on what the stage before sent. Only the last gives what `forward` does."""
        received, routing = received if isinstance(received, tuple) else (received, None)
        if received is None:
            hidden = self.embed(input_ids, layout, span)
            carried = self.layer_inputs(input_ids, hidden)
        else:
            hidden, carried = self._taken_apart(received)
        hidden, routing = self.run_layers(hidden, layout, carried, routing)
        if self.topology.pipeline.is_last:
            return self.run_head(hidden, routing, outputs_at, targets, stops_at_head)
        if self._sent:
            hidden = paddle.concat([hidden, *(carried[one].astype(hidden.dtype) for one in self._sent)], axis=1)
        sent = hidden if routing is None else (hidden, routing)
        return send_on(sent) if paddle.is_grad_enabled() else sent

    def _taken_apart(self, received: paddle.Tensor) -> tuple[paddle.Tensor, CarriedTensors]:
        hidden, *others = received.split(self._widths(self._received), axis=1) if self._received else [received]
        return hidden, dict(zip(self._received, others, strict=True))

    def _widths(self, carried: list[Carried]) -> list[int]:
        ranks = self.topology.tensor.size
        return [self.architecture.hidden_size, *(one.width // ranks if one.is_split else one.width for one in carried)]

    @paddle.no_grad()
    def _relay(
        self,
        input_ids: paddle.Tensor,
        layout: Layout,
        outputs_at: paddle.Tensor | None,
        targets: Targets | None,
        stops_at_head: bool,
    ) -> paddle.Tensor | Scores | None:
        """A pass through all pipeline stages in turn, with no gradients. Only the last stage gets the head's input."""
        stage, received = self.topology.pipeline, None
        if not stage.is_first:
            shape = [len(input_ids), sum(self._widths(self._received))]
            received = stage.receive(shape, self.activation_dtype, stage.rank - 1)
        output = self.run_stage(received, input_ids, layout, outputs_at, targets, None, stops_at_head)
        if not stage.is_last:
            stage.send(output[0] if isinstance(output, tuple) else output, stage.rank + 1)
        if stops_at_head:
            return output if stage.is_last else None

        def of_last(value: paddle.Tensor | None, dtype: str, *width: int) -> paddle.Tensor:
            shape = [len(input_ids if outputs_at is None else outputs_at), *width]
            return stage.broadcast_(value if stage.is_last else paddle.empty(shape, dtype), stage.size - 1)

        if targets is None:
            return of_last(output, "float32", self.architecture.vocab_size)
        own = output if stage.is_last else Scores(None, None, None)
        divergences = of_last(own.divergences, "float32") if isinstance(targets, SoftTargets) else None
        return Scores(of_last(own.losses, "float32"), of_last(own.predictions, "int64"), None, divergences)

    def neftune_noise(self, positions: np.ndarray) -> paddle.Tensor:
        return self.topology.tensor.broadcast_(super().neftune_noise(positions), 0)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        with super().evaluating():
            yield
            # Under stage 3 a pass needs every shard's slices, so those that are done keep the others company.
            while self._is_sliced and any(self.topology.shards.gather(False)):
                super().forward(paddle.zeros([1], "int64"), Segments([1]))


class _LinearInBranch(Linear):
    """It exchanges no activations: a column-parallel one gives some outputs, and a row-parallel one a term of all."""

    def __init__(self, spec: LinearSpec, group: Group) -> None:
        inputs = spec.inputs // (group.size if spec.split == "row" else 1)
        outputs = spec.outputs // (group.size if spec.split == "column" else 1)
        super().__init__(replace(spec, inputs=inputs, outputs=outputs))
        self.split, self.group = spec.split, group
        if spec.split:
            mark_as_split(self.weight, int(spec.split == "column"), spec.sections)
        if spec.bias and spec.split == "column":
            mark_as_split(self.bias, 0, spec.sections)

    def forward(self, hidden: paddle.Tensor) -> paddle.Tensor:
        weight, bias = self.weight if self.split else copy_to_region(self.weight, self.group), self.bias
        if bias is not None and self.split != "column":
            bias = copy_to_region(bias, self.group)
            # Only one of the terms has it.
            bias = bias * float(self.group.is_first) if self.split else bias
        return self.product(hidden, weight, bias)


class _NormInBranch(RMSNorm):
    def __init__(self, spec: NormSpec, group: Group) -> None:
        super().__init__(spec)
        self.group = group

    def gain(self) -> paddle.Tensor:
        return copy_to_region(super().gain(), self.group)


class _NormOverRanks(RMSNorm):
    """It has the gains of this rank's heads. Ranks exchange one sum of squares for each token."""

    def __init__(self, spec: NormSpec, group: Group) -> None:
        super().__init__(replace(spec, size=spec.size // group.size))
        self.group, self.whole_size = group, spec.size
        mark_as_split(self.weight, 0)

    def forward(self, hidden: paddle.Tensor) -> paddle.Tensor:
        with paddle.amp.auto_cast(enable=False):
            wide = hidden.astype("float32")
            squares = sum_within_region((wide * wide).sum(-1, keepdim=True), self.group)
            normed = wide * paddle.rsqrt(squares / self.whole_size + self.epsilon)
            return (normed * self.gain().astype("float32")).astype(hidden.dtype)


class VocabParallelHead(Head):
    """It holds the rows of this rank's share of the vocabulary."""

    def __init__(self, weight: paddle.Tensor, vocabulary: Vocabulary, cap: float | None) -> None:
        super().__init__(weight, cap)
        # `tensor_parallel_output`: for a loss, ranks exchange a few numbers a position in place of the logits.
        self.vocabulary, self.keeps_logits_split = vocabulary, True

    def forward(
        self, hidden: paddle.Tensor, targets: Targets | None = None
    ) -> paddle.Tensor | tuple[paddle.Tensor, ...]:
        output = super().forward(enter_region(hidden, self.vocabulary.group), targets)
        return self.vocabulary.gather(output)[:, : self.vocabulary.size].contiguous() if targets is None else output

    def columns(self) -> Columns:
        return _ParallelColumns(self.vocabulary, self.keeps_logits_split)


class _ParallelColumns(Columns):
    """This rank's share of the vocabulary if `split`, and else all shares."""

    def __init__(self, vocabulary: Vocabulary, split: bool) -> None:
        super().__init__(*(vocabulary.width, vocabulary.start) if split else [vocabulary.width * vocabulary.group.size])
        self.vocabulary, self.split, self.group = vocabulary, split, vocabulary.group if split else Group()

    def scored(self, logits: paddle.Tensor) -> paddle.Tensor:
        logits, real = logits.astype("float32"), max(0, self.vocabulary.size - self.vocabulary.start)
        if real < self.vocabulary.width:
            # Padding must never win and never count.
            logits[:, real:] = -math.inf
        return logits if self.split else self.vocabulary.gather(logits)

    def of_weight(self, values: paddle.Tensor) -> paddle.Tensor:
        start = self.vocabulary.start
        return values if self.split else values[:, start : start + self.vocabulary.width]

    def best(self, logits: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
        """Ranks exchange only their own best. A tie goes to the lowest token."""
        peaks, tokens = (paddle.stack(self.group.gather_tensors(own), axis=1) for own in super().best(logits))
        winner = peaks.argmax(-1)
        return pick(peaks, winner), pick(tokens, winner)

    def total(self, sums: paddle.Tensor) -> paddle.Tensor:
        return self.group.sum_(sums)

    def divergence(self, own: paddle.Tensor, other: paddle.Tensor) -> paddle.Tensor:
        """The KL within each share, plus that between the shares' total probabilities, which is all that is sent."""
        masses = paddle.stack([logits.clip_(min=NO_TOKEN).logsumexp(-1) for logits in (own, other)])
        own_share, other_share = (masses - paddle.stack(self.group.gather_tensors(masses)).logsumexp(0)).unbind()
        within = super().divergence(own, other)
        own_mass, other_mass = own_share.exp().unsqueeze(1), other_share.exp().unsqueeze(1)
        own.multiply_(own_mass).add_(other.multiply_(own_mass - other_mass))
        return self.total(other_share.exp() * (within + other_share - own_share))
