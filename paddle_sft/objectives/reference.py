"""A model that is not trained, and that the trained one is compared with: a teacher, or the reference of DPO."""

from collections.abc import Iterator
from contextlib import contextmanager

import paddle

from paddle_sft.data.batch import Batch
from paddle_sft.models.modules.head import NO_TOKEN, Head, SoftTargets
from paddle_sft.models.parallelize import ParallelDecoder
from paddle_sft.objectives.causal_lm import tokens_of
from paddle_sft.parallel.sharding import unsliced_values
from paddle_sft.parallel.tensor import Vocabulary


class Reference:
    """All ranks that share a copy of either model make each call together."""

    def __init__(self, model: ParallelDecoder, trained: ParallelDecoder) -> None:
        self.model, self._trained = model, trained
        self._head: Head | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around a use of `model`. A second model has 16-bit weights if any, and casts for itself."""
        with self.model.evaluating(), paddle.amp.auto_cast(enable=False):
            yield

    def soft_targets(self, batch: Batch, temperature: float) -> SoftTargets:
        """They keep only the head's input, and make logits of it a chunk at a time."""
        model, hidden, is_last_stage = self.model, None, self._trained.topology.pipeline.is_last
        if is_last_stage or model.topology.pipeline.size > 1:
            with self.running():
                hidden = model(*tokens_of(batch, model.may_skip_tokens), stops_at_head=True)
                if is_last_stage:
                    self._head = self._head or self._own_head()
        head = self._head
        vocabulary = Vocabulary(self._trained.architecture.vocab_size, self._trained.topology.tensor)
        known = max(0, model.architecture.vocab_size - vocabulary.start)

        def logits(chunk: slice) -> paddle.Tensor:
            assert head
            assert hidden is not None
            with paddle.no_grad(), paddle.amp.auto_cast(enable=False):
                found = head(hidden[chunk] if hidden.place.is_cpu_place() else hidden[chunk].astype(head.weight.dtype))
            if known < vocabulary.width:
                found[:, known:] = NO_TOKEN
            return found

        return SoftTargets(paddle.to_tensor(batch.targets), logits, temperature)

    def _own_head(self) -> Head:
        """With the rows that this rank has of the trained model's head. It can be called with no exchange."""
        head, topology = self.model.lm_head, self.model.topology
        table = unsliced_values(head.weight, topology)
        # A view, which keeps these values when the parameter is given others.
        table = table._slice(0, table.shape[0])
        if head.has_own_rows:
            table = head.token_adapter(table.astype("float32") if table.place.is_cpu_place() else table)
        if paddle.is_autocast_enabled() and not table.place.is_cpu_place():
            table = table.astype(paddle.get_autocast_dtype())
        share = Vocabulary(self._trained.architecture.vocab_size, self._trained.topology.tensor)
        if (table.shape[0], topology.tensor.size) != (share.width, share.group.size):
            # The two models pad one vocabulary to other sizes, or only the trained one is split.
            whole = paddle.concat(topology.tensor.gather_tensors(table.astype("float32")))
            rows = paddle.arange(share.start, share.start + share.width).clip(max=whole.shape[0] - 1)
            table = whole.index_select(rows).astype(table.dtype)
        own = Head(table, head.cap)
        own.in_bfloat16 = head.in_bfloat16
        return own
