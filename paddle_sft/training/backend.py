"""What `SFTTrainer` does with a model from `load_model`: it sets a run up, starts the loop, and saves the result."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import paddle
from paddle import nn
from paddle.optimizer import Optimizer
from paddle.optimizer.lr import LRScheduler
from paddlenlp.trainer import PrinterCallback, ProgressCallback, Trainer, TrainerCallback, TrainingArguments
from paddlenlp.trainer.trainer_utils import EvalLoopOutput, PredictionOutput, TrainOutput

from paddle_sft.checkpoint import claim, records
from paddle_sft.checkpoint.run_folder import VERDICTS, check_writable, output_folder
from paddle_sft.checkpoint.start import Choice, with_date_of_run
from paddle_sft.config.settings import SettingError, SFTConfig
from paddle_sft.data.tokenizer import Tokenizer
from paddle_sft.datasets.retained import retained_set
from paddle_sft.errors import InputError
from paddle_sft.evaluation.batches import Collator
from paddle_sft.evaluation.evaluator import Predictions
from paddle_sft.evaluation.sets import EvaluationSets, check_evaluation_keys, with_task_defaults
from paddle_sft.exporting.cards import Origin, describe
from paddle_sft.exporting.publishing import check_upload, upload
from paddle_sft.loading.description import check_trainable, within_context
from paddle_sft.loading.load import check_loaded_for, load_frozen
from paddle_sft.loading.model import LanguageModel
from paddle_sft.loading.precision import use_bfloat16_if_asked
from paddle_sft.models.storage import widen_trained
from paddle_sft.objectives.inputs import Inputs
from paddle_sft.objectives.reference import Reference
from paddle_sft.objectives.registry import objective_of
from paddle_sft.objectives.starting_model import StartingModel
from paddle_sft.optim.adamw import OPTIMIZERS
from paddle_sft.optim.lomo import FusedUpdate
from paddle_sft.optim.schedules import create_schedule
from paddle_sft.optim.update import Update
from paddle_sft.parallel.device import device_kind
from paddle_sft.parallel.pipeline import Pipeline
from paddle_sft.parallel.topology import SAME_SETTINGS_EVERYWHERE, join_ranks
from paddle_sft.quantization.data import CalibrationRows
from paddle_sft.training import calibrating
from paddle_sft.training.activations import is_lean
from paddle_sft.training.arguments import config_of, training_arguments
from paddle_sft.training.best import KeepBest
from paddle_sft.training.callbacks import Progress
from paddle_sft.training.checkpointer import write_model_files
from paddle_sft.training.datasets import Rows, TrainingData, collators_of, shared_with_ranks
from paddle_sft.training.evaluating import Evaluation
from paddle_sft.training.metrics_file import MetricsFile
from paddle_sft.training.optimizers import create_update
from paddle_sft.training.out_of_memory import explaining_lack_of_memory
from paddle_sft.training.pass_loss import PassLoss, Prediction
from paddle_sft.training.results import write_report
from paddle_sft.training.retention import Retention
from paddle_sft.training.run import Run
from paddle_sft.training.run_state import RunState
from paddle_sft.training.stepper import Stepper
from paddle_sft.training.stopping import StopRequest
from paddle_sft.training.swanlab_logs import add_swanlab


class DecoderBackend:
    def __init__(self, trainer: Trainer, paddlenlp: Trainer, hooks: Callable[[], Collection[str]]) -> None:
        """`paddlenlp` has PaddleNLP's versions of the trainer's methods. `hooks` names those that are overridden."""
        self._trainer, self._paddlenlp, self._hooks = trainer, paddlenlp, hooks
        self.stop = StopRequest()
        self._run: Run | None = None
        self._stepper: Stepper | None = None
        self._holds_folder = False
        self._scores: dict[str, float] = {}

    def set_up(
        self,
        *,
        model: LanguageModel,
        tokenizer: Tokenizer,
        args: SFTConfig | TrainingArguments | None = None,
        train_dataset: Rows | None = None,
        eval_dataset: Rows | Mapping[str, Rows] | EvaluationSets | None = None,
        retain_dataset: Rows | None = None,
        data_collator: Collator | Mapping[str, Collator] | None = None,
        eval_data_collator: Collator | None = None,
        optimizers: tuple[Optimizer | None, LRScheduler | None] = (None, None),
        callbacks: list[TrainerCallback] | None = None,
        compute_metrics: Callable[[Predictions], Mapping[str, float]] | None = None,
        preprocess_logits_for_metrics: Callable[[paddle.Tensor, paddle.Tensor], Any] | None = None,
        criterion: nn.Layer | None = None,
        do_generation: bool = False,
        gen_args: object = None,
        data_args: object = None,
        **others: object,
    ) -> None:
        for name in (name for name, value in others.items() if value is not None):
            raise InputError(
                f"{name}: is not taken beside a model from load_model; remove it, or use a PaddleNLP model"
            )
        _check_criterion(criterion, is_called="compute_loss" in self._hooks())
        trainer, config = self._trainer, _prepared(model, config_of(args, do_generation, gen_args, data_args))
        topology = model.topology
        config = topology.on_main(lambda: with_date_of_run(config)) if train_dataset is not None else config
        self._model, self._config, self._topology = model, config, topology
        train_collator, eval_collator = collators_of(data_collator)
        trainer.config, trainer.topology = config, topology
        trainer.eval_data_collator = eval_data_collator or eval_collator
        self._data = TrainingData(train_dataset, eval_dataset is not None, train_collator, tokenizer, config, topology)
        # A user's own loader or collator takes the rows as they are.
        is_packed = not train_collator and ("get_train_dataloader" not in self._hooks() or config.validation_split)
        packed = self._data.packed() if is_packed else None
        self._pipeline = Pipeline(model, topology.pipeline) if topology.pipeline.size > 1 else None
        self._paddlenlp.__init__(
            # Under pipeline parallelism, PaddleNLP takes only fleet's layer.
            model=self._pipeline.layer if self._pipeline else model,
            args=training_arguments(config, topology.degrees),
            criterion=criterion,
            data_collator=train_collator,
            eval_dataset=self._data.held_out if eval_dataset is None else eval_dataset,
            tokenizer=self._data.tokenizer,
            callbacks=callbacks,
            compute_metrics=compute_metrics,
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
        )
        trainer.model = trainer.callback_handler.model = model
        trainer.train_dataset = train_dataset if packed is None else packed
        trainer.optimizer, trainer.lr_scheduler = optimizers
        self._first_collator = trainer.data_collator
        if model.activation_dtype != paddle.float32:
            # With 16-bit weights the decoder casts for itself, and autocast would undo its float32 parts.
            trainer.enable_autocast_context_manager = False
        has_rows = train_dataset is not None or "get_train_dataloader" in self._hooks()
        self._start = StartingModel(model, trains=config.do_train and has_rows)
        retained = shared_with_ranks(topology, lambda: retained_set(config, tokenizer, retain_dataset))
        self._retention = Retention(retained, self._start, config) if retained else None
        self._needs_start = bool(retained)
        objective_loss = objective_of(config).criterion(model, config, self._reference)
        self._loss, self._progress = PassLoss(trainer, objective_loss), Progress(config.disable_tqdm)
        self._evaluation = Evaluation(trainer, objective_loss, self._hooks, self._progress, self.stop, self._retention)
        self._state = RunState(KeepBest(config, self._evaluation.set_names()))
        trainer.remove_callback(PrinterCallback if config.disable_tqdm else ProgressCallback)
        add_swanlab(trainer, config)
        if topology.is_main:
            trainer.add_callback(self._progress)
            if folder := output_folder(config):
                trainer.add_callback(MetricsFile(folder))

    def _reference(self, key: str) -> Reference:
        if getattr(self._config, key):
            return Reference(load_frozen(key, self._config, self._trainer.tokenizer), self._model)
        if not self._start.is_known:
            self._config.require(key, "the model that this one was tuned from")
        self._needs_start = True
        return self._start

    # Training

    def train(self, choice: Choice = None, ignore_keys_for_eval: list[str] | None = None) -> TrainOutput:
        trainer, config, hooks = self._trainer, self._config, self._hooks()
        self._check_can_train()
        self._check_upload(config)
        loader = trainer.callback_handler.train_dataloader = trainer.get_train_dataloader()
        plan = self._data.plan_of(loader, self._model.architecture.vocab_size, hooks)
        trainer.tokenizer = trainer.callback_handler.tokenizer = self._data.tokenizer
        self._run = run = Run(trainer, plan, self._evaluation, self._state, self.stop, self._needs_start)
        ignoring = self._evaluation.ignoring(ignore_keys_for_eval)
        with self.holding_folder(), explaining_lack_of_memory(config), closing(self._progress), ignoring:
            if self._needs_start:
                self._start.remember()
            if self._retention:
                self._retention.begin()
            run.begin(choice)
            update = create_update(trainer, plan.total_steps, has_own_schedule="create_scheduler" in hooks)
            self._stepper = Stepper(trainer, update, self._loss, self._pipeline, hooks, self.stop, self._retention)
            metrics = run.train(update, self._stepper.take_step)
            metrics["train_samples"] = self._data.sample_count() or self._state.meter.run.examples
            self._scores = dict(metrics)
            if folder := output_folder(config):
                trainer.save_model()
                run.write_results(folder, metrics)
                self.write_report("report.html")
        if folder:
            upload(folder, config)
        return TrainOutput(trainer.state.global_step, metrics["train_loss"], metrics)

    def _check_can_train(self) -> None:
        config, model = self._config, self._model
        if self._stepper:
            raise InputError("this trainer has already trained; make a new SFTTrainer, with the same model if you like")
        self._check_attributes("get_train_dataloader")
        if self._evaluation.is_available:
            self._check_attributes("get_eval_dataloader")
        if config.asks_to_quantize:
            raise SettingError("do_ptq", "SFTTrainer.train does not quantize; call paddle_sft.quantize on its result")
        if config.tools and (config.eval_with_do_generation or config.eval_task):
            raise SettingError("tools", "would reach sampled answers, but no training row; put the tools into the rows")
        for hook in {"compute_loss", "training_step"}.intersection(self._hooks() if self._pipeline else ()):
            problem = f"does not work with your own {hook}, since no stage runs the whole model; use sharding"
            raise SettingError("pipeline_parallel_degree", problem)
        if self._retention and config.retain_kl_weight and config.fuses_update:
            raise SettingError("retain_kl_weight", f"does not work with optim {config.optim}; use max_forgetting")
        check_trainable(config, model.architecture, model.adapter is not None)
        check_evaluation_keys(config, self._evaluation.has_rows, self._retention is not None)
        if model.adapter:
            model.adapter.adopt_unfrozen()
        widen_trained(model)

    def _check_attributes(self, loader_hook: str) -> None:
        """PaddleNLP reads these as it runs, so a user may have set them since."""
        trainer, hooks = self._trainer, self._hooks()
        _check_criterion(trainer.criterion, is_called="compute_loss" in hooks)
        if trainer.data_collator is not self._first_collator and loader_hook not in hooks:
            raise InputError("data_collator: was set after the data was prepared; give it to SFTTrainer as an argument")

    def get_train_dataloader(self) -> Iterable[Inputs]:
        return self._data.loader(self._trainer.train_dataset)

    def create_scheduler(self, num_training_steps: int) -> LRScheduler:
        trainer = self._trainer
        trainer.lr_scheduler = trainer.lr_scheduler or create_schedule(self._config, num_training_steps)
        return trainer.lr_scheduler

    def create_optimizer(self, lr_scheduler: LRScheduler | None) -> Optimizer | Update:
        trainer, config = self._trainer, self._config
        schedule = lr_scheduler or trainer.lr_scheduler
        if trainer.optimizer is None and config.fuses_update:
            steps = self._run.plan.total_steps if self._run else config.max_steps
            trainer.optimizer = FusedUpdate(self._model, config, schedule, steps)
        elif trainer.optimizer is None:
            trainer.optimizer = OPTIMIZERS[config.optim](self._model, config, schedule or config.learning_rate)
        return trainer.optimizer

    def training_step(self, model: nn.Layer, inputs: Inputs) -> paddle.Tensor:
        if self._stepper is None:
            raise InputError("training_step: runs only inside train")
        return self._stepper.training_step(model, inputs)

    def compute_loss(self, model: nn.Layer, inputs: Inputs, return_outputs: bool) -> Any:
        _check_criterion(self._trainer.criterion, is_called=False)
        return self._loss.compute_loss(model, inputs, return_outputs)

    def complete_logs(self, logs: dict[str, float]) -> None:
        """The loop's are complete."""

    # Evaluation and calibration

    def get_eval_dataloader(self, eval_dataset: Rows | Mapping[str, Rows] | None) -> Iterable[Inputs]:
        return self._evaluation.loader_of(eval_dataset)

    def get_test_dataloader(self, test_dataset: Rows | EvaluationSets) -> Iterable[Inputs]:
        return self._evaluation.test_loader_of(test_dataset)

    def evaluation_loop(
        self,
        loader: Iterable[Inputs],
        description: str,
        prediction_loss_only: bool | str | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
        **_: object,
    ) -> EvalLoopOutput:
        # PaddleNLP's order. Programs that give the prefix third work too.
        prefix = prediction_loss_only if isinstance(prediction_loss_only, str) else metric_key_prefix
        self._check_attributes("get_eval_dataloader")
        with self._evaluation.ignoring(ignore_keys):
            return self._evaluation.evaluate(loader, prefix)

    def prediction_step(
        self, model: nn.Layer, inputs: Inputs, loss_only: bool, ignore_keys: list[str] | None
    ) -> Prediction:
        return self._loss.prediction_step(model, inputs, loss_only, "compute_loss" in self._hooks())

    def predict(
        self, test_dataset: Rows | EvaluationSets, ignore_keys: list[str] | None = None, metric_key_prefix: str = "test"
    ) -> PredictionOutput:
        self._check_attributes("get_test_dataloader")
        with self._evaluation.ignoring(ignore_keys):
            return self._evaluation.predict(self._trainer.get_test_dataloader(test_dataset), metric_key_prefix)

    def get_ptq_dataloader(self, ptq_ds: Rows | CalibrationRows) -> paddle.io.DataLoader:
        if collator := self._data.collator:
            return calibrating.collated_loader(ptq_ds, collator, self._config, self._topology)
        return calibrating.calibration_loader(ptq_ds, self._trainer.tokenizer, self._config, self._topology)

    def ptq_loop(self, dataloader: Iterable[Inputs], description: str, max_eval_iters: int | None) -> None:
        is_hooked = "prediction_step" in self._hooks()
        calibrating.run_batches(self._trainer, dataloader, description, max_eval_iters, is_hooked)

    # Files

    @contextmanager
    def holding_folder(self) -> Iterator[None]:
        folder, on_main = output_folder(self._config), self._topology.on_main
        if folder is None or self._holds_folder:
            yield
            return
        with ExitStack() as stack, claim.explaining_failed_writes(folder):
            on_main(lambda: check_writable(self._config))
            on_main(lambda: stack.enter_context(claim.locked(folder)))
            self._holds_folder = True
            stack.callback(setattr, self, "_holds_folder", False)
            yield
            if run := self._run:
                # In this order, or a kill between the two would leave an unfinished run without its last weights.
                on_main(lambda: claim.mark_finished(folder))
                on_main(lambda: records.remove_temporary(folder, run.spared_steps()))

    def save_model(self, output_dir: str | Path | None, merge_tensor_parallel: bool = False) -> None:
        """The weights are always saved whole, whatever `merge_tensor_parallel` is."""
        config = self._config
        folder = Path(output_dir or config.require("output_dir", "the folder to save the model in")).expanduser()
        # What judged the model that is replaced goes with it.
        stale = VERDICTS if self._holds_folder and folder == output_folder(config) else ()
        with self._model.saving_into(folder, also=stale) as scratch:
            write_model_files(scratch, self._model, self._trainer.tokenizer, config.save_dtype, config.save_format)
        if self._trainer.state.global_step:
            self._topology.on_main(lambda: self._write_card(folder, config))

    def push_to_hub(self, commit_message: str | None) -> str | None:
        config = self._config.replace(push_to_hub=True)
        self._check_upload(config)
        self._trainer.save_model()
        return upload(Path(str(config.output_dir)).expanduser(), config, commit_message)

    def _check_upload(self, config: SFTConfig) -> None:
        if config.push_to_hub:
            self._topology.on_main(lambda: check_upload(config))

    def _write_card(self, folder: Path, config: SFTConfig) -> None:
        model, scores = self._model, {"global_step": self._trainer.state.global_step, **self._scores}
        base = model.adapter.base if model.adapter else config.model_name_or_path or str(model.source_folders[0])
        origin = Origin(base, model.source_folders, model.architecture)
        describe(folder, "train", config.model_copy(update=model.loaded_with), origin, scores)

    def write_report(self, name: str) -> None:
        trainer, config = self._trainer, self._config
        path = Path(config.require("output_dir", "the folder for the report")).expanduser() / name
        changes = self._data.changed_rows()
        history = trainer.state.log_history if trainer.state.global_step else []
        page = path, config, self._evaluation.last_results, history, self._state.baseline, changes
        self._topology.on_main(lambda: write_report(*page))


def _check_criterion(criterion: object, is_called: bool) -> None:
    if criterion is not None and not is_called:
        raise InputError(
            "criterion: is not taken beside a model from load_model; "
            "override compute_loss, and call it there in place of super().compute_loss"
        )


def _prepared(model: LanguageModel, args: SFTConfig) -> SFTConfig:
    """Applies the settings that can change after a model has loaded. Gives them with the model's defaults."""
    config = within_context(with_task_defaults(args), model.architecture)
    check_loaded_for(model, config)
    if model.topology != join_ranks(config):
        raise InputError(SAME_SETTINGS_EVERYWHERE)
    model.architecture = objective_of(config, model.architecture).adapted(model.architecture, config)
    use_bfloat16_if_asked(model, config)
    if model.adapter and model.adapter.is_wider_than_base():
        model.adapter.adopt_unfrozen()
    model.enable_recompute = config.recompute
    for layer in (layer for layer in model.sublayers() if hasattr(layer, "is_lean")):
        layer.is_lean = device_kind() == "cpu" and is_lean(config, model.architecture)
    model.neftune_alpha = config.neftune_alpha
    if model.topology.pipeline.is_last:
        model.lm_head.keeps_logits_split = config.tensor_parallel_output
    return config
