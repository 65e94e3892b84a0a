"""A weight of integers, in the layout that `narrow.c` reads."""

from dataclasses import dataclass

import numpy as np
import paddle

# This many outputs lie side by side, for one input after another.
_TILE = 32


@dataclass(frozen=True)
class PackedWeight:
    """The weight `(codes - zeros) * scales`. The last tile is filled up with zeros."""

    outputs: int
    # int8, [tiles, inputs, 32]. At 4 bits [tiles, inputs, 16], with a tile's first 16 outputs in the low bits.
    codes: paddle.Tensor
    # float32 and int8, [tiles, groups, 32].
    scales: paddle.Tensor
    zeros: paddle.Tensor | None

    @classmethod
    def of(cls, bits: int, codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray | None) -> "PackedWeight":
        """From `[inputs, outputs]` and `[groups, outputs]`."""
        tiles = _tiled(codes, np.int8)
        if bits == 4:
            # A product, since numpy shifts bytes one at a time.
            tiles = tiles[..., : _TILE // 2] & 15 | tiles[..., _TILE // 2 :] * np.int8(16)
        held_zeros = None if zeros is None else _held(_tiled(zeros, np.int8))
        return cls(codes.shape[1], _held(tiles), _held(_tiled(scales, np.float32)), held_zeros)

    @property
    def shape(self) -> list[int]:
        return [self.codes.shape[1], self.outputs]

    @property
    def bits(self) -> int:
        return 8 * self.codes.shape[2] // _TILE

    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """The codes, scales and zeros as `of` took them."""
        codes = self.codes.numpy()
        if self.bits == 4:
            codes = np.concatenate([codes * np.int8(16), codes], axis=2) >> 4

        def untiled(tiles: np.ndarray) -> np.ndarray:
            return np.ascontiguousarray(tiles.swapaxes(0, 1).reshape(tiles.shape[1], -1)[:, : self.outputs])

        return untiled(codes), untiled(self.scales.numpy()), None if self.zeros is None else untiled(self.zeros.numpy())

    def astype(self, dtype: str | paddle.dtype) -> paddle.Tensor:
        """`[inputs, outputs]`, on any device."""
        codes = self.codes.transpose([1, 0, 2]).contiguous()
        if self.bits == 4:
            four = paddle.full([], 4, "int8")
            codes = paddle.concat([codes << four >> four, codes >> four], axis=2)
        values = codes.astype("float32").reshape([self.scales.shape[1], -1, len(self.scales), _TILE])
        if self.zeros is not None:
            values.subtract_(self.zeros.astype("float32").transpose([1, 0, 2]).unsqueeze(1))
        values.multiply_(self.scales.transpose([1, 0, 2]).unsqueeze(1))
        return self._without_filling(values.reshape([len(codes), -1])).astype(dtype)

    def group_scales(self) -> paddle.Tensor:
        """`[groups, outputs]`."""
        return self._without_filling(self.scales.transpose([1, 0, 2]).reshape([self.scales.shape[1], -1]))

    def _without_filling(self, whole: paddle.Tensor) -> paddle.Tensor:
        return whole if whole.shape[1] == self.outputs else whole[:, : self.outputs].contiguous()


def _tiled(matrix: np.ndarray, dtype: type[np.generic]) -> np.ndarray:
    if missing := -matrix.shape[1] % _TILE:
        matrix = np.pad(matrix, [(0, 0), (0, missing)])
    return matrix.astype(dtype, copy=False).reshape(len(matrix), -1, _TILE).swapaxes(0, 1)


def _held(array: np.ndarray) -> paddle.Tensor:
    return paddle.to_tensor(np.ascontiguousarray(array))
