"""One training step: its forward and backward passes, and then the update."""

import inspect
from collections.abc import Callable, Collection
from functools import partial

import numpy as np
import paddle
from paddle import nn
from paddlenlp.trainer import Trainer, TrainerCallback

from paddle_sft.config.settings import SFTConfig
from paddle_sft.errors import InputError
from paddle_sft.loading.model import LanguageModel
from paddle_sft.objectives.criterion import Forward
from paddle_sft.objectives.inputs import COUNT, Inputs, inputs_of
from paddle_sft.optim.update import NonFiniteGradientError, Update
from paddle_sft.parallel.pipeline import Activations, Pipeline, StagePass
from paddle_sft.parallel.totals import Totals
from paddle_sft.training.callbacks import emit
from paddle_sft.training.pass_loss import PassLoss
from paddle_sft.training.retention import Retention
from paddle_sft.training.run_state import Sums
from paddle_sft.training.step_losses import StepLosses
from paddle_sft.training.step_plan import ForwardPass, Step
from paddle_sft.training.stopping import StopRequest


class Stepper:
    def __init__(
        self,
        trainer: Trainer,
        update: Update,
        loss: PassLoss,
        pipeline: Pipeline | None,
        hooks: Collection[str],
        stop: StopRequest,
        retention: Retention | None,
    ) -> None:
        """`hooks` names the trainer's methods that the user has overridden."""
        self._trainer, self._update, self._loss, self._pipeline = trainer, update, loss, pipeline
        self._model: LanguageModel = trainer.model
        self._config: SFTConfig = trainer.config
        self._totals, self._stop, self._retention = Totals(self._model.topology.world), stop, retention
        self._has_own_step, self._has_own_loss = "training_step" in hooks, "compute_loss" in hooks
        self._takes_step_control = "step_control" in inspect.signature(trainer.training_step).parameters
        if self._model.topology.degrees.sharding_stage == 3:
            self._model.sliced.autocast = trainer.autocast_smart_context_manager

    def take_step(self, step: Step) -> tuple[Sums, dict[str, float]]:
        """Gives the step's sums, and what the log says about its update."""
        trainer, update = self._trainer, self._update
        learning_rate, self._is_repeat = update.learning_rate(), False
        try:
            moves_schedule = update.step(
                backward=partial(self._run_passes, step),
                before_update=lambda: emit(trainer, "on_optimizer_begin", scaler=update.loss_scale),
            )
        except NonFiniteGradientError:
            raise self._record.not_finite("gradient") from None
        finally:
            self._loss.running = None
        if moves_schedule and trainer.lr_scheduler:
            trainer.lr_scheduler.step()
        emit(trainer, "on_optimizer_end", scaler=update.loss_scale)
        self._sums.tokens, self._sums.examples = step.tokens, step.examples
        return self._sums, {"learning_rate": learning_rate, **update.logs()}

    def _run_passes(self, step: Step) -> None:
        """LOMO may call this twice for a step: it must drop out the same both times, and count once."""
        trainer, topology, number = self._trainer, self._model.topology, self._trainer.state.global_step
        # Dropout then depends on the step alone, and a checkpoint needs no random state.
        paddle.seed(int(np.random.SeedSequence([self._config.seed, number, topology.world.rank]).generate_state(1)[0]))
        self._model.pass_seeds = np.random.default_rng([self._config.seed, number, topology.data.rank])
        self._update.model.train()
        self._loss.criterion.begin(number)
        places = [place for one in step.passes for place in one.batch.places]
        has_sources = any(source for one in step.passes for source in one.batch.sources)
        self._record, self._is_summed = StepLosses(topology, number + 1, places, has_sources), self._is_repeat
        for index, passes in enumerate(step.micro_batches):
            if index:
                emit(trainer, "on_substep_end")
            for one in passes:
                self._run_pass(one, index)
                self._end_pass()
        self._loss.running = None
        retained = self._retention.passes(number) if self._retention else []
        if self._pipeline:
            with trainer.autocast_smart_context_manager():
                self._pipeline.run([*map(self._stage_of, step.passes), *map(self._retained_stage_of, retained)])
        for one in () if self._pipeline else retained:
            with trainer.autocast_smart_context_manager():
                loss = self._retained_loss(one)(self._update.model)
            self._scaled(loss).backward()
            self._end_pass()
        if not self._is_summed:
            self._sums = self._record.checked_sums(self._totals, self._stop)
        self._is_repeat = True

    def _end_pass(self) -> None:
        if self._model.topology.degrees.sharding_stage == 3:
            self._model.sliced.end_pass()

    def _run_pass(self, one: ForwardPass, index: int) -> None:
        trainer, scale = self._trainer, self._update.loss_scale
        inputs = dict(one.inputs or inputs_of(one.batch, 1 / one.loss_weight if one.loss_weight else None))
        if one.loss_weight and not self._is_repeat:
            emit(trainer, "on_load_data_end", inputs=inputs)
        if self._pipeline:
            return
        if not one.loss_weight:
            return self._run_filler(one, inputs)
        self._loss.running = one, self._may_change_inputs(), self._record
        uses, control = scale.uses if scale else 0, {"step_control": index} if self._takes_step_control else {}
        share = trainer.training_step(self._update.model, inputs, **control)
        self._record.shares.append(_checked_share(share, "training_step").detach())
        if scale and scale.uses == uses:
            raise InputError("training_step: under fp16, it must call self.scaler.scale(loss).backward()")

    def _run_filler(self, one: ForwardPass, inputs: Inputs) -> None:
        """Hooks do not see it, but under stage 3 a rank must call the model as often as the others do."""
        # What it would log goes nowhere.
        self._loss.running = one, self._may_change_inputs(), StepLosses(self._model.topology, 0, [], False)
        with self._trainer.autocast_smart_context_manager():
            if self._model.topology.degrees.sharding_stage == 3:
                loss = self._trainer.compute_loss(self._update.model, {**inputs, COUNT: 1.0})
            else:
                loss = self._loss.compute_loss(self._update.model, inputs, return_outputs=False)
        self._backward(loss * 0)

    def training_step(self, model: nn.Layer, inputs: Inputs) -> paddle.Tensor:
        with self._trainer.autocast_smart_context_manager():
            loss = _checked_share(self._trainer.compute_loss(model, inputs), "compute_loss")
        self._backward(loss)
        return loss.detach()

    def _backward(self, loss: paddle.Tensor) -> None:
        if self._config.fuses_update and not (self._has_own_step or self._is_repeat):
            # This backward pass changes the weights, and is the step's only one.
            self._record.shares.append(loss.detach())
            self._sums, self._is_summed = self._record.checked_sums(self._totals, self._stop), True
            self._record.shares.pop()
        self._scaled(loss).backward()

    def _retained_loss(self, one: ForwardPass) -> Callable[[Forward], paddle.Tensor]:
        """Of a pass over `retain_dataset`, which no hook sees."""
        retention = self._retention
        assert retention
        losses = retention.criterion.loss_of(one.batch)
        return lambda forward: retention.share(losses(forward), one, self._record)

    def _stage_of(self, one: ForwardPass) -> StagePass:
        losses = self._loss.criterion.loss_of(one.batch)

        def run(received: Activations | None) -> paddle.Tensor:
            loss = self._loss.share(losses(partial(self._model.run_stage, received)), one, self._record)
            self._record.shares.append(loss.detach())
            return self._scaled(loss)

        return run

    def _retained_stage_of(self, one: ForwardPass) -> StagePass:
        loss = self._retained_loss(one)
        return lambda received: self._scaled(loss(partial(self._model.run_stage, received)))

    def _scaled(self, loss: paddle.Tensor) -> paddle.Tensor:
        return self._update.loss_scale.scale(loss) if self._update.loss_scale else loss

    def _may_change_inputs(self) -> bool:
        """Otherwise they need not be read back from the device."""
        listeners = (type(callback).on_load_data_end for callback in self._trainer.callback_handler.callbacks)
        is_watched = any(listener is not TrainerCallback.on_load_data_end for listener in listeners)
        return is_watched or self._has_own_step or self._has_own_loss


def _checked_share(loss: object, hook: str) -> paddle.Tensor:
    if not isinstance(loss, paddle.Tensor) or loss.size != 1:
        raise InputError(f"{hook}: should return one number, as a tensor: this batch's share of the loss")
    return loss
