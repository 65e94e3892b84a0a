"""The output head. For a loss, logits exist only a chunk of positions at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias

import paddle
from paddle import nn
from paddle.autograd import PyLayer, PyLayerContext

from paddle_sft.kernels.matmul import multiply
from paddle_sft.kernels.softmax import exponentiate_rows, row_argmax, row_divergence, soft_capped
from paddle_sft.models.shapes import LOGITS_PER_ACCELERATOR_CHUNK, LOGITS_PER_CHUNK

# The logit of a token that a model does not have. Unlike minus infinity, it can be multiplied by a probability of 0.
NO_TOKEN = -1e9


@dataclass(frozen=True)
class SoftTargets:
    """The next tokens, and another model's distribution over them."""

    # `[n]`.
    tokens: paddle.Tensor
    # That model's logits at some of the `n` positions, with the columns that this rank's head gives.
    logits: Callable[[slice], paddle.Tensor]
    temperature: float = 1.0

    def __len__(self) -> int:
        return len(self.tokens)

    def compare(self, logits: paddle.Tensor, chunk: slice, columns: "Columns") -> tuple[paddle.Tensor, paddle.Tensor]:
        """KL(other, own) at each position, and its gradient by the logits once they are divided by the temperature."""
        own, other = logits.scale(1 / self.temperature), columns.scored(self.logits(chunk)).scale_(1 / self.temperature)
        return columns.divergence(own, other), own


Targets: TypeAlias = paddle.Tensor | SoftTargets


class OwnRows(NamedTuple):
    """An adapter's rows for `k` tokens. Replacing their logits spares a copy of the table with the rows put in."""

    # `[k]`: their places in this rank's share of the table, and 1 for those that really are in it.
    places: paddle.Tensor
    is_here: paddle.Tensor
    # `[k, hidden_size]`.
    rows: paddle.Tensor

    def logits(self, hidden: paddle.Tensor) -> paddle.Tensor:
        return paddle.matmul(hidden, self.rows, transpose_y=True) * self.is_here

    def take_from(self, columns: paddle.Tensor) -> paddle.Tensor:
        """These tokens' columns of `[n, vocab_size]`, which are left as zeros there."""
        taken = columns.index_select(self.places, 1) * self.is_here
        columns.index_add_(self.places, 1, -taken)
        return taken

    def put_into(self, logits: paddle.Tensor, own: paddle.Tensor) -> paddle.Tensor:
        """In place, with no gradient."""
        self.take_from(logits)
        return logits.index_add_(self.places, 1, own)


