"""Where each of our tensors lies in a folder's tensors, and putting them back there. Nothing here imports Paddle."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from paddle_sft.formats.file_layout import Naming
from paddle_sft.formats.scaled_weights import FloatFiles, Index
from paddle_sft.formats.tensor_writing import LazyTensor, Tensors
from paddle_sft.models.spec import ExpertsSpec, ModelSpec

Shapes = Mapping[str, tuple[int, ...]]


class Place(NamedTuple):
    """The part of a folder's tensor that is one of ours."""

    name: str
    # Of that whole tensor.
    shape: tuple[int, ...]
    # Along its first axis, if it is a stack.
    expert: int | None = None
    # Which of its outputs are ours, if not all.
    rows: range | None = None
    # Whether its inputs come ahead of its outputs.
    is_transposed: bool = False

    def read(self, files: FloatFiles, index: Index | None) -> np.ndarray:
        if self.expert is None and self.rows is None and not self.is_transposed:
            return files.read(self.name, index)
        first, *others = index or (slice(None),) * (len(self.shape) - (self.expert is not None))
        if self.rows is not None:
            first = slice(self.rows[first].start, self.rows[first].stop, self.rows[first].step)
        within = (*others, first) if self.is_transposed else (first, *others)
        if self.expert is None:
            array = files.read(self.name, within)
        else:
            array = files.read(self.name, (slice(self.expert, self.expert + 1), *within))[0]
        return array.T if self.is_transposed else array


class Stack(NamedTuple):
    """One tensor for all the experts of a layer."""

    # As our name would be.
    name: str
    # For each expert, our names of its gate and up tensors, or of its down tensor.
    members: list[tuple[str, ...]]
    is_interleaved: bool

    def shape(self, of_member: tuple[int, ...]) -> tuple[int, ...]:
        joined = of_member[0] * len(self.members[0]), *of_member[1:]
        return len(self.members), *(joined[::-1] if self.is_interleaved else joined)

    def places(self, naming: Naming, of_member: tuple[int, ...]) -> Iterator[tuple[str, Place]]:
        name, shape, rows = naming.theirs(self.name), self.shape(of_member), of_member[0]
        for expert, members in enumerate(self.members):
            for part, member in enumerate(members):
                in_turn, in_one_run = (
                    range(part, rows * len(members), len(members)),
                    range(part * rows, (part + 1) * rows),
                )
                yield (
                    member,
                    Place(name, shape, expert, in_turn if self.is_interleaved else in_one_run, self.is_interleaved),
                )

    def tensor(self, tensors: Tensors) -> LazyTensor:
        first = tensors[self.members[0][0]]
        shape = self.shape(first.shape)
        if not self.is_interleaved:
            return LazyTensor.joined(shape, [tensors[member] for members in self.members for member in members])

        def expert(members: tuple[str, ...]) -> np.ndarray:
            return np.stack([tensors[member].transposed() for member in members], -1)

        return LazyTensor.joined(shape, [LazyTensor(shape[1:], first.dtype, partial(expert, m)) for m in self.members])


def stacks_of(architecture: ModelSpec, shapes: Shapes) -> Iterator[Stack]:
    """Those that the tensors `shapes` can form. Quantized experts form none."""
    is_interleaved = architecture.layout.stacking == "interleaved"
    for index, layer in enumerate(architecture.layers):
        for mixture in (part for part in layer.parts() if isinstance(part, ExpertsSpec)):
            path, (gate, up, down) = f"model.layers.{index}.{mixture.name}.{mixture.expert.name}", mixture.expert.names
            experts = [f"{path}.{number}" for number in range(mixture.count)]
            modules = [f"{expert}.{name}" for expert in experts for name in (gate, up, down)]
            if any(f"{module}.weight" not in shapes or f"{module}.weight_scale" in shapes for module in modules):
                continue
            for name, parts in (("gate_up_proj", (gate, up)), ("down_proj", (down,))):
                for tensor, suffix in (("weight", ""), ("bias", "_bias")):
                    members = [tuple(f"{expert}.{part}.{tensor}" for part in parts) for expert in experts]
                    if members[0][0] in shapes:
                        yield Stack(f"{path}.{name}{suffix}", members, is_interleaved)


def places_in(found: Shapes, architecture: ModelSpec, shapes: Shapes, naming: Naming) -> dict[str, Place]:
    """Of our tensors `shapes`, in a folder that has the tensors `found`."""
    places = {name: Place(naming.theirs(name), shape) for name, shape in shapes.items()}
    for stack in stacks_of(architecture, shapes):
        if naming.theirs(stack.name) in found:
            places.update(stack.places(naming, shapes[stack.members[0][0]]))
    return places


def in_their_places(tensors: Tensors, architecture: ModelSpec, naming: Naming, is_stacked: bool) -> Tensors:
    stacks = stacks_of(architecture, {name: tensor.shape for name, tensor in tensors.items()}) if is_stacked else ()
    stack_of = {member: stack for stack in stacks for members in stack.members for member in members}
    placed = {}
    for name, tensor in tensors.items():
        if (stack := stack_of.get(name)) is None:
            placed[naming.theirs(name)] = tensor
        elif name == stack.members[0][0]:
            placed[naming.theirs(stack.name)] = stack.tensor(tensors)
    return placed
