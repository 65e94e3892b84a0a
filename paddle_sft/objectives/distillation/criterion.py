"""A trained token's loss is (1 - ratio) * cross-entropy + ratio * temperature^2 * KL(teacher, student)."""

from collections.abc import Callable
from dataclasses import replace

from paddle_sft.data.batch import Batch
from paddle_sft.models.parallelize import ParallelDecoder
from paddle_sft.objectives.causal_lm import CrossEntropy, tokens_of
from paddle_sft.objectives.criterion import Forward, Losses
from paddle_sft.objectives.reference import Reference


class DistillationLoss(CrossEntropy):
    has_reference = True

    def __init__(self, model: ParallelDecoder, teacher: Reference, ratio: float, temperature: float = 1.0) -> None:
        super().__init__(model)
        self._teacher, self._ratio, self._temperature = teacher, ratio, temperature

    def loss_of(self, batch: Batch) -> Callable[[Forward], Losses]:
        if self.occasion == "choice":
            return super().loss_of(batch)
        targets = self._teacher.soft_targets(batch, self._temperature)

        def losses(forward: Forward) -> Losses:
            scores = forward(*tokens_of(batch, self.model.may_skip_tokens), targets)
            assert scores.divergences is not None
            own, taught = scores.losses, scores.divergences * self._temperature**2
            mixed = own * (1 - self._ratio) + taught * self._ratio
            return replace(Losses.of_tokens(scores, batch), losses=mixed, metrics={"ce_loss": own, "kd_loss": taught})

        return losses
