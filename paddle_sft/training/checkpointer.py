"""Moving a run into a checkpoint and back. All ranks make each call together."""

import logging
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from paddlenlp.trainer import Trainer

from paddle_sft.checkpoint import records
from paddle_sft.checkpoint.optimizer_state import open_state, write_state
from paddle_sft.checkpoint.records import TRAINER_STATE, Record
from paddle_sft.checkpoint.run_folder import checkpoints_in, output_folder
from paddle_sft.checkpoint.start import Identity, Start, training_settings
from paddle_sft.config.hub import read_json_object
from paddle_sft.config.settings import SettingError, SFTConfig
from paddle_sft.data.tokenizer import Tokenizer
from paddle_sft.errors import InputError, StoppedError
from paddle_sft.files import write_json
from paddle_sft.formats.tensor_writing import Written
from paddle_sft.loading.model import LanguageModel
from paddle_sft.objectives.registry import objective_of
from paddle_sft.optim.schedules import last_stable_step
from paddle_sft.optim.update import Update
from paddle_sft.parallel.group import Group
from paddle_sft.training import metrics_file
from paddle_sft.training.run_state import RunState
from paddle_sft.training.step_plan import Plan

logger = logging.getLogger(__name__)


def identity_of(model: LanguageModel, config: SFTConfig, plan: Plan) -> Identity:
    """On the first rank."""
    rounding = model.adapter and model.adapter.base_rounding
    return {
        "model": model.origin,
        **({} if model.trained_choice is None else {"trained": model.trained_choice}),
        "optim": config.optim,
        "objective": objective_of(config).name,
        **plan.identity(),
        **({f"load_in_{rounding.bits}bit": True} if rounding else {}),
    }


def check_every_rank_has(checkpoint: Path, world: Group) -> None:
    """The first rank has checked its own copy. Nodes that share no folder each need one."""
    problem = checksums = None
    try:
        checksums = records.read_record(checkpoint).get("checksums")
    except InputError as error:
        problem = getattr(error, "problem", str(error))
    if checksums != world.from_first(checksums) and not problem:
        problem = f"{checkpoint} is from another run than the first rank's"
    for rank, found in enumerate(world.gather(problem)):
        if found:
            remedy = "copy the whole folder there from the first node, or use a folder that all nodes share"
            raise SettingError("resume_from_checkpoint", f"on the node of rank {rank}, {found}; {remedy}")


def write_model_files(
    folder: Path | None,
    model: LanguageModel,
    tokenizer: Tokenizer,
    dtype: str | None = None,
    layout: str = "huggingface",
) -> Written:
    """`folder` is empty, and None on the ranks that only send their parts."""
    if folder:
        tokenizer.save_pretrained(folder)
    return model.write_files(folder, dtype, tokenizer.stop_token_ids(), layout)


