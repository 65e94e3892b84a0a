"""The default `compute_loss` and `prediction_step`: from PaddleNLP's mapping of tensors to the objective's losses."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
import paddle
from paddle import nn
from paddlenlp.trainer import Trainer

from paddle_sft.config.settings import SFTConfig
from paddle_sft.data.batch import Batch
from paddle_sft.data.chat.token_rows import IGNORED_LABEL
from paddle_sft.errors import InputError
from paddle_sft.loading.model import LanguageModel
from paddle_sft.objectives.criterion import Criterion, Losses
from paddle_sft.objectives.inputs import COUNT, Inputs, Table, read_table
from paddle_sft.training.step_losses import StepLosses
from paddle_sft.training.step_plan import ForwardPass

Prediction = tuple[paddle.Tensor | None, paddle.Tensor | None, paddle.Tensor | None]


class LazyOutputs:
    """`(loss, logits)`. The loss is computed without whole logits, so they take a second pass, if they are read."""

    def __init__(self, loss: paddle.Tensor, losses: paddle.Tensor, compute_logits: Callable[[], paddle.Tensor]) -> None:
        self.loss, self._compute_logits = loss, compute_logits
        # Of each trained token.
        self.losses = losses

    @cached_property
    def logits(self) -> paddle.Tensor:
        return self._compute_logits()

    def __len__(self) -> int:
        return 2

    def __iter__(self) -> Iterator[paddle.Tensor]:
        return iter((self.loss, self.logits))

    def __getitem__(self, key: int | str | slice) -> paddle.Tensor | tuple[paddle.Tensor, ...]:
        if isinstance(key, slice):
            return tuple(self)[key]
        return getattr(self, key if isinstance(key, str) else ("loss", "logits")[key])


class PassLoss:
    def __init__(self, trainer: Trainer, criterion: Criterion) -> None:
        self._trainer, self.criterion = trainer, criterion
        self._model: LanguageModel = trainer.model
        self._config: SFTConfig = trainer.config
        # While a training pass runs: the pass, whether a hook may have changed its inputs, and its step's record.
        self.running: tuple[ForwardPass, bool, StepLosses] | None = None

    def compute_loss(
        self, model: nn.Layer, inputs: Inputs, return_outputs: bool
    ) -> paddle.Tensor | tuple[paddle.Tensor, LazyOutputs]:
        one, is_hooked, record = self.running or (None, True, None)
        batch = one.batch if one and not is_hooked else self._table(inputs).batch
        if not len(batch.targets):
            # The model must still run, and get a gradient, since the other ranks do.
            batch = replace(
                batch, scored=np.zeros(1, np.int64), targets=np.zeros(1, np.int64), weights=np.zeros(1, "f")
            )
        losses = self._losses(model, batch)
        own_count = len(losses.targets) if losses.weights is None else float(losses.weights.sum())
        weight = 1 / float(inputs[COUNT]) if inputs.get(COUNT) else one.loss_weight if one else 1 / (own_count or 1)
        loss = self.share(losses, ForwardPass(batch, weight, one.aux_loss_weight if one else 0.0), record)
        return (loss, LazyOutputs(loss, losses.losses, lambda: _logits(model, inputs))) if return_outputs else loss

    def share(self, losses: Losses, one: ForwardPass, record: StepLosses | None) -> paddle.Tensor:
        """Its value is the pass's share of the logged loss. Its gradient is that of all that is minimized."""
        weights = None if losses.weights is None else paddle.to_tensor(losses.weights)

        def share_of(values: paddle.Tensor) -> paddle.Tensor:
            return (values if weights is None else values * weights).sum() * one.loss_weight

        logged, limit = share_of(losses.losses), self._config.clip_loss_value
        if record is None:
            return logged
        minimized = share_of(losses.losses.clip(max=limit)) if limit else logged
        metrics = {name: share_of(values) for name, values in losses.metrics.items()}
        if losses.aux_losses is not None:
            metrics["aux_loss"] = losses.aux_losses.sum() * one.aux_loss_weight
            minimized = minimized + self._model.architecture.aux_loss_weight * metrics["aux_loss"]
        for name, value in metrics.items():
            record.metric_shares.setdefault(name, []).append(value.detach())
        if one.loss_weight:
            record.by_pass.append(
                (one.batch, replace(losses, losses=losses.losses.detach(), metrics={}, aux_losses=None))
            )
        return logged if minimized is logged else logged.detach() + (minimized - minimized.detach())

    @paddle.no_grad()
    def prediction_step(self, model: nn.Layer, inputs: Inputs, loss_only: bool, has_own_loss: bool) -> Prediction:
        trainer, labels = self._trainer, inputs.get("labels")
        with trainer.autocast_smart_context_manager():
            loss = None if labels is None and not has_own_loss else trainer.compute_loss(model, dict(inputs))
            if loss_only or "input_ids" not in inputs:
                return loss, None, None
            if trainer.preprocess_logits_for_metrics:
                return loss, _logits(model, inputs), labels
            if labels is None:
                return loss, _logits(model, inputs).argmax(-1, keepdim=True), None
            table = self._table(inputs)
            best = np.full(table.is_token.size, IGNORED_LABEL)
            if len(table.batch.targets):
                losses = self._losses(model, table.batch)
                if not np.array_equal(losses.targets, table.batch.targets):
                    return loss, None, None
                best[np.flatnonzero(table.is_token)[table.batch.scored]] = losses.predictions.numpy()
        return loss, paddle.to_tensor(best.reshape(*table.is_token.shape, 1)), labels

    def _table(self, inputs: Inputs) -> Table:
        if "labels" not in inputs:
            raise InputError("compute_loss: its inputs have no labels")
        return read_table(inputs, self._model.architecture.vocab_size, "compute_loss", is_strict=False)

    def _losses(self, model: nn.Layer, batch: Batch) -> Losses:
        if self.criterion.occasion is None:
            self.criterion.begin("held-out")
        losses = self.criterion.loss_of(batch)(model)
        self.criterion.behind_hook = None if paddle.is_grad_enabled() else losses
        return losses


def call_prediction_step(
    trainer: Trainer, inputs: Inputs, loss_only: bool, keys: list[str] | None = None
) -> Prediction:
    """A user's may need `ignore_keys`, or not take it."""
    parameters = inspect.signature(trainer.prediction_step).parameters.values()
    takes_keys = any(one.name == "ignore_keys" or one.kind is one.VAR_KEYWORD for one in parameters)
    return trainer.prediction_step(trainer.model, inputs, loss_only, **({"ignore_keys": keys} if takes_keys else {}))


def _logits(model: nn.Layer, inputs: Inputs) -> paddle.Tensor:
    return model(inputs["input_ids"], **{name: inputs.get(name) for name in ("attention_mask", "position_ids")})
