"""Attention within each segment of a flat run of tokens. Its memory is linear in a segment's length."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle.autograd import PyLayer, PyLayerContext
from paddle.distributed.fleet.utils import recompute

from paddle_sft.kernels.compiled import call
from paddle_sft.kernels.operator import Operator
from paddle_sft.kernels.sizes import QUERY_BLOCK, suits_flash_attention
from paddle_sft.kernels.softmax import soft_capped


class Bounds:
    """Where the segments lie. It keeps what all layers of a pass share."""

    def __init__(self, lengths: Sequence[int], is_causal: bool = True) -> None:
        self.lengths, self.is_causal = list(lengths), is_causal
        self.masks: dict[tuple[int, int | None], paddle.Tensor | None] = {}
        self._seeing_rows: dict[int | None, paddle.Tensor] = {}

    @cached_property
    def edges(self) -> paddle.Tensor:
        return paddle.to_tensor(np.cumsum([0, *self.lengths], dtype=np.int64))

    def seeing_rows(self, window: int | None) -> paddle.Tensor:
        """FlashMask's `[1, 1, tokens, n]`: for a key, the query after the last that sees it, and perhaps the first."""
        if window not in self._seeing_rows:
            ends = np.repeat(np.cumsum(self.lengths), self.lengths)
            starts = ends - np.repeat(self.lengths, self.lengths)
            ends = np.minimum(ends, np.arange(len(ends)) + window) if window else ends
            rows = np.stack([ends] if self.is_causal else [ends, starts], axis=-1)
            self._seeing_rows[window] = paddle.to_tensor(rows[None, None].astype(np.int32))
        return self._seeing_rows[window]


class Softmax(NamedTuple):
    """How scores become weights. See `AttentionSpec`."""

    window: int | None = None
    drop: float = 0.0
    cap: float | None = None
    # `[heads]`.
    sinks: paddle.Tensor | None = None

    @property
    def has_fast_form(self) -> bool:
        return self.cap is None and self.sinks is None


