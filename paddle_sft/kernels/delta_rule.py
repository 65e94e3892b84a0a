"""The gated delta rule. Each value head has a state S, `[key_dim, value_dim]`, which is zero where a row starts.

A token does S <- decay * S, then S <- S + k u' with the correction u = rate * (v - S'k), and gives S'q. Within a chunk
the corrections solve one triangular system, so only the step from chunk to chunk is a loop. All of it is in float32.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import paddle
from paddle.autograd import PyLayer, PyLayerContext

CHUNK_SIZES = (64, 32, 16, 8)
# A stronger decay counts as this one, 1e-13. Products of smaller factors are denormal, which slows a CPU down manyfold.
_LEAST_LOG_DECAY = -30.0


class DeltaInputs(NamedTuple):
    # `[tokens, key_heads, key_dim]`. No key is longer than 1. A key head serves consecutive value heads.
    query: paddle.Tensor
    key: paddle.Tensor
    # `[tokens, heads, value_dim]`.
    value: paddle.Tensor
    # `[tokens, heads]`: at most 0, and from 0 to 1.
    log_decay: paddle.Tensor
    rate: paddle.Tensor


class Chunks:
    """Rows cut into chunks: the first chunk of each row, then each second one, and so on, with longer rows first.

    So the rows that reach a step are the first ones of the step before. It keeps what all layers of a pass share.
    """

    def __init__(self, lengths: Sequence[int]) -> None:
        sizes = np.array(lengths)
        # Short rows get smaller chunks, so that padding does not outweigh them.
        fitting = (size for size in CHUNK_SIZES if (-sizes % size).sum() <= sizes.sum() // 2)
        self.size = size = next(fitting, CHUNK_SIZES[-1])
        self._order = order = np.argsort(-sizes, kind="stable")
        steps, rows = np.nonzero(np.arange(0, sizes.max(), size)[:, None] < sizes[order])
        self.rows_of_step: list[int] = np.bincount(steps).tolist()
        ends = sizes.cumsum()[order[rows], None]
        tokens = ends - sizes[order[rows], None] + steps[:, None] * size + np.arange(size)
        # Padding repeats its row's last token, at a rate of 0 and with no decay.
        self._tokens, self._is_token = np.minimum(tokens, ends - 1), tokens < ends
        self.is_token = paddle.to_tensor(self._is_token[:, None, :, None].astype(np.float32))
        self._indices: dict[tuple[int, int], paddle.Tensor] = {}
        self._places: dict[int, paddle.Tensor] = {}

    def cut(self, flat: paddle.Tensor, heads: int) -> paddle.Tensor:
        """From `[tokens, own_heads, ...]` to `[chunks, heads, size, width]`. A head is repeated to make up `heads`."""
        tokens, own = flat.shape[:2]
        if (own, heads) not in self._indices:
            index = self._tokens[:, None, :] * own + (np.arange(heads) * own // heads)[:, None]
            self._indices[own, heads] = paddle.to_tensor(index.ravel())
        chunked = paddle.gather(flat.reshape([tokens * own, -1]), self._indices[own, heads])
        return chunked.reshape([len(self._tokens), heads, self.size, -1])

    def joined(self, chunked: paddle.Tensor) -> paddle.Tensor:
        """From `[chunks, heads, size, width]` to `[tokens, heads, width]`."""
        _, heads, size, width = chunked.shape
        if heads not in self._places:
            chunk, place = np.nonzero(self._is_token)
            of_first_head = (chunk * heads * size + place)[np.argsort(self._tokens[chunk, place])]
            self._places[heads] = paddle.to_tensor((of_first_head[:, None] + np.arange(heads) * size).ravel())
        return paddle.gather(chunked.reshape([-1, width]), self._places[heads]).reshape([-1, heads, width])

    def by_step(self, *chunked: paddle.Tensor) -> list[tuple[paddle.Tensor, ...]]:
        return list(zip(*(tensor.split(self.rows_of_step) for tensor in chunked), strict=True))

    def in_row_order(self, longest_first: paddle.Tensor) -> paddle.Tensor:
        return paddle.gather(longest_first, paddle.to_tensor(np.argsort(self._order)))

    @cached_property
    def lower(self) -> paddle.Tensor:
        """`[size, size]`: 1 on and below the diagonal."""
        return paddle.to_tensor(np.tri(self.size, dtype=np.float32))

    @cached_property
    def spans(self) -> paddle.Tensor:
        """`[size, size * size]`: 1 at (t, i * size + j) if j < t <= i."""
        t, i, j = np.ogrid[: self.size, : self.size, : self.size]
        return paddle.to_tensor(((j < t) & (t <= i)).reshape(self.size, -1).astype(np.float32))


def delta_rule(inputs: DeltaInputs, chunks: Chunks) -> paddle.Tensor:
    """Each token's output, `[tokens, heads, value_dim]`."""
    return _Chunked.apply(*inputs, chunks)


