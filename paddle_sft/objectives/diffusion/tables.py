"""Between tokens and a span's input: the embedding and the head as whole matrices, and the timestep vector."""

from typing import NamedTuple

import paddle
from paddle import nn

from paddle_sft.kernels.matmul import multiply
from paddle_sft.kernels.softmax import soft_capped
from paddle_sft.models.decoder import Span
from paddle_sft.models.parallelize import ParallelDecoder
from paddle_sft.objectives.diffusion.settings import TIMESTEP
from paddle_sft.parallel.sharding import unsliced_values


class Table(NamedTuple):
    values: paddle.Tensor
    # An adapter's tokens, and what it adds to their rows.
    changes: tuple[paddle.Tensor, paddle.Tensor] | None = None

    def product(self, left: paddle.Tensor, transposed: bool = False) -> paddle.Tensor:
        if self.values.place.is_cpu_place() and self.values.dtype != paddle.float32:
            return multiply(left, self.values, transpose_right=transposed)
        return paddle.matmul(left.astype(self.values.dtype), self.values, transpose_y=transposed)


class Tables(NamedTuple):
    embedding: Table
    head: Table
    logit_cap: float | None = None

    def embedded(self, weights: paddle.Tensor) -> paddle.Tensor:
        embedded = self.embedding.product(weights)
        if self.embedding.changes:
            tokens, changes = self.embedding.changes
            embedded = embedded + paddle.matmul(weights.index_select(tokens, 1), changes)
        return embedded

    def logits(self, hidden: paddle.Tensor) -> paddle.Tensor:
        logits = self.head.product(hidden, transposed=True)
        if self.head.changes:
            tokens, changes = self.head.changes
            logits = logits.index_add(tokens, 1, paddle.matmul(hidden, changes, transpose_y=True))
        return soft_capped(logits.astype("float32"), self.logit_cap)


@paddle.no_grad()
def whole_tables(model: ParallelDecoder) -> Tables:
    """All ranks must call this together."""

    def whole(layer: nn.Layer) -> Table:
        share = unsliced_values(layer.weight, model.topology).detach()
        rows, on_cpu = getattr(layer, "token_adapter", None), share.place.is_cpu_place()
        share = rows(share) if rows and not on_cpu else share
        shares = model.topology.tensor.gather_tensors(share)
        values = share if len(shares) == 1 else paddle.concat(shares)[: model.architecture.vocab_size]
        return Table(values, rows.changes(values, is_whole=True) if rows and on_cpu else None)

    embedding = whole(model.model.embed_tokens)
    head = embedding if model.architecture.tied_embeddings else whole(model.lm_head)
    return Tables(embedding, head, model.architecture.logit_cap)


def timed_span(
    model: ParallelDecoder, positions: paddle.Tensor, embeddings: paddle.Tensor, times: paddle.Tensor
) -> Span:
    """`times` is each position's timestep, as a share of all."""
    if TIMESTEP not in model.architecture.extra_weights:
        return Span(positions, embeddings)
    return Span(positions, embeddings + times.unsqueeze(1).astype(embeddings.dtype) * model.model.timestep_embed.weight)
