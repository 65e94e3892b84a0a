"""What every way of updating the weights shares: its interface, and the loss scale of fp16."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import paddle
from paddle import nn

from paddle_sft.config.training_keys import OptimizerKeys
from paddle_sft.models.parameters import StoredState
from paddle_sft.parallel.placement import Held

logger = logging.getLogger(__name__)

GROWTH_WINDOW = 1000


class NonFiniteGradientError(ArithmeticError):
    """All ranks raise it together."""


class LossScale:
    """Keeps small float16 gradients from rounding to zero. Paddle's scaler cannot do that for every kind of update."""

    def __init__(self, value: float) -> None:
        self.value, self.clean_steps = value, 0
        self.uses = 0

    def scale(self, loss: paddle.Tensor) -> paddle.Tensor:
        """What `backward` is to be called on."""
        self.uses += 1
        return loss * self.value

    def count_clean_step(self) -> None:
        self.clean_steps += 1
        if self.clean_steps >= GROWTH_WINDOW:
            self.value, self.clean_steps = 2 * self.value, 0

    def halve(self) -> None:
        self.value, self.clean_steps = max(1.0, self.value / 2), 0
        logger.warning("the gradient overflowed: no update, and the loss scale is now %g", self.value)

    def stored(self) -> dict[str, float]:
        return {"scale": self.value, "clean_steps": self.clean_steps}

    def restore(self, stored: dict[str, Any]) -> None:
        self.value, self.clean_steps = stored["scale"], stored.get("clean_steps", 0)


class Update(ABC):
    """Turns a step's backward passes into new weights. All ranks must make each call together."""

    def __init__(self, model: nn.Layer, config: OptimizerKeys) -> None:
        # What a forward pass is to call: the model, perhaps inside one of fleet's wrappers.
        self.model = model
        self._config = config
        self.loss_scale = LossScale(config.scale_loss) if config.fp16 else None
        # Of the last step, before clipping.
        self.grad_norm = 0.0

    @abstractmethod
    def step(self, backward: Callable[[], None], before_update: Callable[[], None]) -> bool:
        """`backward` runs all passes of the step, and may be called twice. False if the schedule is to wait a step."""

    @abstractmethod
    def learning_rate(self) -> float:
        """Of the next step."""

    @abstractmethod
    def tensors(self) -> Held:
        """This rank's parts of the optimizer's state, as `KIND/NAME` for the weight `NAME`."""

    @abstractmethod
    def counters(self) -> dict[str, Any]:
        """The rest of that state, as JSON values."""

    @abstractmethod
    def load(self, state: StoredState, counters: dict[str, Any]) -> None: ...

    def logs(self) -> dict[str, float]:
        return {"grad_norm": self.grad_norm, **({"loss_scale": self.loss_scale.value} if self.loss_scale else {})}

    def _scale(self) -> float:
        return self.loss_scale.value if self.loss_scale else 1.0

    def _has_overflowed(self) -> bool:
        """By `grad_norm`. At the smallest scale, or with none, the scale is not the cause and the run must stop."""
        if math.isfinite(self.grad_norm):
            return False
        if self.loss_scale is None or self.loss_scale.value <= 1:
            raise NonFiniteGradientError
        self.loss_scale.halve()
        return True
