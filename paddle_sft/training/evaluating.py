"""Evaluating and predicting for `SFTTrainer`, and the files that they leave."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from paddlenlp.trainer import Trainer
from paddlenlp.trainer.trainer_utils import EvalLoopOutput, PredictionOutput

from paddle_sft.checkpoint.run_folder import output_folder
from paddle_sft.config.settings import SettingError, SFTConfig
from paddle_sft.datasets.packed import PackedDataset
from paddle_sft.errors import InputError
from paddle_sft.evaluation.batches import EvaluationBatches, ForwardPass
from paddle_sft.evaluation.evaluator import Evaluator, Predictions, SetResult
from paddle_sft.evaluation.scoring import Scorer
from paddle_sft.evaluation.sets import EvaluationSet, EvaluationSets, SetMaker, prediction_config
from paddle_sft.objectives.criterion import Criterion
from paddle_sft.objectives.inputs import Inputs, inputs_of
from paddle_sft.objectives.registry import objective_of, row_length
from paddle_sft.parallel.topology import Topology
from paddle_sft.training.callbacks import Progress, emit
from paddle_sft.training.datasets import Rows
from paddle_sft.training.pass_loss import Prediction, call_prediction_step
from paddle_sft.training.results import prefixed_metrics, sample_count, sample_counts, write_answers, write_row_losses
from paddle_sft.training.retention import NAME as RETAINED
from paddle_sft.training.retention import Retention, first_batches
from paddle_sft.training.stopping import StopRequest

_TRAINING_SAMPLE = 128


class EvaluationLoader:
    """What `get_eval_dataloader` gives. It also holds the prompts and the questions, which no batch does."""

    def __init__(self, sets: EvaluationSets, evaluator: Evaluator) -> None:
        self.sets, self.members, self._evaluator = sets, sets.members, evaluator

    def __len__(self) -> int:
        return sum(1 for _ in self._passes())

    def __iter__(self) -> Iterator[Inputs]:
        return (one.inputs or inputs_of(one.batch) for one in self._passes())

    def _passes(self) -> Iterator[ForwardPass]:
        batches = (self._evaluator.batches_of(member) or () for member in self.members)
        return (one for of_set in batches for passes in of_set for one in passes)


class Evaluation:
    def __init__(
        self,
        trainer: Trainer,
        criterion: Criterion,
        hooks: Callable[[], Collection[str]],
        progress: Progress,
        stop: StopRequest,
        retention: Retention | None,
    ) -> None:
        """`hooks` names the trainer's methods that the user has overridden."""
        self._trainer, self._criterion, self._hooks = trainer, criterion, hooks
        self._progress, self._stop, self.retention = progress, stop, retention
        self._config: SFTConfig = trainer.config
        self._topology: Topology = trainer.topology
        self._folder: Path | None = output_folder(self._config)
        # What `eval_dataset` was when it was last tokenized, and the outcome.
        self._own_sets: tuple[object, EvaluationSets] | None = None
        self.last_results: tuple[SetResult, ...] = ()
        # The step at which `eval_dataset` gave them. None if other rows did.
        self.step_of_results: int | None = None
        self.written_files: set[str] = set()
        self._ignore_keys: list[str] | None = None

    @contextmanager
    def ignoring(self, keys: list[str] | None) -> Iterator[None]:
        """Meanwhile a user's `prediction_step` gets them as `ignore_keys`."""
        before, self._ignore_keys = self._ignore_keys, self._ignore_keys if keys is None else keys
        try:
            yield
        finally:
            self._ignore_keys = before

    @property
    def is_available(self) -> bool:
        return self.has_rows or self.retention is not None

    @property
    def has_rows(self) -> bool:
        """Of the task."""
        return self._trainer.eval_dataset is not None or "get_eval_dataloader" in self._hooks()

    def set_names(self) -> list[str]:
        """It tokenizes them, so that bad rows are found now, and not after hours of training."""
        given = self._trainer.eval_dataset
        if given is None or "get_eval_dataloader" in self._hooks():
            names = list(given) if isinstance(given, Mapping) else [""] * self.has_rows
        else:
            names = [member.name for member in self.sets_of(None).members]
        if self.retention and RETAINED in names:
            raise SettingError("eval_dataset", f"has a set named {RETAINED}, as the metrics of retain_dataset are")
        return names + [RETAINED] * bool(self.retention)

    def loader_of(self, rows: Rows | Mapping[str, Rows] | None) -> EvaluationLoader:
        return EvaluationLoader(self.sets_of(rows), self._evaluator())

    def test_loader_of(self, rows: Rows | EvaluationSets) -> EvaluationLoader:
        if isinstance(rows, Mapping):
            raise InputError("test_dataset: expected a list of rows; predict one set at a time")
        return EvaluationLoader(self._make_sets(rows, prediction_config(self._config)), self._evaluator())

    def sets_of(self, rows: Rows | Mapping[str, Rows] | None) -> EvaluationSets:
        """Of `eval_dataset`, if there are no `rows`."""
        own = self._trainer.eval_dataset
        if rows is not None:
            return self._make_sets(rows, self._config)
        if own is None and not self.retention:
            raise InputError("eval_dataset: is missing; give the rows to SFTTrainer or to evaluate")
        if self._own_sets is None or self._own_sets[0] is not own:
            self._own_sets = own, EvaluationSets([]) if own is None else self._make_sets(own, self._config)
        return self._own_sets[1]

    def sets_in(self, loader: Iterable[Inputs], is_test: bool = False) -> EvaluationSets:
        if isinstance(loader, EvaluationLoader):
            return loader.sets
        hook, keys = ("get_test_dataloader", ["do_predict"]) if is_test else ("get_eval_dataloader", [])
        for name in (name for name in ("eval_with_do_generation", "eval_task", *keys) if getattr(self._config, name)):
            raise SettingError(name, f"needs rows, and the batches of your {hook} have no prompts")
        return EvaluationSets([EvaluationSet(loader=loader)])

    def evaluate(self, loader: Iterable[Inputs], prefix: str = "eval") -> EvalLoopOutput:
        sets = self.sets_in(loader)
        self.last_results = results = self.measure_all(sets)
        is_own = self._own_sets and sets is self._own_sets[1]
        is_own = is_own or (prefix == "eval" and any(member.loader is loader for member in sets.members))
        self.step_of_results = self._trainer.state.global_step if is_own else None
        if folder := self._folder:
            self.written_files |= self._topology.on_main(lambda: write_row_losses(folder, results))
            # The plain names are then those of the test rows.
            file_prefix = "eval_" if self._config.do_predict else ""
            self.written_files |= self._topology.on_main(
                lambda: write_answers(folder, results, self._config, file_prefix)
            )
        of_task = results[: len(sets.members)] or results
        rows = int(sum(result.rows.row_counts()["rows"] or sample_count(result) for result in of_task))
        return EvalLoopOutput(None, None, {**prefixed_metrics(results, prefix), **sample_counts(results, prefix)}, rows)

    def predict(self, loader: Iterable[Inputs], prefix: str) -> PredictionOutput:
        results = self.measure(self.sets_in(loader, is_test=True), keeps_predictions=True)
        if folder := self._folder:
            self.written_files |= self._topology.on_main(lambda: write_answers(folder, results, self._config))
        return PredictionOutput(results[0].predictions, results[0].labels, prefixed_metrics(results, prefix))

    def measure_all(self, sets: EvaluationSets) -> tuple[SetResult, ...]:
        """The sets, and then `retain_dataset`."""
        results = self.measure(sets)
        with self._stop.evaluating(), self._trainer.autocast_smart_context_manager():
            return (*results, self.retention.measure()) if self.retention else results

    def measure_task(self) -> dict[str, float]:
        """The evaluation's metrics. Without rows for one, the loss on the first training rows, if they are at hand."""
        trainer = self._trainer
        if self.has_rows:
            is_current = self.step_of_results == trainer.state.global_step and self.last_results
            sets = self.sets_in(trainer.get_eval_dataloader())
            return prefixed_metrics(self.last_results[:-1] if is_current else self.measure(sets), "eval")
        if not isinstance(trainer.train_dataset, PackedDataset):
            return {}
        batches = first_batches(trainer.train_dataset, _TRAINING_SAMPLE, self._criterion, self._config)
        with trainer.autocast_smart_context_manager():
            return {"train_sample_loss": Scorer(self._criterion).score(batches, False).metrics(False)["loss"]}

    def measure(self, sets: EvaluationSets, keeps_predictions: bool = False) -> tuple[SetResult, ...]:
        """It logs nothing, and writes nothing."""
        trainer = self._trainer
        evaluator = self._evaluator()
        with self._stop.evaluating(), trainer.autocast_smart_context_manager():
            results = tuple(evaluator.run(s, keeps_predictions or bool(trainer.compute_metrics)) for s in sets.members)
        for result in results:
            if trainer.compute_metrics and result.predictions is not None:
                own = trainer.compute_metrics(Predictions.of(result))
                result.metrics |= {name.removeprefix("eval_"): float(value) for name, value in own.items()}
        return results

    def _evaluator(self) -> Evaluator:
        trainer = self._trainer
        if trainer.preprocess_logits_for_metrics and not (objective := objective_of(self._config)).predicts_next_token:
            raise InputError(f"preprocess_logits_for_metrics: does not work with a {objective.name} model; remove it")
        is_hooked = {"prediction_step", "compute_loss"} & set(self._hooks())
        step = self._prediction_step if is_hooked else None
        scorer = Scorer(self._criterion, self._watch, trainer.preprocess_logits_for_metrics, step)
        return Evaluator(trainer.model, trainer.tokenizer, self._config, scorer, trainer.eval_data_collator)

    def _prediction_step(self, inputs: Inputs) -> Prediction:
        return call_prediction_step(self._trainer, inputs, False, self._ignore_keys)

    def _make_sets(self, given: object, config: SFTConfig) -> EvaluationSets:
        if isinstance(given, EvaluationSets):
            return given
        trainer = self._trainer
        longest = row_length(trainer.model.architecture, config)
        maker = SetMaker(trainer.tokenizer, config, longest, bool(trainer.eval_data_collator))
        return self._topology.on_main(lambda: maker.make(given))

    def _watch(self, batches: EvaluationBatches) -> Iterator[list[ForwardPass]]:
        self._trainer.callback_handler.eval_dataloader = batches
        for passes in batches:
            yield passes
            emit(self._trainer, "on_prediction_step")
        self._progress.end_evaluation()
