"""How far one model's predictions lie from another's. Their logits exist only a chunk of tokens at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import paddle
from paddle import nn

from paddle_sft.evaluation.corpus import Corpus
from paddle_sft.kernels.softmax import row_argmax, row_divergence
from paddle_sft.models.shapes import LOGITS_PER_CHUNK
from paddle_sft.parallel.topology import Topology
from paddle_sft.results import Agreement

# Agreement is measured on the examples that start within so many scored tokens, which bounds its memory.
MOST_TOKENS = 2**16


@dataclass
class Predictions:
    """A model's distribution at each scored token of a corpus, as the input of its head, which is far narrower."""

    corpus: Corpus
    vocab_size: int
    # None on the pipeline stages ahead of the last.
    head: nn.Layer | None
    # For each example that this rank has scored, `[scored tokens, hidden_size]`.
    inputs: dict[int, np.ndarray] = field(default_factory=dict)

    @contextmanager
    def recording(self, model: nn.Layer, examples: list[int]) -> Iterator[None]:
        """Around a forward pass that scores these examples."""
        seen: list[paddle.Tensor] = []
        head = getattr(model, "lm_head", None)
        hook = None if head is None else head.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
        yield
        if hook:
            hook.remove()
            ends = np.cumsum(self.corpus.scored_by_example[examples])
            parts = zip(examples, np.split(seen[0].astype("float32").numpy(), ends[:-1]), strict=True)
            self.inputs |= {index: part.copy() for index, part in parts if index < self._most_examples}

    @cached_property
    def _most_examples(self) -> int:
        return int(np.searchsorted(np.cumsum(self.corpus.scored_by_example), MOST_TOKENS)) + 1

    @paddle.no_grad()
    def logits(self, inputs: np.ndarray) -> paddle.Tensor:
        return self._through_head(inputs)

    @paddle.no_grad()
    def losses(self, inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return self._through_head(inputs, paddle.to_tensor(targets))[0].numpy()

    def _through_head(self, inputs: np.ndarray, *targets: paddle.Tensor) -> paddle.Tensor:
        assert self.head is not None
        hidden = paddle.to_tensor(inputs)
        return self.head(hidden if hidden.place.is_cpu_place() else hidden.astype(self.head.weight.dtype), *targets)

    def agreement_with(self, reference: "Predictions", topology: Topology) -> Agreement:
        """All ranks call it together. There are no figures unless both predict the same tokens."""
        ours, theirs = self.corpus, reference.corpus
        is_same = ours.fingerprint == theirs.fingerprint and self.vocab_size == reference.vocab_size
        if not (is_same and np.array_equal(ours.scored_by_example, theirs.scored_by_example)):
            return {"kl": None, "top_token_agreement": None}
        sums = np.zeros(3)
        for index, inputs in reference.inputs.items():
            for chunk in chunks_of(len(inputs), self.vocab_size):
                own, other = self.logits(self.inputs[index][chunk]), reference.logits(inputs[chunk])
                agreed = int((row_argmax(own) == row_argmax(other)).sum())
                sums += row_divergence(own, other).numpy().sum(dtype=np.float64), agreed, len(own)
        divergence, agreed, tokens = np.sum(topology.data.gather(topology.pipeline.gather(sums)[-1]), axis=0).tolist()
        return {"kl": max(divergence / tokens, 0.0), "top_token_agreement": agreed / tokens}


def chunks_of(tokens: int, vocab_size: int) -> list[slice]:
    """Two models' logits for a chunk take as much as a loss's would."""
    size = max(1, LOGITS_PER_CHUNK // 4 // vocab_size)
    return [slice(start, start + size) for start in range(0, tokens, size)]
