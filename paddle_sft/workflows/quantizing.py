"""The Paddle part of `quantize`: measure, quantize, export, measure the files, and go on until the budget holds."""

import json
import logging
import math
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from paddle_sft.checkpoint.run_folder import VERDICTS
from paddle_sft.exporting.fastdeploy import fastdeploy_problems, fastdeploy_warnings, is_listed
from paddle_sft.exporting.fp8 import Fp8Plan, write_fp8
from paddle_sft.files import scratch_folder, write_json
from paddle_sft.formats.model_folder import replacing_model
from paddle_sft.formats.quantized_config import quantization_json
from paddle_sft.loading.model import LanguageModel
from paddle_sft.loading.source import ModelSource
from paddle_sft.models.model_files import ModelFiles
from paddle_sft.models.packed_linear import packed_layers
from paddle_sft.peft.lora_files import with_vocabulary
from paddle_sft.quantization.budget import MARGINS, layer_harms, raised_plan
from paddle_sft.quantization.data import QuantizationData
from paddle_sft.quantization.layer_plan import LayerPlan
from paddle_sft.quantization.quantizer import Outcome
from paddle_sft.quantization.recipe import Recipe
from paddle_sft.results import QuantizedLayer
from paddle_sft.workflows.model_steps import Calibrated, ModelSteps, Scored, bytes_of_weights

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Attempt:
    layers: list[QuantizedLayer]
    notes: list[str]
    loss: float
    # Those of a `Change` that come from measuring it.
    figures: dict[str, Any]
    bytes: int
    # Calibrating and quantizing, without loading, saving or measuring.
    seconds: float


@dataclass(frozen=True)
class QuantizationRun(ModelSteps):
    """`run` and `run_fp8` give the float model's loss, and the attempts. The last one's model is then in `folder`."""

    source: ModelSource
    data: QuantizationData
    # What the exported floats are stored as.
    dtype: str

    def run(self, plan: LayerPlan, recipe: Recipe, folder: Path) -> tuple[float, list[Attempt]]:
        before, budget = self._measure_float(), self.config.max_ppl_increase
        attempts: list[Attempt] = []
        with self._publishing(folder) as candidate:
            for margin in (*MARGINS, None):
                if attempts and not plan.schemes:
                    recipe = replace(recipe, smooth=0, awq=0, refines=False)
                outcome, calibration, notes, seconds = self._quantize(plan, recipe, candidate)
                model, layers = self.load(candidate), _layers(plan, outcome)
                attempts.append(self._attempt(model, candidate, before, layers, notes + plan.notes(), seconds))
                rise = attempts[-1].loss - before.loss
                if budget is None or rise <= math.log1p(budget) or margin is None or not plan.schemes:
                    break
                logger.info(f"that is {math.expm1(rise):.2%} more, over the budget: raising the most sensitive layers")
                harms, float_bits = layer_harms(model, calibration, outcome), 8 * np.dtype(self.dtype).itemsize
                plan = raised_plan(plan, harms, margin * math.log1p(budget) / rise, float_bits)
                del model
        return before.loss, attempts

    def run_fp8(self, plan: Fp8Plan, files: ModelFiles, folder: Path) -> tuple[float, list[Attempt]]:
        before, started = self._measure_float(), time.perf_counter()
        with self._publishing(folder) as candidate:
            errors = self.topology.on_main(lambda: write_fp8(candidate, self.source, files, plan, self.dtype))
            seconds, layers = time.perf_counter() - started, []
            for name in (*plan.layers, *plan.float_layers):
                scheme, error = "fp8" if name in errors else "float", errors.get(name, 0.0)
                layers.append(QuantizedLayer(name=name, scheme=scheme, error=error, rounding_error=error))
            notes, architecture = [*plan.notes], self.source.architecture
            if is_listed(architecture):
                notes += fastdeploy_warnings(architecture)
                notes += [f"FastDeploy would not load it: {problem}" for problem in fastdeploy_problems(candidate)]
            return before.loss, [self._attempt(self.load(candidate), candidate, before, layers, notes, seconds)]

    def base_loss(self) -> float:
        """Without the adapter. Tokens that came with it get the rows that they had before the tuning."""
        source = self.source
        base, size = source.base_architecture, source.architecture.vocab_size
        grown = with_vocabulary(base, size) if size > base.vocab_size else base
        added = source.new_tokens or range(base.vocab_size, size)
        plain = replace(source, architecture=grown, adapter=None, stored=None, new_tokens=added)
        return self.measure(self.load(source.base, plain), self.data.measured, "base").loss

    def _measure_float(self) -> Scored:
        return self.measure(self.load(self.source.base, self.source), self.data.measured, "float")

    def _quantize(self, plan: LayerPlan, recipe: Recipe, folder: Path) -> Calibrated:
        model = self.load(self.source.base, self.source)
        calibrated = self.calibrate(model, self.data.calibration, plan, recipe, self.dtype)
        export(model, plan, folder, self.dtype, self.tokenizer.stop_token_ids())
        if self.config.save_scales_json:
            self.topology.on_main(lambda: _write_ranges(model, calibrated.outcome, folder))
        return calibrated

    def _attempt(
        self,
        model: LanguageModel,
        folder: Path,
        before: Scored,
        layers: list[QuantizedLayer],
        notes: list[str],
        seconds: float,
    ) -> Attempt:
        after = self.measure(model, self.data.measured, "quantized")
        size = bytes_of_weights(folder)
        return Attempt(layers, notes, after.loss, after.beside(before, self.topology), size, seconds)

    @contextmanager
    def _publishing(self, folder: Path) -> Iterator[Path]:
        """A folder that all ranks read, whose last model then becomes that of `folder`."""
        candidate = folder / ".candidate"

        def publish() -> None:
            with replacing_model(folder, also=VERDICTS) as staging:
                self.tokenizer.save_pretrained(staging)
                for file in candidate.iterdir():
                    file.replace(staging / file.name)

        with scratch_folder(candidate) if self.topology.is_main else nullcontext():
            yield candidate
            self.topology.world.gather(None)
            self.topology.on_main(publish)


