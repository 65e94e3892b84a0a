"""From a task's raw rows to the questions that the model is asked, with complaints that name the row and the field."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral
from typing import Any

from paddle_sft.data.readers import Row, as_row
from paddle_sft.data.rows import blaming
from paddle_sft.errors import InputError
from paddle_sft.evaluation.tasks.base import Fields, Task


def field(row: object, *names: str) -> Any:
    """The value under the first of `names` that the row has: copies of a benchmark spell them differently."""
    if not isinstance(row, Mapping):
        raise InputError(f'expected an object with "{names[0]}", not {repr(row)[:60]}')
    for name in names:
        if row.get(name) is not None:
            return row[name]
    raise InputError(f'"{names[0]}" is missing or null; the fields here are {", ".join(map(str, row)) or "(none)"}')


def text_field(row: object, *names: str) -> str:
    text = as_text(names[0], field(row, *names))
    if not text.strip():
        raise InputError(f'"{names[0]}" is empty')
    return text


def list_field(row: object, *names: str) -> list[Any]:
    value = field(row, *names)
    if not isinstance(value, list | tuple):
        raise InputError(f'"{names[0]}" must be a list, not {repr(value)[:60]}')
    return list(value)


def optional_text(row: Fields, name: str) -> str | None:
    return None if row.get(name) is None else as_text(name, row[name])


def as_text(name: str, value: object) -> str:
    if not isinstance(value, str | int | float) or value != value:
        raise InputError(f'"{name}" must be text, not {repr(value)[:60]}')
    return str(value)


def texts_field(row: object, *names: str) -> list[str]:
    """The list's items, without the blank ones."""
    texts = [as_text(names[0], item) for item in list_field(row, *names)]
    return [text for text in texts if text.strip()]


def questions_of(task: Task, raw_rows: Iterable[Fields]) -> list[Row]:
    questions = []
    for index, fields in enumerate(raw_rows):
        row = as_row(fields, index)
        with naming_the_row(row):
            question = _checked(task.question(row))
        questions.append(Row.at(row.file, row.line, {**question, "raw": row, "task": True}))
    return questions


@contextmanager
def naming_the_row(row: Row) -> Iterator[None]:
    """A user's task may simply index a row, so a KeyError is a complaint about the row too."""
    try:
        with blaming(row):
            yield
    except KeyError as error:
        raise InputError(f"{row.place}: the task needs the field {error}, which is missing") from error


def _checked(question: object) -> Fields:
    if not isinstance(question, Mapping):
        raise InputError(f'a task\'s question() must return a dict with "prompt", not {type(question).__name__}')
    unknown = [name for name in question if name not in ("prompt", "completion", "choices", "label")]
    if unknown:
        raise InputError(f'a task\'s question() cannot return "{unknown[0]}"; score() finds the row under "raw"')
    is_chat = isinstance(question.get("prompt"), list)
    checked = {"prompt": question["prompt"] if is_chat else text_field(question, "prompt")}
    if question.get("choices") is None:
        completion = optional_text(question, "completion")
        return checked if completion is None else {**checked, "completion": completion}
    choices = [as_text("choices", choice) for choice in list_field(question, "choices")]
    if len(choices) < 2:
        raise InputError(f'"choices" must hold at least 2 options, not {len(choices)}')
    label = field(question, "label")
    if isinstance(label, bool) or not isinstance(label, Integral) or not 0 <= int(label) < len(choices):
        raise InputError(f'"label" must be the index of a choice, 0 to {len(choices) - 1}, not {label!r}')
    return {**checked, "choices": choices, "label": int(label)}
