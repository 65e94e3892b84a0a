"""`report.html` of a training or evaluation run."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import islice, zip_longest

from paddle_sft.files import JsonObject
from paddle_sft.reports.charts import Chart, Logged, line_chart
from paddle_sft.reports.pages import render_page
from paddle_sft.reports.text import is_finite, shown, signed
from paddle_sft.results import Confusion

_BOOKKEEPING = re.compile(
    r"(^|_)(rows|tokens|samples|examples|packs|runtime|seconds?|steps?|epoch|count|checkpoint|learning_rate)$"
    r"|^(train|best)_"
)
_LOWER_IS_BETTER = re.compile(r"(^|_)(loss|ppl|bits_per_byte)$")
_HIGHER_IS_BETTER = re.compile(
    r"(^|_)(accuracy|rouge[12l]|bleu4|exact_match|f1|pass(@|_at_)\d+|majority|strict|loose|stop_rate|(call|json)_valid)"
)
# The metrics of one label or one field, of which there may be many.
_DETAIL = re.compile(r"(^|_)(label_.+_f1|field_.+_(accuracy|f1))$")
# What the top of the page shows, most telling first. A loss says no more than its perplexity.
_HEADLINES = (
    *("tool_call_accuracy", "json_field_accuracy", "label_accuracy", "ppl", "tool_call_valid", "json_valid"),
    *("macro_f1", "choice_accuracy", "prompt_strict", "no_call_accuracy", "exact_match", "f1", "rougel", "pass_at_1"),
    *("accuracy", "loss"),
)

MOST_ANSWERS = 20
MOST_WORST_ROWS = 20
_MOST_HEADLINES = 4


@dataclass(frozen=True)
class Score:
    name: str
    before: object
    after: object

    @property
    def change(self) -> str:
        """Empty unless both values are numbers."""
        return signed(self.after - self.before) if is_finite(self.before) and is_finite(self.after) else ""

    @property
    def verdict(self) -> str:
        """Empty where nothing changed, or the name does not say which way is up."""
        if not (is_finite(self.before) and is_finite(self.after)) or shown(self.before) == shown(self.after):
            return ""
        if is_loss(self.name):
            return "better" if self.after < self.before else "worse"
        if _HIGHER_IS_BETTER.search(self.name):
            return "better" if self.after > self.before else "worse"
        return ""


def is_score(name: str) -> bool:
    return not _BOOKKEEPING.search(name)


def is_loss(name: str) -> bool:
    return bool(_LOWER_IS_BETTER.search(name))


def paired_scores(before: Mapping[str, object], after: Mapping[str, object]) -> list[Score]:
    return [Score(name, before.get(name), after.get(name)) for name in {**after, **before} if is_score(name)]


def importance(name: str) -> int:
    """0 for a name that is never a headline."""
    if _DETAIL.search(name):
        return 0
    return next((len(_HEADLINES) - place for place, ending in enumerate(_HEADLINES) if name.endswith(ending)), 0)


def headlines(scores: list[Score], most: int) -> list[Score]:
    candidates = [score for score in scores if importance(score.name) and is_finite(score.after)]
    return sorted(candidates, key=lambda score: -importance(score.name))[:most]


@dataclass(frozen=True)
class RunReport:
    """What the page shows. An empty field leaves its section out."""

    title: str = ""
    settings: JsonObject = field(default_factory=dict)
    # The lines of `metrics.jsonl`.
    history: list[JsonObject] = field(default_factory=list)
    # The metrics of the untuned model, and the final ones.
    before: JsonObject = field(default_factory=dict)
    after: JsonObject = field(default_factory=dict)
    # Each has set, file, line, prompt, output and tgt, and may have message, output_before and scores.
    answers: list[JsonObject] = field(default_factory=list)
    # Each with the name of its set.
    confusions: list[tuple[str, Confusion]] = field(default_factory=list)
    # Each has set, file, line, loss, tokens and text.
    worst_rows: list[JsonObject] = field(default_factory=list)
    # Set name -> a fate such as "truncated" -> the "file:line" of each row that met it.
    changed_rows: dict[str, dict[str, list[str]]] = field(default_factory=dict)


def render_run_page(run: RunReport) -> str:
    """One page that needs no script, no network and no other file."""
    scores = paired_scores(run.before, run.after)
    by_loss = sorted(run.worst_rows, key=_loss_of, reverse=True)
    return render_page(
        "run.html",
        title=run.title or "Run report",
        run=run,
        scores=scores,
        headlines=headlines(scores, _MOST_HEADLINES),
        totals={name: value for name, value in run.after.items() if not is_score(name)},
        charts=_charts(run),
        answers=_some_of_each_set(run.answers, MOST_ANSWERS),
        worst_rows=sorted(_some_of_each_set(by_loss, MOST_WORST_ROWS), key=_loss_of, reverse=True),
        changes=[(name, fate, at) for name, fates in run.changed_rows.items() for fate, at in fates.items() if at],
        settings={name: value for name, value in run.settings.items() if value not in (None, [])},
    )


def _charts(run: RunReport) -> list[Chart]:
    logs = _logs_by_name(run)

    def named(wanted: Callable[[str], bool]) -> dict[str, Logged]:
        # Training first, so that it has the same colour in every chart.
        return {name: logs[name] for name in sorted(filter(wanted, logs), key=lambda name: name.startswith("eval_"))}

    def trained_and_evaluated(metric: str) -> dict[str, Logged]:
        return named(lambda name: name == metric or (name.startswith("eval_") and name.endswith(f"_{metric}")))

    scores = named(lambda name: name.startswith("eval_") and is_score(name) and not is_loss(name))
    charts = [
        line_chart("Loss", trained_and_evaluated("loss")),
        line_chart("Perplexity", trained_and_evaluated("ppl")),
        line_chart("Learning rate", named(lambda name: name == "learning_rate"), from_zero=True),
        line_chart("Speed", named(lambda name: name == "tokens_per_second"), from_zero=True),
        line_chart("Training loss by source", named(lambda name: name.startswith("loss_"))),
        line_chart("Scores", {name: scores[name] for name in sorted(scores, key=importance, reverse=True)}),
        line_chart("Gradient norm", named(lambda name: name == "grad_norm")),
    ]
    return [chart for chart in charts if chart]


def _logs_by_name(run: RunReport) -> dict[str, list[tuple[int, object]]]:
    logs: dict[str, list[tuple[int, object]]] = defaultdict(list)
    for line in run.history:
        if is_finite(step := line.get("global_step")):
            for name, value in line.items():
                logs[name].append((int(step or 0), value))
    # The untuned model is where an evaluation curve starts.
    for name, value in run.before.items():
        if name.startswith("eval_") and name in logs and logs[name][0][0] > 0:
            logs[name].insert(0, (0, value))
    return logs


def _loss_of(row: JsonObject) -> float:
    """A loss that is not a number is the worst of all."""
    return row["loss"] if is_finite(row.get("loss")) else float("inf")


def _some_of_each_set(rows: list[JsonObject], most: int) -> list[JsonObject]:
    """The sets take turns, so that a large one cannot crowd out the others. The order stays."""
    indices_of_set: dict[object, list[int]] = defaultdict(list)
    for index, row in enumerate(rows):
        indices_of_set[row.get("set")].append(index)
    in_turns = (index for turn in zip_longest(*indices_of_set.values()) for index in turn if index is not None)
    return [rows[index] for index in sorted(islice(in_turns, most))]
