"""The Paddle part of `quantize`: measure, quantize, export, measure the files, and go on until the budget holds."""

import gc
import json
import logging
import math
import time
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from tqdm import tqdm

from paddle_sft.checkpoint.run_folder import VERDICTS
from paddle_sft.config.settings import SFTConfig
from paddle_sft.data.tokenizer import Tokenizer
from paddle_sft.evaluation.perplexity import Measurement, measure
from paddle_sft.files import scratch_folder, write_json
from paddle_sft.formats.model_folder import replacing_model
from paddle_sft.formats.quantized_config import quantization_json
from paddle_sft.kernels.selection import log_chosen_operators
from paddle_sft.loading.description import model_source
from paddle_sft.loading.model import LanguageModel
from paddle_sft.loading.precision import use_bfloat16_if_asked
from paddle_sft.loading.source import ModelSource
from paddle_sft.models.packed_linear import packed_layers
from paddle_sft.parallel.device import compute_dtype, device_kind
from paddle_sft.parallel.topology import Topology
from paddle_sft.peft.lora import merge_lora
from paddle_sft.peft.lora_files import with_vocabulary
from paddle_sft.quantization.budget import MARGINS, layer_harms, raised_plan
from paddle_sft.quantization.calibration import Calibration
from paddle_sft.quantization.data import QuantizationData
from paddle_sft.quantization.layer_plan import LayerPlan
from paddle_sft.quantization.quantizer import Outcome, first_block_inputs, quantize_blocks
from paddle_sft.quantization.recipe import Recipe
from paddle_sft.quantization.residence import move_all_but_blocks, on_host, streaming_blocks
from paddle_sft.training.trainer import SFTTrainer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Attempt:
    plan: LayerPlan
    outcome: Outcome
    measured: Measurement
    bytes: int
    # Calibrating and quantizing, without loading, saving or measuring.
    seconds: float


@dataclass(frozen=True)
class QuantizationRun:
    config: SFTConfig
    tokenizer: Tokenizer
    data: QuantizationData
    recipe: Recipe
    topology: Topology
    # What the exported floats are stored as.
    dtype: str

    def run(self, plan: LayerPlan, folder: Path) -> tuple[Measurement, list[Attempt]]:
        """The float model's measurement, and the attempts. The last one's model is in `folder`."""
        gc.collect()
        before, budget = self._measure(self._float_model(), "float"), self.config.max_ppl_increase
        attempts: list[Attempt] = []
        candidate = folder / ".candidate"
        with scratch_folder(candidate) if self.topology.is_main else nullcontext():
            for margin in (*MARGINS, None):
                outcome, calibration, seconds = self._quantize(plan, candidate, is_first=not attempts)
                gc.collect()
                model = self._load(candidate)
                size = sum(file.stat().st_size for file in candidate.glob("*.safetensors"))
                attempts.append(Attempt(plan, outcome, self._measure(model, "quantized"), size, seconds))
                rise = attempts[-1].measured.metrics()["loss"] - before.metrics()["loss"]
                if budget is None or rise <= math.log1p(budget) or margin is None or not plan.schemes:
                    break
                logger.info(f"that is {math.expm1(rise):.2%} more, over the budget: raising the most sensitive layers")
                harms, float_bits = layer_harms(model, calibration, outcome), 8 * np.dtype(self.dtype).itemsize
                plan = raised_plan(plan, harms, margin * math.log1p(budget) / rise, float_bits)
                del model
            self.topology.world.gather(None)
            self.topology.on_main(lambda: self._publish(candidate, folder))
        return before, attempts

    def measure_base(self) -> Measurement:
        """Without the adapter. Tokens that came with it get the rows that they had before the tuning."""
        source = model_source(self.config, settle="always")
        base, size = source.base_architecture, source.architecture.vocab_size
        grown = with_vocabulary(base, size) if size > base.vocab_size else base
        added = source.new_tokens or range(base.vocab_size, size)
        plain = replace(source, architecture=grown, adapter=None, stored=None, new_tokens=added)
        return self._measure(self._load(source.base, plain), "base")

    def _float_model(self) -> LanguageModel:
        source = model_source(self.config, settle="always")
        model = self._load(source.base, source)
        model.loaded_with = {"load_states_in_eval_from_model_path": self.config.load_states_in_eval_from_model_path}
        return model

    def _load(self, name_or_path: str | Path, source: ModelSource | None = None) -> LanguageModel:
        """With its adapter merged, and its blocks in the host's memory."""
        dtype = compute_dtype(self.config)
        log_chosen_operators(device_kind(), dtype)
        # A CPU lacks the 16-bit operators that merging an adapter's token rows takes.
        loaded_as = "float32" if source and source.adapter and source.adapter.token_rows else dtype
        with on_host():
            model = LanguageModel.from_pretrained(name_or_path, loaded_as, self.topology, source)
            merge_lora(model)
            if loaded_as != dtype:
                _cast_parameters(model, dtype)
        move_all_but_blocks(model)
        use_bfloat16_if_asked(model, self.config)
        return model

    def _quantize(self, plan: LayerPlan, folder: Path, is_first: bool) -> tuple[Outcome, Calibration, float]:
        # A model holds cycles, and must be gone before the next one loads.
        gc.collect()
        model, recipe = self._float_model(), self.recipe
        if not (plan.schemes or is_first):
            recipe = replace(recipe, smooth=0, awq=0, refines=False)
        trainer, started = SFTTrainer(model=model, tokenizer=self.tokenizer, args=self.config), time.perf_counter()
        loader = trainer.get_ptq_dataloader(self.data.calibration)
        calibration = Calibration([one for passes in loader.passes() for one in passes], self.topology.data)
        hidden = first_block_inputs(model, lambda: trainer.ptq_loop(loader, "calibration", recipe.step_counts[-1]))
        is_hidden = self.config.disable_tqdm or not self.topology.is_main
        with tqdm(total=len(model.model.layers), unit="block", leave=False, disable=is_hidden or None) as bar:
            outcome = quantize_blocks(model, hidden, calibration, plan, recipe, self.dtype, bar.update)
        seconds = time.perf_counter() - started
        export(model, plan, folder, self.dtype, self.tokenizer.stop_token_ids())
        if self.config.save_scales_json:
            self.topology.on_main(lambda: _write_ranges(model, outcome, folder))
        return outcome, calibration, seconds

    def _measure(self, model: LanguageModel, name: str) -> Measurement:
        what = f"model_name_or_path: the {name} model's loss"
        with streaming_blocks(model):
            measured = measure(model, self.data.measured, self.config, self.topology, what)
        logger.info(f"{name} model: perplexity {measured.metrics()['ppl']:.4f}")
        return measured

    def _publish(self, candidate: Path, folder: Path) -> None:
        with replacing_model(folder, also=VERDICTS) as staging:
            self.tokenizer.save_pretrained(staging)
            for file in candidate.iterdir():
                file.rename(staging / file.name)


def _cast_parameters(model: LanguageModel, dtype: str) -> None:
    """`Layer.to` also casts the constants, such as a router's choice bias, which must stay float32."""
    constants = [(layer, {n: b.clone() for n, b in layer._buffers.items()}) for layer in model.sublayers()]
    model.to(dtype=dtype)
    for layer, buffers in constants:
        layer._buffers.update(buffers)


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
            ranges = ranges.round(6 - int(np.floor(np.log10(ranges.max()))))
            listed = json.dumps((ranges if layer.scheme.group_size else ranges[0]).tolist(), separators=(",", ":"))
            file.write(f'{"," if number else ""}\n"{name}.weight_quanter":{listed}')
        file.write("\n}\n")
