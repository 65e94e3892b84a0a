"""Between tokens and a span's input: the embedding and the head as whole matrices, and the timestep vector."""

from typing import NamedTuple

import paddle
from paddle import nn

from paddle_sft.kernels.matmul import multiply
from paddle_sft.kernels.softmax import soft_capped
from paddle_sft.models.decoder import Span
from paddle_sft.models.modules.head import OwnRows
from paddle_sft.models.parallelize import ParallelDecoder
from paddle_sft.objectives.diffusion.settings import TIMESTEP
from paddle_sft.parallel.sharding import unsliced_values


class Table(NamedTuple):
    values: paddle.Tensor
    own: OwnRows | None = None

    def product(self, left: paddle.Tensor, transposed: bool = False) -> paddle.Tensor:
        if self.values.place.is_cpu_place() and self.values.dtype != paddle.float32:
            return multiply(left, self.values, transpose_right=transposed)
        return paddle.matmul(left.astype(self.values.dtype), self.values, transpose_y=transposed)


class Tables(NamedTuple):
    embedding: Table
    head: Table
    logit_cap: float | None = None

    def embedded(self, weights: paddle.Tensor) -> paddle.Tensor:
        if not (own := self.embedding.own):
            return self.embedding.product(weights)
        of_own = own.take_from(weights := weights.clone())
        return self.embedding.product(weights) + paddle.matmul(of_own, own.rows)

    def logits(self, hidden: paddle.Tensor) -> paddle.Tensor:
        logits = self.head.product(hidden, transposed=True)
        logits = own.put_into(logits, own.logits(hidden)) if (own := self.head.own) else logits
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
        return Table(values, rows.own_rows(values, is_whole=True) if rows and on_cpu else None)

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
