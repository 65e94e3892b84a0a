"""`Judge`: which metrics a set's references call for, and how a model's answers do on them.

The references alone decide which metrics there are, so every evaluation of a set has the same names.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from paddle_sft.data.answers.probing import leaves_syntax_open, same_calls, written_calls
from paddle_sft.data.answers.reader import AnswerReader, Reply
from paddle_sft.data.chat.conversation import Call
from paddle_sft.data.chat.turns import reasoning_and_text
from paddle_sft.data.prompts import Prompt
from paddle_sft.data.tokenizer import Tokenizer
from paddle_sft.evaluation.judging.json_fields import JsonFields, label_of, object_in
from paddle_sft.evaluation.judging.labels import Labels
from paddle_sft.evaluation.judging.tally import Tally
from paddle_sft.files import JsonObject
from paddle_sft.results import Confusion

logger = logging.getLogger(__name__)

# The metrics whose names do not depend on the data, and the references that they need.
NEEDS = {
    "stop_rate": "rows with a prompt",
    **dict.fromkeys(["tool_call_valid", "tool_name_accuracy", "tool_call_accuracy"], "tool calls that can be read"),
    "no_call_accuracy": "rows that have tools, and end in an answer without a call",
    **dict.fromkeys(["json_valid", "json_field_accuracy"], "answers that are JSON objects"),
    **dict.fromkeys(["label_accuracy", "macro_f1"], "answers that are a few labels"),
}


class Sample(NamedTuple):
    tokens: list[int]
    has_stopped: bool


@dataclass(frozen=True)
class Case:
    """A prompt to answer, and what its reference holds."""

    # The index of its row in the set.
    row: int
    prompt: Prompt
    calls: Sequence[Call] = ()
    # Of a reference without calls: its text without reasoning, and that as an object.
    text: str | None = None
    fields: JsonObject | None = None


class Judgement(NamedTuple):
    tally: Tally
    confusions: list[Confusion]


@dataclass(frozen=True)
class Judge:
    rows: int
    # First each row's last answer, and then the earlier turns that have calls.
    cases: list[Case]
    reader: AnswerReader
    fields: JsonFields | None
    labels: Labels | None

    @classmethod
    def of(cls, prompts: dict[int, Prompt], rows: int, tokenizer: Tokenizer, finds_labels: bool) -> "Judge":
        """`prompts` is by the index of the row."""
        earlier = [(row, call) for row, prompt in prompts.items() for call in prompt.earlier_calls]
        has_calls = bool(earlier) or any(prompt.answer and prompt.answer.calls for prompt in prompts.values())
        has_tools = has_calls or any(prompt.has_tools for prompt in prompts.values())
        reader = AnswerReader.of(tokenizer)
        if has_tools and not reader.syntax:
            example = written_calls(tokenizer, [Call("NAME", {"KEY": "VALUE"})])
            logger.warning(
                f"the chat template writes a tool call as {example[:200]!r}, a syntax that cannot be read back, so "
                "tool_call_valid, tool_name_accuracy, tool_call_accuracy and no_call_accuracy are not measured"
            )
        elif has_tools and leaves_syntax_open(tokenizer):
            logger.warning(
                "the chat template offers tools, but does not show how its model calls them; calls are read in "
                "<tool_call> tags, as they are trained, and in the syntaxes of Granite 3, LFM2, Kimi K2 and "
                "GLM-4-0414. An untuned model that has another syntax seems to make no call"
            )
        cases = [_case(*asked, reader) for asked in [*prompts.items(), *earlier]]
        cases = _with_readable_calls(cases, reader, tokenizer)
        cases = [case for index, case in enumerate(cases) if case.calls or index < len(prompts)]
        texts = [case.text for case in cases if case.text is not None]
        objects = [case.fields for case in cases if case.fields is not None]
        fields = JsonFields.of(objects) if objects and 2 * len(objects) >= len(texts) else None
        return cls(rows, cases, reader, fields, Labels.among(texts) if finds_labels and not fields else None)

    def metric_names(self, tokenizer: Tokenizer) -> list[str]:
        return list(self.judge([[Sample([], True)]] * len(self.cases), tokenizer).tally.ratios)

    def judge(self, samples: Sequence[Sequence[Sample]], tokenizer: Tokenizer) -> Judgement:
        """`samples[i]` answer `cases[i]`."""
        tally, confusions = Tally(self.rows), []
        kinds = [self.labels] if self.labels else self.fields.labels if self.fields else []
        said: list[list[tuple[int, str, str | None]]] = [[] for _ in kinds]
        for index, (case, answers) in enumerate(zip(self.cases, samples, strict=True)):
            for tokens, has_stopped in answers:
                reply = self.reader.read(tokens, has_stopped, case.prompt.text, tokenizer)
                # A fence breaks a program that expects bare JSON, so it passes only where the reference has one.
                given = object_in(reply.text, str(case.text).startswith("`")) if self.fields else None
                for name, amount, size in [*self._scores(case, reply, given), ("stop_rate", has_stopped, 1)]:
                    tally.add(name, case.row, index, amount, size)
                for labels, pairs in zip(kinds, said, strict=True):
                    if (true := _label(labels, case.text, case.fields)) is not None:
                        pairs.append((case.row, true, _label(labels, reply.text, given)))
        for labels, pairs in zip(kinds, said, strict=True):
            ratios, confusion = labels.measure(pairs, self.rows)
            tally.ratios |= ratios
            confusions.append(confusion)
        order = {name: place for place, name in enumerate(NEEDS)}
        tally.ratios = dict(sorted(tally.ratios.items(), key=lambda pair: order.get(pair[0], len(order))))
        return Judgement(tally, confusions)

    def _scores(self, case: Case, reply: Reply, given: JsonObject | None) -> Iterator[tuple[str, float, float]]:
        """Each metric's name, amount and size."""
        if case.calls:
            calls = reply.calls or []
            yield "tool_call_valid", bool(calls), 1
            yield "tool_name_accuracy", sorted(c.name for c in calls) == sorted(c.name for c in case.calls), 1
            yield "tool_call_accuracy", same_calls(calls, case.calls), 1
        if case.text is None:
            return
        if case.prompt.has_tools and self.reader.syntax:
            yield "no_call_accuracy", reply.calls == [], 1
        if self.fields and case.fields is not None:
            yield from self.fields.scores(given, case.fields)
        if self.labels:
            yield "label_accuracy", reply.text == case.text, 1


