"""Plain text files: a row for each line, each paragraph, or the whole file."""

from collections.abc import Iterator
from typing import TextIO

from paddle_sft.data.readers.decoding import decoding_problem, lines_of
from paddle_sft.data.rows import MAX_ROW_SIZE, TOO_LARGE, Row

# A longer document goes on in a new row at the next line, since tokenizing takes some 100 bytes a character.
_LONGEST_DOCUMENT = 1_000_000


def text_rows(file: TextIO, name: str, sample_by: str, start: str) -> Iterator[Row]:
    """`start` is what has already been read of the file."""
    for line, text in _passages(lines_of(file, name, start), sample_by):
        if problem := TOO_LARGE if len(text) > MAX_ROW_SIZE else decoding_problem(text, file):
            yield Row.unreadable(name, line, problem)
        elif text.strip("\x1a"):
            yield Row.read(name, line, {"text": text})


def _passages(lines: Iterator[str], sample_by: str) -> Iterator[tuple[int, str]]:
    """Each without the blank lines around it, and with the number of its first line."""
    passage: list[str] = []
    first = size = 0
    for number, line in enumerate(lines, 1):
        is_blank = _is_blank(line)
        if not passage:
            first, size = number, 0
        if not is_blank or (passage and sample_by == "document"):
            passage.append(line)
            size += len(line)
        ends = sample_by == "line" or (is_blank and sample_by == "paragraph") or size > _LONGEST_DOCUMENT
        if passage and ends:
            yield first, _joined(passage)
            passage = []
    if passage:
        yield first, _joined(passage)


def _is_blank(line: str) -> bool:
    """Only the start of a longer line has been read."""
    return len(line) <= MAX_ROW_SIZE and not line.strip()


def _joined(lines: list[str]) -> str:
    while _is_blank(lines[-1]):
        lines.pop()
    return "".join(lines).removesuffix("\n")
