"""The three shapes that tool calls have in chat templates. `probing.py` fills in a template's own markers.

Each reads an answer once from left to right, so the time grows with its length whatever it holds.
"""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass

from paddle_sft.data.answers.values import Untyped, after_space, json_object, read_json, read_literal
from paddle_sft.data.chat.conversation import Call
from paddle_sft.files import Json

Pattern = re.Pattern[str]
# A tool's or an argument's name. It ends where the marker after it starts.
NAME = r"(?P<name>[^\s<>{}\[\]()\"](?:[^\n<>{}\[\]()\"]{0,200}?[^\s<>{}\[\]()\"])??)\s*"
# Such as Llama's <|python_tag|>, which its template does not write.
_LEADING_TAG = re.compile(r"\s*(?:<\|\w+\|>)?\s*")
_PYTHON_TAG = "<|python_tag|>"
_GAP = re.compile(r"[\s;,]*")


@dataclass(frozen=True)
class CallSyntax(ABC):
    """A turn's calls are `opening CALL between CALL ... closing`."""

    opening: Pattern
    # Without a marker of its own, as in Llama 3.1, a call has to be the whole answer.
    is_marked: bool
    # It has the group `more` if another call follows, and otherwise matches the closing.
    after_call: Pattern

    def read(self, text: str) -> list[Call] | None:
        """The calls in an answer. None if one is begun, and does not parse."""
        calls: list[Call] = []
        lead = _LEADING_TAG.match(text)
        opened = self.opening.search(text) if self.is_marked else self.opening.match(text, lead.end() if lead else 0)
        try:
            while opened:
                call, ending = self._read_call(text, after_space(text, opened.end()))
                calls.append(call)
                if ending["more"] is not None:
                    opened = ending
                elif self.is_marked:
                    opened = self.opening.search(text, ending.end())
                else:
                    # Whatever follows has to be another call.
                    gap = _expect(_GAP, text, ending.end())
                    opened = gap if gap.end() < len(text) else None
        except ValueError:
            return None if self.is_marked or calls or self._is_begun(text.lstrip()) else []
        return calls

    def _is_begun(self, text: str) -> bool:
        """Whether an answer that does not parse, and has no marker, was meant as a call."""
        return text.startswith(_PYTHON_TAG)

    @abstractmethod
    def _read_call(self, text: str, start: int) -> tuple[Call, re.Match[str]]:
        """The call, and the match of what follows it. Raises `ValueError` if it does not parse."""


@dataclass(frozen=True)
class JsonCalls(CallSyntax):
    """A call is one JSON object: `{"name": "tide", "arguments": {"port": "Brest"}}`."""

    name_key: str
    arguments_key: str

    def _is_begun(self, text: str) -> bool:
        has_keys = all(f'"{key}"' in text for key in (self.name_key, self.arguments_key))
        return super()._is_begun(text) or (text.startswith("{") and has_keys and json_object(text) is None)

    def _read_call(self, text: str, start: int) -> tuple[Call, re.Match[str]]:
        fields, end = read_json(text, start)
        if not (isinstance(fields, dict) and isinstance(name := fields.get(self.name_key), str) and name):
            raise ValueError("no name")
        # A call may leave out empty arguments, but may not put them under another key.
        arguments = fields.get(self.arguments_key, {} if self.is_marked and len(fields) == 1 else None)
        return Call(name, _as_arguments(arguments)), _expect(self.after_call, text, end)


@dataclass(frozen=True)
class NamedCalls(CallSyntax):
    """The name stands ahead of the arguments' JSON: `tide[ARGS]{"port": "Brest"}`."""

    # The name, and all up to the JSON.
    head: Pattern

    def _read_call(self, text: str, start: int) -> tuple[Call, re.Match[str]]:
        head = _expect(self.head, text, start)
        arguments, end = read_json(text, head.end())
        return Call(head["name"], _as_arguments(arguments)), _expect(self.after_call, text, end)


@dataclass(frozen=True)
class PairedCalls(CallSyntax):
    """Each argument has its own markers: `<function=tide><parameter=port>Brest</parameter>`, or `tide(port="Brest")`.

    `head` and `after_call` have the group `key` if an argument follows.
    """

    head: Pattern
    # An argument's name, and all up to its value.
    key: Pattern
    # What stands around every text. If it is empty, a value is all that comes before the next marker.
    quote: str
    # The white space that the template puts around such a value, and what it wraps an awkward one in, such as CDATA.
    padding: tuple[str, str]
    wrapping: tuple[str, str]

    def _read_call(self, text: str, start: int) -> tuple[Call, re.Match[str]]:
        head = following = _expect(self.head, text, start)
        arguments = {}
        while following["key"] is not None:
            key = _expect(self.key, text, following.end())
            arguments[key["name"]], end = self._read_value(text, key.end())
            following = _expect(self.after_call, text, end)
        return Call(head["name"], arguments), following

    def _read_value(self, text: str, start: int) -> tuple[Json, int]:
        if self.quote:
            return read_literal(text, start, "" if self.quote in ('"', "'") else self.quote)
        opening, closing = self.wrapping
        if opening and text.startswith(opening, start):
            end = text.index(closing, start + len(opening))
            return Untyped(text[start + len(opening) : end]), end + len(closing)
        if not (marker := self.after_call.search(text, start)):
            raise ValueError("the value does not end")
        value = text[start : marker.start()].removeprefix(self.padding[0]).removesuffix(self.padding[1])
        return Untyped(value), marker.start()


def _expect(pattern: Pattern, text: str, start: int) -> re.Match[str]:
    if not (found := pattern.match(text, after_space(text, start))):
        raise ValueError("a marker is missing")
    return found


def _as_arguments(given: Json) -> Json:
    # OpenAI's form has them as JSON text.
    arguments = json_object(given) if isinstance(given, str) else given
    if not isinstance(arguments, dict | list):
        raise ValueError("no arguments")
    return arguments
