"""The work of `eval` on several models: each is evaluated alone, and then compared with the first."""

import gc
import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from paddle_sft.checkpoint.run_folder import check_writable, output_folder
from paddle_sft.config.combinations import degrees_for
from paddle_sft.config.command_keys import answers_rows
from paddle_sft.config.settings import SettingError, SFTConfig
from paddle_sft.config.sources import to_yaml
from paddle_sft.datasets.packed import PackedDataset
from paddle_sft.datasets.retained import retained_set
from paddle_sft.errors import InputError
from paddle_sft.evaluation.comparison import Measured, differing_answers
from paddle_sft.evaluation.scored import compared_models
from paddle_sft.evaluation.sets import EvaluationSets, SetMaker, rows_to_evaluate, with_task_defaults
from paddle_sft.files import JsonObject, write_json, write_text
from paddle_sft.loading.description import model_source, within_context
from paddle_sft.loading.frozen import check_reference
from paddle_sft.models.model_files import open_model
from paddle_sft.models.spec import ModelSpec
from paddle_sft.models.splitting import check_splits
from paddle_sft.objectives.registry import objective_of, row_length
from paddle_sft.reports.comparison import comparison_csv, comparison_markdown, render_comparison_page
from paddle_sft.results import AnswerComparison
from paddle_sft.workflows.caller import Caller, launched_ranks, prepare_and_join
from paddle_sft.workflows.evaluate import prepare_evaluation, row_counts

if TYPE_CHECKING:
    from paddle_sft.evaluation.evaluator import Predictions, SetResult

logger = logging.getLogger(__name__)

_FORMAT_VERSION = 1
_PAGE = "comparison.html"


@dataclass(frozen=True)
class _Model:
    name: str
    # It has the model's tokenizer and its settings.
    maker: SetMaker
    base: str
    base_architecture: ModelSpec


def compare(config: SFTConfig, caller: Caller) -> AnswerComparison:
    if config.do_eval is False:
        raise SettingError("do_eval", "is false, and this run does not train, which leaves nothing to do")
    check_writable(config)
    config = with_task_defaults(config.replace(do_train=False, eval_with_do_generation=answers_rows(config)))
    folder = output_folder(config)
    models = [
        _described(name, own.replace(report_to=[], output_dir=folder and str(folder / f"compared_{number}")))
        for number, (name, own) in enumerate(compared_models(config), 1)
    ]
    sets, topology = prepare_and_join(config, caller, lambda: _prepare(config, models))
    measured = []
    for model, own_sets in zip(models, sets, strict=True):
        logger.info(f"evaluating {model.name}")
        measured.append(_measure(model, *own_sets))
        # A model holds cycles, and must be gone before the next one loads.
        gc.collect()
    differing, prompts = differing_answers(measured)
    result: AnswerComparison = {
        "format_version": _FORMAT_VERSION,
        "results": [one.beside(measured[0] if index else None) for index, one in enumerate(measured)],
        "compared": list(dict.fromkeys(name for one in measured for name in one.compared)),
        "prompts": prompts,
        "differing_prompts": len(differing),
        "report": str(folder / _PAGE) if folder else None,
    }
    if folder:
        topology.on_main(lambda: _write(folder, config, result, measured, differing))
    return result


def _described(name: str, config: SFTConfig) -> _Model:
    source = model_source(config, settle="always")
    check_splits(source.architecture, degrees_for(config, launched_ranks()))
    config = within_context(config, source.architecture)
    check_reference(config, source)
    maker = SetMaker(source.tokenizer, config, row_length(source.architecture, config))
    return _Model(name, maker, source.base, source.base_architecture)


def _prepare(config: SFTConfig, models: list[_Model]) -> list[tuple[EvaluationSets, PackedDataset | None]]:
    """A bad row or missing weights must not come to light only after the models before them have answered."""
    rows, sets = rows_to_evaluate(config), []
    for model in models:
        open_model(model.base, model.base_architecture)
        logger.info(f"the rows for {model.name}:")
        try:
            sets.append(
                (prepare_evaluation(model.maker, rows), retained_set(model.maker.config, model.maker.tokenizer))
            )
        except InputError as error:
            if not sets:
                raise
            raise InputError(f"{error} (for the model {model.name})") from None
    return sets


def _measure(described: _Model, sets: EvaluationSets, retained: PackedDataset | None) -> Measured:
    from paddle_sft.loading.load import load_model
    from paddle_sft.training.trainer import SFTTrainer

    config, results = described.maker.config, list["SetResult"]()

    def keep(given: "Predictions") -> dict[str, float]:
        results.append(given.result)
        return {}

    model, _ = load_model(str(config.model_name_or_path), config)
    tokenizer = described.maker.tokenizer
    trainer = SFTTrainer(
        model=model, tokenizer=tokenizer, args=config, eval_dataset=sets, retain_dataset=retained, compute_metrics=keep
    )
    metrics = {**trainer.evaluate(), **row_counts("eval", sets)}
    return Measured.of(described.name, objective_of(config, model.architecture).name, metrics, results)


def _write(
    folder: Path, config: SFTConfig, result: AnswerComparison, models: list[Measured], differing: list[JsonObject]
) -> None:
    """No name is one that another command writes, so the folder may be that of a run."""
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "comparison.json", result)
    write_text(folder / "comparison.md", comparison_markdown(result))
    write_text(folder / "comparison.csv", comparison_csv(result))
    write_text(folder / "comparison_run_config.yaml", to_yaml(config))
    if config.save_generation_output:
        lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in differing)
        write_text(folder / "comparison_differences.jsonl", "".join(lines))
    confusions = [
        (", ".join(filter(None, [model.name, set_name])), confusion)
        for model in models
        for set_name, confusion in model.confusions
    ]
    # Those of one field stand side by side.
    confusions.sort(key=lambda pair: pair[1].field or "")
    settings = config.model_dump(exclude_defaults=True)
    write_text(folder / _PAGE, render_comparison_page(result, differing, confusions, settings))
