"""What scoring keeps of each example, and from that a set's loss, perplexity, token accuracy and predictions."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from paddle_sft.data.chat.token_rows import IGNORED_LABEL
from paddle_sft.parallel.group import Group


def perplexity(loss: float) -> float:
    """Capped where it would overflow, so that it can always be written as JSON."""
    return math.exp(min(loss, 700.0))


def loss_metrics(loss: float, others: Mapping[str, float], with_ppl: bool) -> dict[str, float]:
    """`others` are the objective's further means. Where the loss has more terms, `ce_loss` gives the perplexity."""
    return {"loss": loss, **({"ppl": perplexity(others.get("ce_loss", loss))} if with_ppl else {})}


@dataclass
class ExampleScores:
    """What scoring has found so far. Each array is `[examples]`."""

    # For each example: its summed loss, its trained tokens, and how many of those were the likeliest.
    # The last is not a number where a user's hook predicts no tokens.
    losses: np.ndarray
    tokens: np.ndarray
    correct: np.ndarray
    # Its row's `weight_field`, which the three are multiplied by in the metrics of the set.
    weights: np.ndarray
    # Only where asked for: example -> what the model gave at its trained positions, and the true tokens.
    outputs: dict[int, tuple[Any, np.ndarray]] = field(default_factory=dict)
    # A user's hook may give none.
    has_losses: bool = True
    # The weighted sum of each further metric of the objective.
    metric_sums: dict[str, float] = field(default_factory=dict)

    @classmethod
    def empty(cls, examples: int) -> "ExampleScores":
        return cls(np.zeros(examples), np.zeros(examples, np.int64), np.zeros(examples), np.zeros(examples))

    def add(
        self, owners: np.ndarray, losses: np.ndarray, is_correct: np.ndarray, weights: np.ndarray | None = None
    ) -> None:
        """`owners` names the example of each token, and `weights` are those of its batch."""
        self.weights[owners] = 1 if weights is None else weights
        np.add.at(self.losses, owners, losses)
        np.add.at(self.tokens, owners, 1)
        np.add.at(self.correct, owners, is_correct)

    def add_metric(self, name: str, values: np.ndarray, weights: np.ndarray | None = None) -> None:
        self.metric_sums[name] = self.metric_sums.get(name, 0.0) + float(
            np.sum(values * (1 if weights is None else weights))
        )

    def keep(self, example: int, output: Any, targets: np.ndarray) -> None:
        """A row of a user's table may hold several sequences, which come one by one."""
        if (before := self.outputs.get(example)) and not isinstance(output, tuple):
            output, targets = np.concatenate([before[0], output]), np.concatenate([before[1], targets])
        self.outputs[example] = output, targets

    def over_ranks(self, ranks: Group) -> "ExampleScores":
        parts = ranks.gather(self)
        names = ("losses", "tokens", "correct", "weights")
        sums = {name: np.sum([getattr(part, name) for part in parts], axis=0) for name in names}
        outputs = {index: output for part in parts for index, output in part.outputs.items()}
        has_losses = all(part.has_losses for part in parts)
        whole = ExampleScores(**sums, outputs=dict(sorted(outputs.items())), has_losses=has_losses)
        for name, total in (pair for part in parts for pair in part.metric_sums.items()):
            whole.add_metric(name, np.array(total))
        return whole

    def metrics(self, with_ppl: bool, unit: str = "tokens") -> dict[str, float]:
        losses, tokens, correct = (
            float((self.weights * one).sum()) for one in (self.losses, self.tokens, self.correct)
        )
        loss, accuracy = losses / tokens, correct / tokens
        others = {name: total / tokens for name, total in self.metric_sums.items()}
        metrics = loss_metrics(loss, others, with_ppl) if self.has_losses else {}
        metrics |= {} if math.isnan(accuracy) else {"accuracy": accuracy}
        return {**metrics, **others, unit: int(self.tokens.sum())}


def padded_table(parts: Iterable[np.ndarray]) -> np.ndarray:
    """Stacks `[rows, width, ...]` arrays of different widths, padded with -100, as PaddleNLP's callers expect."""
    parts = list(parts)
    if parts[0].ndim == 1:
        return np.concatenate(parts)
    shape = sum(map(len, parts)), max(part.shape[1] for part in parts), *parts[0].shape[2:]
    table, top = np.full(shape, IGNORED_LABEL, np.result_type(np.int8, *{part.dtype for part in parts})), 0
    for part in parts:
        table[top : top + len(part), : part.shape[1]] = part
        top += len(part)
    return table
