"""How rows lie in a flat run of tokens. Attention runs per row, so rows cannot see each other and none is padded."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Protocol

import numpy as np
import paddle

from paddle_sft.kernels.attention import Bounds, Softmax, attend, attend_portably
from paddle_sft.kernels.convolution import Neighbours, convolve
from paddle_sft.kernels.delta_rule import Chunks, DeltaInputs, delta_rule, delta_rule_with_states

# If rows have less than this share of their tokens in common, moving the others about costs more than it saves.
_WORTH_SHARING = 0.02


class Layout(Protocol):
    """Where each token of a forward pass stands, and what it may attend to."""

    # `[tokens]`: where in its row each token is, and how long that row is.
    positions: np.ndarray
    row_lengths: np.ndarray

    def attend(
        self, layer: int, query: paddle.Tensor, key: paddle.Tensor, value: paddle.Tensor, softmax: Softmax
    ) -> paddle.Tensor:
        """Tensors are `[tokens, heads, head_dim]`, the queries already scaled. Returns `[tokens, heads * head_dim]`."""

    def convolve(self, layer: int, flat: paddle.Tensor, taps: paddle.Tensor) -> paddle.Tensor:
        """A delta net's causal convolution of `[tokens, channels]` with `[width, channels]`, in float32."""

    def recur(self, layer: int, inputs: DeltaInputs) -> paddle.Tensor:
        """A delta net's recurrence. Returns `[tokens, heads, value_dim]`."""


class Segments:
    """Independent sequences laid end to end. Positions start again in each."""

    def __init__(self, lengths: Sequence[int], is_causal: bool = True) -> None:
        self.lengths = list(lengths)
        self.positions = np.concatenate([np.arange(length) for length in lengths])
        self.row_lengths = np.repeat(self.lengths, self.lengths)
        self._bounds = Bounds(lengths, is_causal)

    def attend(
        self, layer: int, query: paddle.Tensor, key: paddle.Tensor, value: paddle.Tensor, softmax: Softmax
    ) -> paddle.Tensor:
        if not self._bounds.is_causal:
            softmax = softmax._replace(window=None)
        if softmax.has_fast_form:
            return attend(query, key, value, self._bounds, softmax.window, softmax.drop)
        return attend_portably(query, key, value, self._bounds, softmax)

    def convolve(self, layer: int, flat: paddle.Tensor, taps: paddle.Tensor) -> paddle.Tensor:
        return convolve(flat, taps, self.neighbours)

    def recur(self, layer: int, inputs: DeltaInputs) -> paddle.Tensor:
        return delta_rule(inputs, self.chunks)

    @cached_property
    def neighbours(self) -> Neighbours:
        return Neighbours(self.lengths)

    @cached_property
    def chunks(self) -> Chunks:
        return Chunks(self.lengths)


class SharedPrefixes:
    """Rows that start alike, as all with one system prompt do, have the same states there. Those are computed once.

    This is a causal `Layout` for `ids`, the tokens that are left. Only attention and the delta net see each row whole.
    """

    def __init__(self, rows: Sequence[np.ndarray], may_share: bool = True) -> None:
        self.lengths = [len(row) for row in rows]
        self._whole = Segments(self.lengths)
        # `slots` gives each token of the rows its place among `ids`.
        kept, self.slots = np.unique(_first_occurrences(rows), return_inverse=True)
        if not may_share or len(kept) > (1 - _WORTH_SHARING) * len(self.slots):
            kept = self.slots = np.arange(len(self.slots))
        self.ids, self.positions = np.concatenate(rows)[kept], self._whole.positions[kept]
        self.row_lengths = self._whole.row_lengths[kept]
        self._kept, self._slots = paddle.to_tensor(kept), paddle.to_tensor(self.slots)

    def attend(
        self, layer: int, query: paddle.Tensor, key: paddle.Tensor, value: paddle.Tensor, softmax: Softmax
    ) -> paddle.Tensor:
        if len(self.ids) == len(self.slots):
            return self._whole.attend(layer, query, key, value, softmax)
        query, key, value = map(self._by_row, (query, key, value))
        return self._shared(self._whole.attend(layer, query, key, value, softmax))

    def convolve(self, layer: int, flat: paddle.Tensor, taps: paddle.Tensor) -> paddle.Tensor:
        return self._shared(self._whole.convolve(layer, self._by_row(flat), taps))

    def recur(self, layer: int, inputs: DeltaInputs) -> paddle.Tensor:
        return self._shared(self._whole.recur(layer, DeltaInputs(*map(self._by_row, inputs))))

    def last_windows(self, flat: paddle.Tensor, width: int) -> paddle.Tensor:
        """The last `width` inputs of each row's convolution."""
        return self._whole.neighbours.last_windows(self._by_row(flat), width)

    def recur_with_states(self, inputs: DeltaInputs) -> tuple[paddle.Tensor, paddle.Tensor]:
        """What `recur` gives, and each row's last state."""
        output, states = delta_rule_with_states(DeltaInputs(*map(self._by_row, inputs)), self._whole.chunks)
        return self._shared(output), states

    def _by_row(self, shared: paddle.Tensor) -> paddle.Tensor:
        """Also where nothing is shared. A delta net's gate goes around this, so a shortcut would change which weight
        gets its gradient first, and data ranks must exchange gradients in one order."""
        return paddle.gather(shared, self._slots)

    def _shared(self, by_row: paddle.Tensor) -> paddle.Tensor:
        return paddle.gather(by_row, self._kept)


def _first_occurrences(rows: Sequence[np.ndarray]) -> np.ndarray:
    """For each token of the rows laid end to end, the one token that stands for all with the same past."""
    starts = np.cumsum([0, *map(len, rows)])
    firsts = np.arange(starts[-1])
    # Once sorted, no earlier row has more in common with a row than the one before it.
    for before, row in pairwise(sorted(range(len(rows)), key=lambda index: rows[index].tobytes())):
        length = min(len(rows[before]), len(rows[row]))
        shared = np.append(rows[before][:length] == rows[row][:length], False).argmin()
        firsts[starts[row] : starts[row] + shared] = firsts[starts[before] : starts[before] + shared]
    return firsts
