"""What `quantize` and `export` both do with a model: load it, calibrate it, and measure it."""

import gc
import logging
import math
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from paddle_sft.config.settings import SFTConfig
from paddle_sft.data.tokenizer import Tokenizer
from paddle_sft.evaluation.corpus import Corpus
from paddle_sft.evaluation.divergence import Predictions
from paddle_sft.evaluation.perplexity import Measurement, measure
from paddle_sft.kernels.selection import log_chosen_operators
from paddle_sft.loading.model import LanguageModel
from paddle_sft.loading.precision import use_bfloat16_if_asked
from paddle_sft.loading.source import ModelSource
from paddle_sft.models.parameters import Readable
from paddle_sft.models.spec import ModelSpec
from paddle_sft.parallel.device import compute_dtype, device_kind
from paddle_sft.parallel.topology import Topology
from paddle_sft.peft.lora import merge_lora
from paddle_sft.quantization.calibration import Calibration
from paddle_sft.quantization.data import CalibrationRows
from paddle_sft.quantization.layer_plan import LayerPlan
from paddle_sft.quantization.quantizer import Outcome, first_block_inputs, quantize_blocks
from paddle_sft.quantization.recipe import Recipe
from paddle_sft.quantization.residence import move_all_but_blocks, on_host, streaming_blocks
from paddle_sft.quantization.scale_tuning import Lessons, tune_scales
from paddle_sft.training.trainer import SFTTrainer

logger = logging.getLogger(__name__)


class Scored(NamedTuple):
    measurement: Measurement
    predictions: Predictions

    @property
    def loss(self) -> float:
        return self.measurement.metrics()["loss"]

    def beside(self, source: "Scored", topology: Topology) -> dict[str, Any]:
        """The figures of a `Change`. All ranks that measured call it together."""
        before, after = source.measurement.metrics(), self.measurement.metrics()
        comparison = self.measurement.compared_with(source.measurement)
        ratios = comparison.get("ppl_ratio_ci95") if comparison else None
        return {
            "ppl_before": before["ppl"],
            "ppl_after": after["ppl"],
            "ppl_increase": math.expm1(min(after["loss"] - before["loss"], 700)),
            "ppl_increase_ci95": ratios and [ratio - 1 for ratio in ratios],
            **self.predictions.agreement_with(source.predictions, topology),
            "scored_tokens": after["scored_tokens"],
        }


class Calibrated(NamedTuple):
    outcome: Outcome
    calibration: Calibration
    notes: list[str]
    seconds: float


@dataclass(frozen=True)
class ModelSteps:
    config: SFTConfig
    tokenizer: Tokenizer
    topology: Topology

    def load(self, name_or_path: str | Path, source: ModelSource | None = None) -> LanguageModel:
        """With its blocks in the host's memory. An adapter is merged into a float base."""
        dtype = self._ready_dtype()
        # A CPU lacks the 16-bit operators that merging an adapter's token rows takes.
        loaded_as = "float32" if source and source.adapter and source.adapter.token_rows else dtype
        with on_host():
            model = LanguageModel.from_pretrained(name_or_path, loaded_as, self.topology, source)
            if not model.architecture.quantization:
                merge_lora(model)
            if loaded_as != dtype:
                _cast_parameters(model, dtype)
        model.loaded_with = {"load_states_in_eval_from_model_path": self.config.load_states_in_eval_from_model_path}
        return self._placed(model)

    def load_weights(self, architecture: ModelSpec, weights: Readable) -> LanguageModel:
        dtype = self._ready_dtype()
        with on_host():
            model = LanguageModel.from_weights(architecture, weights, dtype)
        return self._placed(model)

    def measure(self, model: LanguageModel, corpus: Corpus, name: str) -> Scored:
        what = f"model_name_or_path: the {name} model's loss"
        predictions = Predictions(corpus, model.architecture.vocab_size, model.lm_head)
        with streaming_blocks(model):
            measured = measure(model, corpus, self.config, self.topology, what, predictions)
        logger.info(f"{name} model: perplexity {measured.metrics()['ppl']:.4f}")
        return Scored(measured, predictions)

    def calibrate(
        self, model: LanguageModel, rows: CalibrationRows, plan: LayerPlan, recipe: Recipe, dtype: str
    ) -> Calibrated:
        """Quantizes the model in place. `dtype` is what its floats will be stored as."""
        trainer, started = SFTTrainer(model=model, tokenizer=self.tokenizer, args=self.config), time.perf_counter()
        loader, steps = trainer.get_ptq_dataloader(rows), recipe.step_counts[-1]
        whole = Calibration([one for passes in loader.passes() for one in passes], self.topology.data)
        lessons = Lessons.of(model, whole, recipe.tuning.steps) if recipe.tuning and plan.schemes else None
        hidden = first_block_inputs(model, lambda: trainer.ptq_loop(loader, "calibration", steps))
        used = [n for n in range(len(hidden)) if not (lessons and whole.passes[n].index in lessons.held_out)]
        calibration, hidden = replace(whole, passes=[whole.passes[n] for n in used]), [hidden[n] for n in used]
        bar = partial(tqdm, leave=False, disable=self.config.disable_tqdm or not self.topology.is_main or None)
        with bar(total=len(model.model.layers), unit="block") as blocks:
            outcome = quantize_blocks(model, hidden, calibration, plan, recipe, dtype, blocks.update)
        notes = outcome.notes()
        if lessons and recipe.tuning:
            notes += tune_scales(model, lessons, recipe.tuning, dtype, partial(bar, unit="update"))
        return Calibrated(outcome, calibration, notes, time.perf_counter() - started)

    def _ready_dtype(self) -> str:
        # A model holds cycles, and must be gone before the next one loads.
        gc.collect()
        log_chosen_operators(device_kind(), dtype := compute_dtype(self.config))
        return dtype

    def _placed(self, model: LanguageModel) -> LanguageModel:
        move_all_but_blocks(model)
        use_bfloat16_if_asked(model, self.config)
        return model


def bytes_of_weights(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def _cast_parameters(model: LanguageModel, dtype: str) -> None:
    """`Layer.to` also casts the constants, such as a router's choice bias, which must stay float32."""
    constants = [(layer, {n: b.clone() for n, b in layer._buffers.items()}) for layer in model.sublayers()]
    model.to(dtype=dtype)
    for layer, buffers in constants:
        layer._buffers.update(buffers)
