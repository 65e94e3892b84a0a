"""`SFTTrainer` for our decoder: PaddleNLP's loop, made token-exact from outside through its hooks."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import nn
from paddlenlp.trainer import PrinterCallback, ProgressCallback, TrainerCallback, TrainingArguments
from paddlenlp.trainer.trainer_utils import EvalPrediction, TrainOutput

from paddle_sft.config.settings import SFTConfig
from paddle_sft.data.tokenizer import Tokenizer
from paddle_sft.errors import InputError
from paddle_sft.evaluation.batches import Collator
from paddle_sft.evaluation.sets import EvaluationSets, with_task_defaults
from paddle_sft.models.decoder import Decoder
from paddle_sft.models.objective import with_objective
from paddle_sft.objectives.causal_lm import model_inputs
from paddle_sft.objectives.selection import loss_function
from paddle_sft.parallel.device import compute_dtype, is_alone_on_cpu, training_tokens_per_pass
from paddle_sft.parallel.pipeline import StagedModel, sum_tied_gradient
from paddle_sft.parallel.tensor import without_input_broadcast
from paddle_sft.parallel.topology import SAME_SETTINGS_EVERYWHERE, join_ranks
from paddle_sft.training import resume
from paddle_sft.training.arguments import config_of, training_arguments
from paddle_sft.training.best import KeepBest
from paddle_sft.training.calibrating import CalibratingTrainer
from paddle_sft.training.callbacks import EvaluateAtEnd, MetricsFile, Progress
from paddle_sft.training.checkpointing import CheckpointingTrainer
from paddle_sft.training.datasets import Rows, plan_steps, training_data
from paddle_sft.training.description import check_trainable, within_context
from paddle_sft.training.evaluation_plan import check_evaluation_keys
from paddle_sft.training.history import HistoryKeepingTrainer
from paddle_sft.training.loading import check_loaded_for
from paddle_sft.training.meter import Meter, Sums
from paddle_sft.training.non_finite import StepRows
from paddle_sft.training.out_of_memory import explaining_lack_of_memory
from paddle_sft.training.precision import use_bfloat16_if_asked
from paddle_sft.training.results import Baseline, prefixed_metrics
from paddle_sft.training.run_folder import output_folder
from paddle_sft.training.step_plan import MicroBatch, Pass
from paddle_sft.updates.adamw import create_adamw
from paddle_sft.updates.clipping import NonFiniteGradientError, NormClip
from paddle_sft.updates.lomo import FusedUpdate
from paddle_sft.updates.schedules import create_schedule


class DecoderTrainer(CheckpointingTrainer, CalibratingTrainer, HistoryKeepingTrainer):
    def __init__(
        self,
        *,
        model: Decoder,
        tokenizer: Tokenizer,
        args: SFTConfig | TrainingArguments | None = None,
        train_dataset: Rows | None = None,
        eval_dataset: Rows | Mapping[str, Rows] | EvaluationSets | None = None,
        callbacks: list[TrainerCallback] | None = None,
        compute_metrics: Callable[[EvalPrediction], Mapping[str, float]] | None = None,
        preprocess_logits_for_metrics: Callable[[paddle.Tensor, paddle.Tensor], Any] | None = None,
        eval_data_collator: Collator | None = None,
        do_generation: bool = False,
        gen_args: Any = None,
        data_args: Any = None,
        **others: Any,
    ) -> None:
        for name in (name for name, value in others.items() if value not in (None, (None, None))):
            raise InputError(
                f"{name}: is not taken beside a model from load_model; remove it, or use a PaddleNLP model"
            )
        args = config_of(args, do_generation, gen_args, data_args)
        self.config = config = within_context(with_task_defaults(args), model.architecture)
        check_loaded_for(model, config)
        model.architecture = with_objective(model.architecture, config)
        self.topology = topology = join_ranks(config)
        if model.topology != topology:
            raise InputError(SAME_SETTINGS_EVERYWHERE)
        train_set, split_off = training_data(train_dataset, eval_dataset is not None, tokenizer, config, topology)
        if train_set is not None and train_set.config.is_diffusion != config.is_diffusion:
            raise InputError("train_dataset: was packed for another objective; give PackedDataset the same SFTConfig")
        if config.timestep_embed_lr:
            model.model.timestep_embed.weight.optimize_attr["learning_rate"] = (
                config.timestep_embed_lr / config.learning_rate
            )
        use_bfloat16_if_asked(model, config)
        model.enable_recompute, model.neftune_alpha = config.recompute, config.neftune_alpha
        if topology.pipeline.is_last:
            model.lm_head.keeps_logits_split = config.tensor_parallel_output
        self._staged = StagedModel(model, topology.pipeline) if topology.pipeline.size > 1 else None
        super().__init__(
            model=model if self._staged is None else self._staged,
            args=training_arguments(config, topology.degrees),
            train_dataset=train_set,
            eval_dataset=split_off if eval_dataset is None else eval_dataset,
            # The template that is saved must be the one that was trained with.
            tokenizer=tokenizer.configured(config) if train_set is None else train_set.tokenizer,
            callbacks=callbacks,
            compute_metrics=compute_metrics,
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
        )
        self.eval_data_collator = eval_data_collator
        self.model = self.callback_handler.model = model
        if compute_dtype(config) != "float32" and config.fp16_opt_level == "O2":
            # With 16-bit weights the decoder casts for itself, and autocast would undo its float32 parts.
            self.disable_autocast_context_manager()
        if config.fuses_update:
            # It has a loss scale of its own.
            self.do_grad_scaling = False
        # A step's first pass then has the gradients' memory too. Several ranks keep theirs in shared buffers.
        self.args.release_grads = is_alone_on_cpu(topology.world)
        self._clip = NormClip(config, model)
        self._meter, self._baseline = Meter(), Baseline()
        # Bad evaluation rows are found now, not after hours of training.
        eval_sets = [] if self.eval_dataset is None else self.get_eval_dataloader().members
        self._best = KeepBest(config, [member.name for member in eval_sets])
        self._progress = Progress(config.disable_tqdm)
        self.remove_callback(PrinterCallback if config.disable_tqdm else ProgressCallback)
        # Or a resume would draw a bar for skipping batches, which takes no time here.
        self.args.disable_tqdm = True
        if self.topology.is_main:
            self.add_callback(self._progress)
            if folder := output_folder(config):
                self.add_callback(MetricsFile(folder))

    def print_config(self, args: Any = None, key: str = "") -> None:
        """PaddleNLP would log some 170 lines."""

    # Training

    def train(self, resume_from_checkpoint: str | Path | bool | None = None) -> TrainOutput:
        """Train, then save the model to `output_dir`, if there is one. A run that was cut there is resumed."""
        config = self.config
        if self.train_dataset is None:
            raise InputError("train_dataset: is missing; give SFTTrainer the rows to train on")
        check_trainable(config, self.model.architecture, self.model.adapter is not None)
        check_evaluation_keys(config, self.eval_dataset is not None)
        if self.optimizer is not None:
            raise InputError("this trainer has already trained; make a new SFTTrainer, with the same model if you like")
        self._plan = plan_steps(self.train_dataset, config, self.topology, training_tokens_per_pass(config))
        self.args.max_steps = self._plan.total_steps
        with self.holding_folder(), explaining_lack_of_memory(config):
            start = self.topology.on_main(lambda: self._checked_start(resume_from_checkpoint))
            if not start.checkpoint:
                self._evaluate_untuned()
            self._take_folder(start)
            result = self._run_steps(start.checkpoint)
            if config.output_dir:
                self.save_model()
                self.write_report("report.html")
        result.metrics.pop("progress_or_epoch", None)
        before = {f"before_{name}": value for name, value in self._baseline.metrics.items()}
        metrics = {**result.metrics, **before, **prefixed_metrics(self._last_results, "eval"), **self._best.summary()}
        return TrainOutput(result.global_step, metrics["train_loss"], metrics)

    def _run_steps(self, start: Path | None) -> TrainOutput:
        config = self.config
        self._step = Sums(steps=1)
        self._step_started: float | None = None
        if config.do_eval or config.best_metric_name:
            self.add_callback(EvaluateAtEnd())
        if config.best_metric_name:
            self.add_callback(self._best)
        try:
            result = super().train(resume_from_checkpoint=str(start) if start else None)
        except NonFiniteGradientError:
            raise self._rows.error("gradient", self.state.global_step + 1, self.topology.world) from None
        finally:
            self._progress.close()
        self.callback_handler.callbacks = [c for c in self.callback_handler.callbacks if c is not self._best]
        lacks_results = self._has_all_steps and self.eval_dataset is not None and config.do_eval is not False
        if (config.load_best_model_at_end and self._load_best(start)) or lacks_results:
            # The results and the files must describe the model that is saved.
            self.evaluation_loop(self.get_eval_dataloader())
        return result

    def _evaluate_untuned(self) -> None:
        config = self.config
        evaluates_later = config.do_eval or config.evaluation_interval != "no"
        if config.eval_on_start:
            self.evaluate()
        elif config.eval_on_start is None and evaluates_later and (config.output_dir or config.best_metric_name):
            self._last_results = self._measure(self.get_eval_dataloader())
        else:
            return
        self._baseline = Baseline.of(self._last_results)
        if config.best_metric_name:
            self._best.tracked_names(self._baseline.metrics)

    def get_train_dataloader(self) -> Iterable[MicroBatch]:
        return self._plan.loader(self.topology.data.rank, lambda: self.state.global_step)

    def create_scheduler(self, num_training_steps: int) -> Any:
        self.lr_scheduler = create_schedule(self.config, num_training_steps)
        return self.lr_scheduler

    def create_optimizer(self, lr_scheduler: Any = None) -> Any:
        if self.config.fuses_update:
            self.optimizer = self._update = FusedUpdate(self.model, self.config, lr_scheduler, self._plan.total_steps)
        else:
            self.optimizer = self._update = create_adamw(self.model, self.config, lr_scheduler, self._clip)
        return self.optimizer

    def _wrap_model(self, model: nn.Layer, training: bool = True) -> nn.Layer:
        if self.config.fuses_update:
            # It exchanges each gradient itself.
            return model
        if self.topology.degrees.sharding_stage == 3:
            # It was sliced as it loaded.
            self.model.sliced.attach(self.optimizer)
            return self.model.sliced
        return without_input_broadcast(super()._wrap_model(model, training))

    def training_step(self, model: nn.Layer, inputs: MicroBatch, step_control: int = 0) -> paddle.Tensor:
        if step_control == 0:
            self._begin_step()
        if inputs.ends_run:
            self.state.max_steps = self.state.global_step + 1
        model.train()
        self._step.tokens += inputs.tokens
        self._step.examples += inputs.examples
        self._rows.places += [place for one_pass in inputs.passes for place in one_pass.batch.places]
        if self.config.fuses_update:
            self._update.update(partial(self._whole_step_loss, model, *inputs.passes))
            return paddle.zeros([])
        if self._staged is not None:
            return self._pipeline_step(model, inputs, step_control)
        total = paddle.zeros([])
        for number, one_pass in enumerate(inputs.passes, 1):
            # Ranks exchange gradients once, in the last pass.
            with model.no_sync() if number < len(inputs.passes) and hasattr(model, "no_sync") else nullcontext():
                with self.autocast_smart_context_manager():
                    loss = self.compute_loss(model, one_pass)
                (self.scaler.scale(loss) if self.do_grad_scaling else loss).backward()
            total += loss.detach()
        return total

    def _whole_step_loss(self, model: nn.Layer, one_pass: Pass) -> paddle.Tensor:
        """Clipping by the norm calls this twice: it must drop out the same, and count once."""
        self._seed_step()
        self._step = Sums(steps=1, tokens=self._step.tokens, examples=self._step.examples)
        with self.autocast_smart_context_manager():
            loss = self.compute_loss(model, one_pass)
        self._check_loss_valid()
        return loss

    def _pipeline_step(self, schedule: nn.Layer, inputs: MicroBatch, step_control: int) -> paddle.Tensor:
        """The stages overlap only if they have all passes of the step at once."""
        self._waiting_passes += inputs.passes
        if self._staged is None or step_control + 1 < self.config.gradient_accumulation_steps:
            return paddle.zeros([])

        def run_stage(one_pass: Pass, received: Any) -> Any:
            stage = partial(self.model.run_stage, received)
            if self.topology.pipeline.is_last:
                return self.compute_loss(stage, one_pass)
            return stage(*model_inputs(one_pass.batch, self.model.may_skip_tokens))

        passes = [partial(run_stage, one_pass) for one_pass in self._waiting_passes]
        with self.autocast_smart_context_manager():
            loss = self._staged.run(schedule, passes, self.scaler if self.do_grad_scaling else None)
        if self.model.tied_weight is not None:
            sum_tied_gradient(self.model.tied_weight, self.topology.pipeline_ends)
        return loss

    def compute_loss(self, model: Callable[..., Any], inputs: Pass, return_outputs: bool = False) -> Any:
        """This pass's share of the step's loss."""
        outputs = loss_function(self.model, self.config.seed, self.state.global_step)(model, inputs.batch)
        loss = outputs.losses.sum() * inputs.loss_weight
        self._step.loss += float(loss)
        if not math.isfinite(self._step.loss):
            self._rows.note_losses(inputs.batch, outputs.losses.numpy())
        if self.config.clip_loss_value:
            loss = outputs.losses.clip(max=self.config.clip_loss_value).sum() * inputs.loss_weight
        if self.train_dataset.sources and inputs.loss_weight:
            sources, losses = np.array(inputs.batch.sources)[inputs.batch.segment_of_targets()], outputs.losses.numpy()
            for source in set(sources.tolist()):
                own = losses[sources == source]
                self._step.add_to_source(source, float(own.sum(dtype=np.float64)), len(own))
        if outputs.balance is not None:
            balance = outputs.balance.sum() * inputs.balance_weight
            self._step.aux_loss += float(balance)
            loss = loss + self.model.architecture.balance_weight * balance
        return (loss, outputs) if return_outputs else loss

    def _begin_step(self) -> None:
        self._step_started = self._step_started or time.perf_counter()
        self._waiting_passes: list[Pass] = []
        self._rows = StepRows()
        self._learning_rate = float(self.lr_scheduler())
        self._seed_step()

    def _seed_step(self) -> None:
        # Dropout then depends on the step alone, and a checkpoint needs no random state.
        entropy = [self.config.seed, self.state.global_step, self.topology.world.rank]
        paddle.seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))

    def _check_loss_valid(self, loss: paddle.Tensor | None = None) -> None:
        """The loop calls this before each update. All ranks stop together."""
        if not all(self.topology.world.gather(math.isfinite(self._step.loss + self._step.aux_loss))):
            raise self._rows.error("loss", self.state.global_step + 1, self.topology.world)

    def _end_step(self) -> None:
        step, self._step = self._step, Sums(steps=1)
        # Only the last pipeline stage has losses, and tensor-parallel ranks have the same ones.
        total = Sums()
        for part in self.topology.world.gather(step):
            total.add(part)
        copies = self.topology.data.size * self.topology.tensor.size
        step.loss, step.aux_loss, step.sources = total.loss / copies, total.aux_loss / copies, total.sources
        step.seconds = time.perf_counter() - (self._step_started or 0.0)
        self._meter.add_step(step)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        # The loop calls this after each step, and once more after each epoch.
        control, is_after_step = self.control, bool(self._step.tokens)
        if is_after_step:
            self._end_step()
        self._log_if_due()
        if control.should_evaluate:
            self.evaluate()
            # The evaluation may have stopped the run.
            self._log_if_due()
        ends_epoch = control.should_training_stop or control.should_epoch_stop or self.state.epoch % 1 == 0
        # A checkpoint comes after all that is logged and evaluated at its step, since a resumed run repeats none of it.
        if not (is_after_step and ends_epoch):
            self._save_or_stop_if_due()
        # Evaluating and saving are not part of a step's time.
        self._step_started = time.perf_counter()

    def _log_if_due(self) -> None:
        is_last = self.control.should_training_stop and self.config.logging_strategy != "no"
        if (self.control.should_log or is_last) and self._meter.since_log.steps:
            logs = self._meter.take_log(self.model.architecture.experts > 0, with_ppl=not self.config.is_diffusion)
            update = self._update.logs() if self.config.fuses_update else {"grad_norm": self._clip.last_norm}
            rates = {"learning_rate": self._learning_rate, **update}
            self.log({"global_step": self.state.global_step, **logs, **rates})
        self.control.should_log = False

    def log(self, logs: dict[str, float], **kwargs: Any) -> None:
        if "train_runtime" in logs:
            logs.update(self._meter.summary())
        super().log(logs, **kwargs)

    # Files

    def save_model(self, output_dir: str | Path | None = None) -> None:
        """Write the model, the tokenizer and the template. Every rank must call this."""
        folder = Path(output_dir or self.config.require("output_dir", "the folder to save the model in")).expanduser()
        resume.save_model_folder(self.model, self.tokenizer, folder, self.config.save_dtype, self.config.save_format)
