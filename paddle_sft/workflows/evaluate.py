"""The work of `eval`, and the preparation of evaluation sets, which `train` shares."""

import json
import logging
from dataclasses import replace
from pathlib import Path

from paddle_sft.checkpoint.run_folder import (
    check_writable,
    dashboards,
    holds_training_run,
    output_folder,
    write_run_config,
)
from paddle_sft.config.settings import SettingError, SFTConfig
from paddle_sft.datasets.packed import PackedDataset
from paddle_sft.datasets.retained import retained_set
from paddle_sft.evaluation.judging.judge import NEEDS
from paddle_sft.evaluation.sets import (
    EvaluationSets,
    NamedRows,
    SetMaker,
    own_test_rows,
    prediction_config,
    rows_to_evaluate,
    rows_to_predict,
    with_task_defaults,
)
from paddle_sft.files import write_json, write_text
from paddle_sft.loading.description import model_source, within_context
from paddle_sft.loading.frozen import check_reference
from paddle_sft.objectives.registry import row_length
from paddle_sft.reports.text import counted
from paddle_sft.workflows.caller import Caller, prepare_and_join

logger = logging.getLogger(__name__)

Metrics = dict[str, float]


def evaluate(config: SFTConfig, caller: Caller) -> Metrics:
    if config.do_eval is False and not config.do_predict:
        raise SettingError("do_eval", "is false, and this run does not train, which leaves nothing to do")
    if config.do_predict:
        config.require("output_dir", "the folder for the answers of do_predict")
    dashboards(config)
    check_writable(config)
    config = with_task_defaults(config.replace(do_train=False))
    source = model_source(config)
    config = within_context(config, source.architecture)
    maker = SetMaker(source.tokenizer, config, row_length(source.architecture, config))
    check_reference(config, source)
    (eval_sets, test_set, retained), topology = prepare_and_join(config, caller, lambda: _prepare(maker))
    from paddle_sft.loading.load import load_model
    from paddle_sft.training.trainer import SFTTrainer

    model, _ = load_model(str(config.model_name_or_path), config)
    trainer = SFTTrainer(
        model=model, tokenizer=source.tokenizer, args=config, eval_dataset=eval_sets, retain_dataset=retained
    )
    results = {**trainer.evaluate(), **row_counts("eval", eval_sets)} if eval_sets else {}
    if test_set:
        results |= {**trainer.predict(test_set).metrics, **row_counts("test", test_set)}
    if folder := output_folder(config):
        if eval_sets:
            trainer.write_report("eval_report.html" if holds_training_run(folder) else "report.html")
        topology.on_main(lambda: _write_results(folder, config, results))
    return results


def prepare_evaluation(maker: SetMaker, rows: NamedRows, stem: str = "eval") -> EvaluationSets:
    sets = maker.make(rows)
    for member in sets.members:
        if member.dataset:
            log_size(member.prefix(stem), member.dataset)
        if member.judge:
            calls = len(member.judge.cases) - len(member.prompts)
            more = f", and {counted(calls, 'earlier turn')} with tool calls" if calls else ""
            logger.info(f"{member.prefix(stem)}: {len(member.prompts):,} prompts to answer{more}")
    if stem == "eval" and maker.config.do_train:
        _check_best_metric(maker, sets)
    return sets


def prepare_prediction(maker: SetMaker) -> EvaluationSets | None:
    if not maker.config.do_predict:
        return None
    rows = rows_to_predict(maker.config)
    return prepare_evaluation(replace(maker, config=prediction_config(maker.config)), {"": rows}, "test")


def log_size(name: str, dataset: PackedDataset) -> None:
    stat = dataset.stat()
    packs = f" in {stat['packs']:,} packs, {stat['packing_efficiency']:.1%} full" if dataset.config.packing else ""
    logger.info(f"{name}: {stat['rows']:,} rows, {stat['tokens']:,} tokens ({stat['trained_tokens']:,} trained){packs}")


def row_counts(stem: str, sets: EvaluationSets) -> Metrics:
    return {f"{s.prefix(stem)}_{name}": count for s in sets.members for name, count in s.row_counts().items()}


def _check_best_metric(maker: SetMaker, sets: EvaluationSets) -> None:
    """Refuses now what the references already rule out. Other names are checked at the first evaluation."""
    config, wanted, members = maker.config, str(maker.config.best_metric_name), sets.members
    if named := [member for member in members if member.name and wanted.startswith(f"{member.name}_")]:
        members, wanted = named[:1], wanted.removeprefix(f"{named[0].name}_")
    if wanted not in NEEDS or config.eval_task:
        return
    if not config.eval_with_do_generation:
        raise SettingError("metric_for_best_model", f"{wanted} is measured on answers; set eval_with_do_generation")
    names = [name for member in members if member.judge for name in member.judge.metric_names(maker.tokenizer)]
    if wanted not in names:
        known = ", ".join(["loss", *(name for name in NEEDS if name in names)])
        problem = f"{wanted} needs {NEEDS[wanted]}, and no evaluation set has those; choose another, such as {known}"
        raise SettingError("metric_for_best_model", problem)


def _prepare(maker: SetMaker) -> tuple[EvaluationSets | None, EvaluationSets | None, PackedDataset | None]:
    config = maker.config
    evaluates = config.do_eval
    if evaluates is None:
        # With do_predict, a single file holds the test rows.
        evaluates = not config.do_predict or bool(config.eval_dataset and own_test_rows(config))
    sets = prepare_evaluation(maker, rows_to_evaluate(config)) if evaluates else None
    return sets, prepare_prediction(maker), retained_set(config, maker.tokenizer)


def _write_results(folder: Path, config: SFTConfig, results: Metrics) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "eval_results.json", results)
    # In the folder of a training run, these three are that run's record.
    if not holds_training_run(folder):
        write_json(folder / "all_results.json", results)
        write_text(folder / "metrics.jsonl", json.dumps({"global_step": 0, **results}) + "\n")
        write_run_config(folder, config)
