"""Distillation as an `Objective`. Nothing here imports Paddle."""

from typing import TYPE_CHECKING

from paddle_sft.config.keys import Keys
from paddle_sft.config.settings import SFTConfig
from paddle_sft.objectives.base import LoadFrozen, Objective

if TYPE_CHECKING:
    from paddle_sft.models.parallelize import ParallelDecoder
    from paddle_sft.objectives.criterion import Criterion


class Distillation(Objective[Keys]):
    name = "distillation"
    frozen_key = "teacher_model_name_or_path"

    def criterion(self, model: "ParallelDecoder", config: SFTConfig, load: LoadFrozen) -> "Criterion":
        from paddle_sft.objectives.distillation.criterion import DistillationLoss

        return DistillationLoss(model, load(self.frozen_key), config.kd_ratio, config.kd_temperature)
