"""The files that an evaluation leaves in `output_dir`, and what goes into `report.html`."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from paddle_sft.config.settings import SFTConfig
from paddle_sft.evaluation.evaluator import SetResult
from paddle_sft.files import write_text
from paddle_sft.reports.run_page import RunReport, render_run_page

_WORST_ROWS, _ANSWERS_OF_A_SET = 20, 50


@dataclass
class Baseline:
    """The model before training. It is stored in checkpoints."""

    metrics: dict[str, float] = field(default_factory=dict)
    # Set -> its first answers, those at earlier calls among them.
    outputs: dict[str, list[str]] = field(default_factory=dict)

    @classmethod
    def of(cls, results: Sequence[SetResult]) -> "Baseline":
        outputs = {_outputs_key(r): [answer["output"] for answer in r.turns()[:_ANSWERS_OF_A_SET]] for r in results}
        return cls(prefixed_metrics(results, "eval"), outputs)


def prefixed_metrics(results: Sequence[SetResult], stem: str) -> dict[str, float]:
    return {f"{r.rows.prefix(stem)}_{name}": value for r in results for name, value in r.metrics.items()}


def sample_count(result: SetResult) -> int:
    """The rows that were measured or answered."""
    counts = result.rows.row_counts()
    rows = counts["rows"] - counts.get("dropped_rows", 0) - counts.get("skipped_rows", 0)
    return int(rows) or (len(result.scores.losses) if result.scores else 0)


def sample_counts(results: Sequence[SetResult], stem: str) -> dict[str, int]:
    return {f"{result.rows.prefix(stem)}_samples": sample_count(result) for result in results}


def write_lines(path: Path, records: Iterable[dict[str, Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records))


def write_row_losses(folder: Path, results: Sequence[SetResult]) -> set[str]:
    """Gives the names that it wrote."""
    if not any(result.scores for result in results):
        return set()
    name = "row_losses.jsonl"
    write_lines(folder / name, (record for result in results for record, _ in _row_losses(result)))
    return {name}


def write_answers(folder: Path, results: Sequence[SetResult], config: SFTConfig, prefix: str = "") -> set[str]:
    """Gives the names that it wrote."""
    written = []
    records = [_named(result, answer) for result in results for answer in result.answers]
    if records and config.save_generation_output:
        written.append(f"{prefix}generated_output.json")
        write_lines(folder / written[-1], records)
    for result in results:
        for name, text in result.files.items():
            folder.mkdir(parents=True, exist_ok=True)
            written.append(prefix + "_".join(filter(None, [result.rows.name, name])))
            write_text(folder / written[-1], text)
    return set(written)


def write_report(
    path: Path,
    config: SFTConfig,
    results: Sequence[SetResult],
    history: Sequence[dict[str, Any]] = (),
    baseline: Baseline | None = None,
    train_changes: dict[str, list[str]] | None = None,
) -> None:
    baseline = baseline or Baseline()
    answers = []
    for result in results:
        before = baseline.outputs.get(_outputs_key(result), [])
        for index, answer in enumerate(result.turns()[:_ANSWERS_OF_A_SET]):
            answers.append(_named(result, answer) | ({"output_before": before[index]} if index < len(before) else {}))
    if baseline.metrics and not any(logs["global_step"] == 0 for logs in history):
        history = [{"global_step": 0, **baseline.metrics}, *history]
    changes = {r.rows.prefix("eval"): r.rows.dataset.changed_rows() for r in results if r.rows.dataset}
    report = RunReport(
        title=str(config.run_name or config.model_name_or_path or path.parent.name),
        settings=config.model_dump(exclude_defaults=True),
        history=list(history),
        before=baseline.metrics,
        after=prefixed_metrics(results, "eval"),
        answers=answers,
        confusions=[(result.rows.name, confusion) for result in results for confusion in result.confusions],
        worst_rows=_worst_rows(results),
        changed_rows={"train": train_changes or {}, **changes},
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, render_run_page(report))


def _outputs_key(result: SetResult) -> str:
    """A checkpoint may hold only the last answer of each row, and those must not be shown beside earlier calls."""
    return result.rows.name + "/turns" * any("earlier_calls" in answer for answer in result.answers)


def _named(result: SetResult, record: dict[str, Any]) -> dict[str, Any]:
    return {**record, "set": result.rows.name} if result.rows.name else record


def _row_losses(result: SetResult) -> Iterator[tuple[dict[str, Any], int]]:
    """Each row's record, and its first example. A text that was split has several."""
    scores, dataset = result.scores, result.rows.dataset
    if scores is None or not scores.has_losses:
        return
    rows = np.array([example.row for example in dataset.examples]) if dataset else np.arange(len(scores.losses))
    firsts = np.flatnonzero(np.diff(rows, prepend=-1))
    sums = (np.add.reduceat(values, firsts).tolist() for values in (scores.losses, scores.tokens, scores.correct))
    for first, loss, tokens, correct in zip(firsts.tolist(), *sums, strict=True):
        origin = dataset.examples[first] if dataset else next(iter(result.rows.uncollated[first : first + 1]), None)
        place = {"file": getattr(origin, "file", "<rows>"), "line": getattr(origin, "line", first + 1)}
        if tokens:
            accuracy = {} if np.isnan(correct) else {"accuracy": correct / tokens}
            yield _named(result, {**place, "loss": loss / tokens, "tokens": tokens, **accuracy}), first


def _worst_rows(results: Sequence[SetResult]) -> list[dict[str, Any]]:
    worst = []
    for result in results:
        for record, first in sorted(_row_losses(result), key=lambda pair: -pair[0]["loss"])[:_WORST_ROWS]:
            dataset = result.rows.dataset
            worst.append(
                {**record, "text": dataset.tokenizer.decode(dataset.examples[first].ids.tolist()) if dataset else ""}
            )
    return worst
