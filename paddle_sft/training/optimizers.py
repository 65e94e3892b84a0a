"""From the trainer's optimizer and schedule, ours or a user's, to the update that a step makes."""

import logging

from paddle.optimizer import Optimizer
from paddle.optimizer.lr import LRScheduler
from paddlenlp.trainer import Trainer

from paddle_sft.config.settings import SettingError
from paddle_sft.errors import InputError
from paddle_sft.optim.adamw import AdamW8bit
from paddle_sft.optim.optimizer_update import OptimizerUpdate
from paddle_sft.optim.update import Update

logger = logging.getLogger(__name__)


def create_update(trainer: Trainer, total_steps: int, has_own_schedule: bool) -> Update:
    config, is_schedule_given = trainer.config, has_own_schedule or trainer.lr_scheduler is not None
    trainer.create_optimizer_and_scheduler(total_steps)
    optimizer = trainer.optimizer
    if isinstance(optimizer, Update):
        update = optimizer
    elif config.fuses_update or (config.optim == "adamw_8bit" and not isinstance(optimizer, AdamW8bit)):
        raise SettingError(
            "optim", f"{config.optim} takes the place of an optimizer; remove the key, or your optimizer"
        )
    else:
        update = OptimizerUpdate(trainer.model, config, optimizer)
        trainer.lr_scheduler = _schedule_of(optimizer, trainer.lr_scheduler if is_schedule_given else None)
    trainer.model_wrapped, trainer.scaler = update.model, update.loss_scale
    trainer.do_grad_scaling = update.loss_scale is not None
    trainer.callback_handler.optimizer, trainer.callback_handler.lr_scheduler = optimizer, trainer.lr_scheduler
    return update


def _schedule_of(optimizer: Optimizer, given: LRScheduler | None) -> LRScheduler | None:
    """The one that the optimizer reads its rate from. Stepping any other would change nothing."""
    own = optimizer._learning_rate
    if isinstance(own, LRScheduler):
        if given not in (None, own):
            raise InputError("optimizers: the optimizer has another schedule than the one that is given; give it that")
        return own
    if given is None:
        logger.warning("the optimizer has a fixed rate, so learning_rate, its schedule and the warm-up do not apply")
    else:
        optimizer.set_lr_scheduler(given)
    return given
