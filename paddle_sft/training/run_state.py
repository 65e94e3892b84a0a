"""What a run gathers beside its weights. A checkpoint holds it, so a resumed run reports as an unbroken one."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from paddle_sft.evaluation.loss import loss_metrics
from paddle_sft.training.best import KeepBest
from paddle_sft.training.results import Baseline


@dataclass
class Sums:
    steps: int = 0
    loss: float = 0.0
    tokens: int = 0
    examples: int = 0
    seconds: float = 0.0
    # The sum of each step's mean, of what is logged beside the loss.
    metrics: dict[str, float] = field(default_factory=dict)
    # Where sets are mixed: name -> summed loss and trained tokens.
    sources: dict[str, list[float]] = field(default_factory=dict)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Sums":
        """The first release had one such metric, in a field of its own."""
        fields = {name: value for name, value in stored.items() if name != "aux_loss"}
        return cls(**{"metrics": {"aux_loss": stored["aux_loss"]} if stored.get("aux_loss") else {}, **fields})

    def add(self, other: "Sums") -> None:
        for name in vars(other).keys() - {"sources", "metrics"}:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for name, value in other.metrics.items():
            self.metrics[name] = self.metrics.get(name, 0.0) + value
        for source, sums in other.sources.items():
            self.add_to_source(source, *sums)

    def add_to_source(self, source: str, loss: float, tokens: float) -> None:
        sums = self.sources.setdefault(source, [0.0, 0])
        sums[0] += loss
        sums[1] += tokens


@dataclass
class Meter:
    """It is stored in checkpoints, so that a resumed run reports what an unbroken one would."""

    run: Sums = field(default_factory=Sums)
    since_log: Sums = field(default_factory=Sums)

    @classmethod
    def from_json(cls, stored: dict[str, dict]) -> "Meter":
        return cls(Sums.from_json(stored["run"]), Sums.from_json(stored["since_log"]))

    def add_step(self, step: Sums) -> None:
        self.run.add(step)
        self.since_log.add(step)

    def take_log(self, with_ppl: bool) -> dict[str, float]:
        sums, self.since_log = self.since_log, Sums()
        loss = sums.loss / sums.steps
        metrics = {name: total / sums.steps for name, total in sums.metrics.items()}
        sources = {f"loss_{name}": total / tokens for name, (total, tokens) in sorted(sums.sources.items())}
        speed = sums.tokens / sums.seconds
        return {**loss_metrics(loss, metrics, with_ppl), **metrics, **sources, "tokens_per_second": speed}

    def summary(self) -> dict[str, float]:
        return {
            "train_loss": self.run.loss / self.run.steps,
            "train_tokens": self.run.tokens,
            "train_tokens_per_second": self.run.tokens / self.run.seconds,
            "train_samples_per_second": self.run.examples / self.run.seconds,
            "train_steps_per_second": self.run.steps / self.run.seconds,
        }


@dataclass
class RunState:
    best: KeepBest
    meter: Meter = field(default_factory=Meter)
    baseline: Baseline = field(default_factory=Baseline)
    # Steps of the plan that were left out, because a callback ended their epoch.
    skipped_steps: int = 0

    def stored(self) -> dict[str, Any]:
        return {
            "best": self.best.stored(),
            "meter": asdict(self.meter),
            "baseline": asdict(self.baseline),
            "skipped_steps": self.skipped_steps,
        }

    def restore(self, record: dict[str, Any], checkpoint: Path) -> None:
        self.best.restore(record["best"], checkpoint)
        self.meter, self.baseline = Meter.from_json(record["meter"]), Baseline(**record["baseline"])
        self.skipped_steps = record.get("skipped_steps", 0)
