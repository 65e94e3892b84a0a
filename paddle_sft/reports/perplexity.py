"""The results of `ppl` as a table with its notes (for a terminal, as Markdown and as CSV), and as `report.html`."""

import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from paddle_sft.data.encoding import FATES
from paddle_sft.files import JsonObject
from paddle_sft.reports.charts import Axis
from paddle_sft.reports.pages import render_page
from paddle_sft.reports.tables import csv_table, markdown_table, markdown_text, one_line, plain_table
from paddle_sft.reports.text import MISSING, shown, signed
from paddle_sft.results import ChangedRows, Comparison, Interval, PerplexityRow

NUMBER_COLUMNS = ("ppl", "95% interval", "bits/byte", "tokens", "KL", "same top")

# In percent of a chart's width.
_LEFT, _RIGHT = 6, 94
_CHANGE_TITLES = {"loss": "Change in perplexity, %", "bits_per_byte": "Change in bits per byte"}


def as_plain_text(results: Sequence[PerplexityRow]) -> str:
    lines = [
        textwrap.fill(one_line(note), 100, break_long_words=False, break_on_hyphens=False) for note in notes(results)
    ]
    return "\n".join([plain_table(readable_rows(results), NUMBER_COLUMNS), "", *lines])


def as_markdown(results: Sequence[PerplexityRow]) -> str:
    lines = [f"- {markdown_text(note)}" for note in notes(results)]
    return "\n".join([markdown_table(readable_rows(results), NUMBER_COLUMNS), "", *lines, ""])


def as_csv(results: Sequence[PerplexityRow]) -> str:
    return csv_table([_flat(result) for result in results])


def readable_rows(results: Sequence[PerplexityRow]) -> list[dict[str, str]]:
    compares = any(result["versus_first"] for result in results)
    agrees = any(result["kl"] is not None for result in results)
    return [
        {
            "data": result["data"],
            "model": result["model"],
            "ppl": shown(result["ppl"]),
            "95% interval": span(result["ppl_ci95"], shown),
            "bits/byte": shown(result["bits_per_byte"]),
            "tokens": shown(result["scored_tokens"]),
            **(_agreement_cells(result) if agrees else {}),
            **(_comparison_cells(result["versus_first"]) if compares else {}),
        }
        for result in results
    ]


def notes(results: Sequence[PerplexityRow]) -> list[str]:
    text = next((result for result in results if result["stride"]), None)
    comparisons = [result["versus_first"] for result in results if result["versus_first"]]
    lines = ["Lower is better."]
    if text:
        lines[0] += f" Text is read in windows of {text['max_length']:,} tokens, with a stride of {text['stride']:,}."
    if not all(result["stride"] for result in results):
        lines[0] += " Of chat rows, only the answers are scored."
    if comparisons:
        lines.append(
            f"A change is from {results[0]['model']}. Its 95% interval is paired, on the same rows or blocks of text, "
            "so it can show a difference where the two models' own intervals overlap."
        )
    if any(result["kl"] is not None for result in results):
        lines.append("KL is how far the predictions lie from that model's, and same top how often they pick its token.")
    if any(comparison["metric"] == "bits_per_byte" for comparison in comparisons):
        lines.append("Where models predict different tokens, their perplexities do not compare: bits per byte do.")
    if not all(result["ppl_ci95"] for result in results):
        lines.append("An interval needs at least 2 rows, or 64 tokens of text.")
    for result in results:
        if changes := [f"{count:,} {fate}" for fate in FATES if (count := result.get(f"{fate}_rows"))]:
            lines.append(f"Rows of {result['data']} for {result['model']}: {', '.join(changes)}.")
    return lines


def span(interval: Interval, write: Callable[[float], str]) -> str:
    return " to ".join(map(write, interval)) if interval else MISSING


def change_of(comparison: Comparison) -> tuple[float, Interval]:
    """The change from the first model, and its interval: in percent of the perplexity, or else in bits per byte."""
    if comparison["metric"] != "loss":
        return comparison["difference"], comparison["difference_ci95"]
    ratios = comparison["ppl_ratio_ci95"]
    return 100 * (comparison["ppl_ratio"] - 1), ratios and [100 * (ratio - 1) for ratio in ratios]


