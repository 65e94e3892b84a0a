"""Learning a chat template's syntax for tool calls, by having it write calls whose names and values are known.

What stands between those is the template's markers. A syntax is believed only if it reads harder calls back.
"""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

from paddle_sft.data.answers.call_syntax import NAME, CallSyntax, JsonCalls, NamedCalls, PairedCalls
from paddle_sft.data.answers.values import read_json, same_value
from paddle_sft.data.chat.conversation import Call, Conversation, Message
from paddle_sft.data.chat.turns import END_THINK
from paddle_sft.data.templates.habits import ANSWER, QUESTION, TOOLS, end_of_shared
from paddle_sft.data.tokenizer import Tokenizer
from paddle_sft.errors import InputError
from paddle_sft.files import Json

_FIRST, _SECOND = "probe_first", "probe_second"
_ARGUMENTS: dict[str, Json] = {"key_a": 70001, "key_b": 70002}
_HARD_CALLS = (
    Call("get.tide-v2", {"port": 'Brest "港"\n<b>', "days": 2.5, "with": {"moon": [True, None, "it's"]}, "id": "7"}),
    Call("rest", {}),
)
_PIECE = re.compile(r"(?P<id>call\d{5})|(?P<number>\d+)|<[^<>\s]+>|\w+|\S")
# gpt-oss writes the parts of a call's header in another order than its template does.
HEADER_END = "<|message|>"


def written_turn(tokenizer: Tokenizer, answer: Message) -> str:
    """What a model has to write for this answer, without its stop token. Empty if the template refuses it."""
    for tools in (TOOLS, None):
        with suppress(InputError):
            text, spans = tokenizer.answers.render(tokenizer.prepare_chat(Conversation([QUESTION, answer], tools))[0])
            return text[spans[0].start : spans[0].stop]
    return ""


def written_calls(tokenizer: Tokenizer, calls: Sequence[Call]) -> str:
    """Without what starts every answer, such as empty reasoning."""
    text = written_turn(tokenizer, Message("assistant", "", True, calls=tuple(calls)))
    lead = written_turn(tokenizer, ANSWER).partition(ANSWER.content)[0]
    return text[end_of_shared(text, 0, lead) :].rpartition(END_THINK)[2].strip()


def call_syntax_of(tokenizer: Tokenizer) -> CallSyntax | None:
    """None if the template writes calls in a way that cannot be read back."""
    return _learned(partial(written_calls, tokenizer), not tokenizer.template.habits.writes_one_call)


def leaves_syntax_open(tokenizer: Tokenizer) -> bool:
    """Its template offers tools and writes no calls, so the model has a syntax that probing cannot find."""
    habits = tokenizer.template.habits
    return habits.writes_tools and not habits.call_style


@cache
def unwritten_syntaxes() -> tuple[CallSyntax, ...]:
    """Those of Granite 3, LFM2, Kimi K2 and GLM-4-0414, which are such models."""

    def granite(calls: Sequence[Call]) -> str:
        return "<|tool_call|>" + json.dumps([{"name": call.name, "arguments": call.arguments} for call in calls])

    def lfm2(calls: Sequence[Call]) -> str:
        def keywords(arguments: Json) -> str:
            assert isinstance(arguments, dict)
            return ", ".join(f"{name}={json.dumps(value)}" for name, value in arguments.items())

        return f"<|tool_call_start|>[{', '.join(f'{c.name}({keywords(c.arguments)})' for c in calls)}]<|tool_call_end|>"

    def kimi(calls: Sequence[Call]) -> str:
        form = "<|tool_call_begin|>functions.{}:0<|tool_call_argument_begin|>{}<|tool_call_end|>"
        return "".join(form.format(call.name, json.dumps(call.arguments)) for call in calls)

    def glm(calls: Sequence[Call]) -> str:
        return f"{calls[0].name}\n{json.dumps(calls[0].arguments)}"

    found = (_learned(write, write is not glm) for write in (granite, lfm2, kimi, glm))
    return tuple(filter(None, found))


def _learned(write: Callable[[Sequence[Call]], str], writes_several: bool) -> CallSyntax | None:
    probe = _Probe(write, writes_several)
    checks = [[call] for call in _HARD_CALLS] + [list(_HARD_CALLS)] * writes_several
    texts = list(map(write, checks))
    for learn in (probe.json_calls, probe.named_calls, probe.paired_calls):
        with suppress(ValueError):
            syntax = learn()
            if all(same_calls(syntax.read(text) or [], calls) for text, calls in zip(texts, checks, strict=True)):
                return syntax
    return None


def same_calls(given: Sequence[Call], reference: Sequence[Call]) -> bool:
    """The calls of one turn run side by side, so their order does not count."""
    left = list(given)
    for call in reference:
        fits = (one.name == call.name and same_value(one.arguments, call.arguments) for one in left)
        if (index := next((index for index, fit in enumerate(fits) if fit), None)) is None:
            return False
        del left[index]
    return not left


