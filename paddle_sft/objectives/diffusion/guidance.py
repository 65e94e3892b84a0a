"""Moving a diffusion model's logits up the gradient of a reward model's score."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import paddle
import paddle.nn.functional as F

from paddle_sft.config.hub import DESCRIPTION_FILES, WEIGHT_FILES, model_folder
from paddle_sft.config.settings import SettingError, SFTConfig
from paddle_sft.formats.tensor_files import TensorFiles
from paddle_sft.models.decoder import Span
from paddle_sft.models.layouts import Segments
from paddle_sft.models.model_files import ModelFiles
from paddle_sft.models.parallelize import ParallelDecoder
from paddle_sft.models.parameters import load_weights
from paddle_sft.objectives.diffusion.settings import read_reward_architecture
from paddle_sft.parallel.topology import Topology

_SCORE = "score.weight"


class RewardModel:
    def __init__(self, name_or_path: str | Path) -> None:
        folder = model_folder(name_or_path, DESCRIPTION_FILES + WEIGHT_FILES)
        architecture, files = read_reward_architecture(folder), TensorFiles(folder, "model")
        if files.shapes.get(_SCORE) != (1, architecture.hidden_size):
            raise SettingError("reward_model_name_or_path", f"has no {_SCORE} of one row; use a model with one label")
        self._score = paddle.to_tensor(files.read(_SCORE)[0].astype("float32"))
        del files.shapes[_SCORE]
        self._body = ParallelDecoder(architecture, Topology())
        load_weights(self._body, ModelFiles(architecture, files))
        self._body.eval()
        for parameter in self._body.parameters():
            parameter.stop_gradient = True
        self.embeddings = self._body.model.embed_tokens.weight

    def __call__(self, input_ids: paddle.Tensor, lengths: list[int], span: Span | None = None) -> paddle.Tensor:
        """Each row's reward, read at its last position."""
        ends = paddle.to_tensor(lengths).cumsum() - 1
        hidden = self._body(input_ids, Segments(lengths), ends, span=span, stops_at_head=True)
        return paddle.matmul(hidden.astype("float32"), self._score)


# The logits of a chunk of span positions. They are computed again for each use, so that only one chunk's exist.
Logits = Callable[[slice], paddle.Tensor]


@dataclass(frozen=True)
class Guidance:
    reward: RewardModel
    config: SFTConfig

    def guided(
        self,
        logits: Logits,
        chunks: list[slice],
        input_ids: paddle.Tensor,
        lengths: list[int],
        positions: paddle.Tensor,
    ) -> Logits:
        for _ in range(self.config.num_guidance_steps):
            inputs = paddle.concat([paddle.matmul(*self._chances(logits(chunk))) for chunk in chunks]).detach()
            with paddle.enable_grad():
                inputs.stop_gradient = False
                self.reward(input_ids, lengths, Span(positions, inputs)).sum().backward()
            logits = partial(self._moved, logits, inputs.grad.astype("float32"))
        return logits

    def _chances(self, logits: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
        """Of the tokens that both models have rows for, and the reward model's rows."""
        known = min(logits.shape[1], len(self.reward.embeddings))
        return F.softmax(logits[:, :known] / self.config.softmax_temperature), self.reward.embeddings[:known]

    def _moved(self, before: Logits, input_grad: paddle.Tensor, chunk: slice) -> paddle.Tensor:
        logits = before(chunk)
        chances, table = self._chances(logits)
        gains = paddle.matmul(input_grad[chunk], table, transpose_y=True).astype("float32")
        slopes = chances * (gains - (chances * gains).sum(-1, keepdim=True))
        logits[:, : len(table)] += slopes * (self.config.guidance_scale / self.config.softmax_temperature)
        return logits
