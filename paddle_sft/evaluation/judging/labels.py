"""Answers that are one of a few labels: their F1, and which label was taken for which."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from paddle_sft.evaluation.intervals import Ratio
from paddle_sft.evaluation.judging.tally import name_parts
from paddle_sft.results import Confusion

_MOST_LABELS, _LONGEST_LABEL = 50, 60


@dataclass(frozen=True)
class Labels:
    # The JSON field that holds them, and what its metrics' names start with. None and empty for whole answers.
    field: str | None
    prefix: str
    names: list[str]

    @classmethod
    def among(cls, references: Sequence[str], field: str | None = None, prefix: str = "") -> "Labels | None":
        """None unless the references are short, and repeat."""
        names = sorted(set(references))
        are_short = all(len(name) <= _LONGEST_LABEL and "\n" not in name for name in names)
        return (
            cls(field, prefix, names)
            if are_short and 2 <= len(names) <= min(_MOST_LABELS, len(references) / 2)
            else None
        )

    def measure(self, answers: Iterable[tuple[int, str, str | None]], rows: int) -> tuple[dict[str, Ratio], Confusion]:
        """`answers` has each one's row, its true label, and what it said."""
        count, place = len(self.names), {name: index for index, name in enumerate(self.names)}
        # The last column is for answers that are no label.
        table, hits, sizes = np.zeros((count, count + 1), int), np.zeros((rows, count)), np.zeros((rows, count + 1))
        for row, reference, said in answers:
            true, given = place[reference], count if said is None else place.get(said, count)
            table[true, given] += 1
            # F1 is twice the hits, over how often the label is true plus how often it is given.
            hits[row, true] += 2 * (true == given)
            sizes[row, true] += 1
            sizes[row, given] += 1
        ratios, parts = {f"{self.prefix}macro_f1": Ratio(hits, sizes[:, :count])}, name_parts(self.names)
        for name, index in place.items():
            ratios[f"{self.prefix}label_{parts[name]}_f1"] = Ratio(hits[:, index], sizes[:, index])
        return ratios, Confusion(self.field, self.names, table.tolist())
