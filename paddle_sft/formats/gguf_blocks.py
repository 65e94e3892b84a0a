"""GGUF's quantized types: the values that a weight may take in each, and its bytes."""

from dataclasses import dataclass, replace

import numpy as np

from paddle_sft.formats.integer_weight import IntegerWeight
from paddle_sft.formats.quantized_config import Scheme


@dataclass(frozen=True, kw_only=True)
class BlockType(Scheme):
    """Scales may be negative. `bits` is what a code takes in memory, and a type that is not symmetric has offsets."""

    name: str
    # The lowest and the highest code.
    span: tuple[int, int]
    # So many inputs share a float16, the *unit*. A group's scale is up to `most_steps` of those, and so is its offset.
    block: int = 32
    most_steps: int = 1
    # The codes, if they are not all whole numbers of the span.
    table: tuple[int, ...] = ()

    @property
    def lowest(self) -> int:
        return self.span[0]

    @property
    def highest(self) -> int:
        return self.span[1]

    @property
    def label(self) -> str:
        return self.name.lower()

    def fits(self, inputs: int) -> bool:
        return inputs % self.block == 0


_IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
Q4_0 = BlockType(4, 32, name="Q4_0", span=(-8, 7))
Q5_0 = BlockType(8, 32, name="Q5_0", span=(-16, 15))
Q8_0 = BlockType(8, 32, name="Q8_0", span=(-127, 127))
IQ4_NL = BlockType(8, 32, name="IQ4_NL", span=(-127, 113), table=_IQ4_VALUES)
Q4_K = BlockType(4, 32, symmetric=False, name="Q4_K", span=(-8, 7), block=256, most_steps=63)
Q6_K = BlockType(8, 16, name="Q6_K", span=(-32, 31), block=256, most_steps=127)


@dataclass(frozen=True, kw_only=True)
class BlockWeight(IntegerWeight):
    """The weight `(codes - zeros) * scales - offsets`. The new fields are `[groups, outputs]`."""

    scheme: BlockType
    # How many units each scale is. None where a group is a block.
    steps: np.ndarray | None = None
    offsets: np.ndarray | None = None
    offset_steps: np.ndarray | None = None

    @classmethod
    def holding(cls, weight: IntegerWeight, kind: BlockType) -> "BlockWeight":
        """The same integers, in a type that `holds` them."""
        per_group = len(weight.codes) // len(weight.scales)
        codes = weight.codes if weight.zeros is None else weight.codes - weight.zeros.repeat(per_group, 0)
        return cls(scheme=kind, codes=codes, scales=weight.scales.repeat(per_group // kind.block, 0))

    def floats(self) -> np.ndarray:
        values = super().floats()
        return values if self.offsets is None else values - self.offsets.repeat(len(values) // len(self.offsets), 0)

    def storable(self) -> "BlockWeight":
        """With the nearest scales and offsets that a file holds."""

        def nearest(values: np.ndarray, steps: np.ndarray | None) -> np.ndarray:
            units = self._units(values, steps).astype(np.float32)
            return units if steps is None else units.repeat(len(steps) // len(units), 0) * steps

        offsets = None if self.offsets is None else nearest(self.offsets, self.offset_steps)
        return replace(self, scales=nearest(self.scales, self.steps), offsets=offsets)

    def encoded(self) -> np.ndarray:
        """uint8, `[outputs, bytes of a row]`."""
        kind, outputs = self.scheme, self.codes.shape[1]

        def by_block(values: np.ndarray) -> np.ndarray:
            return np.ascontiguousarray(values.T).reshape(outputs * len(self.codes) // kind.block, -1).view(np.uint8)

        unit, codes = by_block(self._units(self.scales, self.steps)), by_block(self.codes)
        numbers = codes - np.uint8(kind.lowest % 256)
        if kind == Q8_0:
            fields = [unit, codes]
        elif kind == IQ4_NL:
            places = np.zeros(256, np.uint8)
            places[list(kind.table)] = range(16)
            fields = [unit, _packed(places[codes], 4, 16)]
        elif kind == Q4_0:
            fields = [unit, _packed(numbers, 4, 16)]
        elif kind == Q5_0:
            fields = [unit, _packed(numbers >> 4, 1, 1), _packed(numbers & 15, 4, 16)]
        elif kind == Q6_K and self.steps is not None:
            fields = [_packed(numbers & 15, 4, 64), _packed(numbers >> 4, 2, 32), by_block(self.steps), unit]
        else:
            assert self.steps is not None
            assert self.offsets is not None
            assert self.offset_steps is not None
            steps = _six_bits_each(by_block(self.steps), by_block(self.offset_steps))
            fields = [unit, by_block(self._units(self.offsets, self.offset_steps)), steps, _packed(numbers, 4, 32)]
        return np.concatenate(fields, axis=1).reshape(outputs, -1)

    def _units(self, values: np.ndarray, steps: np.ndarray | None) -> np.ndarray:
        if steps is None:
            return values.astype(np.float16)
        shape = len(self.codes) // self.scheme.block, -1, values.shape[1]
        sizes, counts = np.abs(values).reshape(shape).sum(1), np.abs(steps).reshape(shape).sum(1)
        return (sizes / np.maximum(counts, 1)).astype(np.float16)


def holds(kind: BlockType, scheme: Scheme, inputs: int) -> bool:
    """Whether the type has room for the integers of a compressed-tensors layer."""
    bits = {Q4_0: 4, Q5_0: 5, Q8_0: 8}.get(kind, 0)
    return scheme.bits + (not scheme.symmetric) <= bits and (scheme.group_size or inputs) % kind.block == 0


def _packed(numbers: np.ndarray, bits: int, distance: int) -> np.ndarray:
    """A byte holds numbers that lie `distance` apart, the first in its lowest bits."""
    apart = numbers.reshape(len(numbers), -1, 8 // bits, distance)
    shifted = (apart[:, :, place] * np.uint8(1 << bits * place) for place in range(8 // bits))
    return sum(shifted, np.zeros((), np.uint8)).reshape(len(numbers), -1)


def _six_bits_each(steps: np.ndarray, offset_steps: np.ndarray) -> np.ndarray:
    """The first four of each have a byte of their own, and lend its two spare bits to the last four."""
    firsts = [values[:, :4] | values[:, 4:] >> 4 << 6 for values in (steps, offset_steps)]
    return np.concatenate([*firsts, steps[:, 4:] & 15 | offset_steps[:, 4:] << 4], axis=1)