def change_text(comparison: Comparison) -> str:
    value, interval = change_of(comparison)
    name, unit = ("ppl", "%") if comparison["metric"] == "loss" else ("bits/byte", "")
    return f"{name} {signed(value)}{unit}" + (
        f" ({span(interval, lambda end: signed(end) + unit)})" if interval else ""
    )


def _agreement_cells(result: PerplexityRow) -> dict[str, str]:
    if result["kl"] is None:
        return {"KL": "", "same top": ""}
    return {"KL": shown(result["kl"], 3), "same top": f"{result['top_token_agreement']:.1%}"}


def _comparison_cells(comparison: Comparison | None) -> dict[str, str]:
    return {
        "change": change_text(comparison) if comparison else "",
        "verdict": comparison["verdict"] if comparison else "",
    }


def _flat(result: Mapping[str, Any]) -> JsonObject:
    """The same columns whatever was scored, so that the files of several runs can be joined."""
    comparison = result["versus_first"] or {}

    def with_interval(source: Mapping[str, Any], name: str) -> JsonObject:
        low, high = source.get(f"{name}_ci95") or (None, None)
        return {name: source.get(name), f"{name}_low": low, f"{name}_high": high}

    return {
        **{name: result[name] for name in ("model", "data", "file", "max_length", "stride")},
        **with_interval(result, "ppl"),
        "loss": result["loss"],
        **with_interval(result, "bits_per_byte"),
        **{name: result[name] for name in ("scored_tokens", "scored_bytes", "groups")},
        **{f"{fate}_rows": result.get(f"{fate}_rows") for fate in FATES},
        "compared_by": comparison.get("metric"),
        **with_interval(comparison, "difference"),
        "verdict": comparison.get("verdict"),
        **{name: result[name] for name in ("kl", "top_token_agreement")},
    }


class _Bar(NamedTuple):
    name: str
    label: str
    value: float
    interval: Interval
    verdict: str = ""


@dataclass(frozen=True)
class _Chart:
    title: str
    axis: Axis
    bars: list[_Bar]
    marks_zero: bool


def render_perplexity_page(
    results: Sequence[PerplexityRow], changes: Sequence[ChangedRows], settings: JsonObject
) -> str:
    by_data: dict[str, list[PerplexityRow]] = {}
    for result in results:
        by_data.setdefault(result["data"], []).append(result)
    return render_page(
        "perplexity.html",
        title="Perplexity",
        rows=readable_rows(results),
        number_columns=NUMBER_COLUMNS,
        notes=notes(results),
        charts={name: _charts(of_data) for name, of_data in by_data.items()},
        changes=changes,
        settings=settings,
    )


def _charts(results: list[PerplexityRow]) -> list[_Chart]:
    compared = [(result["model"], result["versus_first"]) for result in results if result["versus_first"]]
    same_tokens = [comparison["metric"] for _, comparison in compared] == ["loss"] * (len(results) - 1)
    if same_tokens:
        title, figures = "Perplexity", [(r["model"], r["ppl"], r["ppl_ci95"]) for r in results]
    else:
        title = "Bits per byte"
        figures = [
            (r["model"], bits, r["bits_per_byte_ci95"]) for r in results if (bits := r["bits_per_byte"]) is not None
        ]
    charts = [_chart(title, [_own_bar(*figure) for figure in figures], False)]
    for metric, title in _CHANGE_TITLES.items():
        bars = [
            _Bar(model, change_text(comparison), *change_of(comparison), comparison["verdict"])
            for model, comparison in compared
            if comparison["metric"] == metric
        ]
        charts.append(_chart(title, bars, True))
    return [chart for chart in charts if chart]


def _own_bar(model: str, value: float, interval: Interval) -> _Bar:
    return _Bar(model, shown(value) + (f" ({span(interval, shown)})" if interval else ""), value, interval)


def _chart(title: str, bars: list[_Bar], marks_zero: bool) -> _Chart | None:
    if not bars:
        return None
    values = [value for bar in bars for value in [bar.value, *(bar.interval or [])]] + [0.0] * marks_zero
    return _Chart(title, Axis.covering(min(values), max(values), _LEFT, _RIGHT), bars, marks_zero)
