"""Keys and values, and the states of delta nets, of a batch of rows that is being continued one token at a time."""

from collections.abc import Sequence

import numpy as np
import paddle

from paddle_sft.kernels.attention import Softmax
from paddle_sft.kernels.cached_attention import DecodeMask, attend_cached, attend_cached_portably
from paddle_sft.kernels.convolution import convolve_step
from paddle_sft.kernels.delta_rule import DeltaInputs, delta_step
from paddle_sft.models.layouts import SharedPrefixes

# Room is made for this many tokens at a time. In between, nothing is copied.
_ROOM = 32


class KVCache:
    """A `Layout` whose first pass reads the flat prompts, and whose later passes read one new token a row.

    Rows are aligned at their ends, so each step fills one column. What is empty on either side is masked.
    """

    def __init__(self, prompts: SharedPrefixes) -> None:
        self._prompts: SharedPrefixes | None = prompts
        self._lengths, self.positions, self._filled = np.array(prompts.lengths), prompts.positions, max(prompts.lengths)
        self.row_lengths = prompts.row_lengths
        ends = self._lengths.cumsum()[:, None]
        # A short row's empty columns repeat its own first token.
        tokens = np.maximum(ends + np.arange(-self._filled, 0), ends - self._lengths[:, None])
        self._token_of_column = paddle.to_tensor(prompts.slots[tokens.ravel()])
        # Layer -> keys and values, each `[rows, kv_heads, columns, head_dim]`.
        self._layers: dict[int, list[paddle.Tensor]] = {}
        # Layer -> a delta net's last inputs `[rows, width, channels]`, and states `[rows, heads, key_dim, value_dim]`.
        self._windows: dict[int, paddle.Tensor] = {}
        self._states: dict[int, paddle.Tensor] = {}
        self._masks: dict[int | None, DecodeMask] = {}

    def advance(self, kept_rows: Sequence[int]) -> None:
        """Prepare for one more token in each of `kept_rows`. The other rows leave the batch."""
        if len(kept_rows) < len(self._lengths):
            rows = paddle.to_tensor(kept_rows)
            for pair in self._layers.values():
                pair[:] = [tensor.index_select(rows) for tensor in pair]
            for held in (self._windows, self._states):
                for layer, tensor in held.items():
                    held[layer] = tensor.index_select(rows)
        self.positions = self._lengths[kept_rows]
        self._lengths = self.row_lengths = self.positions + 1
        self._prompts, self._masks, self._filled = None, {}, self._filled + 1

    def attend(
        self, layer: int, query: paddle.Tensor, key: paddle.Tensor, value: paddle.Tensor, softmax: Softmax
    ) -> paddle.Tensor:
        if self._prompts is not None:
            self._layers[layer] = [self._aligned_at_ends(key), self._aligned_at_ends(value)]
            return self._prompts.attend(layer, query, key, value, softmax)
        step = query, key, value, *self.for_step(layer, softmax.window)
        return attend_cached(*step) if softmax.has_fast_form else attend_cached_portably(*step, softmax)

    def convolve(self, layer: int, flat: paddle.Tensor, taps: paddle.Tensor) -> paddle.Tensor:
        if self._prompts is not None:
            self._windows[layer] = self._prompts.last_windows(flat, len(taps))
            return self._prompts.convolve(layer, flat, taps)
        output, self._windows[layer] = convolve_step(flat, taps, self._windows[layer])
        return output

    def recur(self, layer: int, inputs: DeltaInputs) -> paddle.Tensor:
        if self._prompts is not None:
            output, self._states[layer] = self._prompts.recur_with_states(inputs)
        else:
            output, self._states[layer] = delta_step(inputs, self._states[layer])
        return output

    def for_step(self, layer: int, window: int | None) -> tuple[paddle.Tensor, paddle.Tensor, DecodeMask]:
        """A layer's keys and values, with room for the new tokens."""
        pair = self._layers[layer]
        rows, kv_heads, columns, head_dim = pair[0].shape
        if columns < self._filled:
            room = paddle.zeros([rows, kv_heads, _ROOM, head_dim], pair[0].dtype)
            pair[:] = [paddle.concat([tensor, room], axis=2) for tensor in pair]
        if window not in self._masks:
            self._masks[window] = DecodeMask(self._filled, np.minimum(self._lengths, window or self._filled))
        return pair[0], pair[1], self._masks[window]

    def _aligned_at_ends(self, flat: paddle.Tensor) -> paddle.Tensor:
        by_row = paddle.gather(flat, self._token_of_column).reshape([len(self._lengths), -1, *flat.shape[1:]])
        return by_row.transpose([0, 2, 1, 3]).contiguous()
