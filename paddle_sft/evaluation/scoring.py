"""The loss of each example of a set: by the objective, or by a user's `prediction_step` or `compute_loss`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import paddle

from paddle_sft.data.batch import filler_batch
from paddle_sft.data.chat.token_rows import IGNORED_LABEL
from paddle_sft.errors import InputError
from paddle_sft.evaluation.batches import EvaluationBatches, ForwardPass
from paddle_sft.evaluation.loss import ExampleScores
from paddle_sft.models.layouts import Segments
from paddle_sft.objectives.criterion import Criterion, Occasion
from paddle_sft.objectives.inputs import Inputs, inputs_of

# From a batch to its mean loss, its predictions and its labels. Each may be None.
PredictionStep = Callable[[Inputs], tuple[Any, Any, Any]]


@dataclass(frozen=True)
class Scorer:
    criterion: Criterion
    # Lets the caller follow the progress.
    watch: Callable[[EvaluationBatches], Iterable[list[ForwardPass]]] = iter
    reduce_logits: Callable[[paddle.Tensor, paddle.Tensor], Any] | None = None
    prediction_step: PredictionStep | None = None

    def score(self, batches: EvaluationBatches, keeps_outputs: bool, occasion: Occasion = "held-out") -> ExampleScores:
        """All ranks call this together, and all get the scores of the whole set."""
        model, scores = self.criterion.model, ExampleScores.empty(batches.example_count)
        self.criterion.begin(occasion)
        add = partial(_add_by_hook, scorer=self) if self.prediction_step and occasion == "held-out" else self._add
        fillers = self._missing_passes(batches)
        with model.evaluating():
            for one in (one for passes in self.watch(batches) for one in passes):
                add(scores, one, keeps_outputs=keeps_outputs)
            for _ in range(fillers):
                add(ExampleScores.empty(1), ForwardPass(filler_batch(), [0]), keeps_outputs=False)
        return scores.over_ranks(model.topology.data)

    def _missing_passes(self, batches: EvaluationBatches) -> int:
        """Under stage 3, a shard that is done joins the others' passes. It could not tell which of two models runs."""
        topology = self.criterion.model.topology
        if not (self.criterion.has_reference and topology.degrees.sharding_stage == 3):
            return 0
        if self.reduce_logits:
            raise InputError("preprocess_logits_for_metrics: does not work with a teacher under stage3; use stage2")
        own = sum(map(len, batches))
        return max(topology.shards.gather(own)) - own

    def _add(self, scores: ExampleScores, one: ForwardPass, keeps_outputs: bool) -> None:
        output = self.criterion.loss_of(one.batch)(self.criterion.model)
        owners, best = np.array(one.examples)[output.examples], output.predictions.numpy()
        scores.add(owners, output.losses.numpy(), best == output.targets, output.weights)
        for name, values in output.metrics.items():
            scores.add_metric(name, values.numpy(), output.weights)
        for segment, example in enumerate(one.examples if keeps_outputs else []):
            is_own = output.examples == segment
            scores.keep(
                example, self._reduced(one, segment) if self.reduce_logits else best[is_own], output.targets[is_own]
            )

    def _reduced(self, one: ForwardPass, segment: int) -> Any:
        """In a pass of its own, so that only one example's logits ever exist."""
        own = one.batch.select([segment])
        logits = self.criterion.model(
            paddle.to_tensor(own.input_ids), Segments(own.lengths), paddle.to_tensor(own.scored)
        )
        return self.reduced_row(logits, own.targets)

    def reduced_row(self, logits: Any, labels: np.ndarray) -> Any:
        """What `reduce_logits` makes of one example's, which it gets as a batch of one."""
        if not self.reduce_logits:
            return logits
        given = tuple(map(_as_batch, logits)) if isinstance(logits, tuple) else _as_batch(logits)
        return _each(self.reduce_logits(given, _as_batch(labels)), lambda part: part[0])


def _as_batch(row: paddle.Tensor | np.ndarray) -> paddle.Tensor:
    return (row if isinstance(row, paddle.Tensor) else paddle.to_tensor(row)).unsqueeze(0)


def _add_by_hook(scores: ExampleScores, one: ForwardPass, scorer: Scorer, keeps_outputs: bool) -> None:
    """A hook gives one loss for a batch, which then stands for each of its tokens."""
    batch, inputs = one.batch, dict(one.inputs or inputs_of(one.batch))
    owners, given = np.array(one.examples)[batch.segment_of_targets()], np.atleast_2d(np.asarray(inputs["labels"]))
    assert scorer.prediction_step
    scorer.criterion.behind_hook = None
    loss, predictions, labels = scorer.prediction_step(inputs)
    if loss is None and predictions is None:
        raise InputError("prediction_step: gave neither a loss nor predictions")
    is_scored = (given != IGNORED_LABEL) & (
        np.asarray(mask) != 0 if (mask := _table_mask(inputs)) is not None else True
    )

    def at_scored(part: np.ndarray) -> np.ndarray:
        """Where it has a value for each position, those of the trained ones. Anything else stays as it is."""
        if part.shape[:2] != given.shape:
            return part
        return part[is_scored][:, 0] if part.shape[2:] == (1,) else part[is_scored]

    best = None if predictions is None or isinstance(predictions, tuple | list) else at_scored(np.asarray(predictions))
    if best is not None and best.shape == (len(owners), scorer.criterion.model.architecture.vocab_size):
        best = best.argmax(-1)
    has_tokens = best is not None and best.shape == batch.targets.shape and best.dtype.kind == "i"
    is_correct = np.asarray(best == batch.targets) if has_tokens else np.full(len(owners), np.nan)
    _add_one_loss(scores, one, scorer.criterion, loss, is_correct)
    if not keeps_outputs or predictions is None:
        return
    for row in np.flatnonzero(is_scored.any(1)):

        def of_row(part: np.ndarray, row: int = row) -> np.ndarray:
            return at_scored(part)[is_scored.nonzero()[0] == row] if part.shape[:2] == given.shape else part[row]

        example = int(owners[is_scored[:row].sum()])
        targets = of_row(given if labels is None else np.asarray(labels))
        scores.keep(example, scorer.reduced_row(_each(predictions, of_row), targets), targets)


def _add_one_loss(
    scores: ExampleScores, one: ForwardPass, criterion: Criterion, loss: Any, is_correct: np.ndarray
) -> None:
    """With the objective's further metrics, if the hook has had it compute them."""
    segments, weights, own = one.batch.segment_of_targets(), one.batch.weights, criterion.behind_hook
    if criterion.counts_examples:
        segments, firsts = np.unique(segments, return_index=True)
        weights = None if weights is None else weights[firsts]
        is_correct = own.predictions.numpy() == own.targets if own else np.full(len(segments), np.nan)
    losses, scores.has_losses = np.full(len(segments), 0.0 if loss is None else float(loss)), loss is not None
    scores.add(np.array(one.examples)[segments], losses, is_correct, weights)
    for name, values in own.metrics.items() if own else ():
        scores.add_metric(name, np.full(len(segments), values.numpy().mean()), weights)


def _table_mask(inputs: Inputs) -> Any:
    mask = inputs.get("attention_mask")
    return mask if mask is not None and mask.ndim == 2 else None


def _each(given: Any, take: Callable[[np.ndarray], np.ndarray]) -> Any:
    """A hook may give one array, or several."""
    return (
        tuple(take(np.asarray(part)) for part in given) if isinstance(given, tuple | list) else take(np.asarray(given))
    )
