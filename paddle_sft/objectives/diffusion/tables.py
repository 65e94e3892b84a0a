"""Between tokens and a span's input: the embedding and the head as whole matrices, and the timestep vector."""

from typing import NamedTuple

import paddle
from paddle import nn

from paddle_sft.kernels.softmax import soft_capped
from paddle_sft.models.decoder import Span
from paddle_sft.models.parallelize import ParallelDecoder
from paddle_sft.objectives.diffusion.settings import TIMESTEP
from paddle_sft.parallel.sharding import unsliced_values


class Tables(NamedTuple):
    embedding: paddle.Tensor
    head: paddle.Tensor
    logit_cap: float | None = None

    def embedded(self, weights: paddle.Tensor) -> paddle.Tensor:
        return paddle.matmul(weights.astype(self.embedding.dtype), self.embedding)

    def logits(self, hidden: paddle.Tensor) -> paddle.Tensor:
        logits = paddle.matmul(hidden.astype(self.head.dtype), self.head, transpose_y=True)
        return soft_capped(logits.astype("float32"), self.logit_cap)


@paddle.no_grad()
def whole_tables(model: ParallelDecoder) -> Tables:
    """All ranks must call this together."""

    def whole(layer: nn.Layer) -> paddle.Tensor:
        share = unsliced_values(layer.weight, model.topology).detach()
        share = layer.token_adapter(share) if hasattr(layer, "token_adapter") else share
        shares = model.topology.tensor.gather_tensors(share)
        return share if len(shares) == 1 else paddle.concat(shares)[: model.architecture.vocab_size]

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
