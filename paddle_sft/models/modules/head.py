"""The output head. For a loss, logits exist only a chunk of positions at a time."""

from collections.abc import Callable
from functools import partial

import paddle
from paddle import nn
from paddle.autograd import PyLayer, PyLayerContext

from paddle_sft.kernels.matmul import multiply
from paddle_sft.kernels.softmax import exponentiate_rows, row_argmax, soft_capped
from paddle_sft.models.shapes import LOGITS_PER_ACCELERATOR_CHUNK, LOGITS_PER_CHUNK


class Head(nn.Layer):
    def __init__(self, weight: paddle.Tensor, cap: float | None = None) -> None:
        """`weight` is `[vocab_size, hidden_size]`, and may be the embedding's."""
        super().__init__()
        self.weight, self.cap, self.in_bfloat16, self._rows = weight, cap, False, weight.shape[0]

    def forward(
        self, hidden: paddle.Tensor, targets: paddle.Tensor | None = None
    ) -> paddle.Tensor | tuple[paddle.Tensor, paddle.Tensor]:
        """Logits `[n, vocab_size]`; or, given `targets` `[n]`, each position's cross-entropy and likeliest token."""
        weight, matmul = self.weight, partial(multiply, in_bfloat16=self.in_bfloat16)
        on_cpu, trains = hidden.place.is_cpu_place(), paddle.is_grad_enabled() and not weight.stop_gradient
        weight = weight.astype("float32") if on_cpu and trains else weight
        # An adapter may bring its own rows for some tokens. Shifting their logits spares a copy of the table.
        places = shifts = None
        if hasattr(self, "token_adapter") and on_cpu and not trains:
            places, changes = self.token_adapter.changes(weight)
            shifts = paddle.matmul(hidden, changes, transpose_y=True)
        elif hasattr(self, "token_adapter"):
            weight = self.token_adapter(weight)
        if targets is not None:
            return _CrossEntropy.apply(hidden, weight, targets, self.columns(), matmul, self.cap, places, shifts)
        if not paddle.is_grad_enabled():
            logits = matmul(hidden, weight, False, True)
        elif on_cpu and weight.dtype != hidden.dtype:
            logits = _FrozenLogits.apply(hidden, weight, matmul)
        else:
            logits = paddle.matmul(hidden, weight, False, True)
        logits = logits if shifts is None else logits.index_add(places, 1, shifts)
        return soft_capped(logits.astype("float32"), self.cap)

    def columns(self) -> "Columns":
        return Columns(self._rows)