def weighted_values(
    query: paddle.Tensor, key: paddle.Tensor, value: paddle.Tensor, mask: paddle.Tensor | None, softmax: Softmax
) -> paddle.Tensor:
    """The last axes are `[kv_heads, tokens, head_dim]`. Each token has a row of `query` for each head of a group."""
    scores = soft_capped(paddle.matmul(query, key, transpose_y=True).astype("float32"), softmax.cap)
    if mask is not None:
        scores = scores + mask
    weights = F.softmax(scores).astype(value.dtype)
    output = paddle.matmul(F.dropout(weights, softmax.drop) if softmax.drop else weights, value)
    if softmax.sinks is None:
        return output
    # The share of the weight that the sink leaves to the keys.
    sinks = softmax.sinks.astype("float32").reshape([key.shape[-3], -1])
    share = F.sigmoid(scores.logsumexp(-1) - sinks.tile([1, query.shape[-2] // sinks.shape[1]]))
    return output * share.unsqueeze(-1).astype(output.dtype)


def attend_portably(
    query: paddle.Tensor, key: paddle.Tensor, value: paddle.Tensor, bounds: Bounds, softmax: Softmax
) -> paddle.Tensor:
    (tokens, heads, head_dim), kv_heads, lengths = query.shape, key.shape[1], bounds.lengths
    group, window = heads // kv_heads, softmax.window
    query, key, value, sinks = _behind_one_node(query, key, value, softmax.sinks)
    softmax = softmax._replace(sinks=sinks)
    # The query heads that share a key head become extra rows of one matmul, so keys are never repeated.
    query = query.reshape([tokens, kv_heads, -1]).transpose([1, 0, 2]).reshape([kv_heads, -1, head_dim])
    queries = query.split([length * group for length in lengths], axis=1)
    keys, values = (tensor.transpose([1, 0, 2]).split(lengths, axis=1) for tensor in (key, value))
    outputs = []
    for length, segment in zip(lengths, zip(queries, keys, values, strict=True), strict=True):
        if length > QUERY_BLOCK:
            outputs += _in_blocks(segment, bounds.is_causal, softmax)
            continue
        if (length, window) not in bounds.masks:
            bounds.masks[length, window] = _causal_mask(length, length, group, window) if bounds.is_causal else None
        outputs.append(weighted_values(*segment, mask=bounds.masks[length, window], softmax=softmax))
    return paddle.concat(outputs, axis=1).reshape([kv_heads, tokens, -1]).transpose([1, 0, 2]).reshape([tokens, -1])


def _behind_one_node(*tensors: paddle.Tensor | None) -> list[paddle.Tensor]:
    """The same values, which all get their gradients at one moment of the backward pass.

    Else rows' lengths would decide which comes first, and data ranks would exchange gradients in different orders.
    """
    trained = [tensor for tensor in tensors if tensor is not None and not tensor.stop_gradient]
    joined = iter(_Together.apply(*trained) if trained else ())
    return [tensor if tensor is None or tensor.stop_gradient else next(joined) for tensor in tensors]


class _Together(PyLayer):
    @staticmethod
    def forward(ctx: PyLayerContext, *tensors: paddle.Tensor) -> list[paddle.Tensor]:
        return [tensor.clone() for tensor in tensors]

    @staticmethod
    def backward(ctx: PyLayerContext, *grads: paddle.Tensor) -> tuple[paddle.Tensor, ...]:
        return grads


def _portable(
    query: paddle.Tensor, key: paddle.Tensor, value: paddle.Tensor, bounds: Bounds, window: int | None, drop: float
) -> paddle.Tensor:
    return attend_portably(query, key, value, bounds, Softmax(window, drop))


def _in_blocks(segment: Sequence[paddle.Tensor], is_causal: bool, softmax: Softmax) -> list[paddle.Tensor]:
    (query, key, value), window = segment, softmax.window
    length, group = key.shape[1], query.shape[1] // key.shape[1]

    def attend_block(
        query: paddle.Tensor, key: paddle.Tensor, value: paddle.Tensor, sinks: paddle.Tensor | None
    ) -> paddle.Tensor:
        mask = _causal_mask(query.shape[1] // group, key.shape[1], group, window) if is_causal else None
        return weighted_values(query, key, value, mask, softmax._replace(sinks=sinks))

    outputs = []
    for start in range(0, length, QUERY_BLOCK):
        stop = min(start + QUERY_BLOCK, length)
        seen = slice(max(0, start - window + 1) if window else 0, stop if is_causal else length)
        block = query[:, start * group : stop * group], key[:, seen], value[:, seen], softmax.sinks
        outputs.append(attend_block(*block) if query.stop_gradient else recompute(attend_block, *block))
    return outputs


def _causal_mask(queries: int, keys: int, group: int, window: int | None) -> paddle.Tensor:
    """To be added to the scores of the last `queries` of `keys` tokens."""
    blocked = paddle.full([queries, keys], -np.inf, "float32")
    mask = paddle.triu(blocked, keys - queries + 1)
    if window is not None and window < keys:
        mask += paddle.tril(blocked, keys - queries - window)
    return mask.tile([1, group]).reshape([queries * group, keys])


class _Compiled(PyLayer):
    @staticmethod
    def forward(
        ctx: PyLayerContext, query: paddle.Tensor, key: paddle.Tensor, value: paddle.Tensor, bounds: Bounds, window: int
    ) -> paddle.Tensor:
        tokens, heads, head_dim = query.shape
        ctx.layout = bounds.edges, len(bounds.lengths), heads, key.shape[1], head_dim, window, int(bounds.is_causal)
        ctx.trains = [not tensor.stop_gradient for tensor in (query, key, value)]
        ctx.save_for_backward(query, key, value)
        output = paddle.empty([tokens, heads * head_dim], "float32")
        if call("attention", query.contiguous(), key.contiguous(), value.contiguous(), output, *ctx.layout):
            raise MemoryError
        return output

    @staticmethod
    def backward(ctx: PyLayerContext, grad: paddle.Tensor) -> tuple[paddle.Tensor | None, ...]:
        query, key, value = (tensor.contiguous() for tensor in ctx.saved_tensor())
        grads = [paddle.empty_like(query), paddle.empty_like(key), paddle.empty_like(value)]
        by_head = paddle.zeros([2, *query.shape], "float32")
        if call("attention_backward", query, key, value, grad.contiguous(), *grads, by_head, *ctx.layout):
            raise MemoryError
        return tuple(grad if is_trained else None for grad, is_trained in zip(grads, ctx.trains, strict=True))


def _compiled(
    query: paddle.Tensor, key: paddle.Tensor, value: paddle.Tensor, bounds: Bounds, window: int | None, drop: float
) -> paddle.Tensor:
    if drop:
        return _portable(query, key, value, bounds, window, drop)
    return _Compiled.apply(query, key, value, bounds, window or 0)


def _flash(
    query: paddle.Tensor, key: paddle.Tensor, value: paddle.Tensor, bounds: Bounds, window: int | None, drop: float
) -> paddle.Tensor:
    """One call, whatever the rows are. A choice by this rank's rows would reorder its exchanges of gradients."""
    head_dim = query.shape[2]
    if drop or not suits_flash_attention(head_dim):
        return _portable(query, key, value, bounds, window, drop)
    # The operator divides the scores by this itself. Under autocast, a bias can have left the values in float32.
    tensors = (tensor.astype(query.dtype).unsqueeze(0) for tensor in (query * head_dim**0.5, key, value))
    output = F.flashmask_attention(*tensors, bounds.seeing_rows(window), causal=bounds.is_causal)
    return output.reshape([len(query), -1])


# Takes `[tokens, heads, head_dim]`, the queries already scaled, and gives `[tokens, heads * head_dim]`.
# Only causal attention has a window.
attend = Operator(
    "attention",
    _portable,
    lambda tensor: (tensor(80, 4, 8), tensor(80, 2, 8), tensor(80, 2, 8), Bounds([9, 1, 70]), None, 0.0),
    lambda tensor: (tensor(20, 2, 8), tensor(20, 2, 8), tensor(20, 2, 8), Bounds([3, 17]), 5, 0.0),
    lambda tensor: (tensor(20, 2, 8), tensor(20, 1, 8), tensor(20, 1, 8), Bounds([13, 7], False), None, 0.0),
    cpu=_compiled,
    accelerator=_flash,
)
