"""`report_to: swanlab`. PaddleNLP has callbacks for the other dashboards, but none for this one."""

import atexit
import signal
import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, ClassVar

from paddlenlp.trainer import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from paddlenlp.trainer.integrations import rewrite_logs

from paddle_sft.checkpoint.run_folder import dashboards
from paddle_sft.config.settings import SettingError, SFTConfig

if TYPE_CHECKING:
    from swanlab import Run

# SwanLab's own default is the working folder's name, which it then refuses if that has a space or a Chinese character.
_DEFAULT_PROJECT = "paddle_sft"


def add_swanlab(trainer: Trainer, config: SFTConfig) -> None:
    if "swanlab" in dashboards(config) and trainer.is_world_process_zero():
        trainer.add_callback(SwanLabLogs(config))


class SwanLabLogs(TrainerCallback):
    """Sends the settings and each log event to a SwanLab run: the user's if one is open, or else this trainer's own.

    Our run stays open after `train`, for later evaluations. It ends with the process, or when another trainer logs.
    """

    # SwanLab allows a process one open run. This is the last one that a trainer, and not the user, started.
    _started: ClassVar["Run | None"] = None

    def __init__(self, config: SFTConfig) -> None:
        self._config = config
        self._run: Run | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        self._open_run(args)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, float], **_: object
    ) -> None:
        self._open_run(args).log(rewrite_logs(logs), step=state.global_step)

    def _open_run(self, args: TrainingArguments) -> "Run":
        import swanlab

        if self._run is None or not self._run.alive:
            # SwanLab keeps one value for a metric and a step, so in a shared run a second trainer's would be lost.
            _finish(SwanLabLogs._started)
            if not swanlab.has_run():
                SwanLabLogs._started = _start(self._config.run_name, args.logging_dir)
            self._run = swanlab.get_run()
            self._run.config.update(self._config.model_dump(mode="json"))
        return self._run


def _start(name: str | None, folder: str) -> "Run":
    import swanlab
    from swanlab.exceptions import AuthenticationError

    on_interrupt = signal.getsignal(signal.SIGINT)
    try:
        project = swanlab.Settings().project.name or _DEFAULT_PROJECT
        # Without a login it would ask for one on the terminal, and the run would hang until someone answers.
        settings = swanlab.Settings(interactive=False)
        run = swanlab.init(project=project, name=name or None, log_dir=folder, settings=settings)
    except (AuthenticationError, RuntimeError, ValueError) as error:
        advice = "check the SWANLAB_ variables, and run `swanlab login` or set SWANLAB_MODE=offline"
        raise SettingError("report_to", f"SwanLab did not start ({error}); {advice}") from error
    # SwanLab's handler ends its run at Ctrl-C, but training goes on logging until the step is saved.
    if on_interrupt is not None and signal.getsignal(signal.SIGINT) != on_interrupt:
        signal.signal(signal.SIGINT, on_interrupt)
    # This runs ahead of SwanLab's own exit hook, whose farewell would follow the result of --json.
    atexit.register(_finish, run)
    return run


def _finish(run: "Run | None") -> None:
    if run is not None and run.alive:
        with redirect_stdout(sys.stderr):
            run.finish()
