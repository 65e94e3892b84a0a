"""For each command, the function that does its work and the one that words its result for a terminal."""

import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from textwrap import indent
from typing import Any, NamedTuple

from paddle_sft.commands.chat import chat
from paddle_sft.commands.process import COMMAND_LINE
from paddle_sft.config.settings import SFTConfig
from paddle_sft.files import JsonObject
from paddle_sft.reports.comparison import comparison_text
from paddle_sft.reports.data_text import render_survey
from paddle_sft.reports.perplexity import as_plain_text
from paddle_sft.reports.quantization_page import export_text, summary_text
from paddle_sft.results import AnswerComparison, MergeResult, QuantizationResult
from paddle_sft.workflows.compare import compare
from paddle_sft.workflows.evaluate import Metrics, evaluate
from paddle_sft.workflows.export import export
from paddle_sft.workflows.generate import answer_prompts
from paddle_sft.workflows.inspect import inspect
from paddle_sft.workflows.merge import merge
from paddle_sft.workflows.perplexity import perplexity
from paddle_sft.workflows.quantize import quantize
from paddle_sft.workflows.starters import list_recipes, quickstart
from paddle_sft.workflows.train import train


class Command(NamedTuple):
    # Its result is what `--json` prints.
    run: Callable[[SFTConfig], Mapping[str, object]]
    # Takes the result of `run`.
    describe: Callable[[Any], str]


def _train(config: SFTConfig) -> Metrics | QuantizationResult:
    return (quantize if config.asks_to_quantize else train)(config, caller=COMMAND_LINE)


def _evaluate(config: SFTConfig) -> Metrics | AnswerComparison:
    return (compare if config.compare_with else evaluate)(config, COMMAND_LINE)


def _generate(config: SFTConfig) -> JsonObject:
    has_prompts = config.prompt is not None or config.eval_dataset or config.dataset_name_or_path
    return answer_prompts(config, COMMAND_LINE) if has_prompts else chat(config)


def _metrics_text(metrics: Metrics) -> str:
    width = max(map(len, metrics))
    return "\n".join(
        f"{name:<{width}}  {value:,}" if isinstance(value, int) else f"{name:<{width}}  {value:.6g}"
        for name, value in metrics.items()
    )


def _survey_text(result: JsonObject) -> str:
    wants_colour = os.environ.get("FORCE_COLOR") or (sys.stdout.isatty() and os.environ.get("TERM") != "dumb")
    return render_survey(result, colour=bool(wants_colour) and not os.environ.get("NO_COLOR"))


def _answers_text(result: JsonObject) -> str:
    if "outputs" in result:
        return "\n\n".join(f"[{row['file']}:{row['line']}]\n{_answers_text(row)}" for row in result["outputs"])
    return "\n---\n".join(result.get("samples", [result.get("output", "")]))


def _merge_text(result: MergeResult) -> str:
    text = "merged {merged_layers} adapted layers into {base} ({base_weights} weights), and saved it in {output_dir}"
    return text.format(**result)


def _recipes_text(result: JsonObject) -> str:
    ending = f"copied, with the sample data, into {result['output_dir']}; run them from there"
    lines = [f"{name}\n    {purpose}" for name, purpose in result["recipes"].items()]
    return "\n".join(
        [*lines, "", ending if result["output_dir"] else "--output_dir FOLDER copies them, with the sample data"]
    )


def _quickstart_text(result: JsonObject) -> str:
    parts = [f"\nQuestion: {result['prompt']}"]
    for stage in ("before", "after"):
        answer = indent(result[stage]["answer"], "    ")
        parts.append(f"{stage.capitalize()}: held-out perplexity {result[stage]['ppl']:.2f}\n{answer}")
    return "\n\n".join([*parts, f"Chat with it: paddle-sft generate --model_name_or_path {result['output_dir']}"])


# A new command also needs its line in `help.PURPOSES`. `doctor` does without this module: see `main`.
COMMANDS = {
    "train": Command(_train, lambda result: summary_text(result) if "quant_type" in result else _metrics_text(result)),
    "inspect": Command(inspect, _survey_text),
    "eval": Command(
        _evaluate, lambda result: comparison_text(result) if "results" in result else _metrics_text(result)
    ),
    "ppl": Command(partial(perplexity, caller=COMMAND_LINE), lambda result: as_plain_text(result["results"])),
    "generate": Command(_generate, _answers_text),
    "merge": Command(partial(merge, caller=COMMAND_LINE), _merge_text),
    # The file of a training run may say `do_train`, and this command never trains.
    "quantize": Command(partial(quantize, caller=COMMAND_LINE, do_train=False), summary_text),
    "export": Command(partial(export, caller=COMMAND_LINE), export_text),
    "recipes": Command(list_recipes, _recipes_text),
    "quickstart": Command(partial(quickstart, caller=COMMAND_LINE), _quickstart_text),
}
