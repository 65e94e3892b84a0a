"""Excel workbooks. A cell is the text that Excel shows, or a fault where that text cannot be known."""

import datetime
import logging
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import ROUND_HALF_UP, Context, Decimal
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from openpyxl import Workbook
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.cell.text import Text
from openpyxl.reader.excel import ExcelReader
from openpyxl.utils import range_boundaries
from openpyxl.utils.escape import unescape
from openpyxl.worksheet._read_only import ReadOnlyWorksheet
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS
from openpyxl.xml.functions import iterparse

from paddle_sft.config.token_keys import RowKeys
from paddle_sft.data.chat.fields import Unreadable
from paddle_sft.data.chat.formats import field_sets
from paddle_sft.data.readers.limits import check_unpacking
from paddle_sft.data.readers.tables import HEAD, Cell, Record, known_header, likely_header, table_rows
from paddle_sft.data.rows import MAX_ROW_SIZE, TOO_LARGE, Row
from paddle_sft.errors import InputError

logger = logging.getLogger(__name__)

_NUMBER_FORMAT = re.compile(r'"?(?P<sign>[$€£¥]?)"?(?P<commas>#,##)?(?P<whole>0+)(?:\.(?P<decimals>0+))?(?P<unit>%?)')
_MERGED = re.compile(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
_SHEET_ROWS = 1_048_576
_BLOCK = 1 << 20
# Of the XML that openpyxl holds at once: a row, a shared string, or all of a part that has neither.
_MOST_BYTES, _MOST_TAGS = 50_000_000, 2_000_000
_THROUGH_LAST_END = re.compile(rb".*(?:[/:](?:row|si)>|<(?:\w+:)?row\b[^<>]*/>)", re.DOTALL)
_STRINGS_RATIO = 100
_AS_TEXT = "format the column as text and type the value again"


def excel_rows(path: Path, config: RowKeys) -> Iterator[Row]:
    try:
        with open_workbook(path) as (values, formulas):
            sheets = {sheet.title: _records(sheet, formulas[sheet.title]) for sheet in values.worksheets}
            hidden = {sheet.title for sheet in values.worksheets if sheet.sheet_state != "visible"}
            yield from _rows(str(path), sheets, hidden, config)
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise.
        # It also wraps our own refusals.
        if isinstance(error.__cause__, InputError):
            raise error.__cause__ from None
        raise InputError(f"{path}: cannot read the workbook ({error}); save it again as .xlsx") from None


def _rows(name: str, sheets: dict[str, Iterator[Record]], hidden: set[str], config: RowKeys) -> Iterator[Row]:
    """The rows of every visible sheet that has a known header, or else of the first sheet."""
    heads = {title: head for title, records in sheets.items() if (head := list(islice(records, HEAD)))}
    visible = [title for title in heads if title not in hidden]
    found = {title: known_header(heads[title], field_sets(config)) for title in visible}
    headers = {title: index for title, index in found.items() if index is not None}
    headers = headers or {title: likely_header(heads[title]) for title in visible[:1]}
    if len(heads) > 1:
        unread = ", ".join(title for title in heads if title not in headers)
        logger.warning("%s: reading the sheets %s%s", name, ", ".join(headers), unread and f", and not {unread}")
    for title, index in headers.items():
        head = heads[title]
        width = max((position for position, cell in enumerate(head[index].cells, 1) if cell is not None), default=0)
        # Here a cell beside the table is a note, never a part of its neighbour.
        records = (r._replace(cells=r.cells[:width]) for r in chain(head[index + 1 :], sheets[title]))
        label = f"{name}[{title}]" if len(headers) > 1 else name
        yield from table_rows(label, head[:index], head[index], (r for r in records if r.problem or r.filled()))


def _records(values: ReadOnlyWorksheet, formulas: ReadOnlyWorksheet) -> Iterator[Record]:
    # Some programs write a wrong size, and the rows past it would be lost.
    values.reset_dimensions()
    formulas.reset_dimensions()
    merged = _merged_downwards(values)
    above: dict[int, tuple[int, Cell]] = {}
    last_line_with_cells = 0
    for line, pair in enumerate(zip(values.iter_rows(), formulas.iter_rows(), strict=True), 1):
        if not pair[0]:
            if line - last_line_with_cells > _SHEET_ROWS:
                raise ValueError(f"over {_SHEET_ROWS:,} empty rows follow one another, which is past the limit")
            continue
        last_line_with_cells = line
        # Before any text is copied: all cells of a row may share one long string.
        if sum(len(cell.value) for cell in pair[0] if isinstance(cell.value, str)) > MAX_ROW_SIZE:
            yield Record(line, [], TOO_LARGE)
            continue
        record = Record(line, [_shown(cell, source.data_type == "f") for cell, source in zip(*pair, strict=True)])
        if not record.filled():
            continue
        for column, last_line in merged.get(line, ()):
            above[column] = last_line, record.cells[column] if column < len(record.cells) else None
        for column, (last_line, value) in above.items():
            if line <= last_line:
                record.cells.extend([None] * (column + 1 - len(record.cells)))
                record.cells[column] = value
        yield record


def _merged_downwards(sheet: ReadOnlyWorksheet) -> dict[int, list[tuple[int, int]]]:
    """First line -> column and last line. openpyxl tells these only of a sheet that it holds in memory."""
    ranges, tail = set(), b""
    with sheet._get_source() as source:
        while block := source.read(_BLOCK):
            ranges.update(_MERGED.findall(tail + block))
            tail = block[-64:]
    merged: dict[int, list[tuple[int, int]]] = {}
    for column, first_line, _, last_line in (range_boundaries(cells.decode()) for cells in ranges):
        merged.setdefault(first_line, []).append((column - 1, last_line))
    return merged


def _shown(cell: ReadOnlyCell, is_formula: bool) -> Cell:
    value = cell.value
    if value is None:
        never_computed = is_formula and cell.data_type != "str"
        return Unreadable("is a formula with no result; open and save the file in Excel") if never_computed else None
    if cell.data_type == "e":
        return Unreadable(f"is the error {value}; mend the cell")
    if isinstance(value, str):
        if "_x" in value:
            # Some programs escape the two halves of an emoji one by one.
            value = unescape(value).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
        return re.sub(r"\r\n?", "\n", value) or None
    if isinstance(value, bool):
        return str(value).upper()
    number_format = cell.number_format.replace("\\", "").lower()
    if isinstance(value, int | float):
        return _number(value, number_format)
    if isinstance(value, datetime.datetime) and number_format.removesuffix(";@") == "yyyy-mm-dd":
        return value.date().isoformat()
    return Unreadable(f"is a date or a time ({value}), and Excel does not keep how it was typed; {_AS_TEXT}")


def _number(value: float, number_format: str) -> str | Unreadable:
    if number_format in ("general", "@"):
        return f"{value:.15g}" if isinstance(value, float) or abs(value) < 10**15 else str(value)
    parts = _NUMBER_FORMAT.fullmatch(number_format)
    if not parts:
        return Unreadable(f"is the number {value} in the format {number_format}; {_AS_TEXT}")
    decimals = len(parts["decimals"] or "")
    exact = Decimal(f"{abs(value):.15g}") * (100 if parts["unit"] else 1)
    rounded = exact.quantize(Decimal(10) ** -decimals, ROUND_HALF_UP, Context(prec=400))
    width = len(parts["whole"]) + (decimals and decimals + 1)
    digits = f"{rounded:{',' if parts['commas'] else ''}f}".zfill(width)
    return f"{'-' if value < 0 and rounded else ''}{parts['sign']}{digits}{parts['unit']}"


@contextmanager
def open_workbook(path: Path) -> Iterator[tuple[Workbook, Workbook]]:
    """The workbook twice: with the results of its formulas, and with the formulas themselves.

    Only the second tells a missing result from an empty cell. openpyxl has no limits on what it unpacks; ours apply.
    """
    with _Archive(path) as archive:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            values = _Reader(archive, None)
            formulas = _Reader(archive, values.shared_strings)
        yield values.wb, formulas.wb


class _Reader(ExcelReader):
    """With the `strings` of another reader, it gives formulas in place of their results."""

    archive: zipfile.ZipFile

    def __init__(self, archive: zipfile.ZipFile, strings: list[str] | None) -> None:
        super().__init__(archive.fp, read_only=True, data_only=strings is None, keep_links=False)
        self.archive, self._strings = archive, strings
        self.read()

    def read_strings(self) -> None:
        if self._strings is not None:
            self.shared_strings = self._strings
        elif listed := self.package.find(SHARED_STRINGS):
            part = self.archive.getinfo(listed.PartName[1:])
            sizes = part.compress_size, part.file_size
            check_unpacking(str(self.archive.filename), "the cells' text", *sizes, _STRINGS_RATIO)
            with self.archive.open(part.filename) as source:
                self.shared_strings = list(_shared_strings(source))


def _shared_strings(source: IO[bytes]) -> Iterator[str]:
    """openpyxl's own reader undoes one escape early, after which a typed `_x0041_` would read as `A`."""
    for _, node in iterparse(source):
        if node.tag == f"{{{SHEET_MAIN_NS}}}si":
            yield Text.from_tree(node).content
            node.clear()


class _Archive(zipfile.ZipFile):
    """Each part is measured when it is first opened, which is far quicker than parsing it."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._measured: set[str] = set()

    def open(self, name: Any, *arguments: Any, **options: Any) -> IO[bytes]:
        if name not in self._measured:
            with super().open(name) as part:
                self._measure(part)
            self._measured.add(name)
        return super().open(name, *arguments, **options)

    def _measure(self, part: IO[bytes]) -> None:
        size, tags, is_in_tag = 0, 0, False
        while block := part.read(_BLOCK):
            opened, closed = block.rfind(b"<"), block.rfind(b">")
            # The XML parser starts an unfinished tag again with each piece that it is fed.
            if is_in_tag and opened == closed:
                raise InputError(f"{self.filename}: an XML tag in {part.name} is past the limit of 1 MB; save it again")
            is_in_tag = opened > closed
            if ended := (b"row" in block or b"si>" in block) and _THROUGH_LAST_END.match(block):
                size, tags, block = 0, 0, block[ended.end() :]
            size, tags = size + len(block), tags + block.count(b"<")
            if size > _MOST_BYTES or tags > _MOST_TAGS:
                raise InputError(
                    f"{self.filename}: a cell, a row or the formatting in {part.name} is past the limit of "
                    f"{_MOST_BYTES:,} bytes or {_MOST_TAGS:,} XML tags; remove it, or save the sheet as CSV"
                )
