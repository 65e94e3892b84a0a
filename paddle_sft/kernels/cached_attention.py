"""Attention of one new token a row, over the keys and values of those before it."""

import numpy as np
import paddle

from paddle_sft.kernels.attention import Softmax, weighted_values
from paddle_sft.kernels.compiled import call
from paddle_sft.kernels.operator import Operator


class DecodeMask:
    """Each row sees the last `seen` of the `filled` columns. It keeps what the layers of a step share."""

    def __init__(self, filled: int, seen: np.ndarray) -> None:
        self.filled, self.seen = filled, paddle.to_tensor(seen, "int64")
        self._mask: paddle.Tensor | None = None

    def additive(self, columns: int) -> paddle.Tensor:
        if self._mask is None:
            back = self.filled - paddle.arange(columns)
            is_seen = (back > 0) & (back <= self.seen.reshape([-1, 1, 1, 1]))
            self._mask = paddle.zeros(is_seen.shape, "float32").masked_fill(~is_seen, -np.inf)
        return self._mask


def attend_cached_portably(
    query: paddle.Tensor,
    key: paddle.Tensor,
    value: paddle.Tensor,
    keys: paddle.Tensor,
    values: paddle.Tensor,
    mask: DecodeMask,
    softmax: Softmax | None = None,
) -> paddle.Tensor:
    rows, kv_heads, columns, head_dim = keys.shape
    keys[:, :, mask.filled - 1], values[:, :, mask.filled - 1] = key, value
    grouped = query.reshape([rows, kv_heads, -1, head_dim])
    return weighted_values(grouped, keys, values, mask.additive(columns), softmax or Softmax()).reshape([rows, -1])


def _compiled(
    query: paddle.Tensor,
    key: paddle.Tensor,
    value: paddle.Tensor,
    keys: paddle.Tensor,
    values: paddle.Tensor,
    mask: DecodeMask,
) -> paddle.Tensor:
    (rows, kv_heads, columns, head_dim), heads = keys.shape, query.shape[1]
    output, scores = (paddle.empty([rows, heads * width], query.dtype) for width in (head_dim, columns))
    given, sizes = (
        (query.contiguous(), key.contiguous(), value.contiguous()),
        (rows, heads, kv_heads, columns, head_dim),
    )
    call("cached_attention", *given, output, keys, values, scores, mask.seen, *sizes, mask.filled)
    return output


# The new tokens are `[rows, heads, head_dim]`, and are written into the last filled column of the caches.
# Those are contiguous, and `[rows, kv_heads, columns, head_dim]`.
attend_cached = Operator(
    "cached attention",
    attend_cached_portably,
    lambda tensor: (
        *(tensor(*shape, trained=False) for shape in [(3, 4, 8), (3, 2, 8), (3, 2, 8), (3, 2, 20, 8), (3, 2, 20, 8)]),
        DecodeMask(17, np.array([17, 1, 9])),
    ),
    cpu=_compiled,
)
