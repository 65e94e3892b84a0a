"""LOMO and AdaLomo: each weight is updated inside the backward pass, and its gradient is freed at once."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import paddle
from paddle.optimizer.lr import LRScheduler

from paddle_sft.config.training_keys import OptimizerKeys, RuleKeys
from paddle_sft.kernels.adamw import AdamWNumbers, adamw_step
from paddle_sft.loading.model import LanguageModel
from paddle_sft.models.parameters import StoredParameter, StoredState, load_state, stored_parameters
from paddle_sft.optim.schedules import create_adapter_schedule
from paddle_sft.optim.update import NonFiniteGradientError, Update
from paddle_sft.parallel.part import Part, sum_of_squares
from paddle_sft.parallel.placement import Held, Placement
from paddle_sft.parallel.sharding import free_gradient, held_values, ranks_with_same_gradient, summed_gradient

_EPSILON, _SMALLEST_RMS, _DECAY_EXPONENT = 1e-30, 1e-3, -0.8


class Rule:
    """Updates one weight's float32 values in place, and may overwrite the gradient. This one is SGD, which is LOMO."""

    def __init__(self, part: Part, config: RuleKeys) -> None:
        self._part, self._config = part, config
        self._weight_decay = config.weight_decay if len(part.placement.whole_shape) > 1 else 0.0
        # Kind -> where it is placed, and the tensor. It keeps its memory, so that a checkpoint can be read into it.
        self.state: dict[str, tuple[Placement, paddle.Tensor]] = {}

    def apply(self, values: paddle.Tensor, grad: paddle.Tensor, rate: float, update_number: int) -> None:
        if self._weight_decay:
            values.scale_(1 - rate * self._weight_decay)
        values.subtract_(grad.scale_(rate))

    def _average(self, kind: str, newest: paddle.Tensor, kept: float) -> paddle.Tensor:
        return self.state[kind][1].scale_(kept).add_(newest * (1 - kept))

    def _add_state(self, kind: str, placement: Placement) -> None:
        self.state[kind] = placement, paddle.zeros(placement.shape, "float32")


class AdaLomo(Rule):
    """Adafactor with no first moment. Every mean is over the whole weight, however it is split over ranks."""

    def __init__(self, part: Part, config: RuleKeys) -> None:
        super().__init__(part, config)
        if not part.is_matrix:
            self._add_state("moment2", part.placement)
            return
        for axis, size in enumerate(part.placement.whole_shape):
            self._add_state(f"factor{axis}", Placement((size,), (size,)))

    def apply(self, values: paddle.Tensor, grad: paddle.Tensor, rate: float, update_number: int) -> None:
        part, kept = self._part, 1 - update_number**_DECAY_EXPONENT
        if part.is_matrix:
            row_means, column_means = part.row_and_column_means(grad * grad)
            rows = self._average("factor0", row_means + _EPSILON, kept)
            columns = self._average("factor1", column_means + _EPSILON, kept)
            direction = part.scaled(grad, rows.rsqrt() * rows.mean().sqrt(), columns.rsqrt())
        else:
            direction = grad.multiply_(self._average("moment2", grad * grad + _EPSILON, kept).rsqrt())
        direction_rms, values_rms = part.root_mean_squares(direction, values)
        # The factors stay tensors, since reading one would wait for the device.
        own_rate = values_rms.clip(min=_SMALLEST_RMS) * rate
        if self._weight_decay:
            values.multiply_(1 - own_rate * self._weight_decay)
        values.subtract_(direction.multiply_(own_rate / direction_rms.clip(min=1.0)))


class AdamW(Rule):
    """For the adapters of LoRA + LOMO."""

    def __init__(self, part: Part, config: RuleKeys) -> None:
        super().__init__(part, config)
        self._add_state("moment1", part.placement)
        self._add_state("moment2", part.placement)

    def apply(self, values: paddle.Tensor, grad: paddle.Tensor, rate: float, update_number: int) -> None:
        betas, epsilon = (self._config.adam_beta1, self._config.adam_beta2), self._config.adam_epsilon
        numbers = AdamWNumbers.of(betas, [beta**update_number for beta in betas], rate, epsilon, self._weight_decay)
        adamw_step(values, grad, self.state["moment1"][1], self.state["moment2"][1], numbers)


RULES: dict[str, type[Rule]] = {"lomo": Rule, "adalomo": AdaLomo}


@dataclass(frozen=True)
class _Weight:
    stored: StoredParameter
    rule: Rule
    # The ranks that get the same gradient.
    copies: int
    schedule: LRScheduler
    # Beside a base that is trained, an adapter is left out of the norm and of all clipping.
    is_clipped: bool


class FusedUpdate(Update):
    """Hands each gradient to its weight's `Rule` as soon as the backward pass has it."""

    def __init__(self, model: LanguageModel, config: OptimizerKeys, schedule: LRScheduler, total_steps: int) -> None:
        super().__init__(model, config)
        self._model, self._schedule = model, schedule
        self._adapter_schedule = create_adapter_schedule(config, total_steps) if model.adapter else schedule
        self._updates = 0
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

    def learning_rate(self) -> float:
        return float(self._schedule())

    def step(self, backward: Callable[[], None], before_update: Callable[[], None]) -> bool:
        """The norm is known only after a whole backward pass, so clipping by it and a loss scale take two."""
        max_norm, factor = self._config.max_grad_norm, 1.0
        self._adapter_schedule.step(self._schedule.last_epoch)
        if max_norm > 0 or self.loss_scale:
            self.grad_norm = self._backward(backward, lambda weight, grad: None)
            if self._has_overflowed():
                # As in LOMO's own trainer, the schedule goes on.
                return True
            factor = min(1.0, max_norm / (self.grad_norm + 1e-6)) if max_norm else 1.0
        before_update()
        self._updates += 1
        self.grad_norm = self._backward(backward, lambda weight, grad: self._apply(weight, grad, factor))
        if not math.isfinite(self.grad_norm):
            raise NonFiniteGradientError
        if self.loss_scale:
            self.loss_scale.count_clean_step()
        return True

    def _backward(self, backward: Callable[[], None], use: Callable[[_Weight, paddle.Tensor], None]) -> float:
        """Hands each gradient to `use`, summed over the data ranks and unscaled. Returns the norm of them all."""
        topology, scale = self._model.topology, self._scale()
        waiting, ready, squares = deque(self._weights), set(), []

        @paddle.no_grad()
        def take_next() -> None:
            weight = waiting.popleft()
            if (grad := summed_gradient(weight.stored.parameter, topology)) is not None:
                if scale != 1:
                    grad.scale_(1 / scale)
                # A weight that is left out of the norm is multiplied by 0, so that its NaN or infinity still shows.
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
            backward()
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

    def tensors(self) -> Held:
        return {f"{kind}/{w.stored.name}": held for w in self._weights for kind, held in w.rule.state.items()}

    def counters(self) -> dict[str, Any]:
        return {"updates": self._updates}

    def load(self, state: StoredState, counters: dict[str, Any]) -> None:
        load_state(self.tensors(), state)
        self._updates = counters["updates"]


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
