"""Failures that the user can mend. Commands print them as one line, with no traceback."""

from importlib.util import find_spec
from pathlib import Path
from signal import Signals


class InputError(ValueError):
    """A bad setting, data row or model folder. The message says where it is and what to do."""


class HubUnavailableError(InputError):
    """A hub did not deliver a model or a data set."""


class RunError(RuntimeError):
    """A run that had started cannot go on. The message says why, and what is safe."""


class StoppedError(RunError):
    """A signal asked the run to stop."""

    def __init__(self, signal_number: int, checkpoint: Path | None, resumes: bool = True) -> None:
        self.signal = Signals(signal_number)
        way_on = "the same command resumes from it" if resumes else "to go on from it, remove resume_from_checkpoint"
        saved = f" after saving {checkpoint}; {way_on}" if checkpoint else ""
        super().__init__(f"stopped by {self.signal.name}{saved}")


class PaddleMissingError(ImportError):
    """Neither Paddle wheel is installed."""


def require_paddle() -> None:
    if find_spec("paddle") is None:
        raise PaddleMissingError(
            "PaddlePaddle is not installed: run `pip install 'paddlepaddle>=3.3.1,<3.4'` for a CPU, "
            "or get paddlepaddle-gpu 3.3 from https://www.paddlepaddle.org.cn/en/install/quick"
        )
