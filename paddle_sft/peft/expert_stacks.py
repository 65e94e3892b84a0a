"""LoRA on routed experts. We adapt each expert's linear layers, and peft adapts one tensor for all of a layer's.

Its A is `[experts * rank, inputs]` and its B `[outputs, rank * experts]`. Where the tensor joins gate and up, their
two updates lie side by side in one of twice the rank, whose B is zero where the one would reach the other's outputs.
Nothing here imports Paddle.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from paddle_sft.formats.tensor_writing import LazyTensor
from paddle_sft.models.spec import ExpertsSpec, ModelSpec

Read = Callable[[], np.ndarray]


@dataclass(frozen=True)
class ExpertStack:
    """A layer's `gate_up_proj` or `down_proj`, as transformers 5 holds it."""

    # Such as `model.layers.0.mlp.experts`.
    module: str
    parameter: str
    count: int
    # The names of an expert's linear layers in it, and the size of each.
    parts: tuple[str, ...]
    inputs: int
    outputs: int
    is_interleaved: bool

    @property
    def name(self) -> str:
        return f"{self.module}.{self.parameter}"

    def linears(self, parts: Sequence[str] | None = None) -> list[str]:
        parts = self.parts if parts is None else parts
        return [f"{self.module}.{expert}.{part}" for expert in range(self.count) for part in parts]

    def shapes(self, rank: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """Of peft's A and B."""
        return (self.count * rank, self.inputs), (len(self.parts) * self.outputs, rank * self.count)

    def joined_a(self, own: Sequence[LazyTensor]) -> LazyTensor:
        """`own` is in the order of `linears`."""
        return LazyTensor.joined((len(own) * own[0].shape[0], self.inputs), own)

    def joined_b(self, own: Sequence[LazyTensor], parts: Sequence[str], is_writer: bool) -> LazyTensor:
        rank = own[0].shape[1]
        shape = self.shapes(rank * len(parts))[1]

        def read() -> np.ndarray:
            whole = np.zeros((shape[0], len(parts), rank, self.count), own[0].dtype)
            for number, tensor in enumerate(own):
                expert, place = divmod(number, len(parts))
                whole[self._rows(parts[place]), place, :, expert] = tensor.read()
            return whole.reshape(shape)

        # The other ranks only send their shares of the pieces.
        return LazyTensor(shape, own[0].dtype, read, pieces=() if is_writer else own)

    def split(self, a: Read, b: Read, apart: Sequence[str]) -> Iterator[tuple[str, Read, Read]]:
        """Each linear layer, with its A and B. `apart` is the parts that were joined. With none, all share one A."""

        def own_a(expert: int, place: int) -> np.ndarray:
            return a().reshape(self.count, len(apart) or 1, -1, self.inputs)[expert, place]

        def own_b(expert: int, place: int, part: str) -> np.ndarray:
            whole = b()
            return whole.reshape(len(whole), len(apart) or 1, -1, self.count)[self._rows(part), place, :, expert]

        for expert in range(self.count):
            for part in apart or self.parts:
                place = apart.index(part) if apart else 0
                linear = f"{self.module}.{expert}.{part}"
                yield linear, partial(own_a, expert, place), partial(own_b, expert, place, part)

    def _rows(self, part: str) -> slice:
        place = self.parts.index(part)
        if self.is_interleaved:
            return slice(place, None, len(self.parts))
        return slice(place * self.outputs, (place + 1) * self.outputs)


def mixtures_of(architecture: ModelSpec) -> dict[str, ExpertsSpec]:
    """By name, such as `model.layers.0.mlp`."""
    parts = ((index, part) for index, layer in enumerate(architecture.layers) for part in layer.parts())
    return {f"model.layers.{index}.{part.name}": part for index, part in parts if isinstance(part, ExpertsSpec)}


def router_names(architecture: ModelSpec) -> set[str]:
    return {f"{name}.{mixture.router.name}" for name, mixture in mixtures_of(architecture).items()}


def expert_stacks(architecture: ModelSpec) -> list[ExpertStack]:
    """In transformers' order. peft wraps their module once for each that it adapts, so the first is innermost."""
    stacks, is_interleaved = [], architecture.layout.stacking == "interleaved"
    for name, mixture in mixtures_of(architecture).items():
        expert, count = mixture.expert, mixture.count
        module, hidden, width = f"{name}.{expert.name}", expert.hidden_size, expert.intermediate_size
        stacks.append(ExpertStack(module, "gate_up_proj", count, expert.names[:2], hidden, width, is_interleaved))
        stacks.append(ExpertStack(module, "down_proj", count, expert.names[2:], width, hidden, is_interleaved))
    return stacks