def _case(row: int, prompt: Prompt, reader: AnswerReader) -> Case:
    case, answer = Case(row, prompt), prompt.answer
    if answer is None:
        return case
    if answer.calls:
        return replace(case, calls=answer.calls if reader.syntax and answer.trained else ())
    text = reasoning_and_text(answer)[1].strip()
    # Some data sets have their calls written out in the text.
    if reader.syntax and (reader.syntax.is_marked or prompt.has_tools) and (calls := reader.syntax.read(text)):
        return replace(case, calls=calls)
    return replace(case, text=text, fields=object_in(text))


def _with_readable_calls(cases: list[Case], reader: AnswerReader, tokenizer: Tokenizer) -> list[Case]:
    """No model could get a call right that the template itself garbles, such as a value with its closing marker."""
    kept, places = [], []
    for case in cases:
        found = reader.syntax.read(written_calls(tokenizer, case.calls)) if reader.syntax and case.calls else []
        if same_calls(found or [], case.calls):
            kept.append(case)
        else:
            kept.append(replace(case, calls=()))
            places.append(f"{case.prompt.file}:{case.prompt.line}")
    if places:
        logger.warning(
            f"turns whose calls cannot be read back from the chat template's syntax are not judged: {len(places):,} "
            f"(first at {places[0]})"
        )
    return kept


def _label(labels: Labels, text: str | None, fields: JsonObject | None) -> str | None:
    if labels.field is None:
        return text
    return label_of(fields[labels.field]) if fields and labels.field in fields else None
