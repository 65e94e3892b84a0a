"""Tensor parallelism: the edges of a split region, and a vocabulary that is divided among ranks.

Each rank gets the region's whole input, and gives a term of its output. Inside, the gradient of whatever all ranks hold
whole is also only a term. So it is summed once for the input, and once for each weight that is not split.
"""

import math
from dataclasses import dataclass

import paddle
from paddle import nn
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.distributed.fleet.meta_parallel import VocabParallelEmbedding
from paddle.nn.initializer import Initializer

from paddle_sft.parallel.group import Group


def copy_to_region(tensor: paddle.Tensor, group: Group) -> paddle.Tensor:
    """Copy to the tensor-parallel region: each rank uses the whole for its own part, so its gradient is summed."""
    if group.size == 1 or tensor.stop_gradient or not paddle.is_grad_enabled():
        return tensor
    return mp_ops._c_identity(tensor, group=group.handle)


def sum_gradient_of(weight: paddle.Tensor, group: Group) -> None:
    """As if every use of `weight`, from now on, went through `copy_to_region`."""
    weight.register_hook(lambda grad: group.sum_(grad.contiguous().clone()))


def sum_within_region(term: paddle.Tensor, group: Group) -> paddle.Tensor:
    """The sum of all ranks' terms, which each goes on to use for its own part. So the gradient is summed too."""
    return copy_to_region(mp_ops._mp_allreduce(term, group=group.handle), group)


def mark_as_split(weight: paddle.Tensor, axis: int, sections: tuple[int, ...] = ()) -> None:
    """The first two are fleet's attributes. `sections` are the widths of a fused weight's parts, in the whole."""
    weight.is_distributed, weight.split_axis, weight.split_sections = True, axis, sections


def enter_region(hidden: paddle.Tensor, group: Group) -> paddle.Tensor:
    return hidden if group.size == 1 else copy_to_region(_as_multiplied(hidden), group)


def leave_region(term: paddle.Tensor, group: Group) -> paddle.Tensor:
    """The sum of all ranks' terms."""
    return term if group.size == 1 else mp_ops._mp_allreduce(_as_multiplied(term), group=group.handle)


def whole_from_region(tensor: paddle.Tensor, group: Group) -> paddle.Tensor:
    """For a result that each rank has whole. Each then takes back only a term of its gradient."""
    return tensor if group.size == 1 else tensor.detach() + (tensor - tensor.detach()) / group.size


def _as_multiplied(tensor: paddle.Tensor) -> paddle.Tensor:
    """Autocast rounds what a matmul reads and gives, so exchanging more bits would gain nothing."""
    return tensor.astype(paddle.get_autocast_dtype()) if paddle.is_autocast_enabled() else tensor


class _EmbeddingShare(VocabParallelEmbedding):
    def forward(self, ids: paddle.Tensor) -> paddle.Tensor:
        if self.weight.dtype == paddle.float32 or not ids.place.is_cpu_place():
            return super().forward(ids)
        # fleet's lookup has no CPU kernel for bfloat16.
        places = (own := ids - self.vocab_start_index).clip(0, self.weight.shape[0] - 1)
        rows = nn.functional.embedding(places, self.weight).astype("float32")
        return mp_ops._mp_allreduce(
            rows * (places == own).astype("float32").unsqueeze(-1), group=self.model_parallel_group
        )


@dataclass(frozen=True)
class Vocabulary:
    """This rank's share of the tokens. Shares are equally wide, so the last may end in padding."""

    size: int
    group: Group

    @property
    def width(self) -> int:
        return math.ceil(self.size / self.group.size)

    @property
    def start(self) -> int:
        return self.group.rank * self.width

    def embedding(self, hidden_size: int, start: Initializer) -> nn.Layer:
        return _EmbeddingShare(self.width * self.group.size, hidden_size, start, mp_group=self.group.handle)

    def gather(self, logits: paddle.Tensor) -> paddle.Tensor:
        """From `[tokens, width]` to the logits of all shares, padding included."""
        shares = self.group.gather_tensors(logits.detach())
        # Every rank computes the same loss of them, and so has the whole gradient of its own share.
        shares[self.group.rank] = logits
        return paddle.concat(shares, axis=1)