class _Probe:
    """Each method raises `ValueError` if the template's calls do not have its shape."""

    def __init__(self, write: Callable[[Sequence[Call]], str], writes_several: bool) -> None:
        self._write, self._names = write, [_FIRST, _SECOND] if writes_several else [_FIRST]
        self._text = self._written(_ARGUMENTS)

    def json_calls(self) -> JsonCalls:
        text, edges = self._text, [0]
        for name in self._names:
            fields, start, end = _object_with(name, text, edges[-1])
            edges += [start, end]
        opening, *between, closing = (text[a:b] for a, b in zip(edges[::2], [*edges[1::2], None], strict=True))
        keys, values = list(fields), list(fields.values())
        name_key, arguments_key = keys[values.index(name)], keys[values.index(_ARGUMENTS)]
        return JsonCalls(*_opening(opening), re.compile(_next(between, closing)), name_key, arguments_key)

    def named_calls(self) -> NamedCalls:
        text, words = self._text, []
        for name in self._names:
            start = text.index("{", text.index(name))
            words += [name, text[start : read_json(text, start)[1]]]
        opening, head, *others, closing = _around(words, text)
        ending = rf"[^{{}}]{{0,100}}?{re.escape(HEADER_END)}" if head.endswith(HEADER_END) else _pattern(head)
        # The name is as short as it can be, so something has to say where it ends.
        name_and_head = re.compile(rf"{NAME}(?![\w.-]){ending}(?=\s*[{{\[])")
        return NamedCalls(*_opening(opening), re.compile(_next(others[:1], closing)), name_and_head)

    def paired_calls(self) -> PairedCalls:
        words = [str(word) for name in self._names for pair in [[name], *_ARGUMENTS.items()] for word in pair]
        opening, to_key, to_value, to_next_key, _, *others, closing = _around(words, self._text)
        _, *between_empty, closing_empty = _around(self._names, self._written({}))
        head = re.compile(rf"{NAME}(?![\w.-])(?:{_next(between_empty, closing_empty, to_key)})")
        after_value = re.compile(_next(others[:1], closing, to_next_key))
        padding = to_value[len(to_value.rstrip()) :], to_next_key[: len(to_next_key) - len(to_next_key.lstrip())]
        syntax = PairedCalls(
            *_opening(opening), after_value, head, re.compile(NAME + _pattern(to_value)), "", padding, ("", "")
        )

        def wrapping_of(value: str) -> tuple[str, str]:
            _, before, after, _ = _around(["key_a", value, "key_b"], self._written({**_ARGUMENTS, "key_a": value}))
            return before.removeprefix(to_value), after.removesuffix(to_next_key)

        if quote := wrapping_of("ProbeText")[0]:
            return replace(syntax, quote=quote)
        return replace(syntax, wrapping=wrapping_of("Probe\n<Text"))

    def _written(self, arguments: Json) -> str:
        calls = [Call(name, arguments) for name in self._names]
        text, last = self._write(calls), self._names[-1]
        # A template may close several calls with more markers than one. The shorter closing does for both.
        before, _, closing = text.rpartition(last)
        alone = self._write(calls[-1:]).rpartition(last)[2]
        return before + last + alone if closing.startswith(alone) else text


def _object_with(name: str, text: str, start: int) -> tuple[dict[str, Json], int, int]:
    """The JSON object that has the name as a value, and where it starts and ends."""
    at = text.index(name, start)
    while True:
        at = text.rindex("{", start, at)
        with suppress(ValueError):
            fields, end = read_json(text, at)
            if isinstance(fields, dict) and name in fields.values():
                return fields, at, end


def _around(words: Sequence[str], text: str) -> list[str]:
    """What stands before, between and after the words."""
    gaps, start = [], 0
    for word in words:
        end = text.index(word, start)
        gaps.append(text[start:end])
        start = end + len(word)
    return [*gaps, text[start:]]


def _pattern(markers: str) -> str:
    """Matches them with any white space, and with any id or number of a call."""
    wildcards = {"id": r"[\w-]{1,64}", "number": r"\d{1,9}"}
    return r"\s*".join(
        wildcards.get(piece.lastgroup or "") or re.escape(piece[0]) for piece in _PIECE.finditer(markers)
    )


def _opening(markers: str) -> tuple[re.Pattern[str], bool]:
    return re.compile(_pattern(markers)), bool(re.search(r"[^\s\[({]", markers))


def _next(between: Sequence[str], closing: str, to_key: str | None = None) -> str:
    """Matches what may come next: another argument, another call, or the closing. One may be the start of another."""
    options = {"more": between[0] if between else None, "key": to_key, "closing": closing}
    patterns = {name: "(?!)" if markers is None else _pattern(markers) for name, markers in options.items()}
    # Where nothing stands between two calls, the end of the answer must not count as that.
    patterns["more"] = patterns["more"] or r"(?=\S)"
    return "|".join(f"(?P<{name}>{patterns[name]})" for name in sorted(patterns, key=lambda n: -len(patterns[n])))
