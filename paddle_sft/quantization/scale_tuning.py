"""`tune_scales`: the integers stay, and the scales and the norms' gains are trained on the KL to the float model.

The other methods see one layer at a time. This one sees what all their errors do to the prediction.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import paddle

from paddle_sft.evaluation.divergence import chunks_of
from paddle_sft.formats.gguf_blocks import BlockType
from paddle_sft.kernels.adamw import AdamWNumbers, adamw_step
from paddle_sft.kernels.softmax import row_divergence
from paddle_sft.models.decoder import Decoder
from paddle_sft.models.layouts import Segments
from paddle_sft.models.modules.basic import RMSNorm
from paddle_sft.models.packed_linear import BlockLinear, packed_layers
from paddle_sft.parallel.group import Group
from paddle_sft.quantization.calibration import Calibration, CalibrationPass
from paddle_sft.quantization.recipe import Tuning
from paddle_sft.quantization.residence import move, streaming_blocks

logger = logging.getLogger(__name__)

# One pass in so many is held out of all methods, but no more than `_MOST_HELD_OUT`.
_PASSES_PER_HELD_OUT, _MOST_HELD_OUT = 16, 4
_FEWEST_TOKENS_PER_UPDATE = 512
# A longer pass keeps only each block's input for the backward pass.
_MOST_TOKENS_KEPT = 1024
_BETAS, _EPSILON = (0.9, 0.99), 1e-12


@dataclass(frozen=True)
class Lessons:
    """The float model's predictions, as the inputs of its head, which the quantized model shares."""

    passes: dict[int, tuple[CalibrationPass, np.ndarray]]
    # The passes of all ranks, by their index: the tokens of those that are tuned on, and those that judge the result.
    tokens: dict[int, int]
    held_out: list[int]
    ranks: Group

    @classmethod
    def of(cls, model: Decoder, calibration: Calibration, steps: int) -> "Lessons":
        own = list(calibration.within(steps, calibration.passes))
        of_ranks = calibration.ranks.gather([(one.index, len(one.batch.input_ids)) for one in own])
        sizes = sorted(pair for part in of_ranks for pair in part)
        kept = max(1, len(sizes) - int(np.clip(len(sizes) // _PASSES_PER_HELD_OUT, 1, _MOST_HELD_OUT)))
        with model.evaluating(), streaming_blocks(model):
            passes = {one.index: (one, _head_inputs(model, one).astype("float32").numpy()) for one in own}
        return cls(passes, dict(sizes[:kept]), [index for index, _ in sizes[kept:]], calibration.ranks)

    def updates(self, epochs: int) -> Iterator[list[int]]:
        """The passes of each. They are the same on any number of ranks."""
        for epoch in range(epochs):
            update: list[int] = []
            for index in np.random.default_rng(epoch).permutation(list(self.tokens)).tolist():
                update.append(index)
                if sum(map(self.tokens.__getitem__, update)) >= _FEWEST_TOKENS_PER_UPDATE:
                    yield update
                    update = []
            if update:
                yield update


class _Tuned:
    """A tensor whose values plus `offset` are trained by a factor, which `sharing` neighbours along `axis` share."""

    def __init__(self, tensor: paddle.Tensor, axis: int = 0, sharing: int = 1, offset: float = 0.0) -> None:
        self.tensor, self.start, self._axis = tensor, tensor.detach().astype("float32").clone(), axis + 1
        self._shape, self._offset = [*tensor.shape[:axis], -1, sharing, *tensor.shape[axis + 1 :]], offset
        self._log_factor, self._mean, self._square = (self._shared(paddle.zeros_like(self.start)) for _ in range(3))
        tensor.stop_gradient = False

    def update(self, numbers: AdamWNumbers, ranks: Group) -> None:
        # An expert that no token chose has none.
        grad = paddle.zeros_like(self.start) if self.tensor.grad is None else self.tensor.grad.astype("float32")
        grad = ranks.sum_(self._shared(grad * (self.tensor.astype("float32") + self._offset)))
        adamw_step(self._log_factor, grad, self._mean, self._square, numbers)
        moved = (self.start + self._offset).reshape(self._shape) * self._log_factor.exp()
        self.set(moved.reshape(self.start.shape) - self._offset)
        self.tensor.clear_gradient(False)

    def set(self, values: paddle.Tensor) -> None:
        paddle.assign(values.astype(self.tensor.dtype), self.tensor.detach())

    def _shared(self, values: paddle.Tensor) -> paddle.Tensor:
        grouped = values.reshape(self._shape)
        return grouped if grouped.shape[self._axis] == 1 else grouped.sum(self._axis, keepdim=True)


def tune_scales(
    model: Decoder, lessons: Lessons, tuning: Tuning, dtype: str, progress: Callable[[list], Iterable] = iter
) -> list[str]:
    """`dtype` is what floats will be stored as. If the tuning is not kept, a note says why. All ranks must call it."""
    if not lessons.held_out:
        return ["tune_scales did not run, since it needs two rows, one to check it on; raise tune_step or add rows"]
    # The backward pass needs all blocks at once. They are packed by now.
    move(model, paddle.get_device())
    # Recomputing takes training mode, in which NEFTune would add noise.
    model.neftune_alpha = 0.0
    for parameter in model.parameters():
        parameter.stop_gradient = True
    before, tuned = _held_out_divergence(model, lessons), list(_tuned_tensors(model))
    updates = list(lessons.updates(tuning.epochs))
    for number, indices in enumerate(progress(updates), 1):
        for index in indices:
            if index in lessons.passes:
                _divergence(model, *lessons.passes[index], learns=True)
        rate = tuning.learning_rate * min(number / (1 + len(updates) // 20), 1) * (1 - (number - 1) / len(updates))
        numbers = AdamWNumbers.of(_BETAS, [beta**number for beta in _BETAS], rate, _EPSILON, 0.0)
        with paddle.no_grad():
            for one in tuned:
                one.update(numbers, lessons.ranks)
    for one in tuned:
        one.tensor.stop_gradient = True
        # The files are judged, and bfloat16 drops any change of under 0.2%.
        one.set(one.tensor.astype(dtype).astype("float32"))
    after = _held_out_divergence(model, lessons)
    logger.info(f"tune_scales, {len(updates)} updates: the KL of rows held out went from {before:.5f} to {after:.5f}")
    if after < before:
        for layer in (layer for _, layer in packed_layers(model) if isinstance(layer, BlockLinear)):
            layer.set_integers(layer.integers().storable())
        return []
    for one in tuned:
        one.set(one.start)
    return [
        f"tune_scales took the KL of rows held out from {before:.3g} to {after:.3g}, so it was undone; "
        "more rows, a lower tune_learning_rate or save_dtype float16 may help"
    ]


def _tuned_tensors(model: Decoder) -> Iterator[_Tuned]:
    for _, layer in packed_layers(model):
        kind = layer.scheme
        sharing = kind.block // (kind.group_size or 1) if isinstance(kind, BlockType) else 1
        yield _Tuned(layer.packed.scales, 1, sharing)
        if isinstance(layer, BlockLinear) and layer.offsets is not None:
            yield _Tuned(layer.offsets, 0, sharing)
    yield from (_Tuned(norm.weight, offset=norm.gain_offset) for norm in model.sublayers() if isinstance(norm, RMSNorm))


def _head_inputs(model: Decoder, one: CalibrationPass) -> paddle.Tensor:
    return model(paddle.to_tensor(one.batch.input_ids), Segments(one.batch.lengths), stops_at_head=True)


def _held_out_divergence(model: Decoder, lessons: Lessons) -> float:
    own = [lessons.passes[index] for index in lessons.held_out if index in lessons.passes]
    with paddle.no_grad():
        sums = [(_divergence(model, one, wanted, learns=False), len(wanted)) for one, wanted in own]
    total, tokens = np.sum([pair for part in lessons.ranks.gather(sums) for pair in part], axis=0)
    return float(total / tokens)


def _divergence(model: Decoder, one: CalibrationPass, wanted: np.ndarray, learns: bool) -> float:
    """Summed over all tokens of the pass. Logits exist only a chunk at a time."""
    # Only the model itself is put in training mode, which recomputing asks for. Its layers drop nothing out.
    model.training = model.enable_recompute = learns and len(wanted) > _MOST_TOKENS_KEPT
    hidden, total, grads = _head_inputs(model, one), 0.0, []
    model.training = model.enable_recompute = False
    for chunk in chunks_of(len(wanted), model.architecture.vocab_size):
        own = hidden.detach()[chunk].clone()
        own.stop_gradient = not learns
        with paddle.no_grad():
            reference = model.lm_head(paddle.to_tensor(wanted[chunk]).astype(own.dtype))
        logits = model.lm_head(own)
        total += float(row_divergence(slopes := logits.detach(), reference).sum())
        if learns:
            logits.backward(slopes)
            grads.append(own.grad)
    if learns:
        hidden.backward(paddle.concat(grads))
    return total
