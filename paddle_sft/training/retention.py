"""Keeping what the model knew: measuring `retain_dataset`, the KL term on it, and the budget `max_forgetting`."""

import logging
import math
from collections.abc import Callable
from functools import cache, cached_property

import paddle

from paddle_sft.config.settings import SFTConfig
from paddle_sft.datasets.packed import PackedDataset
from paddle_sft.evaluation.batches import EvaluationBatches, packed_batches
from paddle_sft.evaluation.evaluator import SetResult
from paddle_sft.evaluation.loss import perplexity
from paddle_sft.evaluation.scoring import Scorer
from paddle_sft.evaluation.sets import EvaluationSet
from paddle_sft.objectives.causal_lm import CrossEntropy
from paddle_sft.objectives.criterion import Criterion, Losses
from paddle_sft.objectives.distillation.criterion import DistillationLoss
from paddle_sft.objectives.starting_model import StartingModel
from paddle_sft.parallel.device import tokens_per_pass, training_tokens_per_pass
from paddle_sft.training.step_losses import StepLosses
from paddle_sft.training.step_plan import ForwardPass, StepPlan

logger = logging.getLogger(__name__)

NAME = "retain"
# The search ends once the scale is known to this share of itself, or after so many measurements.
_PRECISION, _MOST_TRIES = 1 / 32, 12


class Retention:
    """All ranks make each call together."""

    def __init__(self, dataset: PackedDataset, start: StartingModel, config: SFTConfig) -> None:
        self._dataset, self._start, self._config = dataset, start, config
        # With a ratio of 1, its loss is the KL from the starting model.
        self.criterion = DistillationLoss(start.model, start, ratio=1.0)

    # Training

    def begin(self) -> None:
        """A run starts, from whatever the model has become since it was last measured."""
        vars(self).pop("_loss_of_start", None)

    def passes(self, step: int) -> list[ForwardPass]:
        """This rank's share of one more global batch. The rows go round in epochs of their own."""
        if not self._config.retain_kl_weight:
            return []
        self.criterion.begin(step)
        return next(self._plan.rest_of_epoch(step)).passes

    @cached_property
    def _plan(self) -> StepPlan:
        ranks, keys = self._start.model.topology.data, ("per_device_train_batch_size", "gradient_accumulation_steps")
        config = self._dataset.config.replace(**{name: getattr(self._config, name) for name in keys})
        return StepPlan(self._dataset, config, ranks.rank, ranks.size, training_tokens_per_pass(self._config))

    def share(self, losses: Losses, one: ForwardPass, record: StepLosses) -> paddle.Tensor:
        """What the pass adds to all that is minimized. It is logged apart from the loss."""
        divergence = losses.losses.sum() * one.loss_weight
        record.metric_shares.setdefault(f"{NAME}_kl", []).append(divergence.detach())
        # A pipeline expects a gradient for all that a stage has received, which includes the routing of experts.
        idle = 0 if losses.aux_losses is None else losses.aux_losses.sum() * 0
        return divergence * self._config.retain_kl_weight + idle

    # Measuring

    def measure(self) -> SetResult:
        if not self._start.is_known:
            metrics = {"ppl": perplexity(self._loss())}
        else:
            found = self._metrics(self.criterion)
            metrics = {"ppl": found["ppl"], "kl": max(found["kd_loss"], 0.0)}
            metrics["ppl_increase"] = self._forgetting(found["ce_loss"])
        return SetResult(EvaluationSet(NAME, self._dataset), metrics)

    def _forgetting(self, loss: float) -> float:
        return perplexity(loss - self._loss_of_start) - 1

    @cached_property
    def _loss_of_start(self) -> float:
        with self._start.running():
            return self._loss()

    def _loss(self) -> float:
        return self._metrics(CrossEntropy(self._start.model))["loss"]

    def _metrics(self, criterion: Criterion) -> dict[str, float]:
        batches = first_batches(self._dataset, self._config.max_eval_samples, criterion, self._config)
        return Scorer(criterion).score(batches, False).metrics(with_ppl=True)

    # The budget

    def meet_budget(self, measure_task: Callable[[], dict[str, float]]) -> dict[str, float]:
        """Leaves the model with as much of its update as `max_forgetting` allows.

        If that is not all of it, the result has what `measure_task` gave before, as `unscaled_NAME`.
        """
        budget = self._config.max_forgetting
        if budget is None:
            return {}
        # It copies the weights, which a run within its budget may have no need of.
        scaler = cache(lambda: self._start.update_scaler(self._config.save_dtype))

        def forgetting_at(share: float) -> float:
            if share < 1 or self._config.save_dtype:
                scaler()(share)
            return self._forgetting(self._loss())

        if (unscaled := forgetting_at(1.0)) <= budget:
            return {"update_scale": 1.0, "forgetting": unscaled}
        message = "the perplexity of retain_dataset rose by %.1f%%, past max_forgetting: scaling the update back"
        logger.warning(message, 100 * unscaled)
        before = {f"unscaled_{name}": value for name, value in {"forgetting": unscaled, **measure_task()}.items()}
        low, high, forgetting = 0.0, 1.0, math.nan
        for _ in range(_MOST_TRIES):
            if high - low <= _PRECISION * high:
                break
            if (found := forgetting_at(middle := (low + high) / 2)) <= budget:
                low, forgetting = middle, found
            else:
                high = middle
        if low:
            scaler()(low)
        else:
            forgetting = forgetting_at(0.0)
            logger.warning("no part of the update meets max_forgetting; raise that, or set retain_kl_weight")
        return {"update_scale": low, "forgetting": forgetting, **before}


def first_batches(
    dataset: PackedDataset, examples: int | None, criterion: Criterion, config: SFTConfig
) -> EvaluationBatches:
    """This rank's share of the first `examples` of a data set, or of all."""
    first = [[index] for index in range(len(dataset.examples))[:examples]]
    size, ranks = config.per_device_eval_batch_size, criterion.model.topology.data
    return packed_batches(dataset, size, tokens_per_pass(config), ranks, first)
