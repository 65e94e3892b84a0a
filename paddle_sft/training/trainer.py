"""`SFTTrainer`: the public methods and hooks. A backend does the work, and calls the hooks back through the trainer."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import paddle
from paddle import nn
from paddle.optimizer import Optimizer
from paddle.optimizer.lr import LRScheduler
from paddlenlp.trainer import Trainer, TrainingArguments
from paddlenlp.trainer.trainer_utils import EvalLoopOutput, PredictionOutput, TrainOutput

from paddle_sft.evaluation.sets import EvaluationSets
from paddle_sft.loading.model import LanguageModel
from paddle_sft.objectives.inputs import Inputs
from paddle_sft.quantization.data import CalibrationRows
from paddle_sft.training.backend import DecoderBackend
from paddle_sft.training.datasets import Rows
from paddle_sft.training.stock.backend import StockBackend


class SFTTrainer(Trainer):
    """Fine-tunes a model. A step's loss is its summed token loss over its trained tokens, however it is split.

    With a model from `load_model`, it takes `tokenizer`, `args` (an `SFTConfig`), `train_dataset`, `eval_dataset`,
    `retain_dataset`, `data_collator`, `optimizers`, `callbacks`, `compute_metrics` and `preprocess_logits_for_metrics`.
    Data sets are rows, `PackedDataset`s, or names for those. `self.config` is the settings, and `self.args`
    PaddleNLP's view of it.

    With any other PaddleNLP causal model, it takes what PaddleNLP's `SFTTrainer` takes, with the same meanings.
    """

    optimizer: Optimizer | None
    lr_scheduler: LRScheduler | None

    def __init__(
        self, do_generation: bool = False, gen_args: object = None, data_args: object = None, **given: Any
    ) -> None:
        is_ours = isinstance(given.get("model"), LanguageModel)
        self._backend = DecoderBackend(self, super(), self._overridden) if is_ours else StockBackend(self, super())
        self._backend.set_up(do_generation=do_generation, gen_args=gen_args, data_args=data_args, **given)

    # Training

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, **options: Any) -> TrainOutput:
        """A model from `load_model` is then saved to `output_dir`, and a run that was cut there is resumed."""
        return self._backend.train(resume_from_checkpoint, **options)

    def get_train_dataloader(self) -> Iterable[Inputs]:
        """This rank's batches of one epoch. A step takes `gradient_accumulation_steps` of them."""
        return self._backend.get_train_dataloader()

    def create_optimizer_and_scheduler(self, num_training_steps: int) -> None:
        """The two hooks below may each return what they make, or set its attribute."""
        self.lr_scheduler = self.create_scheduler(num_training_steps) or self.lr_scheduler
        takes_schedule = inspect.signature(self.create_optimizer).parameters
        self.optimizer = self.create_optimizer(*[self.lr_scheduler] * bool(takes_schedule)) or self.optimizer

    def create_scheduler(self, num_training_steps: int) -> LRScheduler:
        return self._backend.create_scheduler(num_training_steps)

    def create_optimizer(self, lr_scheduler: LRScheduler | None = None) -> Optimizer:
        return self._backend.create_optimizer(lr_scheduler)

    def training_step(self, model: nn.Layer, inputs: Inputs, step_control: int = 0) -> paddle.Tensor:
        """The forward and backward pass of one micro-batch. Gives what `compute_loss` gave, without its graph."""
        return self._backend.training_step(model, inputs)

    def compute_loss(
        self, model: nn.Layer, inputs: Inputs, return_outputs: bool = False
    ) -> paddle.Tensor | tuple[paddle.Tensor, Sequence[paddle.Tensor]]:
        """This micro-batch's share of the step's loss. The shares of all micro-batches and ranks are added up.

        `inputs` has `input_ids`, `labels` (already shifted) and `position_ids`, each `[1, tokens]`. In training, its
        `num_items_in_batch` is the step's trained tokens, which the summed loss is divided by. In evaluation it is
        the batch's own mean. With `return_outputs`, it gives `loss, (loss, logits)`.
        """
        return self._backend.compute_loss(model, inputs, return_outputs)

    def log(self, logs: dict[str, float], **options: Any) -> None:
        """Hands `logs` to the callbacks and dashboards, and keeps them in `state.log_history`."""
        self._backend.complete_logs(logs)
        # PaddleNLP's own empties the history.
        history = self.state.log_history
        super().log(logs, **options)
        history.append({"global_step": self.state.global_step, **logs})
        self.state.log_history = history

    @property
    def stop_signal(self) -> int:
        """Set it on any rank, as a signal handler does: all then save after this step and raise `StoppedError`."""
        return self._backend.stop.signal

    @stop_signal.setter
    def stop_signal(self, number: int) -> None:
        self._backend.stop.ask(number)

    # Evaluation

    def get_eval_dataloader(self, eval_dataset: Rows | Mapping[str, Rows] | None = None) -> Iterable[Inputs]:
        """This rank's batches of `eval_dataset`, or else of the trainer's own."""
        return self._backend.get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Rows) -> Iterable[Inputs]:
        """This rank's batches for `predict`."""
        if isinstance(self._backend, DecoderBackend):
            return self._backend.get_test_dataloader(test_dataset)
        return self.get_eval_dataloader(test_dataset)

    def evaluation_loop(self, dataloader: Any, description: str = "", *more: Any, **options: Any) -> EvalLoopOutput:
        return self._backend.evaluation_loop(dataloader, description, *more, **options)

    def prediction_step(
        self, model: nn.Layer, inputs: Inputs, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[paddle.Tensor | None, paddle.Tensor | None, paddle.Tensor | None]:
        """The batch's mean loss, the likeliest token at each trained position `[rows, length, 1]`, and the labels."""
        return self._backend.prediction_step(model, inputs, prediction_loss_only, ignore_keys)

    def predict(self, test_dataset: Rows | EvaluationSets, *more: Any, **options: Any) -> PredictionOutput:
        """Token ids for each row in order, padded with -100.

        With `do_predict`, `eval_with_do_generation` or `eval_task`, they are the generated answer, and rows need no
        answer of their own. Otherwise they are the likeliest token at each trained position, given the true ones.
        """
        return self._backend.predict(test_dataset, *more, **options)

    # Calibration

    def get_ptq_dataloader(self, ptq_ds: Rows | CalibrationRows) -> paddle.io.DataLoader:
        """This rank's calibration batches, shuffled by `seed` unless `no_shuffle` is set. Every rank must call this."""
        return self._backend.get_ptq_dataloader(ptq_ds)

    def ptq_loop(self, dataloader: Iterable[Inputs], description: str, max_eval_iters: int | None = -1) -> None:
        """Forward passes without gradients or dropout, on `max_eval_iters` batches, or all if that is not positive.

        It collects nothing: attach hooks first. The model's mode is restored afterwards.
        """
        self._backend.ptq_loop(dataloader, description, max_eval_iters)

    # Files

    def save_model(self, output_dir: str | Path | None = None, *more: Any, **options: Any) -> None:
        """Writes the model or the adapter, its tokenizer, and a card once it is tuned. Every rank must call this."""
        self._backend.save_model(output_dir, *more, **options)

    def push_to_hub(self, commit_message: str | None = None) -> str | None:
        """Saves to `output_dir`, and uploads that with its card. Every rank must call this; the first gets the URL."""
        return self._decoder_backend("push_to_hub").push_to_hub(commit_message)

    def write_report(self, name: str) -> None:
        """A page in `output_dir` about the training, if there was any, and the last evaluation."""
        self._decoder_backend("write_report").write_report(name)

    def holding_folder(self) -> AbstractContextManager[None]:
        """Keeps other runs out of `output_dir`. The run counts as finished once the block ends without an error."""
        return self._decoder_backend("holding_folder").holding_folder()

    def print_config(self, args: TrainingArguments | None = None, key: str = "") -> None:
        """PaddleNLP calls this as it starts, and would log some 170 lines."""
        if args is not None or isinstance(self._backend, StockBackend):
            super().print_config(args, key)

    def _overridden(self) -> set[str]:
        """The hooks that a subclass or an assignment has replaced. Without any, batches skip the way through them."""
        return {name for name, own in _HOOKS.items() if getattr(getattr(self, name), "__func__", None) is not own}

    def _decoder_backend(self, method: str) -> DecoderBackend:
        if not isinstance(self._backend, DecoderBackend):
            raise AttributeError(f"{method} needs a model from load_model")
        return self._backend


_HOOKS = {
    name: getattr(SFTTrainer, name)
    for name in (
        "compute_loss",
        "training_step",
        "prediction_step",
        "create_scheduler",
        "get_train_dataloader",
        "get_eval_dataloader",
        "get_test_dataloader",
    )
}
