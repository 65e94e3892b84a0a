"""The usual update: add up a step's gradients, clip them, and hand them to a Paddle optimizer, ours or the user's."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import paddle
from paddle.optimizer import Optimizer

from paddle_sft.config.training_keys import OptimizerKeys
from paddle_sft.errors import InputError
from paddle_sft.kernels.adamw_8bit import CodedMoments
from paddle_sft.loading.model import LanguageModel
from paddle_sft.models.parameters import StoredParameter, StoredState, load_state, stored_parameters
from paddle_sft.optim.adamw import load_coded
from paddle_sft.optim.update import Update
from paddle_sft.parallel.part import sum_of_squares
from paddle_sft.parallel.placement import Held
from paddle_sft.parallel.sharding import ranks_with_same_gradient
from paddle_sft.parallel.wrappers import gradient_of, optimized_parameters, wrap

# They treat each value alone, so it does not matter how a weight is split over ranks.
_ELEMENTWISE = ("SGD", "Momentum", "Adam", "AdamW", "Adamax", "Adagrad", "Adadelta", "RMSProp", "NAdam", "RAdam")


class OptimizerUpdate(Update):
    """Keeps gradients until the step's last backward pass, and works in every parallel mode."""

    def __init__(self, model: LanguageModel, config: OptimizerKeys, optimizer: Optimizer) -> None:
        _check_optimizer(optimizer, model)
        topology, names = model.topology, {parameter.name for parameter in optimized_parameters(optimizer)}
        if not any(topology.world.gather(bool(names))):
            raise InputError("model: all weights are frozen; set stop_gradient to False on those to train")
        self._decoder, self._optimizer, self._world = model, optimizer, topology.world
        self._wrapped = wrap(model, optimizer, topology)
        super().__init__(self._wrapped.model, config)
        trained = [stored for stored in stored_parameters(model).values() if stored.parameter.name in names]
        self._copies = {
            s.parameter.name: ranks_with_same_gradient(s.parameter, topology, s.parameter is model.tied_weight)
            for s in trained
        }
        pairs = [(stored, self._wrapped.updated_here(stored.parameter)) for stored in trained]
        self._updated = [(stored, updated) for stored, updated in pairs if updated is not None]
        # Made after the first pass, the moments would lie scattered where its activations were, and waste the gaps.
        block = paddle.base.framework.default_main_program().global_block()
        optimizer._create_accumulators(block, [updated for _, updated in self._updated])

    def learning_rate(self) -> float:
        return float(self._optimizer.get_lr())

    def step(self, backward: Callable[[], None], before_update: Callable[[], None]) -> bool:
        backward()
        with paddle.no_grad():
            self._sum_tied_gradient()
            gradients = self._wrapped.reduce_gradients()
            before_update()
            unit = self._wrapped.to_sum / self._scale()
            squares = [sum_of_squares(gradient) / self._copies[name] for name, gradient in gradients.items()]
            self.grad_norm = unit * math.sqrt(float(self._world.sum_(paddle.add_n(squares or [paddle.zeros([1])]))))
            if is_clean := not self._has_overflowed():
                self._clip(list(gradients.values()), unit)
                self._wrapped.step()
            self._wrapped.clear_gradients()
        if is_clean and self.loss_scale:
            self.loss_scale.count_clean_step()
        return is_clean

    def _sum_tied_gradient(self) -> None:
        """The first pipeline stage's embedding and the last stage's head are one weight."""
        ends, weight = self._decoder.topology.pipeline_ends, self._decoder.tied_weight
        if ends.size > 1 and weight is not None:
            ends.sum_(gradient_of(weight))

    def _clip(self, gradients: list[paddle.Tensor], unit: float) -> None:
        """In place. The true gradient is `unit` times each. The norm is that before `clip_grad_value` applies."""
        max_norm, max_value = self._config.max_grad_norm, self._config.clip_grad_value
        factor = unit * (max_norm / self.grad_norm if 0 < max_norm < self.grad_norm else 1)
        for gradient in gradients:
            if max_value:
                gradient.clip_(-max_value / unit, max_value / unit)
            if factor != 1:
                gradient.scale_(factor)

    # Paddle keys an optimizer's state by generated names, and each rank has a part. Checkpoints go by weight name.

    def tensors(self) -> Held:
        return {
            f"{kind}/{stored.name}": (stored.placement, tensor)
            for kind, stored, tensor in self._state()
            if not _is_counter(kind, tensor, stored)
        }

    def counters(self) -> dict[str, Any]:
        """Such as Adam's betas to the power of the next update's number. All weights have the same."""
        own = {kind: tensor for kind, stored, tensor in self._state() if _is_counter(kind, tensor, stored)}
        of_ranks = self._world.gather({kind: float(tensor) for kind, tensor in own.items()})
        scalars = {kind: value for part in of_ranks for kind, value in part.items()}
        return {"class": type(self._optimizer).__name__, "scalars": scalars}

    def load(self, state: StoredState, counters: dict[str, Any]) -> None:
        if (stored_class := counters.get("class", "AdamW")) != type(self._optimizer).__name__:
            raise InputError(
                f"{state.folder} was trained with the optimizer {stored_class}, not {type(self._optimizer).__name__}; "
                "restore that, or start anew from it with model_name_or_path"
            )
        powers = dict(zip(("beta1_pow_acc", "beta2_pow_acc"), counters.get("decay_powers", ()), strict=False))
        coded: dict[str, dict[str, paddle.Tensor]] = {}
        for kind, stored, tensor in self._state():
            name = f"{kind}/{stored.name}"
            if _is_counter(kind, tensor, stored):
                tensor.fill_(counters.get("scalars", powers)[kind])
            elif name in state and kind in CodedMoments._fields:
                coded.setdefault(stored.name, {})[kind] = tensor
            elif name in state:
                load_state({name: (stored.placement, tensor)}, state)
            # A float32 run stores no master copies: its weights are exact.
            elif kind != "master":
                raise InputError(
                    f"{state.folder} did not train {stored.name}; train the same weights as it did, "
                    "or start anew from it with model_name_or_path"
                )
        for stored in (stored for stored, _ in self._updated if stored.name in coded):
            load_coded(CodedMoments(**coded[stored.name]), stored, state)

    def _state(self) -> Iterator[tuple[str, StoredParameter, paddle.Tensor]]:
        for stored, updated in self._updated:
            master = getattr(self._optimizer, "_master_weights", {}).get(updated.name)
            if master is not None:
                yield "master", stored, master
            owner = updated.name if master is None else master.name
            for kind, by_name in self._optimizer._accumulators.items():
                if owner in by_name:
                    yield kind, stored, by_name[owner]


