"""A request to stop a run, as a signal handler makes it. Nothing here imports Paddle."""

from collections.abc import Iterator
from contextlib import contextmanager

from paddle_sft.errors import StoppedError


class StopRequest:
    """A step is always finished first. An evaluation changes no weight, so it can be cut short."""

    def __init__(self) -> None:
        self.signal = 0
        # The highest of all ranks, when they last summed their losses.
        self.shared_signal = 0
        # Not while several ranks hold unsaved weights: once they are out of step, they cannot save them together.
        self.may_cut_evaluation = False
        self._is_evaluating = False

    def ask(self, signal: int) -> None:
        self.signal = signal
        self._raise_if_due()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self._is_evaluating = True
        try:
            self._raise_if_due()
            yield
        except Exception:
            # Paddle gives what is raised inside an operator another type, and so does a rank that has lost its peer.
            self._raise_if_due()
            raise
        finally:
            self._is_evaluating = False

    def _raise_if_due(self) -> None:
        if self.signal and self._is_evaluating and self.may_cut_evaluation:
            raise StoppedError(self.signal, None) from None
