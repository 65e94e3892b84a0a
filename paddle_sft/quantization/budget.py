"""`max_ppl_increase`: how much each quantized layer adds to the loss, and which ones to raise."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import paddle
from paddle import nn

from paddle_sft.data.batch import Batch
from paddle_sft.models.decoder import Decoder
from paddle_sft.models.layouts import Segments
from paddle_sft.models.packed_linear import PackedLinear, packed_layers
from paddle_sft.quantization.calibration import Calibration
from paddle_sft.quantization.layer_plan import LayerPlan
from paddle_sft.quantization.quantizer import Outcome
from paddle_sft.quantization.residence import move

# A backward pass holds all blocks' activations, so it gets only the start of a row, and one row at a time.
_LONGEST_ROW, _MOST_TOKENS = 512, 4096
# What is left of a layer's harm at 8 bits per channel, compared with 4 bits in groups.
_HARM_LEFT_AT_8_BITS = 0.01
# Each attempt aims further below the budget than the one before. The last leaves all layers float.
MARGINS = (0.9, 0.8, 0.6, 0.3, 0.1, 0.0)


def layer_harms(model: Decoder, calibration: Calibration, outcome: Outcome) -> dict[str, float]:
    """Up to one factor, what each packed layer adds to the loss: its rounding noise times the squared gradient."""
    harms: dict[str, list[paddle.Tensor]] = defaultdict(list)

    def watch(name: str, layer: PackedLinear, inputs: tuple[paddle.Tensor], output: paddle.Tensor) -> None:
        result = outcome.layers[name]
        kept_by_method = (result.error / (result.rounding_error or 1)) ** 2

        def add(gradient: paddle.Tensor) -> None:
            noise = _output_noise(layer, inputs[0].detach().astype("float32"), kept_by_method)
            harms[name].append((gradient.astype("float32").square() * noise).sum().detach())

        output.register_hook(add)

    def start_gradient(_: nn.Layer, __: tuple[paddle.Tensor], output: paddle.Tensor) -> None:
        output.stop_gradient = False

    # The backward pass needs all blocks at once. They are packed by now.
    move(model, paddle.get_device())
    for parameter in model.parameters():
        parameter.stop_gradient = True
    hooks = [layer.register_forward_post_hook(partial(watch, name)) for name, layer in packed_layers(model)]
    hooks.append(model.model.embed_tokens.register_forward_post_hook(start_gradient))
    for row in _first_rows(calibration):
        ids = paddle.to_tensor(row)
        model(ids[:-1], Segments([len(row) - 1]), None, ids[1:]).losses.sum().backward()
    for hook in hooks:
        hook.remove()
    of_ranks = calibration.ranks.gather({name: sum(paddle.stack(rows).tolist()) for name, rows in harms.items()})
    return {name: float(np.float32(sum(part.get(name, 0.0) for part in of_ranks))) for name in outcome.layers}


def raised_plan(plan: LayerPlan, harms: dict[str, float], kept_share: float, float_bits: int) -> LayerPlan:
    """Raises the units that remove the most harm for each added bit, until only `kept_share` of the harm is left."""
    if kept_share <= 0:
        return replace(plan, schemes={})
    harm_of: dict[str, float] = defaultdict(float)
    weights_of: dict[str, int] = defaultdict(int)
    bits_of = {}
    for linear in (linear for linear in plan.linears if linear.name in plan.schemes):
        harm_of[linear.unit] += harms[linear.name]
        weights_of[linear.unit] += linear.inputs * linear.outputs
        bits_of[linear.unit] = plan.schemes[linear.name].bits

    def worth(unit: str) -> float:
        return harm_of[unit] / (weights_of[unit] * (4 if bits_of[unit] == 4 else float_bits - 8))

    allowed = kept_share * sum(harm_of.values())
    while harm_of:
        unit = max(harm_of, key=worth)
        plan = plan.raised(unit)
        if bits_of[unit] == 4:
            bits_of[unit], harm_of[unit] = 8, harm_of[unit] * _HARM_LEFT_AT_8_BITS
        else:
            del harm_of[unit]
        if sum(harm_of.values()) <= allowed:
            break
    return plan


def _output_noise(layer: PackedLinear, inputs: paddle.Tensor, kept_by_method: float) -> paddle.Tensor:
    """In proportion to the variance that rounding adds to each output of each token."""
    scales, input_scale = layer.scales, layer.input_scale
    energies = inputs.square().reshape([len(inputs), len(scales), -1]).sum(-1)
    noise = paddle.matmul(energies * kept_by_method, scales.square())
    if layer.scheme.activations:
        input_scales = input_scale or inputs.abs().max(-1, keepdim=True) / 127.5
        noise += input_scales**2 * layer.float_weight().square().sum(0)
    return noise


def _first_rows(calibration: Calibration) -> Iterator[np.ndarray]:
    """This rank's share of the first rows of all ranks."""

    def rows_of(batch: Batch) -> list[np.ndarray]:
        return [row[:_LONGEST_ROW] for row in np.split(batch.input_ids, np.cumsum(batch.lengths)[:-1]) if len(row) > 1]

    own = {one.index: rows_of(one.batch) for one in calibration.passes}
    sizes = calibration.ranks.gather({index: sum(map(len, rows)) for index, rows in own.items()})
    tokens = 0
    for index, size in sorted(pair for part in sizes for pair in part.items()):
        if tokens < _MOST_TOKENS:
            yield from own.get(index, [])
        tokens += size
