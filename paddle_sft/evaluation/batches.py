"""This rank's share of an evaluation set, as forward passes. Over all ranks, each example comes once."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from paddle_sft.data.batch import Batch, slice_by_tokens
from paddle_sft.datasets.packed import PackedDataset
from paddle_sft.errors import InputError
from paddle_sft.objectives.inputs import Inputs, Table, as_tensors, check_shifted, read_table
from paddle_sft.parallel.group import Group

Collator = Callable[[list[Any]], Mapping[str, Any]]


class ForwardPass(NamedTuple):
    batch: Batch
    # Which example of the set each of its segments is.
    examples: list[int]
    # As a user's collator or loader gave it, for their hooks.
    inputs: Inputs | None = None


@dataclass(frozen=True)
class EvaluationBatches:
    """Each item is the passes of one batch."""

    units: Sequence[Any]
    batch_size: int
    passes: Callable[[Any], list[ForwardPass]]
    # Of all ranks.
    example_count: int

    def __len__(self) -> int:
        return math.ceil(len(self.units) / self.batch_size)

    def __iter__(self) -> Iterator[list[ForwardPass]]:
        for start in range(0, len(self.units), self.batch_size):
            yield self.passes(self.units[start : start + self.batch_size])


def packed_batches(
    dataset: PackedDataset, batch_size: int, max_tokens: int, ranks: Group, packs: Sequence[list[int]] | None = None
) -> EvaluationBatches:
    """Of the data set's own packs, unless `packs` lists others."""
    packs = dataset.packs if packs is None else packs

    def passes(numbers: Sequence[int]) -> list[ForwardPass]:
        indices = [int(index) for number in numbers for index in packs[number]]
        examples = [dataset.examples[index] for index in indices]
        return [
            ForwardPass(Batch.of([examples[member] for member in members]), [indices[member] for member in members])
            for members in slice_by_tokens(examples, max_tokens)
        ]

    return EvaluationBatches(range(len(packs))[ranks.rank :: ranks.size], batch_size, passes, len(dataset.examples))


@dataclass(frozen=True)
class OwnBatches:
    """Reads a user's batches, in which a row of the table is an example. As in PaddleNLP, their labels are shifted."""

    vocabulary: int
    ranks: Group
    # A hook gets each batch whole, with whatever names it has.
    is_for_hook: bool

    def collated(self, items: Sequence[Any], collator: Collator, batch_size: int) -> EvaluationBatches:
        def passes(indices: Sequence[int]) -> list[ForwardPass]:
            inputs, table = self._read(collator([items[index] for index in indices]), "eval_data_collator")
            if len(table.is_token) > len(indices):
                raise InputError(f"eval_data_collator: made {len(table.is_token)} rows of {len(indices)} items")
            return self._passes(inputs, table, indices)

        return EvaluationBatches(range(len(items))[self.ranks.rank :: self.ranks.size], batch_size, passes, len(items))

    def loaded(self, loader: Iterable[Any]) -> EvaluationBatches:
        """Each data rank's loader has its own rows. The set's order is that of taking their batches in turn."""
        own = [self._read(batch, "get_eval_dataloader") for batch in loader]
        of_ranks = self.ranks.gather([len(table.is_token) for _, table in own])
        sizes = np.zeros((max(map(len, of_ranks)), self.ranks.size), np.int64)
        for rank, of_rank in enumerate(of_ranks):
            sizes[: len(of_rank), rank] = of_rank
        starts = (sizes.cumsum().reshape(sizes.shape) - sizes)[:, self.ranks.rank].tolist()

        def passes(numbers: Sequence[int]) -> list[ForwardPass]:
            (inputs, table), start = own[numbers[0]], starts[numbers[0]]
            return self._passes(inputs, table, range(start, start + len(table.is_token)))

        return EvaluationBatches(range(len(own)), 1, passes, int(sizes.sum()))

    def _read(self, given: Any, origin: str) -> tuple[Inputs, Table]:
        inputs = as_tensors(given, origin)
        table = read_table(inputs, self.vocabulary, origin, is_strict=not self.is_for_hook)
        if not self.is_for_hook:
            check_shifted(table.batch, origin)
        return inputs, table

    def _passes(self, inputs: Inputs, table: Table, indices: Sequence[int]) -> list[ForwardPass]:
        batch, examples = table.batch, [indices[row] for row in table.rows]
        if self.is_for_hook:
            return [ForwardPass(batch, examples, inputs)] * bool(len(batch.targets))
        scored = np.unique(batch.segment_of_targets()).tolist()
        return [ForwardPass(batch.select([segment]), [examples[segment]]) for segment in scored]
