"""What the passes of one step have given, for the log and for naming the rows of a step that is not finite."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import paddle

from paddle_sft.data.batch import Batch
from paddle_sft.errors import RunError
from paddle_sft.objectives.criterion import Losses
from paddle_sft.parallel.topology import Topology
from paddle_sft.parallel.totals import Name, Totals, sum_dtype
from paddle_sft.training.run_state import Sums
from paddle_sft.training.stopping import StopRequest

_MOST_NAMED = 64


@dataclass
class StepLosses:
    """It holds tensors until the step's end, so that no pass has to wait for the device."""

    topology: Topology
    step: int
    # The `file:line` of this rank's rows.
    places: list[str]
    # Whether sets are mixed, and each has a loss of its own in the log.
    has_sources: bool
    shares: list[paddle.Tensor] = field(default_factory=list)
    # The same of what is logged beside the loss, by name.
    metric_shares: dict[str, list[paddle.Tensor]] = field(default_factory=dict)
    # Each pass's batch, and its losses without their graph.
    by_pass: list[tuple[Batch, Losses]] = field(default_factory=list)

    def checked_sums(self, totals: Totals, stop: StopRequest) -> Sums:
        """Over all ranks, which must call this together. They all raise if the loss is not finite.

        The same exchange tells `stop` of the other ranks' signals.
        """
        own: dict[Name, paddle.Tensor | float] = {("signal", str(stop.signal)): 1}
        # Only the last pipeline stage has losses, and tensor-parallel ranks have the same ones.
        if self.topology.tensor.is_first:
            columns = {("loss", ""): self.shares, **{("metric", n): c for n, c in self.metric_shares.items()}}
            own |= {
                name: sum(s.astype(sum_dtype()).sum() for s in column) for name, column in columns.items() if column
            }
            own |= self._by_source()
        kinds: dict[str, dict[str, float]] = defaultdict(dict)
        for (kind, name), total in totals.of(own).items():
            kinds[kind][name] = total
        stop.shared_signal = max(map(int, kinds["signal"]))
        sources = {name: [loss, kinds["source tokens"][name]] for name, loss in kinds["source loss"].items()}
        sums = Sums(steps=1, loss=kinds["loss"].get("", 0.0), metrics=kinds["metric"], sources=sources)
        if not math.isfinite(sums.loss + sums.metrics.get("aux_loss", 0.0)):
            raise self.not_finite("loss")
        return sums

    def _by_source(self) -> dict[Name, paddle.Tensor | float]:
        sums: dict[Name, paddle.Tensor | float] = defaultdict(float)
        for batch, output in (pair for pair in self.by_pass if self.has_sources and pair[0].sources):
            sources, losses = np.array(batch.sources)[output.examples], output.losses.astype(sum_dtype())
            weights = np.ones(len(sources)) if output.weights is None else output.weights.astype(np.float64)
            for source in sorted(set(sources[weights > 0].tolist())):
                own = weights * (sources == source)
                sums["source loss", source] += (losses * paddle.to_tensor(own.astype(sum_dtype()))).sum()
                sums["source tokens", source] += float(own.sum())
        return sums

    def not_finite(self, what: str) -> RunError:
        """Every rank must call this."""
        own = [
            batch.places[segment]
            for batch, output in self.by_pass
            for segment in np.unique(output.examples[~np.isfinite(output.losses.numpy())])
            if batch.places
        ]
        culprits, places = map(_listed, zip(*self.topology.world.gather((own, self.places)), strict=True))
        return RunError(
            f"the {what} of step {self.step} is not finite, so the run stopped and saved nothing of that step. "
            + (f"Rows with such a loss: {culprits}. " if culprits else "")
            + (f"Rows of the step: {places}. " if places else "")
            + "Check these rows; if they are sound, lower learning_rate, or use bf16 in place of fp16"
        )


def _listed(of_ranks: tuple[list[str], ...]) -> str:
    places = {place for of_rank in of_ranks for place in of_rank}
    ordered = sorted(places, key=lambda place: (place.rpartition(":")[0], len(place), place))
    rest = len(ordered) - _MOST_NAMED
    return ", ".join(ordered[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")