class Columns:
    """The `count` columns of the logits that a loss scores. A head with only part of the vocabulary overrides this."""

    def __init__(self, count: int, start: int = 0) -> None:
        self.count, self.start = count, start

    def scored(self, logits: paddle.Tensor) -> paddle.Tensor:
        """From the columns that the head's weight gives to these, in float32. `of_weight` goes back."""
        return logits.astype("float32")

    def of_weight(self, values: paddle.Tensor) -> paddle.Tensor:
        return values

    def best(self, logits: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
        """Each position's highest logit, and its token."""
        column = row_argmax(logits)
        return pick(logits, column), column + self.start

    def total(self, sums: paddle.Tensor) -> paddle.Tensor:
        """From sums over these columns to sums over the vocabulary."""
        return sums

    def locate(self, tokens: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
        """Each token's column, and whether it really is among these columns."""
        column = tokens - self.start
        return column.clip(0, self.count - 1), (column >= 0) & (column < self.count)


class _FrozenLogits(PyLayer):
    """Of a 16-bit table on a CPU."""

    @staticmethod
    def forward(
        ctx: PyLayerContext, hidden: paddle.Tensor, weight: paddle.Tensor, matmul: Callable[..., paddle.Tensor]
    ) -> paddle.Tensor:
        ctx.weight, ctx.matmul = weight, matmul
        return matmul(hidden, weight, False, True)

    @staticmethod
    def backward(ctx: PyLayerContext, grad: paddle.Tensor) -> tuple[paddle.Tensor, None]:
        return ctx.matmul(grad, ctx.weight), None


class _CrossEntropy(PyLayer):
    """Written out because Paddle's own keeps all logits and, on a CPU, caps a token's loss at 64."""

    @staticmethod
    def forward(
        ctx: PyLayerContext,
        hidden: paddle.Tensor,
        weight: paddle.Tensor,
        targets: paddle.Tensor,
        columns: Columns,
        matmul: Callable[..., paddle.Tensor],
        cap: float | None,
        places: paddle.Tensor | None,
        shifts: paddle.Tensor | None,
    ) -> tuple[paddle.Tensor, paddle.Tensor]:
        """`shifts` `[n, k]` are added to the logits in the columns `places` `[k]`."""
        ctx.places, ctx.shifts = places, None if shifts is None else shifts.detach()
        ctx.trains_hidden, ctx.trains_shifts = not hidden.stop_gradient, not (shifts is None or shifts.stop_gradient)
        rows_per_chunk = max(1, _logits_per_chunk(hidden) // columns.count)
        # Autocast would cast the weight for every chunk, and is off in the backward pass.
        ctx.matmul_dtype = _product_dtype(hidden, weight)
        is_ready = hidden.place.is_cpu_place() or weight.dtype == ctx.matmul_dtype
        ctx.cast_weight = None if is_ready else weight.astype(ctx.matmul_dtype)
        matrix = weight if ctx.cast_weight is None else ctx.cast_weight
        ctx.chunks = [slice(start, start + rows_per_chunk) for start in range(0, len(targets), rows_per_chunk)]
        ctx.peaks, ctx.totals, losses, predictions = [], [], [], []
        for chunk in ctx.chunks:
            # Or two chunks would exist at once.
            logits = slopes = None
            logits, slopes = _capped(_shifted(ctx, matmul(hidden[chunk], matrix, transpose_right=True), chunk), cap)
            logits = columns.scored(logits)
            peak, best = columns.best(logits)
            column, is_here = columns.locate(targets[chunk])
            gap = paddle.where(is_here, peak - pick(logits, column), paddle.zeros_like(peak))
            gap, total = columns.total(paddle.stack([gap, exponentiate_rows(logits, peak)])).unbind()
            ctx.peaks.append(peak)
            ctx.totals.append(total)
            losses.append(gap + total.log())
            predictions.append(best)
        ctx.last_chunk, ctx.cap = (logits, slopes), cap
        ctx.columns, ctx.matmul, ctx.trains_weight = columns, matmul, not weight.stop_gradient
        ctx.save_for_backward(hidden, weight, targets)
        best = paddle.concat(predictions)
        ctx.mark_non_differentiable(best)
        return paddle.concat(losses), best

    @staticmethod
    def backward(ctx: PyLayerContext, loss_grad: paddle.Tensor, _: paddle.Tensor) -> tuple[paddle.Tensor | None, ...]:
        (hidden, weight, targets), columns, matmul = ctx.saved_tensor(), ctx.columns, ctx.matmul
        inputs = hidden.astype(ctx.matmul_dtype)
        matrix, ctx.cast_weight = weight if ctx.cast_weight is None else ctx.cast_weight, None
        # The last chunk's exponentials are still there. In most passes it is the only chunk.
        (exponentials, slopes), ctx.last_chunk = ctx.last_chunk, (None, None)
        hidden_grads, shift_grads, weight_grad = [], [], None
        for chunk, peak, total in reversed(list(zip(ctx.chunks, ctx.peaks, ctx.totals, strict=True))):
            if exponentials is None:
                # Or two chunks would exist at once.
                logits_grad = slopes = None
                exponentials = _shifted(ctx, matmul(inputs[chunk], matrix, transpose_right=True), chunk)
                exponentials, slopes = _capped(exponentials, ctx.cap)
                exponentials = columns.scored(exponentials)
                exponentiate_rows(exponentials, peak)
            # (softmax - one-hot) * total, in place.
            column, is_here = columns.locate(targets[chunk])
            one_hot = total * is_here.astype("float32")
            exponentials.index_put_((paddle.arange(len(total)), column), -one_hot, accumulate=True)
            # The factor of each position goes onto the narrow side of each matmul, unless that would round it.
            factors = (loss_grad[chunk] / total).unsqueeze(1)
            if ctx.matmul_dtype != paddle.float32:
                exponentials, factors = exponentials.multiply_(factors), 1.0
            logits_grad, exponentials = columns.of_weight(exponentials), None
            logits_grad = (logits_grad if slopes is None else slopes.multiply_(logits_grad)).astype(ctx.matmul_dtype)
            hidden_grads.append(matmul(logits_grad, matrix) * factors)
            if ctx.trains_shifts:
                shift_grads.append(logits_grad.index_select(ctx.places, 1) * factors)
            if ctx.trains_weight:
                part = matmul(logits_grad, inputs[chunk] * factors, transpose_left=True).astype("float32")
                weight_grad = part if weight_grad is None else weight_grad.add_(part)
        hidden_grad = paddle.concat(hidden_grads[::-1]).astype(hidden.dtype) if ctx.trains_hidden else None
        grads = hidden_grad, None if weight_grad is None else weight_grad.astype(weight.dtype), None
        if ctx.shifts is None:
            return grads
        return *grads, None, paddle.concat(shift_grads[::-1]) if shift_grads else None


def _shifted(ctx: PyLayerContext, logits: paddle.Tensor, chunk: slice) -> paddle.Tensor:
    return logits if ctx.shifts is None else logits.index_add_(ctx.places, 1, ctx.shifts[chunk])


def _logits_per_chunk(hidden: paddle.Tensor) -> int:
    if not hidden.place.is_cpu_place():
        return LOGITS_PER_ACCELERATOR_CHUNK
    # With gradients, a pass of several chunks computes all but one twice. Without, smaller ones cost nothing.
    return LOGITS_PER_CHUNK // (3 if hidden.stop_gradient else 1)


def _product_dtype(hidden: paddle.Tensor, weight: paddle.Tensor) -> paddle.dtype:
    """Autocast may choose it, but never on a CPU, where the matmul itself widens a 16-bit weight."""
    if hidden.place.is_cpu_place():
        return hidden.dtype
    return paddle.matmul(paddle.zeros([1, 1], hidden.dtype), paddle.zeros([1, 1], weight.dtype)).dtype


def _capped(logits: paddle.Tensor, cap: float | None) -> tuple[paddle.Tensor, paddle.Tensor | None]:
    """As `soft_capped`, but in place, and with its slopes."""
    if not cap:
        return logits, None
    bounded = logits.astype("float32").scale_(1 / cap).tanh_()
    slopes = bounded.square().scale_(-1.0, 1.0)
    return bounded.scale_(cap), slopes


def pick(values: paddle.Tensor, columns: paddle.Tensor) -> paddle.Tensor:
    """One value of each row. `index_sample` and `take_along_axis` would copy all of them first."""
    return paddle.gather_nd(values, paddle.stack([paddle.arange(len(columns)), columns], axis=1))
