"""The optimizers that `optim` names, but for the fused rules: AdamW, with moments in float32 or in 8 bits."""

import math
from collections.abc import Iterator, Sequence

import paddle
from paddle import nn
from paddle.optimizer.lr import LRScheduler

from paddle_sft.config.training_keys import OptimizerKeys
from paddle_sft.kernels.adamw import AdamWNumbers, adamw_step
from paddle_sft.kernels.adamw_8bit import BLOCK, CodedMoments, adamw_8bit_step, block_count, in_blocks, rounding_shifts
from paddle_sft.models.parameters import StoredParameter, StoredState
from paddle_sft.parallel.placement import Placement, assemble
from paddle_sft.parallel.sharding import unsliced_name


class AdamW(paddle.optimizer.AdamW):
    """The default optimizer. On a CPU, the compiled step replaces Paddle's; a GPU has a fused one of its own."""

    def __init__(self, model: nn.Layer, config: OptimizerKeys, schedule: LRScheduler | float) -> None:
        parameters = [parameter for parameter in model.parameters() if not parameter.stop_gradient]
        self._matrices = matrices = {parameter.name for parameter in parameters if parameter.ndim > 1}
        super().__init__(
            learning_rate=schedule,
            beta1=config.adam_beta1,
            beta2=config.adam_beta2,
            epsilon=config.adam_epsilon,
            parameters=parameters,
            weight_decay=config.weight_decay,
            apply_decay_param_fun=lambda name: unsliced_name(name) in matrices,
            # 16-bit weights get float32 master copies; float32 weights are not affected.
            multi_precision=True,
        )

    def _append_optimize_op(self, block: object, param_and_grad: tuple[paddle.Tensor, paddle.Tensor]) -> object:
        weight, grad = param_and_grad
        if adamw_step.form_for(weight) is adamw_step.portable:
            return super()._append_optimize_op(block, param_and_grad)
        mean, square, *powers = (
            self._get_accumulator_master(kind, weight)
            for kind in ("moment1", "moment2", "beta1_pow_acc", "beta2_pow_acc")
        )
        betas, rate = (self._beta1, self._beta2), float(self._create_param_lr(param_and_grad))
        decay = self._weight_decay * self._apply_decay_param_fun(weight.name)
        numbers = AdamWNumbers.of(betas, [float(power) for power in powers], rate, self._epsilon, decay)
        adamw_step(weight, grad, mean, square, numbers)
        for power, beta in zip(powers, betas, strict=True):
            power.scale_(beta)
        return None


class AdamW8bit(AdamW):
    """A matrix's moments take a byte a value. Biases and norms are few, and keep AdamW's."""

    def _create_accumulators(self, block: object, parameters: Sequence[paddle.Tensor]) -> None:
        super()._create_accumulators(block, [weight for weight in parameters if not self._is_coded(weight)])
        for weight in filter(self._is_coded, parameters):
            if weight.name in self._already_create_accumulator:
                continue
            owner = weight if weight.dtype == paddle.float32 else self._create_master_weight(weight)
            blocks = block_count(math.prod(weight.shape))
            for kind in CodedMoments._fields:
                dtype, width = ("float32", 1) if kind.endswith("_scales") else ("uint8", BLOCK)
                self._add_accumulator(kind, owner, dtype, shape=[blocks, width])
            # On the host, so that reading it does not wait for the device.
            self._add_accumulator("updates", owner, paddle.float32, shape=[1], device="cpu")
            self._already_create_accumulator.add(weight.name)

    def _is_coded(self, weight: paddle.Tensor) -> bool:
        return unsliced_name(weight.name) in self._matrices

    def _append_optimize_op(self, block: object, param_and_grad: tuple[paddle.Tensor, paddle.Tensor]) -> object:
        weight, grad = param_and_grad
        if not self._is_coded(weight):
            return super()._append_optimize_op(block, param_and_grad)
        updates, *moments = (self._get_accumulator_master(kind, weight) for kind in ("updates", *CodedMoments._fields))
        number, betas = int(updates.scale_(1.0, 1.0)), (self._beta1, self._beta2)
        rate = self.get_lr() * weight.optimize_attr["learning_rate"]
        numbers = AdamWNumbers.of(betas, [beta**number for beta in betas], rate, self._epsilon, self._weight_decay)
        values = weight if weight.dtype == paddle.float32 else self._master_weights[weight.name]
        grad = grad if grad.dtype == paddle.float32 else grad.astype("float32")
        adamw_8bit_step(values, grad, *moments, numbers, rounding_shifts(number))
        if values is not weight:
            weight.copy_(values.astype(weight.dtype), False)
        return None


OPTIMIZERS = {"adamw": AdamW, "adamw_8bit": AdamW8bit}


def load_coded(moments: CodedMoments, stored: StoredParameter, state: StoredState) -> None:
    """A part that was saved as this rank holds it keeps its codes. Any other has other blocks, and is rounded again."""
    placement, parts = stored.placement, [state.parts(f"{kind}/{stored.name}") for kind in CodedMoments._fields]
    if placement in parts[0]:
        for tensor, of_kind in zip(moments, parts, strict=True):
            tensor.copy_(paddle.to_tensor(of_kind[placement]()), False)
        return

    def decoded(which: int) -> Iterator[tuple[Placement, paddle.Tensor]]:
        for part in parts[0]:
            values = CodedMoments(*(paddle.to_tensor(of_kind[part]()) for of_kind in parts)).decoded()[which]
            yield part, values.flatten()[: math.prod(part.shape)].reshape(part.shape)

    direction, root = (placement.cut(assemble(placement.whole_shape, decoded(i), False).__getitem__) for i in (0, 1))
    moments.store(in_blocks(direction), in_blocks(root))
