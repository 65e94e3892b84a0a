"""Several models on the same rows: each metric's interval, its paired difference, and the answers that differ."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from paddle_sft.evaluation.intervals import (
    TOO_LITTLE,
    Ratio,
    estimate,
    paired_difference,
    share_interval,
    unseen_share,
    verdict,
)
from paddle_sft.files import JsonObject
from paddle_sft.results import ComparedModel, Confusion, Difference, Interval

if TYPE_CHECKING:
    from paddle_sft.evaluation.evaluator import SetResult

# Two equally good models differ in the same direction on 5 rows out of 5 more than once in 20 times.
_FEWEST_DIFFERING_ROWS = 6
# The first of these that an answer has says whether it is right. Otherwise its first score does.
_DECIDING = ("tool_call_accuracy", "no_call_accuracy", "json_field_accuracy", "label_accuracy")


@dataclass(frozen=True)
class Measured:
    """What is kept of one model once it is out of memory. The metrics have their prefixes."""

    name: str
    metrics: dict[str, float]
    by_row: dict[str, Ratio]
    # For a loss and a token accuracy, what they were computed on. Two compare only if this is the same.
    bases: dict[str, int]
    # The names of the metrics that judge the model.
    compared: list[str]
    # The set, the row's index there, and the number of an earlier message -> the record of the answer.
    turns: dict[tuple[str, int, int | None], JsonObject]
    confusions: list[tuple[str, Confusion]]

    @classmethod
    def of(cls, name: str, objective: str, metrics: dict[str, float], results: Sequence["SetResult"]) -> "Measured":
        made = cls(name, metrics, {}, {}, [], {}, [])
        for result in results:
            rows, prefix = result.rows, f"{result.rows.prefix('eval')}_"
            of_tokens, basis = _token_ratios(result, objective)
            made.by_row.update({prefix + metric: ratio for metric, ratio in (of_tokens | result.by_row).items()})
            made.bases.update({prefix + metric: basis for metric in of_tokens})
            # A perplexity says no more than its loss.
            made.compared.extend(
                prefix + metric for metric in result.metrics if metric not in ("ppl", "tokens", "pairs")
            )
            for position, record in zip(sorted(rows.positions), result.answers, strict=True):
                place = {"set": rows.name, "file": record["file"], "line": record["line"]}
                for turn in [*record.get("earlier_calls", ()), record]:
                    made.turns[rows.name, position, turn.get("message")] = turn | place
            made.confusions.extend((rows.name, confusion) for confusion in result.confusions)
        if "eval_retain_ppl" in metrics and "eval_retain_loss" not in metrics:
            made.compared.append("eval_retain_ppl")
        return made

    def beside(self, first: "Measured | None") -> ComparedModel:
        intervals = {name: _interval(name, ratio, self._is_loss(name)) for name, ratio in self.by_row.items()}
        differences = self._differences(first) if first else None
        return {"model": self.name, "metrics": self.metrics, "ci95": intervals, "versus_first": differences}

    def _differences(self, first: "Measured") -> dict[str, Difference]:
        shared = (name for name in self.compared if name in first.compared)
        return {name: self._difference(name, first) for name in shared if self.bases.get(name) == first.bases.get(name)}

    def _is_loss(self, name: str) -> bool:
        return name in self.bases and name.endswith("loss")

    def _difference(self, name: str, first: "Measured") -> Difference:
        ours, theirs = self.by_row.get(name), first.by_row.get(name)
        if not (ours and theirs and ours.sizes.shape == theirs.sizes.shape):
            change = self.metrics[name] - first.metrics[name]
            return {"difference": change, "difference_ci95": None, "groups": 0, "verdict": None}
        rows = ours.counts | theirs.counts
        ours, theirs = ours.of_groups(rows), theirs.of_groups(rows)
        difference = paired_difference(ours, theirs)
        if difference.margin == 0 and not self._is_loss(name):
            # All rows changed alike, but other rows may not.
            difference = difference._replace(margin=unseen_share(int(rows.sum())) * (1 + abs(difference.value)))
        word = verdict(difference, theirs.value, lower_is_better=self._is_loss(name))
        changes = (ours.amounts != theirs.amounts) | (ours.sizes != theirs.sizes)
        differing = changes.reshape(len(changes), -1).any(1).sum()
        interval = difference.interval
        return {
            "difference": difference.value,
            "difference_ci95": interval if self._is_loss(name) else _within(interval, -1, 1),
            "groups": int(rows.sum()),
            "verdict": TOO_LITTLE if word in ("better", "worse") and differing < _FEWEST_DIFFERING_ROWS else word,
        }


def differing_answers(models: Sequence[Measured]) -> tuple[list[JsonObject], int]:
    """The prompts that got different answers, and how many all models answered. Right beside wrong comes first."""
    shared = [key for key in models[0].turns if all(key in model.turns for model in models)]
    found = []
    for key in shared:
        turns = [model.turns[key] for model in models]
        shown = [{name: turn[name] for name in ("output", "samples", "scores") if name in turn} for turn in turns]
        if any(answer != shown[0] for answer in shown):
            answers = [
                {"model": model.name, **answer, "score": _deciding_score(turn)}
                for model, answer, turn in zip(models, shown, turns, strict=True)
            ]
            asked = ("set", "file", "line", "message", "prompt", "tgt")
            found.append({name: turns[0][name] for name in asked if name in turns[0]} | {"answers": answers})
    return sorted(found, key=_spread, reverse=True), len(shared)


def _deciding_score(turn: JsonObject) -> float | None:
    scores = turn.get("scores")
    if scores is None:
        # A multiple-choice question.
        return float(turn["output"] == turn["tgt"])
    names = [name for name in (*_DECIDING, *scores) if name in scores and name != "stop_rate"]
    return scores[names[0]] if names else None


def _spread(row: JsonObject) -> float:
    scores = [answer["score"] for answer in row["answers"] if answer["score"] is not None]
    return max(scores, default=0) - min(scores, default=0)


def _token_ratios(result: "SetResult", objective: str) -> tuple[dict[str, Ratio], int]:
    """The loss and the token accuracy of each row, and a hash of the tokens that they are of."""
    rows, scores, basis = result.rows, result.scores, xxhash.xxh3_64(objective.encode())
    if not (scores and rows.dataset):
        return {}, 0
    owners = []
    for example in rows.dataset.examples:
        owners.append(rows.answered[example.row])
        basis.update(np.append(example.ids[example.trained], owners[-1]).astype(np.int64).tobytes())
    losses, correct, tokens = (
        np.bincount(owners, scores.weights * values, len(rows.rows))
        for values in (scores.losses, scores.correct, scores.tokens)
    )
    ratios = {"loss": Ratio(losses, tokens), "accuracy": Ratio(correct, tokens)}
    return {name: ratio for name, ratio in ratios.items() if name in result.metrics}, basis.intdigest()


def _interval(name: str, ratio: Ratio, is_loss: bool) -> Interval:
    ratio = ratio.of_groups(ratio.counts)
    own = estimate(ratio)
    if is_loss:
        return _within(own.interval, 0, np.inf)
    # The bound for rows that are all right or all wrong does not hold for an F1.
    return None if name.endswith("_f1") and own.value in (0, 1) else share_interval(own, len(ratio.sizes))


def _within(interval: Interval, low: float, high: float) -> Interval:
    return interval and [float(np.clip(end, low, high)) for end in interval]
