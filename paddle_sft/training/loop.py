"""The training loop: epochs of steps, and after each step its log, its evaluation and its checkpoint."""

import math
import time
from collections.abc import Callable
from typing import Any

from paddlenlp.trainer import Trainer, TrainerControl, TrainerState

from paddle_sft.checkpoint.start import Start
from paddle_sft.config.settings import SFTConfig
from paddle_sft.errors import StoppedError
from paddle_sft.objectives.registry import objective_of
from paddle_sft.parallel.topology import Topology
from paddle_sft.training.callbacks import emit
from paddle_sft.training.checkpointer import Checkpointer
from paddle_sft.training.run_state import RunState, Sums
from paddle_sft.training.step_plan import Plan, Step
from paddle_sft.training.stopping import StopRequest

# A checkpoint that takes longer than this, and than an evaluation, is not worth writing before each evaluation.
_QUICK_SAVE_SECONDS = 1.0

# Takes one step. Gives its sums, and what the log says about its update.
TakeStep = Callable[[Step], tuple[Sums, dict[str, float]]]


class TrainingLoop:
    """PaddleNLP's callbacks steer it, through `trainer.control`, as they steer PaddleNLP's own."""

    def __init__(
        self,
        trainer: Trainer,
        plan: Plan,
        take_step: TakeStep,
        checkpointer: Checkpointer,
        run: RunState,
        stop: StopRequest,
    ) -> None:
        self._trainer, self._plan, self._take_step = trainer, plan, take_step
        self._checkpointer, self._run, self._stop = checkpointer, run, stop
        self._config: SFTConfig = trainer.config
        self._topology: Topology = trainer.topology
        self._state: TrainerState = trainer.state
        self._has_perplexity = objective_of(self._config).predicts_next_token
        self._is_in_epoch = self._evaluates_at_end = False
        self._evaluated_step, self._seconds_of_evaluation = -1, math.inf
        self._update_logs: dict[str, float] = {}

    @property
    def _control(self) -> TrainerControl:
        return self._trainer.control

    def run(self, start: Start, has_all_steps: bool, can_evaluate: bool, evaluates_at_end: bool) -> dict[str, float]:
        """Gives the summary that it logs last."""
        started, self._evaluates_at_end = time.perf_counter(), evaluates_at_end
        self._emit("on_train_begin")
        self._control.should_training_stop |= has_all_steps
        if due := start.record.get("due"):
            self._finish_cut_step(due, can_evaluate)
        elif not has_all_steps:
            # As in PaddleNLP, a callback that stops the run as it begins does so after one step.
            self._run_epoch()
        while not self._control.should_training_stop:
            self._run_epoch()
        summary = {"train_runtime": round(time.perf_counter() - started, 4), **self._run.meter.summary()}
        self._trainer.log(dict(summary))
        self._emit("on_train_end", metrics_dumper=None)
        return summary

    def _run_epoch(self) -> None:
        """Or what is left of one."""
        state, per_epoch = self._state, self._plan.steps_per_epoch
        self._is_in_epoch = True
        self._emit("on_epoch_begin")
        started = time.perf_counter()
        for step in self._plan.rest_of_epoch(state.global_step + self._run.skipped_steps):
            self._emit("on_step_begin")
            sums, self._update_logs = self._take_step(step)
            sums.seconds = time.perf_counter() - started
            self._run.meter.add_step(sums)
            state.global_step += 1
            state.consumed_samples = state.global_step * self._plan.global_batch
            state.epoch = (state.global_step + self._run.skipped_steps) / (per_epoch or self._plan.total_steps)
            if step.ends_run:
                state.max_steps = state.global_step
            self._emit("on_step_end")
            self._control.should_epoch_stop |= step.ends_epoch
            self._finish_step()
            if not self._is_in_epoch:
                return
            # Evaluating and saving are not part of a step's time.
            started = time.perf_counter()
        # A loader without a length has run dry.
        self._control.should_training_stop = True
        self._finish_step()

    def _finish_step(self) -> None:
        self._log_and_evaluate()
        if self._is_in_epoch and (self._control.should_epoch_stop or self._control.should_training_stop):
            self._end_epoch()
            self._log_and_evaluate()
        self._save_and_stop_if_due()

    def _finish_cut_step(self, due: dict[str, bool], can_evaluate: bool) -> None:
        """The run was cut during this step's evaluation."""
        control, self._is_in_epoch = self._control, due["is_in_epoch"]
        # An evaluation that keeps failing may have been taken out of the command.
        control.should_evaluate, control.should_save = can_evaluate, due["should_save"]
        control.should_epoch_stop = due["should_epoch_stop"]
        self._finish_step()

    def _end_epoch(self) -> None:
        state, control, per_epoch = self._state, self._control, self._plan.steps_per_epoch
        if per_epoch and not control.should_training_stop:
            left_out = -(state.global_step + self._run.skipped_steps) % per_epoch
            self._run.skipped_steps += left_out
            state.max_steps -= 0 if self._config.max_steps > 0 else left_out
        # A stream has one epoch.
        control.should_training_stop |= not per_epoch or state.global_step >= state.max_steps
        self._is_in_epoch = False
        self._emit("on_epoch_end")
        if self._control.should_training_stop and self._evaluates_at_end:
            self._control.should_evaluate |= self._evaluated_step != state.global_step

    def _log_and_evaluate(self) -> None:
        self._log_if_due()
        if self._control.should_evaluate:
            self._evaluate()
            # The evaluation may have stopped the run.
            self._log_if_due()

    def _log_if_due(self) -> None:
        is_last = self._control.should_training_stop and self._config.logging_strategy != "no"
        if (self._control.should_log or is_last) and self._run.meter.since_log.steps:
            logs = self._run.meter.take_log(self._has_perplexity)
            self._trainer.log({"global_step": self._state.global_step, **logs, **self._update_logs})
        self._control.should_log = False

    def _evaluate(self) -> None:
        """The weights go to the disk first, since an evaluation can take long."""
        control, checkpointer = self._control, self._checkpointer
        due = {
            "is_in_epoch": self._is_in_epoch,
            "should_save": control.should_save,
            "should_epoch_stop": control.should_epoch_stop,
        }
        is_cheap = checkpointer.seconds_of_last_save <= max(_QUICK_SAVE_SECONDS, self._seconds_of_evaluation)
        is_wanted = control.should_save or control.should_training_stop
        if self._topology.on_main(lambda: is_wanted or (is_cheap and self._config.save_strategy != "no")):
            checkpointer.save(temporary=not control.should_save, due=due)
        self._stop.may_cut_evaluation = bool(checkpointer.current) or self._topology.world.size == 1
        started = time.perf_counter()
        try:
            self._trainer.evaluate()
        except StoppedError:
            if not checkpointer.current:
                checkpointer.save(due=due)
            if checkpointer.current:
                self._emit("on_save")
            self._leave(self._stop.signal)
        finally:
            self._stop.may_cut_evaluation = False
        self._evaluated_step, self._seconds_of_evaluation = self._state.global_step, time.perf_counter() - started

    def _save_and_stop_if_due(self) -> None:
        """After all that is logged and evaluated at the step, so that a resumed run repeats none of it."""
        control, checkpointer, config = self._control, self._checkpointer, self._config
        signal = self._agreed_signal()
        is_kept = bool(control.should_save or signal or checkpointer.starts_decay())
        # The last step's weights are the result as they are.
        is_best = self._run.best.step == self._state.global_step
        is_best &= config.load_best_model_at_end or config.save_strategy != "no"
        is_best &= not control.should_training_stop
        if is_kept or is_best or checkpointer.current or (control.should_training_stop and config.do_predict):
            checkpointer.save(temporary=not is_kept)
        if (is_kept or is_best) and checkpointer.current:
            self._emit("on_save")
        if signal:
            self._leave(signal)

    def _agreed_signal(self) -> int:
        """Asking the ranks waits for their devices, so a plain step goes by what they said with its losses."""
        control, world = self._control, self._topology.world
        is_plain = not (control.should_save or control.should_training_stop)
        if world.size > 1 and is_plain and self._evaluated_step != self._state.global_step:
            return self._stop.shared_signal
        return max(world.gather(self._stop.signal))

    def _leave(self, signal: int) -> None:
        self._emit("on_train_end", metrics_dumper=None)
        raise self._checkpointer.stopped_by(signal) from None

    def _emit(self, event: str, **more: Any) -> None:
        emit(self._trainer, event, **more)
