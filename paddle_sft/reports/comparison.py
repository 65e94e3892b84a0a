"""What `eval` found of several models: a table (for a terminal, as Markdown and as CSV), and a page."""

import textwrap
from collections.abc import Iterator, Sequence

from paddle_sft.files import JsonObject
from paddle_sft.reports.pages import render_page
from paddle_sft.reports.perplexity import span
from paddle_sft.reports.tables import csv_table, markdown_table, markdown_text, one_line, plain_table
from paddle_sft.reports.text import counted, shown, signed
from paddle_sft.results import AnswerComparison, ComparedModel, Confusion, Difference

_NUMBER_COLUMNS = ("value", "95% interval")
_MOST_DIFFERENCES = 200


def comparison_text(result: AnswerComparison) -> str:
    notes = _notes(result)
    if result["report"]:
        notes.append(f"See them side by side in {result['report']}" if result["prompts"] else f"See {result['report']}")
    elif result["differing_prompts"]:
        notes.append("Set output_dir for a page that shows them side by side.")
    lines = [textwrap.fill(one_line(note), 100, break_long_words=False, break_on_hyphens=False) for note in notes]
    return "\n".join([plain_table(_readable_rows(result), _NUMBER_COLUMNS), "", *lines])


def comparison_markdown(result: AnswerComparison) -> str:
    lines = [f"- {markdown_text(note)}" for note in _notes(result)]
    return "\n".join([markdown_table(_readable_rows(result), _NUMBER_COLUMNS), "", *lines, ""])


def comparison_csv(result: AnswerComparison) -> str:
    rows = []
    for name, model, difference in _entries(result):
        low, high = model["ci95"].get(name) or (None, None)
        change: JsonObject = dict(difference or {})
        change_low, change_high = change.get("difference_ci95") or (None, None)
        rows.append(
            {"metric": name, "model": model["model"], "value": model["metrics"][name], "low": low, "high": high}
            | {"difference": change.get("difference"), "difference_low": change_low, "difference_high": change_high}
            | {"groups": change.get("groups"), "verdict": change.get("verdict")}
        )
    return csv_table(rows)


def render_comparison_page(
    result: AnswerComparison,
    differing: Sequence[JsonObject],
    confusions: Sequence[tuple[str, Confusion]],
    settings: JsonObject,
) -> str:
    return render_page(
        "comparison.html",
        title="Models compared",
        models=[model["model"] for model in result["results"]],
        rows=_readable_rows(result),
        number_columns=_NUMBER_COLUMNS,
        notes=_notes(result),
        confusions=confusions,
        differing=[(row, _varying_scores(row)) for row in differing[:_MOST_DIFFERENCES]],
        differing_count=len(differing),
        settings=settings,
    )


def _varying_scores(row: JsonObject) -> set[str]:
    scores = [answer.get("scores", {}) for answer in row["answers"]]
    return {name for own in scores for name in own if any(other.get(name) != own[name] for other in scores)}


def _entries(result: AnswerComparison) -> Iterator[tuple[str, ComparedModel, Difference | None]]:
    for name in result["compared"]:
        for model in (model for model in result["results"] if name in model["metrics"]):
            yield name, model, (model["versus_first"] or {}).get(name)


def _readable_rows(result: AnswerComparison) -> list[dict[str, str]]:
    rows, before = [], None
    for name, model, difference in _entries(result):
        rows.append(
            {
                "metric": "" if name == before else name.removeprefix("eval_"),
                "model": model["model"],
                "value": shown(model["metrics"][name], 3),
                "95% interval": span(model["ci95"].get(name), lambda end: shown(end, 3)),
                "change": _change_text(difference) if difference else "",
                "verdict": (difference and difference["verdict"]) or "",
            }
        )
        before = name
    return rows


def _change_text(difference: Difference) -> str:
    interval = difference["difference_ci95"]
    return signed(difference["difference"]) + (f" ({span(interval, signed)})" if interval else "")


def _notes(result: AnswerComparison) -> list[str]:
    first, *others = result["results"]
    notes = [
        f"A change is from {first['model']}. Its 95% interval is paired, on the same rows, so it can show a "
        "difference where the two models' own intervals overlap."
    ]
    if "eval_accuracy" in result["compared"] and "eval_tokens" in first["metrics"]:
        notes.append("Plain accuracy counts single tokens, each predicted from the true ones before it.")
    for model in result["results"]:
        if missing := [name for name in result["compared"] if name not in model["metrics"]]:
            notes.append(f"Not measured for {model['model']}: {', '.join(n.removeprefix('eval_') for n in missing)}.")
    for model in others:
        shared = (name for name in result["compared"] if name in first["metrics"] and name in model["metrics"])
        if any(name not in (model["versus_first"] or {}) for name in shared):
            notes.append(f"{model['model']} predicts other tokens, so its loss and token accuracy do not compare.")
    if result["prompts"]:
        notes.append(
            f"The answers differ on {result['differing_prompts']:,} of {counted(result['prompts'], 'prompt')}."
        )
    else:
        notes.append("No answers were sampled. That needs rows with a prompt, and eval_with_do_generation.")
    return notes