class Head(nn.Layer):
    def __init__(self, weight: paddle.Tensor, cap: float | None = None) -> None:
        """`weight` is `[vocab_size, hidden_size]`, and may be the embedding's."""
        super().__init__()
        self.weight, self.cap, self.in_bfloat16, self._rows = weight, cap, False, weight.shape[0]
        self.adapter_is_off = False

    @property
    def has_own_rows(self) -> bool:
        """An adapter may bring its own rows for some tokens."""
        return hasattr(self, "token_adapter") and not self.adapter_is_off

    def forward(
        self, hidden: paddle.Tensor, targets: Targets | None = None
    ) -> paddle.Tensor | tuple[paddle.Tensor, ...]:
        """Logits `[n, vocab_size]`; or, given `targets` `[n]`, each position's cross-entropy and likeliest token.

        `SoftTargets` add a third result, each position's KL from them.
        """
        weight, matmul = self.weight, partial(multiply, in_bfloat16=self.in_bfloat16)
        on_cpu, trains = hidden.place.is_cpu_place(), paddle.is_grad_enabled() and not weight.stop_gradient
        weight = weight.astype("float32") if on_cpu and trains else weight
        own = own_logits = None
        if self.has_own_rows and on_cpu and not trains:
            own = self.token_adapter.own_rows(weight)
            own_logits = own.logits(hidden)
        elif self.has_own_rows:
            weight = self.token_adapter(weight)
        product = _Product(matmul, own)
        if targets is not None:
            tokens, soft = (targets.tokens, targets) if isinstance(targets, SoftTargets) else (targets, None)
            return _CrossEntropy.apply(hidden, weight, tokens, soft, self.columns(), product, self.cap, own_logits)
        if not paddle.is_grad_enabled():
            logits = product.logits(hidden, weight, own_logits)
        elif on_cpu and (own or weight.dtype != hidden.dtype):
            logits = _FrozenLogits.apply(hidden, weight, product, own_logits)
        else:
            logits = paddle.matmul(hidden, weight, False, True)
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

    def divergence(self, own: paddle.Tensor, other: paddle.Tensor) -> paddle.Tensor:
        """KL(other, own) of two sets of logits, over the vocabulary. `own` becomes its gradient; `other` is spent."""
        return row_divergence(own, other)

    def locate(self, tokens: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
        """Each token's column, and whether it really is among these columns."""
        column = tokens - self.start
        return column.clip(0, self.count - 1), (column >= 0) & (column < self.count)


@dataclass(frozen=True)
class _Product:
    matmul: Callable[..., paddle.Tensor]
    own: OwnRows | None

    def logits(
        self, hidden: paddle.Tensor, weight: paddle.Tensor, own_logits: paddle.Tensor | None, chunk: slice = slice(None)
    ) -> paddle.Tensor:
        logits = self.matmul(hidden[chunk], weight, transpose_right=True)
        return self.own.put_into(logits, own_logits[chunk]) if self.own and own_logits is not None else logits


class _FrozenLogits(PyLayer):
    """For a CPU, where the table may be in 16 bits."""

    @staticmethod
    def forward(
        ctx: PyLayerContext,
        hidden: paddle.Tensor,
        weight: paddle.Tensor,
        product: _Product,
        own_logits: paddle.Tensor | None,
    ) -> paddle.Tensor:
        ctx.product, ctx.trains = product, _trains(hidden, weight, own_logits)
        ctx.save_for_backward(weight)
        return product.logits(hidden, weight, own_logits)

    @staticmethod
    def backward(ctx: PyLayerContext, grad: paddle.Tensor) -> tuple[paddle.Tensor | None, ...]:
        (weight,), own = ctx.saved_tensor(), ctx.product.own
        own_grad = own.take_from(grad := grad.contiguous().clone()) if own else None
        return _asked(ctx.trains, ctx.product.matmul(grad, weight), None, own_grad)


class _CrossEntropy(PyLayer):
    """Written out because Paddle's own keeps all logits and, on a CPU, caps a token's loss at 64."""

    @staticmethod
    def forward(
        ctx: PyLayerContext,
        hidden: paddle.Tensor,
        weight: paddle.Tensor,
        targets: paddle.Tensor,
        soft: SoftTargets | None,
        columns: Columns,
        product: _Product,
        cap: float | None,
        own_logits: paddle.Tensor | None,
    ) -> tuple[paddle.Tensor, ...]:
        ctx.own_logits = None if own_logits is None else own_logits.detach()
        ctx.trains = _trains(hidden, weight, targets, own_logits)
        # A comparison holds three tables of a chunk's size.
        rows_per_chunk = max(1, _logits_per_chunk(hidden) // columns.count // (3 if soft else 1))
        # Autocast would cast the weight for every chunk, and is off in the backward pass.
        ctx.matmul_dtype = _product_dtype(hidden, weight)
        is_ready = hidden.place.is_cpu_place() or weight.dtype == ctx.matmul_dtype
        ctx.cast_weight = None if is_ready else weight.astype(ctx.matmul_dtype)
        matrix = weight if ctx.cast_weight is None else ctx.cast_weight
        ctx.chunks = [slice(start, start + rows_per_chunk) for start in range(0, len(targets), rows_per_chunk)]
        ctx.peaks, ctx.totals, losses, predictions, divergences = [], [], [], [], []
        for chunk in ctx.chunks:
            # Or two chunks would exist at once.
            logits = slopes = pulls = None
            logits, slopes = _capped(product.logits(hidden, matrix, ctx.own_logits, chunk), cap)
            logits = columns.scored(logits)
            if soft:
                divergence, pulls = soft.compare(logits, chunk, columns)
                divergences.append(divergence)
            peak, best = columns.best(logits)
            column, is_here = columns.locate(targets[chunk])
            gap = paddle.where(is_here, peak - pick(logits, column), paddle.zeros_like(peak))
            gap, total = columns.total(paddle.stack([gap, exponentiate_rows(logits, peak)])).unbind()
            ctx.peaks.append(peak)
            ctx.totals.append(total)
            losses.append(gap + total.log())
            predictions.append(best)
        ctx.last_chunk, ctx.cap, ctx.soft = (logits, slopes, pulls), cap, soft
        ctx.columns, ctx.product, ctx.trains_weight = columns, product, not weight.stop_gradient
        ctx.save_for_backward(hidden, weight, targets)
        best = paddle.concat(predictions)
        ctx.mark_non_differentiable(best)
        return paddle.concat(losses), best, *([paddle.concat(divergences)] if soft else [])

    @staticmethod
    def backward(
        ctx: PyLayerContext, loss_grad: paddle.Tensor, _: paddle.Tensor, *divergence_grad: paddle.Tensor
    ) -> tuple[paddle.Tensor | None, ...]:
        (hidden, weight, targets), columns, matmul = ctx.saved_tensor(), ctx.columns, ctx.product.matmul
        inputs = hidden.astype(ctx.matmul_dtype)
        matrix, ctx.cast_weight = weight if ctx.cast_weight is None else ctx.cast_weight, None
        # The last chunk's exponentials are still there. In most passes it is the only chunk.
        (exponentials, slopes, pulls), ctx.last_chunk = ctx.last_chunk, (None, None, None)
        hidden_grads, own_grads, weight_grad = [], [], None
        for chunk, peak, total in reversed(list(zip(ctx.chunks, ctx.peaks, ctx.totals, strict=True))):
            if exponentials is None:
                # Or two chunks would exist at once.
                logits_grad = slopes = None
                exponentials, slopes = _capped(ctx.product.logits(inputs, matrix, ctx.own_logits, chunk), ctx.cap)
                exponentials = columns.scored(exponentials)
                pulls = ctx.soft.compare(exponentials, chunk, columns)[1] if ctx.soft else None
                exponentiate_rows(exponentials, peak)
            # (softmax - one-hot) * total, in place.
            column, is_here = columns.locate(targets[chunk])
            one_hot = total * is_here.astype("float32")
            exponentials.index_put_((paddle.arange(len(total)), column), -one_hot, accumulate=True)
            # The factor of each position goes onto the narrow side of each matmul, unless that would round it.
            factors = (loss_grad[chunk] / total).unsqueeze(1)
            if ctx.matmul_dtype != paddle.float32 or pulls is not None:
                exponentials, factors = exponentials.multiply_(factors), 1.0
            if pulls is not None:
                exponentials.add_(pulls.multiply_((divergence_grad[0][chunk] / ctx.soft.temperature).unsqueeze(1)))
            logits_grad, exponentials, pulls = columns.of_weight(exponentials), None, None
            logits_grad = (logits_grad if slopes is None else slopes.multiply_(logits_grad)).astype(ctx.matmul_dtype)
            if ctx.product.own:
                logits_grad = logits_grad.contiguous()
                own_grads.append(ctx.product.own.take_from(logits_grad) * factors)
            hidden_grads.append(matmul(logits_grad, matrix) * factors)
            if ctx.trains_weight:
                part = matmul(logits_grad, inputs[chunk] * factors, transpose_left=True).astype("float32")
                weight_grad = part if weight_grad is None else weight_grad.add_(part)
        hidden_grad = paddle.concat(hidden_grads[::-1]).astype(hidden.dtype)
        weight_grad = None if weight_grad is None else weight_grad.astype(weight.dtype)
        return _asked(ctx.trains, hidden_grad, weight_grad, None, paddle.concat(own_grads[::-1]) if own_grads else None)


def _trains(*inputs: paddle.Tensor | None) -> list[bool]:
    """Of a `PyLayer`'s tensors. Only the last may be absent."""
    return [not tensor.stop_gradient for tensor in inputs if tensor is not None]


def _asked(trains: list[bool], *grads: paddle.Tensor | None) -> tuple[paddle.Tensor | None, ...]:
    return tuple(grad if is_trained else None for grad, is_trained in zip(grads, trains, strict=False))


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
