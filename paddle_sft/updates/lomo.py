"""LOMO and AdaLomo: each weight is updated inside the backward pass, and its gradient is freed at once."""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import paddle
from paddle.optimizer.lr import LRScheduler

from paddle_sft.config.settings import SFTConfig
from paddle_sft.models.decoder import Decoder
from paddle_sft.models.parameters import StoredParameter, stored_parameters, whole_tensors
from paddle_sft.models.tensor_files import TensorFiles
from paddle_sft.parallel.part import Part, sum_of_squares
from paddle_sft.parallel.sharding import averaged_gradient, free_gradient, held_values, ranks_with_same_gradient
from paddle_sft.updates.clipping import NonFiniteGradientError
from paddle_sft.updates.loss_scale import LossScale
from paddle_sft.updates.rules import RULES, AdamW, Rule
from paddle_sft.updates.schedules import create_adapter_schedule

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Weight:
    stored: StoredParameter
    rule: Rule
    # The ranks that get the same gradient.
    copies: int
    schedule: LRScheduler
    # Beside a base that is trained, an adapter is left out of the norm and of all clipping.
    is_clipped: bool


class FusedUpdate:
    """PaddleNLP's loop takes this for the optimizer, and finds nothing left to do after `update`."""

    def __init__(self, model: Decoder, config: SFTConfig, schedule: LRScheduler, total_steps: int) -> None:
        self._model, self._config, self._schedule = model, config, schedule
        self._adapter_schedule = create_adapter_schedule(config, total_steps) if model.adapter else schedule
        self.last_norm = 0.0
        self._updates = 0
        self.loss_scale = LossScale(config.scale_loss) if config.fp16 else None
        trained = [stored for stored in stored_parameters(model).values() if not stored.parameter.stop_gradient]
        # About the order in which the backward pass is done with them.
        self._weights = [self._weight(stored) for stored in reversed(trained)]
        for stored in trained:
            free_gradient(stored.parameter)
            _listen_to(stored.parameter)

    def _weight(self, stored: StoredParameter) -> _Weight:
        topology, adapter = self._model.topology, self._model.adapter
        part, copies = Part(stored.placement, topology), ranks_with_same_gradient(stored.parameter, topology, False)
        if adapter and adapter.spec.trains(stored.name):
            return _Weight(stored, AdamW(part, self._config), copies, self._adapter_schedule, not adapter.trains_base)
        return _Weight(stored, RULES[self._config.optim](part, self._config), copies, self._schedule, True)

    def update(self, forward: Callable[[], paddle.Tensor]) -> None:
        """`forward` gives this rank's loss, the same one each time that it is called."""
        max_norm, factor = self._config.max_grad_norm, 1.0
        self._adapter_schedule.step(self._schedule.last_epoch)
        measures_first = max_norm > 0 or self.loss_scale is not None
        if measures_first:
            self.last_norm = self._backward(forward(), lambda weight, grad: None)
            if not math.isfinite(self.last_norm):
                self._skip_overflow()
                return
            factor = min(1.0, max_norm / (self.last_norm + 1e-6)) if max_norm else 1.0
        self._updates += 1
        self.last_norm = self._backward(forward(), lambda weight, grad: self._apply(weight, grad, factor))
        if not math.isfinite(self.last_norm):
            raise NonFiniteGradientError
        if self.loss_scale:
            self.loss_scale.count_clean_step()

    def logs(self) -> dict[str, float]:
        return {"grad_norm": self.last_norm, **({"loss_scale": self.loss_scale.scale} if self.loss_scale else {})}

    def step(self) -> None:
        """`update` has done it."""

    def clear_grad(self, set_to_zero: bool = True) -> None:
        """None is kept."""

    def _skip_overflow(self) -> None:
        if not (self.loss_scale and self.loss_scale.halve()):
            raise NonFiniteGradientError
        logger.warning("the gradient overflowed: no update, and the loss scale is now %g", self.loss_scale.scale)

    def _backward(self, loss: paddle.Tensor, use: Callable[[_Weight, paddle.Tensor], None]) -> float:
        """Hands each gradient to `use`, averaged over the data ranks and unscaled. Returns the norm of them all."""
        topology, scale = self._model.topology, self.loss_scale.scale if self.loss_scale else 1.0
        waiting, ready, squares = deque(self._weights), set(), []

        @paddle.no_grad()
        def take_next() -> None:
            weight = waiting.popleft()
            if (grad := averaged_gradient(weight.stored.parameter, topology)) is not None:
                if scale != 1:
                    grad.scale_(1 / scale)
                # Times 0, what is not finite still shows.
                squares.append(sum_of_squares(grad) * (weight.is_clipped / weight.copies))
                use(weight, grad)
                free_gradient(weight.stored.parameter)

        def on_gradient(name: str) -> None:
            # The order of the backward pass depends on a rank's rows, but all must exchange the same weight.
            ready.add(name)
            while waiting and waiting[0].stored.parameter.name in ready:
                take_next()

        self._tell_of_gradients(on_gradient)
        try:
            (loss * scale).backward()
        finally:
            self._tell_of_gradients(None)
        while waiting:
            take_next()
        return math.sqrt(float(topology.world.sum_(paddle.add_n(squares))))

    def _tell_of_gradients(self, listener: Callable[[str], None] | None) -> None:
        for weight in self._weights:
            weight.stored.parameter.gradient_listener.call = listener

    def _apply(self, weight: _Weight, grad: paddle.Tensor, factor: float) -> None:
        if weight.is_clipped and (limit := self._config.clip_grad_value):
            grad.clip_(-limit, limit)
        if weight.is_clipped and factor < 1:
            grad.scale_(factor)
        held = held_values(weight.stored.parameter)
        values = held if held.dtype == paddle.float32 else held.astype("float32")
        rate = float(weight.schedule()) * weight.stored.parameter.optimize_attr["learning_rate"]
        weight.rule.apply(values, grad, rate, self._updates)
        if values is not held:
            held.copy_(values.astype(held.dtype), False)

    # Checkpoints

    def tensors(self) -> Iterator[tuple[str, Any]]:
        """On the first rank. Every rank must run the iterator out."""
        held = {name: (stored.placement, stored.parameter) for name, stored in self._state().items()}
        return whole_tensors(held, self._model.topology.world)

    def counters(self) -> dict[str, Any]:
        return {"updates": self._updates, "loss_scale": self.loss_scale and asdict(self.loss_scale)}

    def load(self, files: TensorFiles, counters: dict[str, Any]) -> None:
        for name, stored in self._state().items():
            stored.assign(stored.parameter, files, name)
        self._updates = counters["updates"]
        if self.loss_scale and counters["loss_scale"]:
            self.loss_scale = LossScale(**counters["loss_scale"])

    def _state(self) -> dict[str, StoredParameter]:
        return {
            f"{kind}/{weight.stored.name}": StoredParameter(weight.stored.name, tensor, placement)
            for weight in self._weights
            for kind, (placement, tensor) in weight.rule.state.items()
        }


class _Listener:
    """Paddle calls this once in a backward pass, when all uses of the weight are summed. It cannot be removed."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.call: Callable[[str], None] | None = None

    def __call__(self) -> None:
        if self.call:
            self.call(self.name)


def _listen_to(parameter: paddle.Tensor) -> None:
    if not hasattr(parameter, "gradient_listener"):
        parameter.gradient_listener = _Listener(parameter.name)
        parameter._register_backward_hook(parameter.gradient_listener)