@paddle.no_grad()
def delta_rule_with_states(inputs: DeltaInputs, chunks: Chunks) -> tuple[paddle.Tensor, paddle.Tensor]:
    """Also each row's last state, `[rows, heads, key_dim, value_dim]`, from which `delta_step` goes on."""
    with paddle.amp.auto_cast(enable=False):
        solved = _Solved(inputs, chunks, ends_rows=True)
        return solved.output(), chunks.in_row_order(paddle.concat(solved.last_states[::-1]))


def delta_step(inputs: DeltaInputs, state: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
    """For one token of each row: its output, and the state after it."""
    with paddle.amp.auto_cast(enable=False):
        group = inputs.value.shape[1] // inputs.key.shape[1]
        query, key = (tensor.repeat_interleave(group, axis=1).unsqueeze(2) for tensor in (inputs.query, inputs.key))
        state = state * inputs.log_decay.exp().unsqueeze([2, 3])
        correction = (inputs.value.unsqueeze(2) - key @ state) * inputs.rate.unsqueeze([2, 3])
        state = state + _tn(key, correction)
        return (query @ state).squeeze(2), state


class _Solved:
    """The corrections of all tokens, and the states between chunks. Tensors are `[chunks, heads, size, ...]`."""

    def __init__(self, inputs: DeltaInputs, chunks: Chunks, ends_rows: bool = False) -> None:
        self.chunks, heads, size = chunks, inputs.value.shape[1], chunks.size
        self.query, self.key, self.value = (chunks.cut(tensor, heads) for tensor in inputs[:3])
        self.rate = chunks.cut(inputs.rate, heads) * chunks.is_token
        logs = (chunks.cut(inputs.log_decay.clip(min=_LEAST_LOG_DECAY), heads) * chunks.is_token).reshape([-1, size])
        # What is left at token i of what token j wrote. Each span has a sum of its own, since a difference of running
        # sums would lose a weak decay that follows a strong one.
        self.decay = _decays(logs @ chunks.spans).reshape([-1, heads, size, size]) * chunks.lower
        self.from_start = _decays(_nt(logs, chunks.lower)).reshape(self.rate.shape)
        self.to_end = self.decay[:, :, -1].unsqueeze(3).contiguous()
        self.overlap = _nt(self.key, self.key).tril(-1)
        # By substitution: a series in powers of the overlaps would overflow where keys repeat. The decays factor out.
        identity = paddle.eye(size, dtype="float32").expand(self.decay.shape)
        inverse = paddle.linalg.triangular_solve(self.overlap * self.rate, identity, upper=False, unitriangular=True)
        self.inverse = inverse.multiply_(self.decay)
        self.scores = _nt(self.query, self.key).multiply_(self.decay)
        self._scan(ends_rows)

    def _scan(self, ends_rows: bool) -> None:
        # The state ahead of each step but the first, and the last states of the rows that end with each step.
        self.states: list[paddle.Tensor] = []
        self.last_states: list[paddle.Tensor] = []
        errors, corrections, state = [], [], None
        steps = self.chunks.by_step(self.key, self.value, self.rate, self.inverse, self.from_start, self.to_end)
        for step, going_on in zip(steps, [*self.chunks.rows_of_step[1:], 0], strict=True):
            key, value, rate, inverse, from_start, to_end = step
            errors.append(value if state is None else value - (key @ state) * from_start)
            corrections.append(inverse @ (errors[-1] * rate))
            if going_on or ends_rows:
                written = _tn(key, corrections[-1] * to_end)
                state = written if state is None else written.add_(state * from_start[:, :, -1:])
                if ends_rows and going_on < len(state):
                    self.last_states.append(state[going_on:].clone())
                if going_on:
                    state = state if going_on == len(state) else state[:going_on].clone()
                    self.states.append(state)
        self.errors, self.corrections = errors, paddle.concat(corrections)

    def output(self) -> paddle.Tensor:
        steps = self.chunks.by_step(self.scores @ self.corrections, self.query, self.from_start)
        later = [
            ((query @ state) * from_start).add_(within)
            for (within, query, from_start), state in zip(steps[1:], self.states, strict=True)
        ]
        return self.chunks.joined(paddle.concat([steps[0][0], *later]))

    def gradients(self, output_grad: paddle.Tensor) -> list[paddle.Tensor]:
        """Of the inputs, each `[tokens, heads, width]`: a key head's is not yet summed over its value heads."""
        chunks, query, key, corrections = self.chunks, self.query, self.key, self.corrections
        grad = chunks.cut(output_grad, query.shape[1]) * chunks.is_token
        solved_grad, query_grad, key_grad, start_grad, end_grad = self._through_states(grad)
        value_grad = solved_grad * self.rate
        rate_grad = _dots(solved_grad, paddle.concat(self.errors) - (self.overlap * self.decay) @ corrections)
        # Of the products of queries with keys and, with the opposite sign, of keys with keys.
        by_scores, by_overlap = _nt(grad, corrections), _nt(value_grad, corrections).tril(-1).multiply_(self.decay)
        span_grad = (by_scores * self.scores).subtract_(by_overlap * self.overlap)
        by_scores.multiply_(self.decay)
        query_grad.add_(by_scores @ key)
        key_grad.add_(_tn(by_scores, query)).subtract_(by_overlap @ key).subtract_(_tn(by_overlap, key))
        log_grad = _nt(span_grad.reshape([-1, chunks.size**2]), chunks.spans)
        log_grad.add_(start_grad.reshape(log_grad.shape) @ chunks.lower)
        log_grad.add_(_nt(end_grad.reshape(log_grad.shape), chunks.lower.tril(-1)))
        grads = query_grad, key_grad, value_grad, log_grad.reshape(rate_grad.shape), rate_grad
        return [chunks.joined(chunked) for chunked in grads]

    def _through_states(self, grad: paddle.Tensor) -> list[paddle.Tensor]:
        """The scan, backwards. It gives the gradient of the systems' right sides, and what reaches the queries, the
        keys and the logarithms of `from_start` and `to_end` by way of the states."""
        given = grad, _tn(self.scores, grad), self.query, self.key, self.corrections, self.rate, self.inverse
        steps = self.chunks.by_step(*given, self.from_start, self.to_end)
        found, after = [], None
        for step, state in zip(steps[::-1], [*self.states[::-1], None], strict=True):
            grad, correction_grad, query, key, correction, rate, inverse, from_start, to_end = step
            if after is None:
                key_grad = paddle.zeros_like(key)
            else:
                if ended := len(key) - len(after):
                    after = paddle.concat([after, paddle.zeros([ended, *after.shape[1:]], "float32")])
                correction_grad, key_grad = correction_grad + (key @ after) * to_end, _nt(correction, after) * to_end
            solved_grad, end_grad = _tn(inverse, correction_grad), _dots(key_grad, key)
            if state is None:
                found.append((solved_grad, paddle.zeros_like(query), key_grad, paddle.zeros_like(rate), end_grad))
                continue
            of_read, of_guess = grad * from_start, solved_grad * -(rate * from_start)
            query_grad, by_guess = _nt(of_read, state), _nt(of_guess, state)
            start_grad = _dots(query_grad, query) + _dots(by_guess, key)
            before = _tn(query, of_read).add_(_tn(key, of_guess))
            if after is not None:
                kept = after * from_start[:, :, -1:]
                start_grad = start_grad + (kept * state).sum([2, 3], keepdim=True) * self.chunks.lower[:, -1:]
                before.add_(kept)
            found.append((solved_grad, query_grad, key_grad.add_(by_guess), start_grad, end_grad))
            after = before
        return [paddle.concat(parts[::-1]) for parts in zip(*found, strict=True)]


class _Chunked(PyLayer):
    """Only the inputs are kept for the backward pass. Being one node, it also gives every rank the same graph."""

    @staticmethod
    def forward(ctx: PyLayerContext, *arguments: paddle.Tensor) -> paddle.Tensor:
        inputs, ctx.chunks = DeltaInputs(*arguments[:-1]), arguments[-1]
        ctx.trains = [not tensor.stop_gradient for tensor in inputs]
        ctx.save_for_backward(*inputs)
        with paddle.amp.auto_cast(enable=False):
            return _Solved(inputs, ctx.chunks).output()

    @staticmethod
    def backward(ctx: PyLayerContext, grad: paddle.Tensor) -> tuple[paddle.Tensor | None, ...]:
        inputs = DeltaInputs(*ctx.saved_tensor())
        with paddle.amp.auto_cast(enable=False):
            query, key, value, log_decay, rate = _Solved(inputs, ctx.chunks).gradients(grad.astype("float32"))
            query, key = (each.reshape([*inputs.key.shape[:2], -1, key.shape[2]]).sum(2) for each in (query, key))
            log_decay = log_decay.squeeze(2) * (inputs.log_decay > _LEAST_LOG_DECAY).astype("float32")
        grads = query, key, value, log_decay, rate.squeeze(2)
        return tuple(grad if is_trained else None for grad, is_trained in zip(grads, ctx.trains, strict=True))


def _decays(logs: paddle.Tensor) -> paddle.Tensor:
    return logs.clip(min=_LEAST_LOG_DECAY).exp()


def _nt(left: paddle.Tensor, right: paddle.Tensor) -> paddle.Tensor:
    return paddle.matmul(left, right, transpose_y=True)


def _tn(left: paddle.Tensor, right: paddle.Tensor) -> paddle.Tensor:
    return paddle.matmul(left, right, transpose_x=True)


def _dots(left: paddle.Tensor, right: paddle.Tensor) -> paddle.Tensor:
    return (left * right).sum(-1, keepdim=True)
