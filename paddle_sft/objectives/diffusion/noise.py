"""The span positions of a pass, cut into chunks, with random numbers that belong to each row alone."""

from collections.abc import Iterator, Sequence

import numpy as np
import paddle

from paddle_sft.parallel.device import device_kind

# 32 MiB for each vocabulary-wide tensor.
VALUES_PER_CHUNK = 2**23


class RowNoise:
    """The same in any batch and on any rank. An accelerator draws its own Gaussians, which differ from a CPU's."""

    def __init__(self, seeds: Sequence[Sequence[int]], counts: Sequence[int], vocabulary: int, spread: float) -> None:
        """Each row has its seed and its number of span positions."""
        self._seeds, self._counts, self._vocabulary, self._spread = seeds, counts, vocabulary, spread
        self._size, total = max(1, VALUES_PER_CHUNK // vocabulary), sum(counts)
        self.chunks = [slice(start, min(start + self._size, total)) for start in range(0, total, self._size)]

    def gaussian(self, draw: int) -> Iterator[paddle.Tensor]:
        """For each chunk. The same `draw` gives the same numbers."""
        chunks = self._from_numpy(draw) if device_kind() == "cpu" else self._from_device(draw)
        return (values.scale_(self._spread) for values in chunks)

    def _from_numpy(self, draw: int) -> Iterator[paddle.Tensor]:
        generators, owners = self._generators(0, draw), np.repeat(np.arange(len(self._counts)), self._counts)
        for chunk in self.chunks:
            values = np.empty((chunk.stop - chunk.start, self._vocabulary), np.float32)
            rows, starts = np.unique(owners[chunk], return_index=True)
            for row, part in zip(rows, np.split(values, starts[1:]), strict=True):
                generators[row].standard_normal(dtype=np.float32, out=part)
            yield paddle.to_tensor(values)

    def _from_device(self, draw: int) -> Iterator[paddle.Tensor]:
        """In blocks that count from each row's own start, since where the chunks end depends on the other rows."""
        blocks = (
            _seeded_gaussian([min(self._size, count - start), self._vocabulary], int(generator.integers(1, 2**63)))
            for generator, count in zip(self._generators(0, draw), self._counts, strict=True)
            for start in range(0, count, self._size)
        )
        parts: list[paddle.Tensor] = []
        for chunk in self.chunks:
            length = chunk.stop - chunk.start
            while sum(map(len, parts)) < length:
                parts.append(next(blocks))
            values = paddle.concat(parts)
            parts = [values[length:]] if len(values) > length else []
            yield values[:length]

    def uniform(self, draw: int, attempt: int) -> np.ndarray:
        """One for each position."""
        pairs = zip(self._generators(1 + attempt, draw), self._counts, strict=True)
        return np.concatenate([generator.random(count) for generator, count in pairs])

    def timesteps(self, steps: int) -> np.ndarray:
        """One for each row, repeated for its positions."""
        return np.repeat([np.random.default_rng(seed).integers(steps) for seed in self._seeds], self._counts)

    def _generators(self, kind: int, draw: int) -> list[np.random.Generator]:
        return [np.random.default_rng([*seed, kind + 1, draw + 1]) for seed in self._seeds]


def _seeded_gaussian(shape: list[int], seed: int) -> paddle.Tensor:
    """It borrows the global generators. With the operator's own seed, a GPU has one stream of 2**31 numbers for all."""
    states = {device: paddle.get_rng_state(device) for device in ("cpu", paddle.get_device())}
    paddle.seed(seed)
    try:
        return paddle.randn(shape, "float32")
    finally:
        for device, state in states.items():
            paddle.set_rng_state(state, device)
