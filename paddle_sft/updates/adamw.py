"""AdamW, and its state under names that outlive the process."""

from collections.abc import Iterator
from typing import Any

import paddle

from paddle_sft.config.settings import SFTConfig
from paddle_sft.kernels.adamw import AdamWNumbers, adamw_step
from paddle_sft.models.decoder import Decoder
from paddle_sft.models.parameters import StoredParameter, stored_parameters, whole_tensors
from paddle_sft.models.tensor_files import TensorFiles
from paddle_sft.parallel.device import is_alone_on_cpu
from paddle_sft.parallel.sharding import as_updated_here, unsliced_name
from paddle_sft.updates.clipping import NormClip

_MOMENTS = ("moment1", "moment2")
_DECAY_POWERS = ("beta1_pow_acc", "beta2_pow_acc")


class _AdamW(paddle.optimizer.AdamW):
    """On a CPU, the compiled step takes the place of Paddle's. A GPU has a fused one of its own."""

    def _append_optimize_op(self, block: Any, param_and_grad: tuple[paddle.Tensor, paddle.Tensor]) -> Any:
        weight, grad = param_and_grad
        if adamw_step.form_for(weight) is adamw_step.portable:
            return super()._append_optimize_op(block, param_and_grad)
        powers, betas = (
            [self._get_accumulator_master(kind, weight) for kind in _DECAY_POWERS],
            (self._beta1, self._beta2),
        )
        rate, decay = (
            float(self._create_param_lr(param_and_grad)),
            self._weight_decay * self._apply_decay_param_fun(weight.name),
        )
        numbers = AdamWNumbers.of(betas, [float(power) for power in powers], rate, self._epsilon, decay)
        adamw_step(weight, grad, *(self._get_accumulator_master(kind, weight) for kind in _MOMENTS), numbers)
        for power, beta in zip(powers, betas, strict=True):
            power.scale_(beta)
        return None


def create_adamw(model: Decoder, config: SFTConfig, schedule: Any, clip: NormClip) -> paddle.optimizer.AdamW:
    parameters = [parameter for parameter in model.parameters() if not parameter.stop_gradient]
    matrices = {parameter.name for parameter in parameters if parameter.ndim > 1}
    adamw = _AdamW(
        learning_rate=schedule,
        beta1=config.adam_beta1,
        beta2=config.adam_beta2,
        epsilon=config.adam_epsilon,
        parameters=parameters,
        weight_decay=config.weight_decay,
        apply_decay_param_fun=lambda name: unsliced_name(name) in matrices,
        grad_clip=clip,
        # 16-bit weights get float32 master copies; float32 weights are not affected.
        multi_precision=True,
    )
    if is_alone_on_cpu(model.topology.world):
        # Made after the first pass, the moments would lie scattered where its activations were, and waste the gaps.
        _create_moments(adamw, parameters)
    return adamw


def _create_moments(adamw: paddle.optimizer.AdamW, parameters: list[paddle.Tensor]) -> None:
    adamw._create_accumulators(paddle.base.framework.default_main_program().global_block(), parameters)


class AdamWState:
    """Paddle keys this state by generated names, and each rank has a part. Here it is whole, by weight name."""

    def __init__(self, adamw: paddle.optimizer.AdamW, as_wrapped_by_fleet: Any, model: Decoder) -> None:
        self._adamw, self._world = adamw, model.topology.world
        trained = [stored for stored in stored_parameters(model).values() if not stored.parameter.stop_gradient]
        pairs = [(stored, as_updated_here(stored.parameter, as_wrapped_by_fleet, model.topology)) for stored in trained]
        self._updated = [(stored, updated) for stored, updated in pairs if updated is not None]
        _create_moments(adamw, [updated for _, updated in self._updated])

    def tensors(self) -> Iterator[tuple[str, Any]]:
        """On the first rank. Every rank must run the iterator out."""
        return whole_tensors({name: (stored.placement, tensor) for name, stored, tensor in self._slots()}, self._world)

    def counters(self) -> dict[str, Any]:
        """beta1 and beta2 to the power of the next update's number."""
        powers = [float(self._adamw._get_accumulator_master(kind, self._updated[0][1])) for kind in _DECAY_POWERS]
        return {"decay_powers": powers}

    def load(self, files: TensorFiles, counters: dict[str, Any]) -> None:
        for name, stored, tensor in self._slots():
            # A float32 run stores no master copies: its weights are exact.
            if name in files.shapes or not name.startswith("master/"):
                stored.assign(tensor, files, name)
        for _, updated in self._updated:
            for kind, power in zip(_DECAY_POWERS, counters["decay_powers"], strict=True):
                self._adamw._get_accumulator_master(kind, updated).fill_(power)

    def _slots(self) -> Iterator[tuple[str, StoredParameter, paddle.Tensor]]:
        for stored, updated in self._updated:
            for kind in _MOMENTS:
                yield f"{kind}/{stored.name}", stored, self._adamw._get_accumulator_master(kind, updated)
            if updated.name in self._adamw._master_weights:
                yield f"master/{stored.name}", stored, self._adamw._master_weights[updated.name]
