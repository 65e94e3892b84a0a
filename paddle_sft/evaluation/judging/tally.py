"""`Tally`: the scores of a set's answers, summed for each row, so that an interval can leave out whole rows."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import regex

from paddle_sft.evaluation.intervals import Ratio

_LONGEST_NAME = 40


class Tally:
    def __init__(self, rows: int) -> None:
        self.rows = rows
        self.ratios: dict[str, Ratio] = {}
        # The index of a prompt -> metric -> its amount and size there.
        self._by_prompt: dict[int, dict[str, np.ndarray]] = defaultdict(dict)

    def add(self, name: str, row: int, prompt: int, amount: float, size: float = 1) -> None:
        if name not in self.ratios:
            self.ratios[name] = Ratio(np.zeros(self.rows), np.zeros(self.rows))
        self.ratios[name].amounts[row] += amount
        self.ratios[name].sizes[row] += size
        self._by_prompt[prompt][name] = self._by_prompt[prompt].get(name, 0) + np.array([amount, size], float)

    def scores_of(self, prompt: int) -> dict[str, float]:
        """Averaged over its samples."""
        return {name: float(amount / size) for name, (amount, size) in self._by_prompt[prompt].items()}


def name_parts(texts: Iterable[str]) -> dict[str, str]:
    """For each label or field, what stands for it in a metric's name. No two get the same."""
    parts: dict[str, str] = {}
    for text in sorted(texts):
        stem = part = "_".join(regex.findall(r"\w+", text.lower()))[:_LONGEST_NAME] or "sign"
        number = 1
        while part in parts.values():
            part = f"{stem}_{(number := number + 1)}"
        parts[text] = part
    return parts
