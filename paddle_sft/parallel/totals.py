"""Named numbers, summed over the ranks in one exchange."""

from collections.abc import Mapping

import paddle

from paddle_sft.parallel.device import device_kind
from paddle_sft.parallel.group import Group

# A kind of number, and which one.
Name = tuple[str, str]


def sum_dtype() -> str:
    """An accelerator may have no float64."""
    return "float64" if device_kind() == "cpu" else "float32"


class Totals:
    """The ranks need not have the same names. They tell each other only when one has a name that is new to all."""

    def __init__(self, ranks: Group) -> None:
        self._ranks = ranks
        self._names: list[Name] = []

    def of(self, own: Mapping[Name, paddle.Tensor | float]) -> dict[Name, float]:
        """Under each name that any rank has given. All call this together, and wait for the device once."""
        if self._ranks.size == 1:
            self._names = list(own)
        names, dtype = self._names, sum_dtype()
        numbers = [*(own.get(name, 0) for name in names), *(name in own for name in names), len(own.keys() - names)]
        vector = paddle.stack(
            [n.astype(dtype) if isinstance(n, paddle.Tensor) else paddle.full([], float(n), dtype) for n in numbers]
        )
        *sums, new_names = self._ranks.sum_(vector).tolist()
        if new_names:
            self._names = sorted(set(names).union(*self._ranks.gather(list(own))))
            return self.of(own)
        return {name: total for name, total, givers in zip(names, sums, sums[len(names) :], strict=False) if givers}