def _is_counter(kind: str, tensor: paddle.Tensor, stored: StoredParameter) -> bool:
    if kind in CodedMoments._fields or tuple(tensor.shape) == stored.placement.shape:
        return False
    if tensor.size != 1:
        raise InputError(f"optimizers: its state for {stored.name} has another shape than the weight; use another one")
    return True


def _check_optimizer(optimizer: Optimizer, model: LanguageModel) -> None:
    if not isinstance(optimizer, Optimizer):
        raise InputError(f"optimizers: expected a paddle.optimizer.Optimizer, got {type(optimizer).__name__}")
    degrees, own = model.topology.degrees, {id(parameter) for parameter in model.parameters()}
    if not all(id(parameter) in own for parameter in optimized_parameters(optimizer)):
        raise InputError("optimizers: it has parameters that are not the model's, which no checkpoint would hold")
    is_elementwise = isinstance(optimizer, tuple(getattr(paddle.optimizer, name) for name in _ELEMENTWISE))
    has_groups = any(isinstance(entry, dict) for entry in optimizer._parameter_list)
    clips = optimizer._grad_clip is not None
    is_partial = degrees.sharding_stage == 3 and len(optimized_parameters(optimizer)) < sum(
        not parameter.stop_gradient for parameter in model.parameters()
    )
    is_split = degrees.tensor > 1 or degrees.sharding_stage == 3
    problems = {
        f"{type(optimizer).__name__} may need whole weights, which tensor_parallel_degree and sharding stage3 split; "
        f"use one of {', '.join(_ELEMENTWISE)}": is_split and not is_elementwise,
        "parameter groups do not work with sharding; give one list": has_groups and degrees.sharding_stage,
        "its grad_clip would see only this rank's gradients, under tensor_parallel_degree, pipeline_parallel_degree "
        "or sharding; use max_grad_norm": clips and model.topology.world.size > degrees.replicas,
        "sharding stage3 updates all weights that are not frozen; give it those, or set stop_gradient": is_partial,
    }
    for problem in (problem for problem, applies in problems.items() if applies):
        raise InputError(f"optimizers: {problem}")
