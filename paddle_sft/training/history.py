"""PaddleNLP's `log` empties `state.log_history`. Both trainers keep it."""

from typing import Any

from paddlenlp.trainer import Trainer


class HistoryKeepingTrainer(Trainer):
    def log(self, logs: dict[str, float], **kwargs: Any) -> None:
        history = self.state.log_history
        super().log(logs, **kwargs)
        self.state.log_history = [*history, {"global_step": self.state.global_step, **logs}]
