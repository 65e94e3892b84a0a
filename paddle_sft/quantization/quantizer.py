"""Quantizing a model in place, block by block. Each layer is calibrated on what the quantized ones before it give."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import paddle
from paddle import nn

from paddle_sft.models.decoder import Decoder
from paddle_sft.quantization.calibration import Calibration, EndOfPass
from paddle_sft.quantization.folding import scale_block
from paddle_sft.quantization.layer_plan import LayerPlan
from paddle_sft.quantization.recipe import Recipe
from paddle_sft.quantization.replay import Tensors
from paddle_sft.quantization.residence import on_device
from paddle_sft.quantization.site_quantizer import LayerResult, SiteQuantizer
from paddle_sft.quantization.sites import Aims, Walk


@dataclass(frozen=True)
class Outcome:
    layers: dict[str, LayerResult]
    idle_experts: list[str]

    def notes(self) -> list[str]:
        cases = {
            "input channels that were always 0, whose weights were plainly rounded": [
                name for name, layer in self.layers.items() if layer.dead_channels
            ],
            "a singular Hessian, which was damped; more varied calibration rows would help": [
                name for name, layer in self.layers.items() if layer.is_singular
            ],
        }
        notes = [
            f"in {len(names)} of the layers, first in {names[0]}: {case}" for case, names in cases.items() if names
        ]
        if idle := self.idle_experts:
            notes.append(f"{len(idle)} of the experts, first {idle[0]}, saw no token, and got all tokens instead")
        return notes


def first_block_inputs(model: Decoder, run_passes: Callable[[], object]) -> Tensors:
    """Every pass of `run_passes` ends as it reaches the first block."""
    hidden: Tensors = []

    def keep(_: nn.Layer, inputs: tuple[paddle.Tensor, ...]) -> None:
        hidden.append(inputs[0])
        raise EndOfPass

    hook = model.model.layers["0"].register_forward_pre_hook(keep)
    try:
        run_passes()
    finally:
        hook.remove()
    return hidden


def quantize_blocks(
    model: Decoder,
    hidden: Tensors,
    calibration: Calibration,
    plan: LayerPlan,
    recipe: Recipe,
    dtype: str,
    on_block: Callable[[], object] = lambda: None,
) -> Outcome:
    """`hidden` is the first block's input for each pass, and `dtype` what floats will be stored as."""
    outcome = Outcome({}, [])
    with model.evaluating():
        ids = (paddle.to_tensor(one.batch.input_ids) for one in calibration.passes)
        walk = Walk(calibration, hidden, list(map(model.layer_inputs, ids, hidden)), recipe.step_counts[0])
        float_walk = replace(walk, idle_experts=[])
        del hidden
        for index, block in model.model.layers.items():
            prefix, aims = f"model.layers.{index}.", Aims()
            if not recipe.refines:
                float_walk.hidden, float_walk.carried = walk.hidden, walk.carried
            float_sites = float_walk.through(block, aims if recipe.refines else None)
            with on_device(block):
                if recipe.smooth or recipe.awq:
                    scale_block(block, float_sites, recipe, plan.scheme, calibration, dtype)
                elif recipe.refines:
                    for _ in float_sites:
                        pass
                quantizer = SiteQuantizer(block, recipe, calibration, dtype)
                for site in walk.through(block):
                    schemes = {n: plan.schemes[prefix + n] for n in site.readers if prefix + n in plan.schemes}
                    if schemes and not site.is_only_scaled:
                        results = quantizer.quantize(site, schemes, aims.pop(site.readers[0], None))
                        outcome.layers.update({prefix + name: result for name, result in results})
            outcome.idle_experts.extend(prefix + name for name in walk.idle_experts)
            walk.idle_experts.clear()
            on_block()
    return outcome
