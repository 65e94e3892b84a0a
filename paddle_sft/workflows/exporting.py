"""The Paddle part of `export`: write the files, read them back, and compare them with their source."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gguf
import numpy as np

from paddle_sft.checkpoint.run_folder import VERDICTS
from paddle_sft.data.chat.conversation import Conversation
from paddle_sft.errors import RunError
from paddle_sft.exporting.fastdeploy import adapt_for_fastdeploy, fastdeploy_problems, fastdeploy_warnings
from paddle_sft.exporting.folder_tokens import folder_token_problems
from paddle_sft.exporting.folders import stop_tokens_of, stored_float_type, write_merged
from paddle_sft.exporting.llama_cpp.architectures import caveats
from paddle_sft.exporting.llama_cpp.gguf_file import MODELFILE, gguf_name, write_gguf
from paddle_sft.exporting.llama_cpp.modelfile import modelfile
from paddle_sft.exporting.llama_cpp.reading import GgufWeights
from paddle_sft.exporting.llama_cpp.server import serving
from paddle_sft.exporting.llama_cpp.tensor_types import GgufPlan
from paddle_sft.exporting.llama_cpp.token_checks import check_tokens_in_file, check_tokens_in_server
from paddle_sft.exporting.llama_cpp.vocabulary import add_vocabulary
from paddle_sft.files import JsonObject, replacing, write_text
from paddle_sft.formats.card_files import card_files
from paddle_sft.formats.gguf_blocks import BlockWeight
from paddle_sft.formats.model_folder import replacing_model
from paddle_sft.formats.tensor_writing import Tensors
from paddle_sft.loading.source import ModelSource, SourceWeights
from paddle_sft.models.model_files import ModelFiles
from paddle_sft.models.packed_linear import layer_in
from paddle_sft.models.parameters import own_weights
from paddle_sft.models.shapes import linear_schemes, linear_shapes
from paddle_sft.parallel.topology import Topology
from paddle_sft.quantization.block_grid import rounded_rows
from paddle_sft.quantization.data import QuantizationData
from paddle_sft.quantization.layer_plan import plan_blocks
from paddle_sft.quantization.recipe import Recipe
from paddle_sft.workflows.engine_check import compared_examples, score_in_llama_cpp
from paddle_sft.workflows.model_steps import ModelSteps, Scored, bytes_of_weights

logger = logging.getLogger(__name__)

# No float type moves a model's predictions this far.
_MOST_KL_OF_FLOATS = 0.02
# A quantized model that lies further from its source answers noticeably worse.
_LARGE_KL = 0.5
# Room for the prompts of the check.
_SHORTEST_CONTEXT = 64
_WITHOUT_ENGINE = "; try a newer llama.cpp, or set llama_cpp to false to check the file without it"


@dataclass(frozen=True)
class ExportRun(ModelSteps):
    """Its public methods give fields of the result. Only calibration is shared among the ranks."""

    source: ModelSource
    files: ModelFiles
    data: QuantizationData
    # Some of the user's own, whose prompts are compared too.
    chats: Sequence[Conversation]
    folder: Path

    def merged_folder(self) -> JsonObject:
        before, source = self._measure_source(), self.source
        with replacing_model(self.folder, also=VERDICTS) as scratch:
            write_merged(scratch, source, self.files, self.config.save_dtype or stored_float_type(self.files))
            notes = []
            if self.config.export_format == "fastdeploy":
                adapt_for_fastdeploy(scratch, source.architecture)
                _refuse(fastdeploy_problems(scratch))
                notes = fastdeploy_warnings(source.architecture)
            stop_tokens = stop_tokens_of(source, self.files)
            _refuse(list(folder_token_problems(scratch, self.tokenizer, self.config, stop_tokens, self.chats)))
            after = self._alone.measure(self._alone.load(scratch), self.data.measured, "exported")
            return self._result(before, after, bytes_of_weights(scratch), notes, is_float=True)

    def gguf(self, plan: GgufPlan, recipe: Recipe | None, server: Path | None) -> JsonObject:
        sources: list[Scored] = []
        self.topology.on_main(lambda: sources.append(self._measure_source()))
        name, started = gguf_name(plan.gguf_type), time.perf_counter()
        weights = [self._calibrated(plan, recipe) if recipe else self._uncalibrated(plan)]

        def write_and_check() -> JsonObject:
            with replacing(self.folder, [*card_files(self.folder), *VERDICTS], [name]) as scratch:
                # Taken out, so that the model behind them can go before the file's is loaded.
                notes = self._write_gguf(scratch / name, plan, *weights.pop())
                seconds = time.perf_counter() - started
                after, remarks = self._check_gguf(scratch / name, plan, server)
                found = self._result(sources[0], after, (scratch / name).stat().st_size, notes + remarks, plan.is_float)
            methods = recipe.methods if recipe else [] if plan.is_float or plan.keeps_integers else ["rounding"]
            found |= {"gguf_type": plan.gguf_type, "file": str(self.folder / name), "methods": methods}
            return found | {"quantize_seconds": seconds, **({"checked_in": "llama.cpp"} if server else {})}

        return self.topology.on_main(write_and_check)

    @property
    def _alone(self) -> ModelSteps:
        return ModelSteps(self.config, self.tokenizer, Topology())

    def _measure_source(self) -> Scored:
        return self._alone.measure(self._alone.load(self.source.base, self.source), self.data.measured, "source")

    def _calibrated(self, plan: GgufPlan, recipe: Recipe) -> tuple[Tensors, Callable | None, list[str]]:
        logger.info(f"{plan.gguf_type} by {', '.join(recipe.methods)}: {self.data.description()}")
        model, layers = self.load(self.source.base, self.source), plan_blocks(self.source.architecture, plan.layers)
        notes = self.calibrate(model, self.data.calibration, layers, recipe, "float32").notes
        return own_weights(model), lambda layer: layer_in(model, layer).integers(), notes

    def _uncalibrated(self, plan: GgufPlan) -> tuple[Tensors, Callable | None, list[str]]:
        weights, architecture = SourceWeights(self.source, self.files), self.source.architecture
        schemes, shapes, notes = linear_schemes(architecture), linear_shapes(architecture), []

        def integers(layer: str) -> BlockWeight:
            return BlockWeight.holding(
                weights.integers(layer, schemes[layer], shapes[layer].inputs), plan.layers[layer]
            )

        if schemes and not (plan.is_float or plan.keeps_integers):
            notes = ["GGUF cannot hold these integers as they are, so their values were rounded to 8 bits"]
        elif not (plan.is_float or plan.keeps_integers or plan.gguf_type == "q8_0"):
            notes = ["the weights were rounded without calibration; dataset_name_or_path gives a better model"]
        return weights.merged("float32"), integers if plan.keeps_integers else None, notes

    def _write_gguf(
        self, path: Path, plan: GgufPlan, floats: Tensors, integers: Callable | None, notes: list[str]
    ) -> list[str]:
        source, stop_tokens = self.source, stop_tokens_of(self.source, self.files)
        architecture = source.architecture.with_quantization(None)

        def describe(writer: gguf.GGUFWriter) -> None:
            writer.add_name(self.folder.resolve().name)
            writer.add_file_type(plan.file_type)
            writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
            add_vocabulary(writer, self.tokenizer, architecture.vocab_size, stop_tokens)

        def meant(name: str) -> np.ndarray:
            if integers and (layer := name.removesuffix(".weight")) in plan.layers:
                return integers(layer).floats().T
            return np.asarray(floats[name].read(), np.float32)

        write_gguf(
            path, architecture, plan.stored(floats, integers, rounded_rows, stored_float_type(self.files)), describe
        )
        _refuse(list(GgufWeights(path, architecture).problems(meant)))
        settings = source.generation_settings(self.files.folder)
        write_text(path.with_name(MODELFILE), modelfile(path.name, self.tokenizer, stop_tokens, settings))
        return [*notes, *plan.notes(), *caveats(architecture)]

    def _check_gguf(self, path: Path, plan: GgufPlan, program: Path | None) -> tuple[Scored, list[str]]:
        corpus, architecture = self.data.measured, self.source.architecture.with_quantization(None)
        expected = self.tokenizer, stop_tokens_of(self.source, self.files), self.chats
        read_back = partial(self._alone.load_weights, architecture, GgufWeights(path, architecture))
        if not program:
            tokens = check_tokens_in_file(path, *expected)
            _refuse(tokens.problems)
            return self._alone.measure(read_back(), corpus, "exported"), tokens.notes
        # This tells a fault from the type's own loss, which both have.
        ours = self._alone.measure(read_back(), corpus.part(compared_examples(corpus)), "read-back").predictions
        is_exact = plan.gguf_type == "f32" and not (self.config.bf16 or self.config.fp16)
        longest = max(_SHORTEST_CONTEXT, *(len(corpus.examples[index]) for index in range(len(corpus.examples))))
        with serving(program, path, longest, "-ctk", "f32", "-ctv", "f32", "-fa", "off") as server:
            tokens = check_tokens_in_server(server, *expected)
            _refuse(tokens.problems, _WITHOUT_ENGINE)
            after, problems = score_in_llama_cpp(server, corpus, ours, architecture, is_exact)
            _refuse(problems, _WITHOUT_ENGINE)
        return after, tokens.notes

    def _result(self, before: Scored, after: Scored, size: int, notes: list[str], is_float: bool) -> JsonObject:
        figures = after.beside(before, Topology())
        # A float file does not round the activations that a8w8 does.
        is_same = is_float and not any(s.activations for s in linear_schemes(self.source.architecture).values())
        if is_same and not figures["kl"] <= _MOST_KL_OF_FLOATS:
            _refuse([f"its predictions lie a KL of {figures['kl']:.3g} from the source's"])
        if figures["kl"] > _LARGE_KL:
            notes = [*notes, "rounding has changed this model's predictions a lot; use a wider gguf_type"]
        if (stored := self.source.stored) and stored.base_rounding and not self.source.architecture.quantization:
            notes = [*notes, "the source is the adapter on its float base, not on the rounded one of its training"]
        return {
            **{"gguf_type": None, "file": None, "methods": [], "quantize_seconds": 0.0, "checked_in": "paddle_sft"},
            **figures,
            **{"bytes_before": self.files.bytes, "bytes_after": size, "bytes": size},
            # Any difference has been refused.
            **{"prompt_tokens_match": True, "stop_tokens_match": True, "notes": notes},
        }


def _refuse(problems: list[str], advice: str = "") -> None:
    if problems:
        raise RunError(f"the export differs from its source, so it was not kept: {'; '.join(problems[:3])}{advice}")
