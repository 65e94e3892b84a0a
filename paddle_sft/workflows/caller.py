"""What a workflow leaves to the one who calls it: a user's program, or a command, which owns its process."""

import logging
import os
import random
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, TypeVar

from paddle_sft.config.canonical import canonical_name
from paddle_sft.config.combinations import launch_problems
from paddle_sft.config.command_keys import unmet_requests, unused_keys
from paddle_sft.config.hub import downloading_into
from paddle_sft.config.problems import refuse
from paddle_sft.config.settings import SFTConfig
from paddle_sft.errors import require_paddle
from paddle_sft.training.out_of_memory import explaining_lack_of_memory

if TYPE_CHECKING:
    from paddle_sft.data.tokenizer import Tokenizer
    from paddle_sft.objectives.base import Watcher
    from paddle_sft.parallel.topology import Topology
    from paddle_sft.training.trainer import SFTTrainer

logger = logging.getLogger(__name__)
T = TypeVar("T")


class Caller:
    """A user's program, whose process stays as it is. `commands.process.CommandLine` overrides all four methods."""

    def check_keys(self, command: str, config: SFTConfig, keywords: Collection[str]) -> None:
        """As `command` would, with `config` in the place of its file and the keywords in that of its flags."""
        flagged = [canonical_name(name) for name in keywords]
        refuse([*unmet_requests(command, config, flagged), *launch_problems(command, config, launched_ranks())])
        unused = unused_keys(command, config)
        for reason in dict.fromkeys(unused.values()):
            logger.warning("no effect: %s (%s)", ", ".join(name for name in unused if unused[name] == reason), reason)

    def start_paddle(self) -> None:
        """Called before the workflow first imports Paddle."""
        require_paddle()

    def saving_on_signals(self, trainer: "SFTTrainer") -> AbstractContextManager[None]:
        """Around `trainer.train()`."""
        return nullcontext()

    def showing_drafts(self, tokenizer: "Tokenizer") -> AbstractContextManager["Watcher | None"]:
        """Around the sampling of one answer. It may give a function that is shown each draft."""
        return nullcontext()


PROGRAM = Caller()


@contextmanager
def running(command: str, config: SFTConfig, keywords: Collection[str], caller: Caller) -> Iterator[SFTConfig]:
    """Around the work of a public function. Gives the checked settings, in which only `train` has `do_train`.

    `keywords` names those that were given beside a config. `log_level` holds for this call alone.
    """
    import numpy as np  # Late, since `--help` and `doctor` import this module.

    package = logging.getLogger("paddle_sft")
    # PaddleNLP's `Trainer` seeds these generators, which are the program's.
    level, python_state, numpy_state = package.level, random.getstate(), np.random.get_state()
    if config.log_level and is_first_rank():
        package.setLevel(config.log_level.upper())
    try:
        caller.check_keys(command, config, keywords)
        config = config.replace(do_train=command == "train")
        config = config if command in ("train", "eval") else config.for_plain_scoring()
        with downloading_into(config.cache_dir, config.download_hub), explaining_lack_of_memory(config):
            yield config
    finally:
        package.setLevel(level)
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def prepare_and_join(config: SFTConfig, caller: Caller, prepare: Callable[[], T]) -> tuple[T, "Topology"]:
    """Runs `prepare` on the first rank and starts Paddle. Every rank gets the result, or the complaint.

    One process prepares first, so that bad data fails before Paddle is imported. Launched ranks have to meet first, or
    the complaint could not reach the others.
    """
    prepared = [] if launched_ranks() > 1 else [prepare()]
    caller.start_paddle()
    from paddle_sft.parallel.topology import join_ranks
    from paddle_sft.training.datasets import prepared_once

    topology = join_ranks(config)
    return prepared[0] if prepared else prepared_once(topology, prepare), topology


def launched_ranks() -> int:
    return int(os.environ.get("PADDLE_TRAINERS_NUM", "1"))


def is_first_rank() -> bool:
    return os.environ.get("PADDLE_TRAINER_ID", "0") == "0"
