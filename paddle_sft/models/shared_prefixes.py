"""Rows that start alike, as all with one system prompt do, have the same states there. Those are computed once."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import paddle

from paddle_sft.models.attention import Segments

# Below this share of the tokens, moving the others about costs more than is saved.
_WORTH_SHARING = 0.02


class SharedPrefixes:
    """A causal `Layout` for `ids`, the tokens that are left. Only attention sees each row whole."""

    def __init__(self, rows: Sequence[np.ndarray]) -> None:
        self.lengths = [len(row) for row in rows]
        self._whole = Segments(self.lengths)
        # `slots` gives each token of the rows its place among `ids`.
        kept, self.slots = np.unique(_first_occurrences(rows), return_inverse=True)
        if len(kept) > (1 - _WORTH_SHARING) * len(self.slots):
            kept = self.slots = np.arange(len(self.slots))
        self.ids, self.positions = np.concatenate(rows)[kept], self._whole.positions[kept]
        self._kept, self._slots = paddle.to_tensor(kept), paddle.to_tensor(self.slots)

    def attend(
        self,
        layer: int,
        query: paddle.Tensor,
        key: paddle.Tensor,
        value: paddle.Tensor,
        window: int | None,
        drop: float,
    ) -> paddle.Tensor:
        if len(self.ids) == len(self.slots):
            return self._whole.attend(layer, query, key, value, window, drop)
        query, key, value = (paddle.gather(tensor, self._slots) for tensor in (query, key, value))
        return paddle.gather(self._whole.attend(layer, query, key, value, window, drop), self._kept)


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