def _layers(plan: LayerPlan, outcome: Outcome) -> list[QuantizedLayer]:
    rows = []
    for name in (linear.name for linear in plan.linears):
        scheme, result = plan.schemes.get(name), outcome.layers.get(name)
        error, rounding_error = (result.error, result.rounding_error) if result else (0.0, 0.0)
        label = scheme.label if scheme else "float"
        rows.append(QuantizedLayer(name=name, scheme=label, error=error, rounding_error=rounding_error))
    return rows


def export(model: LanguageModel, plan: LayerPlan, folder: Path, dtype: str, stop_token_ids: Iterable[int]) -> None:
    """Writes a compressed-tensors folder. Every rank must call this."""
    if plan.schemes:
        described = quantization_json(plan.schemes_by_priority, plan.float_layers, model.architecture.layout)
        model.architecture = model.architecture.with_quantization(described)
        if plan.stacks_float_experts:
            model.folder_form = replace(model.folder_form, is_stacked=True)
    model.save_pretrained(folder, dtype, stop_token_ids)


def _write_ranges(model: LanguageModel, outcome: Outcome, folder: Path) -> None:
    """What PaddleNLP calls a scale is the range: our scale times the highest integer."""
    ranges_of_inputs = {f"{name}.activation_quanter": layer.input_range for name, layer in outcome.layers.items()}
    write_json(folder / "act_scales.json", ranges_of_inputs)
    with (folder / "weight_scales.json").open("w", encoding="utf-8") as file:
        file.write("{")
        for number, (name, layer) in enumerate(packed_layers(model)):
            ranges = layer.scales.numpy().astype(np.float64) * layer.scheme.highest
            # Seven significant digits for the largest.
            ranges = ranges.round(6 - int(np.floor(np.log10(np.abs(ranges).max()))))
            listed = json.dumps((ranges if layer.scheme.group_size else ranges[0]).tolist(), separators=(",", ":"))
            file.write(f'{"," if number else ""}\n"{name}.weight_quanter":{listed}')
        file.write("\n}\n")
