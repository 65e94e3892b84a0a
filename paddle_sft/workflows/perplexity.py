"""`perplexity`, which the command `ppl` calls."""

import gc
import logging
from pathlib import Path
from typing import TYPE_CHECKING, cast

from paddle_sft.checkpoint.run_folder import check_writable, holds_training_run, output_folder
from paddle_sft.config.combinations import degrees_for
from paddle_sft.config.settings import SFTConfig, config_from
from paddle_sft.config.sources import to_yaml
from paddle_sft.evaluation.corpus import Corpus
from paddle_sft.evaluation.scored import ScoredFile, ScoredModel, scored_files, scored_models, with_common_window
from paddle_sft.files import write_json, write_text
from paddle_sft.reports.perplexity import as_csv, as_markdown, render_perplexity_page
from paddle_sft.results import Agreement, ChangedRows, PerplexityResult, PerplexityRow
from paddle_sft.workflows.caller import PROGRAM, Caller, launched_ranks, prepare_and_join, running

if TYPE_CHECKING:
    from paddle_sft.evaluation.divergence import Predictions
    from paddle_sft.evaluation.perplexity import Measurement
    from paddle_sft.parallel.topology import Topology

logger = logging.getLogger(__name__)

_FORMAT_VERSION = 1


def perplexity(config: SFTConfig | None = None, *, caller: Caller = PROGRAM, **settings: object) -> PerplexityResult:
    """Scores `model_name_or_path`, and each model of `compare_with`, on each file of `dataset_name_or_path`.

    Settings come from `config`, from keywords, or both; the keywords win. The result is what `paddle-sft ppl --json`
    prints, and with `output_dir` the same files are written. Under a launch, call it on every rank.
    """
    with running("ppl", config_from(config, settings), settings, caller) as checked:
        return _perplexity(checked, caller)


def _perplexity(config: SFTConfig, caller: Caller) -> PerplexityResult:
    check_writable(config)
    models = scored_models(config, degrees_for(config, launched_ranks()))
    config = with_common_window(config, models)
    files, topology = prepare_and_join(config, caller, lambda: _prepare(config, models))
    measured = []
    references: dict[str, Predictions] | None = {} if models[1:] else None
    for index, model in enumerate(models):
        measured.append(_measure(model, [(file.name, file.corpora[index]) for file in files], topology, references))
        # A model holds cycles, and must be gone before the next one loads.
        gc.collect()
    rows = [
        _row(model, file, measurement, agreement, by_model[0][0] if index else None, config)
        for file, by_model in zip(files, zip(*measured, strict=True), strict=True)
        for index, (model, (measurement, agreement)) in enumerate(zip(models, by_model, strict=True))
    ]
    first = {name: value for name, value in rows[0].items() if name != "versus_first"}
    result = cast(PerplexityResult, {"format_version": _FORMAT_VERSION, **first, "results": rows})
    if folder := output_folder(config):
        topology.on_main(lambda: _write(folder, config, result, _changed_rows(files, models)))
    return result


def _prepare(config: SFTConfig, models: list[ScoredModel]) -> list[ScoredFile]:
    files = scored_files(config, [model.tokenizer for model in models])
    # Missing weights must not come to light only after the models before them have been scored.
    for model in models[1:]:
        model.fetch_weights()
    return files


def _measure(
    scored: ScoredModel,
    corpora: list[tuple[str, Corpus]],
    topology: "Topology",
    references: "dict[str, Predictions] | None",
) -> list[tuple["Measurement", Agreement]]:
    """The first model fills `references`, and the others are compared with those."""
    from paddle_sft.evaluation.divergence import Predictions
    from paddle_sft.evaluation.perplexity import measure

    model, measurements, is_first = scored.load(), [], not references
    head = None if references is None else scored.head_of(model)
    for name, corpus in corpora:
        logger.info(f"{scored.name} on {name}: {corpus.scored_by_example.sum():,} tokens to score")
        predictions, agreement = head and Predictions(corpus, *head), Agreement(kl=None, top_token_agreement=None)
        measured = measure(model, corpus, scored.config, topology, f"{scored.name}: its loss on {name}", predictions)
        if predictions and references is not None:
            reference = references.setdefault(name, predictions)
            agreement = agreement if is_first else predictions.agreement_with(reference, topology)
        measurements.append((measured, agreement))
    return measurements


def _row(
    model: ScoredModel,
    file: ScoredFile,
    measured: "Measurement",
    agreement: Agreement,
    first: "Measurement | None",
    config: SFTConfig,
) -> PerplexityRow:
    return {
        "model": model.name,
        "data": file.name,
        "file": file.path,
        "max_length": config.max_length,
        "stride": (config.stride or config.max_length) if file.is_text else None,
        **measured.metrics(),
        **agreement,
        "versus_first": measured.compared_with(first) if first else None,
    }


def _changed_rows(files: list[ScoredFile], models: list[ScoredModel]) -> list[ChangedRows]:
    return [
        ChangedRows(f"{file.name}, {model.name}" if models[1:] else file.name, fate, places)
        for file in files
        for model, corpus in zip(models, file.corpora, strict=True)
        for fate, places in corpus.changed_rows.items()
        if places
    ]


def _write(folder: Path, config: SFTConfig, result: PerplexityResult, changes: list[ChangedRows]) -> None:
    rows = result["results"]
    # Where another command has written its page and its settings, ours get other names.
    prefix = "ppl_" if holds_training_run(folder) or (folder / "all_results.json").exists() else ""
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "ppl_results.json", result)
    write_text(folder / "ppl.md", as_markdown(rows))
    write_text(folder / "ppl.csv", as_csv(rows))
    write_text(folder / f"{prefix}run_config.yaml", to_yaml(config))
    page = folder / f"{prefix}report.html"
    write_text(page, render_perplexity_page(rows, changes, config.model_dump(exclude_defaults=True)))
    logger.info(f"wrote {page}, with ppl.md, ppl.csv and ppl_results.json beside it")
