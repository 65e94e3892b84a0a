"""PaddleNLP's own wrapping, optimizer and checkpoints, with a token-exact loss in training and evaluation."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.distributed import fleet
from paddlenlp.data import DataCollatorForSeq2Seq
from paddlenlp.trainer import Trainer, TrainingArguments
from paddlenlp.trainer.trainer_utils import EvalLoopOutput, EvalPrediction

from paddle_sft.config.settings import SettingError, SFTConfig
from paddle_sft.datasets.packed import IGNORED_LABEL, evaluation_config
from paddle_sft.errors import InputError
from paddle_sft.evaluation.loss import padded_table, perplexity
from paddle_sft.parallel.group import Group
from paddle_sft.training.callbacks import emit
from paddle_sft.training.collated import LOSS_WEIGHT, Batches, Inputs, Source, Steps, labelled
from paddle_sft.training.datasets import collators_of
from paddle_sft.training.stock.rows import collate_packs, holds_rows, packed, stock_settings
from paddle_sft.training.stopping import StopRequest
from paddle_sft.training.swanlab_logs import add_swanlab


class StockBackend:
    """Labels are already shifted, as everywhere in PaddleNLP."""

    def __init__(self, trainer: Trainer, paddlenlp: Trainer) -> None:
        """`paddlenlp` has PaddleNLP's own versions of the trainer's methods."""
        self._trainer, self._paddlenlp = trainer, paddlenlp
        self.train, self.predict, self.save_model = paddlenlp.train, paddlenlp.predict, paddlenlp.save_model
        self.create_scheduler, self.create_optimizer = paddlenlp.create_scheduler, paddlenlp.create_optimizer

    @property
    def stop(self) -> StopRequest:
        raise AttributeError(
            "stop_signal needs a model from load_model; set control.should_training_stop in a callback"
        )

    @property
    def _args(self) -> TrainingArguments:
        return self._trainer.args

    @property
    def _model(self) -> nn.Layer:
        return self._trainer.model

    def set_up(
        self,
        do_generation: bool,
        gen_args: object,
        data_args: object,
        args: SFTConfig | TrainingArguments | None = None,
        **given: Any,
    ) -> None:
        if not isinstance(given.get("model"), nn.Layer):
            raise InputError(
                f"model: expected one from load_model or PaddleNLP, got {type(given.get('model')).__name__}"
            )
        if given.pop("formatting_func", None):
            raise InputError("formatting_func: is not supported; give rows with a `text` field")
        self._rows_config, arguments = stock_settings(args, data_args)
        if arguments.pipeline_parallel_degree > 1:
            raise SettingError(
                "pipeline_parallel_degree", "cannot be exact with a stock model; use one from load_model"
            )
        if do_generation and (gen_args is None or data_args is None):
            raise InputError("do_generation: needs gen_args, with top_k and top_p, and data_args, with max_length")
        trainer = self._trainer
        trainer.do_generation, trainer.gen_args, trainer.data_args = do_generation, gen_args, data_args

        given["data_collator"], eval_collator = collators_of(given.get("data_collator"))
        self._eval_collator = given.pop("eval_data_collator", None) or (
            eval_collator is not given["data_collator"] and eval_collator
        )
        self._has_own_collator = given["data_collator"] is not None
        given["data_collator"] = given.get("data_collator") or DataCollatorForSeq2Seq(
            given.get("tokenizer"), return_tensors="np"
        )
        self._paddlenlp.__init__(args=arguments, **given)
        add_swanlab(trainer, self._rows_config)

    def _source(self, dataset: Any, batch_size: int, config: SFTConfig, own: Any = None) -> Source:
        if dataset is None:
            raise InputError("the data set is missing; give it to SFTTrainer or to this method")
        collate = own or self._trainer.data_collator
        if not (own or self._has_own_collator) and holds_rows(dataset):
            if self._trainer.do_generation or (self._model.config.model_type == "mistral" and config.packing):
                raise InputError("rows need a model from load_model to generate, or to pack for Mistral; use that")
            dataset, collate = packed(dataset, self._trainer.tokenizer, config), collate_packs
        return Source(dataset, collate, batch_size, self._args.dataset_rank, self._args.dataset_world_size)

    def _of_data_ranks(self, value: Any) -> list[Any]:
        """Ranks that share a copy of the model have the same value."""
        world = Group.of(paddle.distributed.get_group()) if self._args.world_size > 1 else Group()
        return [own for _, own in sorted(dict(world.gather((self._args.dataset_rank, value))).items())]

    # Training

    def get_train_dataloader(self) -> Steps:
        source = self._source(self._trainer.train_dataset, self._args.per_device_train_batch_size, self._rows_config)
        return Steps(
            source,
            self._args,
            lambda: self._trainer.state.global_step,
            lambda own: sum(self._of_data_ranks(own)),
        )

    def training_step(self, model: nn.Layer, inputs: Any) -> paddle.Tensor:
        # Taken out, since a subclass's `compute_loss` hands all inputs to the model.
        weight = inputs.pop(LOSS_WEIGHT) * labelled(inputs)
        model.train()
        with self._trainer.autocast_smart_context_manager():
            loss = self._trainer.compute_loss(model, self._trainer._prepare_inputs(inputs)) * weight
        if not self._trainer._enable_delay_scale_loss():
            loss = loss / self._args.gradient_accumulation_steps
        (self._trainer.scaler.scale(loss) if self._trainer.do_grad_scaling else loss).backward()
        return loss.detach()

    def compute_loss(self, model: nn.Layer, inputs: Any, return_outputs: bool = False) -> Any:
        """The mean over the batch's labels. The models' own loss leaves out a token that it predicts perfectly."""
        if self._trainer.criterion is not None or self._splits_logits():
            return self._paddlenlp.compute_loss(model, inputs, return_outputs)
        outputs = model(**{name: value for name, value in inputs.items() if name != "labels"})
        logits = (
            outputs["logits"] if isinstance(outputs, Mapping) else outputs[0] if isinstance(outputs, tuple) else outputs
        )
        losses = F.cross_entropy(
            logits.astype("float32"), inputs["labels"], ignore_index=IGNORED_LABEL, reduction="sum"
        )
        loss = losses / max(1, labelled(inputs))
        return (loss, (loss, logits)) if return_outputs else loss

    def _splits_logits(self) -> bool:
        return self._args.tensor_parallel_degree > 1 and getattr(self._model.config, "tensor_parallel_output", False)

    def complete_logs(self, logs: dict[str, float]) -> None:
        for name in [name for name in logs if name == "loss" or (name.startswith("eval_") and name.endswith("_loss"))]:
            logs[name.removesuffix("loss") + "ppl"] = perplexity(logs[name])

    # Evaluation

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Batches:
        dataset = self._trainer.eval_dataset if eval_dataset is None else eval_dataset
        return Batches(
            self._source(
                dataset,
                self._args.per_device_eval_batch_size,
                evaluation_config(self._rows_config),
                self._eval_collator,
            )
        )

    def evaluation_loop(
        self,
        dataloader: Batches,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
        max_eval_iters: int | None = -1,
    ) -> EvalLoopOutput:
        # `predict` has predictions to give even with no `compute_metrics`.
        only_loss = self._args.prediction_loss_only or (bool(prediction_loss_only) and description != "Prediction")
        self._trainer.callback_handler.eval_dataloader, own = dataloader, []
        with self._evaluating():
            for inputs, items in islice(dataloader.counted(), _limit(max_eval_iters)):
                tokens = labelled(inputs) if items else 0
                loss, *tables = self._trainer.prediction_step(self._model, inputs, only_loss, ignore_keys)
                summed = None if loss is None else float(loss) * tokens if tokens else 0.0
                own.append((items, tokens, summed, *(None if t is None else t.numpy() for t in tables)))
                emit(self._trainer, "on_prediction_step")
        batches = [batch for step in zip(*self._of_data_ranks(own), strict=True) for batch in step if batch[0]]
        if not batches:
            raise InputError("the data set has no rows")
        sizes, counts, losses, *columns = zip(*batches, strict=True)
        predictions, labels = (None if column[0] is None else padded_table(column) for column in columns)
        metrics = {} if losses[0] is None else {"loss": sum(losses) / max(1, sum(counts))}
        if self._trainer.compute_metrics and predictions is not None and labels is not None:
            metrics |= self._trainer.compute_metrics(EvalPrediction(predictions, labels))
        named = {f"{metric_key_prefix}_{name.removeprefix(f'{metric_key_prefix}_')}": v for name, v in metrics.items()}
        return EvalLoopOutput(predictions, labels, named, sum(sizes))

    @paddle.no_grad()
    def prediction_step(
        self, model: nn.Layer, inputs: Any, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[paddle.Tensor | None, paddle.Tensor | None, paddle.Tensor | None]:
        """The loss, the likeliest tokens as `[rows, length, 1]`, and the labels; or no loss, and generated tokens."""
        inputs = self._trainer._prepare_inputs(inputs)
        labels = inputs.get("labels")
        if self._trainer.do_generation and not prediction_loss_only:
            return None, self._generated(model, inputs), labels
        with self._trainer.autocast_smart_context_manager():
            loss, outputs = (
                (None, model(**inputs)) if labels is None else self._trainer.compute_loss(model, dict(inputs), True)
            )
        if prediction_loss_only:
            return loss, None, None
        logits = outputs if labels is None else outputs["logits"] if isinstance(outputs, Mapping) else outputs[1]
        logits = logits[0] if isinstance(logits, tuple | list) else logits
        if self._splits_logits():
            group = Group.of(fleet.get_hybrid_communicate_group().get_model_parallel_group())
            logits = paddle.concat(group.gather_tensors(logits), axis=-1)
        if self._trainer.preprocess_logits_for_metrics:
            return loss, self._trainer.preprocess_logits_for_metrics(logits, labels), labels
        return loss, logits.argmax(-1, keepdim=True), labels

    def _generated(self, model: nn.Layer, inputs: Inputs) -> paddle.Tensor:
        if self._splits_logits():
            raise SettingError("tensor_parallel_output", "makes a stock model generate wrong text; set it to false")
        ids, tokenizer = inputs["input_ids"], self._trainer.tokenizer
        mask = inputs.get("attention_mask", paddle.ones_like(ids))
        # The models fail without positions.
        positions = (
            inputs["position_ids"] if "position_ids" in inputs else (mask.astype("int64").cumsum(-1) - 1).clip(0)
        )
        with self._evaluating():
            tokens = model.generate(
                input_ids=ids,
                attention_mask=mask,
                position_ids=positions,
                max_new_tokens=max(1, self._trainer.data_args.max_length - ids.shape[-1]),
                decode_strategy="sampling",
                use_cache=True,
                **{name: getattr(self._trainer.gen_args, name) for name in ("top_k", "top_p")},
                **{name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")},
            )[0].numpy()
        rows = [row[row != tokenizer.pad_token_id] for row in tokens]
        return paddle.to_tensor(padded_table([*(row[None] for row in rows), np.empty((0, 1), np.int64)]))

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        was_training = self._model.training
        self._model.eval()
        try:
            yield
        finally:
            if was_training:
                self._model.train()

    # Calibration

    def get_ptq_dataloader(self, ptq_ds: Any) -> Batches:
        return Batches(
            self._source(ptq_ds, self._args.per_device_train_batch_size, self._rows_config),
            [self._args.seed],
        )

    def ptq_loop(self, dataloader: Any, description: str, max_eval_iters: int | None = -1) -> None:
        with self._evaluating():
            for inputs in islice(dataloader, _limit(max_eval_iters)):
                self._trainer.prediction_step(self._model, inputs, prediction_loss_only=True)


def _limit(batches: int | None) -> int | None:
    return batches if batches and batches > 0 else None
