"""One call of `train`, around its loop: where it starts, and what it leaves in `output_dir`."""

import logging
import math
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from paddlenlp.trainer import Trainer

from paddle_sft.checkpoint.disk_space import check_room_for_run
from paddle_sft.checkpoint.records import TRAINER_STATE
from paddle_sft.checkpoint.start import Choice, Start
from paddle_sft.config.settings import SettingError, SFTConfig
from paddle_sft.errors import StoppedError
from paddle_sft.files import write_json
from paddle_sft.formats.model_folder import fingerprint_of
from paddle_sft.loading.model import LanguageModel
from paddle_sft.models.parameters import count_not_finite
from paddle_sft.optim.update import Update
from paddle_sft.parallel.topology import Topology
from paddle_sft.training.checkpointer import Checkpointer, check_every_rank_has, identity_of
from paddle_sft.training.evaluating import Evaluation
from paddle_sft.training.loop import TakeStep, TrainingLoop
from paddle_sft.training.results import Baseline, prefixed_metrics, sample_counts
from paddle_sft.training.run_state import RunState
from paddle_sft.training.step_plan import Plan
from paddle_sft.training.stopping import StopRequest
from paddle_sft.training.stream_plan import StreamPlan

logger = logging.getLogger(__name__)


@dataclass
class Run:
    """All ranks make each call together, in the order in which they stand here."""

    trainer: Trainer
    plan: Plan
    evaluation: Evaluation
    state: RunState
    stop: StopRequest
    # Whether the run compares the model with what it was at its start.
    needs_start: bool

    def __post_init__(self) -> None:
        self._model: LanguageModel = self.trainer.model
        self._config: SFTConfig = self.trainer.config
        self._topology: Topology = self.trainer.topology

    def begin(self, choice: Choice) -> None:
        """Loads the weights of the checkpoint that the run goes on from, or else measures the untuned model."""
        self._start = self._topology.on_main(lambda: self._checked_start(choice))
        if self._start.checkpoint:
            check_every_rank_has(self._start.checkpoint, self._topology.world)
            self._model.load_checkpoint(self._start.checkpoint)
        else:
            self._evaluate_untuned()
        self._model.not_finite_before_training = count_not_finite(self._model, "float32")

    def _checked_start(self, choice: Choice) -> Start:
        config, model, plan = self._config, self._model, self.plan
        start = Start(config, choice, model.source_folders)
        if start.checkpoint:
            plan.skip_to(start.step, may_be_last=start.has_all_steps(plan.total_steps))
        identity = identity_of(model, config, plan)
        # `model_name_or_path` may be the checkpoint itself.
        is_loaded = bool(start.checkpoint and identity["model"] == fingerprint_of(start.checkpoint))
        if is_loaded:
            del identity["model"]
        if start.checkpoint and self.needs_start:
            for name in ["model_name_or_path"] * is_loaded + ["lora_path"] * self._is_source(start.checkpoint):
                problem = "is the checkpoint, but this run compares the model with its start"
                raise SettingError(name, f"{problem}; name what the run began with, beside resume_from_checkpoint")
        start.check_same_run(identity, plan.total_steps, may_start_anew=not isinstance(plan, StreamPlan))
        adapter = model.adapter.spec if model.adapter else None
        check_room_for_run(config, model.architecture, adapter, plan, start, model.folder_form)
        return start

    def _is_source(self, folder: Path) -> bool:
        return folder.resolve() in [source.resolve() for source in self._model.source_folders]

    def _evaluate_untuned(self) -> None:
        config, evaluation = self._config, self.evaluation
        evaluates_later = self._is_evaluation_asked()
        if config.eval_on_start:
            self.trainer.evaluate()
        elif config.eval_on_start is None and evaluates_later and (config.output_dir or config.best_metric_name):
            evaluation.last_results = evaluation.measure_all(evaluation.sets_in(self.trainer.get_eval_dataloader()))
        else:
            return
        self.state.baseline = Baseline.of(evaluation.last_results)
        if config.best_metric_name:
            self.state.best.tracked_names(self.state.baseline.metrics)

    def train(self, update: Update, take_step: TakeStep) -> dict[str, float]:
        """Gives the metrics. The model is then the run's result: the last step's, or the best one's."""
        trainer, evaluation = self.trainer, self.evaluation
        self._checkpointer = Checkpointer(trainer, self.plan, update, self.state, self._start)
        if self._start.checkpoint:
            self._checkpointer.restore(self._start.checkpoint)
        self._fill_trainer_state()
        has_all_steps = self._topology.on_main(self._take_folder)
        loop = TrainingLoop(trainer, self.plan, take_step, self._checkpointer, self.state, self.stop)
        with ExitStack() as stack:
            trainer.is_in_train = True
            stack.callback(setattr, trainer, "is_in_train", False)
            if self._config.best_metric_name:
                trainer.add_callback(self.state.best)
                stack.callback(trainer.pop_callback, self.state.best)
            summary = loop.run(self._start, has_all_steps, evaluation.is_available, self._evaluates_at_end())
        has_loaded_best = self._config.load_best_model_at_end and self._checkpointer.load_best()
        # The results and the files must describe the model that is saved.
        if has_loaded_best or evaluation.step_of_results != trainer.state.global_step:
            evaluation.last_results = ()
        budget = self._meet_budget()
        if not evaluation.last_results and self._evaluates_at_end():
            self._evaluate_result()
        before = {f"before_{name}": value for name, value in self.state.baseline.metrics.items()}
        after = prefixed_metrics(evaluation.last_results, "eval") | sample_counts(evaluation.last_results, "eval")
        if budget.get("update_scale", 1) < 1:
            after |= evaluation.measure_task()
            logger.warning(_cost_in_words(budget, after))
        return {**summary, **before, **after, **self.state.best.summary(), **budget}

    def _meet_budget(self) -> dict[str, float]:
        evaluation = self.evaluation
        if not evaluation.retention:
            return {}
        with self.trainer.autocast_smart_context_manager():
            found = evaluation.retention.meet_budget(evaluation.measure_task)
        if found.get("update_scale", 1) < 1:
            evaluation.last_results = ()
        return found

    def _fill_trainer_state(self) -> None:
        trainer, plan, state = self.trainer, self.plan, self.trainer.state
        left_out = 0 if self._config.max_steps > 0 else self.state.skipped_steps
        trainer.args.max_steps = state.max_steps = plan.total_steps - left_out
        state.num_train_epochs = math.ceil(plan.total_steps / (plan.steps_per_epoch or plan.total_steps))
        state.is_world_process_zero = trainer.is_world_process_zero()
        state.is_local_process_zero = trainer.is_local_process_zero()
        state.epoch = state.epoch or 0

    def _take_folder(self) -> bool:
        """On the first rank. True if the run has all its steps, and lacks only its results."""
        has_all_steps = self._start.has_all_steps(self.plan.total_steps)
        identity, date = identity_of(self._model, self._config, self.plan), self.trainer.tokenizer.template.date
        self._start.take_folder(identity, self.plan.total_steps, date, self.evaluation.written_files)
        return has_all_steps

    def _evaluates_at_end(self) -> bool:
        """A run that evaluates at all also evaluates the model that it saves."""
        config = self._config
        is_asked = self._is_evaluation_asked() or self.state.baseline.metrics
        was_done = self.evaluation.step_of_results is not None and config.do_eval is not False
        return bool(is_asked or was_done) and self.evaluation.is_available

    def _is_evaluation_asked(self) -> bool:
        config = self._config
        is_implied = config.do_eval is None and self.evaluation.retention is not None
        return bool(config.do_eval or config.evaluation_interval != "no" or is_implied)

    def _evaluate_result(self) -> None:
        self.stop.may_cut_evaluation = bool(self._checkpointer.current)
        try:
            self.trainer.evaluation_loop(self.trainer.get_eval_dataloader(), "Evaluation")
        except StoppedError:
            raise self._checkpointer.stopped_by(self.stop.signal) from None
        finally:
            self.stop.may_cut_evaluation = False

    def write_results(self, folder: Path, metrics: dict[str, float]) -> None:
        """Under PaddleNLP's names."""
        state, best = self.trainer.state, self.state.best.step
        if best == state.global_step:
            # The saved model is that step's.
            state.best_model_checkpoint = str(self._checkpointer.kept_checkpoint(state.global_step) or folder)
        own = {name: value for name, value in metrics.items() if name.startswith("train_")}
        self._topology.on_main(lambda: write_json(folder / TRAINER_STATE, self._checkpointer.trainer_state()))
        self._topology.on_main(lambda: write_json(folder / "train_results.json", {"epoch": state.epoch, **own}))

    def spared_steps(self) -> set[int | None]:
        """Their checkpoints stay, also if they are temporary."""
        best = self.state.best.step
        return {None if best == self.trainer.state.global_step else best, *self._start.read_steps}


def _cost_in_words(budget: dict[str, float], after: dict[str, float]) -> str:
    names = [name for name in after if name.endswith("loss") and f"unscaled_{name}" in budget]
    costs = "".join(f"; {name} is {after[name]:.4f}, and was {budget[f'unscaled_{name}']:.4f}" for name in names)
    return f"the model keeps {budget['update_scale']:.0%} of its update, and forgets {budget['forgetting']:.1%}{costs}"
