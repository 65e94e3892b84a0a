"""Values in a model's answer: reading them, and comparing them with a reference's. Nothing here runs code."""

import json
import re
from typing import NoReturn

from paddle_sft.files import Json

_MOST_DEPTH = 64
_SPACE = re.compile(r"\s*")
_STRING = re.compile(r""""[^"\\]*(?:\\.[^"\\]*)*"|'[^'\\]*(?:\\.[^'\\]*)*'""", re.DOTALL)
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U000[0-9a-f]{5}|.)", re.DOTALL)
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}
_WORD = re.compile(r"[\w.+-]+")
_BARE_KEY = re.compile(r"[^:{}\[\]]+")
_PYTHON_WORDS = {"True": True, "False": False, "None": None}


class Untyped(str):
    """A value from a syntax without quotation marks, in which `12` is both a number and a text."""


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


_DECODER = json.JSONDecoder(parse_constant=_refuse)


def after_space(text: str, start: int) -> int:
    found = _SPACE.match(text, start)
    return found.end() if found else start


def read_json(text: str, start: int = 0) -> tuple[Json, int]:
    """The value at `start`, and where it ends. Raises `ValueError` if there is none."""
    try:
        return _DECODER.raw_decode(text, after_space(text, start))
    except RecursionError:
        raise ValueError("nested too deeply") from None


def json_object(text: str) -> dict[str, Json] | None:
    """None unless the whole text is one JSON object."""
    try:
        value, end = read_json(text)
    except ValueError:
        return None
    return value if isinstance(value, dict) and not text[end:].strip() else None


def read_literal(text: str, start: int = 0, quote: str = "", depth: int = 0) -> tuple[Json, int]:
    """As `read_json`, but also in Python's spelling, with bare keys, and with unescaped strings between two `quote`."""
    start = after_space(text, start)
    if quote and text.startswith(quote, start):
        end = text.index(quote, start + len(quote))
        return text[start + len(quote) : end], end + len(quote)
    if string := _STRING.match(text, start):
        return _unescaped(string[0]), string.end()
    if text.startswith(("[", "{"), start) and depth < _MOST_DEPTH:
        return _read_items(text, start, quote, depth + 1)
    if not (word := _WORD.match(text, start)):
        raise ValueError("no value")
    return _PYTHON_WORDS[word[0]] if word[0] in _PYTHON_WORDS else _DECODER.decode(word[0]), word.end()


def _read_items(text: str, start: int, quote: str, depth: int) -> tuple[Json, int]:
    is_list = text[start] == "["
    keys, values, at = list[str](), list[Json](), after_space(text, start + 1)
    while not text.startswith("]" if is_list else "}", at):
        if values:
            at = _after(",", text, at)
        if not is_list:
            key, at = _read_key(text, at, quote)
            keys.append(key)
        value, at = read_literal(text, at, quote, depth)
        values.append(value)
        at = after_space(text, at)
    return values if is_list else dict(zip(keys, values, strict=True)), at + 1


def _read_key(text: str, start: int, quote: str) -> tuple[str, int]:
    if text.startswith(('"', "'", quote or '"'), start):
        key, end = read_literal(text, start, quote)
    elif bare := _BARE_KEY.match(text, start):
        key, end = bare[0].strip(), bare.end()
    else:
        raise ValueError("no key")
    return str(key), _after(":", text, end)


def _after(sign: str, text: str, start: int) -> int:
    if not text.startswith(sign, start := after_space(text, start)):
        raise ValueError(f"no {sign}")
    return after_space(text, start + len(sign))


def _unescaped(string: str) -> str:
    def character(escape: re.Match[str]) -> str:
        code = escape[1]
        return chr(int(code[1:], 16)) if code[1:] else _CONTROLS.get(code, code)

    try:
        return json.loads(string)
    except ValueError:
        return _ESCAPE.sub(character, string[1:-1])


def same_value(given: Json, reference: Json) -> bool:
    """The order of keys does not count, and 1 equals 1.0. But 1 is neither `true` nor `"1"`."""
    pending = [(given, reference)]
    while pending:
        ours, theirs = pending.pop()
        if isinstance(ours, Untyped) and not isinstance(theirs, str):
            ours = _typed(ours)
        if isinstance(ours, dict) and isinstance(theirs, dict) and ours.keys() == theirs.keys():
            pending += [(ours[key], theirs[key]) for key in theirs]
        elif isinstance(ours, list) and isinstance(theirs, list | tuple) and len(ours) == len(theirs):
            pending += zip(ours, theirs, strict=True)
        elif isinstance(ours, dict | list) or isinstance(ours, bool) != isinstance(theirs, bool) or ours != theirs:
            return False
    return True


def _typed(text: str) -> Json:
    try:
        value, end = read_literal(text)
    except ValueError:
        return text
    return text if text[end:].strip() else value
