"""One stage of a model under fleet's one-forward-one-backward schedule."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import repeat
from typing import NoReturn, TypeAlias

import paddle
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import PipelineLayer, PipelineParallel

from paddle_sft.parallel.group import Group

Activations: TypeAlias = paddle.Tensor | tuple[paddle.Tensor, ...]
# From what the previous stage sent to the pass's share of the loss. On all stages but the last, `send_on` ends it.
StagePass = Callable[[Activations | None], paddle.Tensor]


class _Sent(Exception):
    pass


def send_on(activations: Activations) -> NoReturn:
    """Ends a stage's part of a pass. So every stage can run the objective's own code, up to where the loss begins."""
    raise _Sent(activations)


class _Stage(nn.Layer):
    """Only activations travel between stages. Each knows the batches, and takes them in the schedule's order."""

    def __init__(self, model: nn.Layer) -> None:
        super().__init__()
        self.model = model
        self.waiting: deque[StagePass] = deque()
        self.follows_trained_weights = True

    def forward(self, received: Activations | None) -> Activations:
        if received is not None and not self.follows_trained_weights:
            received = _each(_cut_off, received)
        try:
            return self.waiting.popleft()(received)
        except _Sent as sent:
            return _each(_asking_for_gradient, sent.args[0])


def _each(change: Callable[[paddle.Tensor], paddle.Tensor], activations: Activations) -> Activations:
    return tuple(map(change, activations)) if isinstance(activations, tuple) else change(activations)


def _asking_for_gradient(sent: paddle.Tensor) -> paddle.Tensor:
    """fleet's schedule sends a gradient back for every message, also to a stage that trains nothing."""
    if not sent.stop_gradient:
        return sent
    leaf = sent.detach()
    leaf.stop_gradient = False
    return leaf.clone()


def _cut_off(received: paddle.Tensor) -> paddle.Tensor:
    """The gradient that goes back is zeros, so this stage's backward pass ends at its lowest trained layer."""
    received.clone().backward(paddle.zeros_like(received))
    return received.detach()


class Pipeline:
    """Around a model that holds only this rank's layers."""

    def __init__(self, model: nn.Layer, pipeline: Group) -> None:
        self._stage, self._ranks = _Stage(model), pipeline
        stages = [self._stage if index == pipeline.rank else nn.Identity() for index in range(pipeline.size)]
        mesh = fleet.get_hybrid_communicate_group().topology()
        self.layer = PipelineLayer(stages, topology=mesh, loss_fn=self._undo_averaging)

    @cached_property
    def _schedule(self) -> PipelineParallel:
        trains = self._ranks.gather(not all(weight.stop_gradient for weight in self._stage.parameters()))
        self._stage.follows_trained_weights = any(trains[: self._ranks.rank])
        return fleet.distributed_model(self.layer)

    def _undo_averaging(self, loss: paddle.Tensor, _: object) -> paddle.Tensor:
        """fleet divides each loss by the number of passes, but ours are already shares of the step's mean."""
        return loss * self._schedule.accumulate_steps

    def run(self, passes: Sequence[StagePass]) -> None:
        """Forward and backward for all passes of a step. The stages overlap only because they have all at once."""
        schedule = self._schedule
        self._stage.waiting.extend(passes)
        schedule.accumulate_steps = len(passes)
        schedule._init_user_forward_backward_hooks()
        schedule.forward_backward_pipeline(repeat((None, None)), None)
        # fleet would keep the shape of every message of the whole run.
        schedule._p2p_helper._send_recv_meta_list.clear()
        schedule._p2p_helper._dynamic_cnt = 0