class Checkpointer:
    def __init__(self, trainer: Trainer, plan: Plan, update: Update, run: RunState, start: Start) -> None:
        self._trainer, self._plan, self._update, self._run, self._start = trainer, plan, update, run, start
        self._model: LanguageModel = trainer.model
        self._config: SFTConfig = trainer.config
        self.folder, self._topology = output_folder(self._config), self._model.topology
        self.seconds_of_last_save = 0.0
        # Of the newest checkpoint in the folder that has the weights as they were after one of this run's steps.
        self._record: Record = start.record if start.is_in_folder else {}

    @property
    def current(self) -> Path | None:
        """The checkpoint of the weights as they are now, if there is one."""
        step = self._trainer.state.global_step
        return self.folder / f"checkpoint-{step}" if self.folder and self._record.get("global_step") == step else None

    def stopped_by(self, signal: int) -> StoppedError:
        return StoppedError(signal, self.current, resumes=not self._start.is_told_to_start_anew)

    def starts_decay(self) -> bool:
        return self._trainer.state.global_step == last_stable_step(self._config, self._plan.total_steps)

    def save(self, temporary: bool = False, due: dict[str, bool] | None = None) -> None:
        """`due` is what the step has yet to do. A temporary checkpoint goes with the next, unless it is the best."""
        if self.folder is None:
            return
        folder, step, ends_run = (
            self.folder,
            self._trainer.state.global_step,
            self._trainer.control.should_training_stop,
        )
        # Nothing is trained after the last step.
        needs_optimizer = not (temporary and ends_run)
        changes = {"ends_run": ends_run, "temporary": temporary, "due": due, **self._run.stored()}
        if self._run.best.step == step and needs_optimizer:
            self._trainer.state.best_model_checkpoint = str(folder / f"checkpoint-{step}")
        changes["logs_of_step"] = sum(logs["global_step"] == step for logs in self.trainer_state()["log_history"])
        if (current := self.current) and (self._record["optimizer"] is not None or not needs_optimizer):
            changes["temporary"] = temporary and self._record.get("temporary", False)
            self._topology.on_main(lambda: records.amend_checkpoint(current, changes, self.trainer_state()))
            self._record = {**self._record, **changes}
        else:
            self._write(folder, {**self._facts(needs_optimizer), **changes})
        spared = {self._run.best.step, *self._start.read_steps}
        # The others wait here, since the launcher ends all ranks as soon as one has stopped.
        self._topology.on_main(lambda: records.rotate(folder, step, self._config.save_total_limit, spared))

    def _facts(self, with_optimizer: bool) -> Record:
        scale, schedule = self._update.loss_scale, self._trainer.lr_scheduler
        return {
            "global_step": self._trainer.state.global_step,
            "total_steps": self._plan.total_steps,
            "starts_decay": self.starts_decay(),
            "identity": self._topology.on_main(lambda: identity_of(self._model, self._config, self._plan)),
            "settings": training_settings(self._config),
            "template_date": self._trainer.tokenizer.template.date,
            "optimizer": self._update.counters() if with_optimizer else None,
            # Behind the step number if fp16 has skipped updates.
            "schedule_step": schedule.last_epoch if schedule else 0,
            "loss_scale": scale.stored() if scale else None,
        }

    def _write(self, output_dir: Path, record: Record) -> None:
        started = time.perf_counter()
        world = self._topology.world
        with records.new_checkpoint(output_dir, record) if world.is_first else nullcontext() as draft:
            written = write_model_files(draft.folder if draft else None, self._model, self._trainer.tokenizer)
            if record["optimizer"] is not None:
                folder = output_dir / world.from_first(draft.folder.relative_to(output_dir) if draft else "")
                written |= write_state(folder, self._update.tensors(), world)
            if draft:
                draft.written.update(written)
                write_json(draft.folder / TRAINER_STATE, self.trainer_state())
        self._record, self.seconds_of_last_save = record, time.perf_counter() - started

    def trainer_state(self) -> dict[str, Any]:
        state = self._trainer.state
        kept = {name: getattr(state, name) for name in ("global_step", "epoch", "best_metric", "best_model_checkpoint")}
        return {**kept, "log_history": metrics_file.end_of(state.log_history)}

    def restore(self, path: Path) -> None:
        """All but the weights, which are read before the optimizer copies them."""
        record, state = self._start.record, self._trainer.state
        self._run.restore(record, path)
        stored = read_json_object(path / TRAINER_STATE)
        state.global_step, state.epoch, state.best_metric = record["global_step"], stored["epoch"], self._run.best.value
        # A stop between the two files of an amendment leaves entries that the record does not know.
        end = metrics_file.up_to(stored["log_history"], state.global_step, record.get("logs_of_step"))
        state.log_history = metrics_file.whole_history(end, path.parent)
        if (best := self._run.best.step) is not None and (path.parent / f"checkpoint-{best}").is_dir():
            state.best_model_checkpoint = str(path.parent / f"checkpoint-{best}")
        if record["optimizer"] is not None:
            self._update.load(open_state(path, record), record["optimizer"])
        if self._trainer.lr_scheduler:
            self._trainer.lr_scheduler.step(record["schedule_step"])
        scale = record["loss_scale"] or (record["optimizer"] or {}).get("loss_scale")
        if scale and self._update.loss_scale:
            self._update.loss_scale.restore(scale)

    def kept_checkpoint(self, step: int) -> Path | None:
        """If that step has one that outlasts the run."""

        def find() -> Path | None:
            path = records.own_checkpoints(self.folder).get(step) if self.folder else None
            is_last = step == self._trainer.state.global_step
            return None if path and is_last and records.read_record(path).get("temporary") else path

        return self._topology.on_main(find)

    def load_best(self) -> bool:
        """False if the model already is the best."""
        step, start = self._run.best.step, self._start.checkpoint
        if step is None or step == self._trainer.state.global_step:
            return False
        places = [place for place in (self.folder, start and start.parent) if place]
        best = self._topology.on_main(lambda: next(c[step] for c in map(checkpoints_in, places) if step in c))
        logger.info("the final model is that of step %d, the best by %s", step, self._config.best_metric_name)
        self._model.load_checkpoint(best)
        self._trainer.state.best_model_checkpoint = str(best)
        return True
