"""All examples of a data set as a few flat arrays, on the disk or in memory."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import BinaryIO, overload

import numpy as np
from tqdm import tqdm

from paddle_sft.config.settings import SFTConfig
from paddle_sft.config.token_keys import RowKeys, TokenKeys
from paddle_sft.data.encoding import FATES, Change, Outcome, RowEncoder, chunks_of
from paddle_sft.data.examples import Example
from paddle_sft.data.notices import Tally
from paddle_sft.data.readers import FileRows, Row, rows_of
from paddle_sft.data.readers.kinds import kind_of
from paddle_sft.data.tokenizer import Tokenizer
from paddle_sft.datasets.cache import Entry, cached, digest_of, in_memory
from paddle_sft.datasets.holding_out import TrainingPart
from paddle_sft.datasets.workers import encode_chunks
from paddle_sft.errors import InputError
from paddle_sft.files import Json
from paddle_sft.objectives.registry import objective_of

_INDEX = np.dtype(
    [(name, "<i8") for name in ("start", "line", "row")]
    + [("digest", "<u8"), ("weight", "<f8")]
    + [(name, "<i4") for name in ("length", "trained", "copied", "tail", "file", "source")]
)
_CHANGE = np.dtype([("line", "<i8"), ("fate", "<i4"), ("file", "<i4"), ("reason", "<i4")])
# Fewer rows than this, given in Python, are tokenized again unless `pack_cached_folder` is set.
_WORTH_CACHING = 5000
_Rows = TrainingPart | FileRows | list[Row]


class ExampleStore(Sequence[Example]):
    """The ids and the masks of all examples lie end to end, each `[tokens]`. `records` says where each starts."""

    def __init__(self, entry: Entry, sources: list[str], paths: list[str]) -> None:
        self.entry, self._sources = entry, sources
        self.row_count: int = entry.facts["rows"]
        # The entry may have been made from a copy of the files in another place.
        moved = dict(zip(entry.facts["paths"], paths, strict=True))
        self._files = [_after_move(file, moved) for file in entry.facts["files"]]
        self.notices = Tally.from_json(entry.facts["notices"], partial(_after_move, moved=moved))

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in self.__dict__.items() if name not in ("records", "_tokens")}

    @cached_property
    def records(self) -> np.ndarray:
        """One for each example, with the fields of `_INDEX`."""
        return self.entry.array("index", _INDEX)

    @cached_property
    def _tokens(self) -> tuple[np.ndarray, np.ndarray]:
        return self.entry.array("ids", "<i4"), self.entry.array("trained", bool)

    def __len__(self) -> int:
        return len(self.records)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...
    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        start, line, row, _, weight, length, _, copied, tail, file, source = self.records[index].item()
        ids, trained = (part[start : start + length].copy() for part in self._tokens)
        return Example(ids, trained, self._files[file], line, self._sources[source], row, copied, tail, weight)

    def row_starts(self) -> np.ndarray:
        """The index of each row's first example."""
        records = self.records
        return np.flatnonzero(np.append(True, (np.diff(records["row"]) != 0) | (np.diff(records["source"]) != 0)))

    def place(self, index: int) -> str:
        return f"{self._files[self.records[index]['file']]}:{self.records[index]['line']}"

    def count_of(self, fate: str) -> int:
        return int((self.entry.array("changes", _CHANGE)["fate"] == FATES.index(fate)).sum())

    def changes(self, fate: str, limit: int | None = None) -> list[Change]:
        records, reasons = self.entry.array("changes", _CHANGE), self.entry.facts["reasons"]
        chosen = records[records["fate"] == FATES.index(fate)][:limit].tolist()
        return [Change(fate, self._files[file], line, reasons[reason]) for line, _, file, reason in chosen]


def row_encoder(tokenizer: Tokenizer, config: SFTConfig) -> tuple[RowEncoder, Json]:
    """The encoder of these settings, and its part of the cache's key: exactly what the encoder has been handed."""
    objective = objective_of(config)
    token_keys, example_keys = config.only(TokenKeys), config.only(objective.example_keys)
    encoder = RowEncoder(tokenizer, token_keys, partial(objective.examples, config=example_keys), config.do_train)
    keys: list[Json] = [token_keys.model_dump(), example_keys.model_dump(), config.do_train]
    return encoder, [tokenizer.identity(), objective.examples_of, *keys]


def build_store(sets: Mapping[str, Iterable[object]], tokenizer: Tokenizer, config: SFTConfig) -> ExampleStore:
    """Each set is rows in files, which are streamed, or anything that `rows_of` takes."""
    sources, limit = list(sets) if len(sets) > 1 else [""], config.max_samples
    files = [file for rows in sets.values() for file in _files_of(rows)]
    parts: list[_Rows] = [
        rows if isinstance(rows, FileRows | TrainingPart) and _files_of(rows) else list(islice(rows_of(rows), limit))
        for rows in sets.values()
    ]
    paths, watch = list(map(str, files)), FileWatch(files)
    encoder, encoder_identity = row_encoder(tokenizer, config)

    def build(open_part: Callable[[str], BinaryIO]) -> dict[str, Json]:
        named = zip(sources, parts, strict=True)
        chunks = (chunk for name, rows in named for chunk in chunks_of(name, islice(rows, limit)))
        outcomes = encode_chunks(encoder, chunks, config.preprocessing_num_workers)
        facts = _write(_with_progress(outcomes, config.disable_tqdm), sources, open_part)
        if changed := watch.changed_file():
            raise InputError(f"{changed}: the file changed while it was read; run again when it is complete")
        return {**facts, "paths": paths}

    given = sum(len(rows) for rows in parts if isinstance(rows, list))
    if not (files or config.pack_cached_folder or given >= _WORTH_CACHING):
        return ExampleStore(in_memory(build), sources, paths)
    entry = cached(config.pack_cached_folder, [list(map(_identity, parts)), limit, encoder_identity], build)
    entry.shared = bool(files)
    return ExampleStore(entry, sources, paths)


def _files_of(rows: object) -> list[Path]:
    rows = rows.whole if isinstance(rows, TrainingPart) else rows
    return rows.files if isinstance(rows, FileRows) and rows.can_be_read_again() else []


def _identity(rows: _Rows) -> Json:
    if isinstance(rows, TrainingPart):
        return [_identity(rows.whole), *rows.split]
    if isinstance(rows, FileRows):
        files = [(kind_of(file), digest_of(_blocks(file))) for file in rows.files]
        return [files, rows.config.only(RowKeys).model_dump()]
    return digest_of(_as_bytes(row) for row in rows)


def _blocks(file: Path) -> Iterator[bytes]:
    try:
        with file.open("rb") as content:
            yield from iter(partial(content.read, 1 << 20), b"")
    except OSError as error:
        raise InputError(f"{file}: cannot read the data file: {error.strerror}") from None


def _as_bytes(row: Row) -> bytes:
    def in_full(value: object) -> object:
        return (
            value.tolist() if hasattr(value, "tolist") else dict(value) if isinstance(value, Mapping) else repr(value)
        )

    spellings = [getattr(value, "text", None) for value in row.values()]
    return json.dumps([row.place, row.problem, row, spellings], default=in_full, skipkeys=True).encode()


def _with_progress(outcomes: Iterable[Outcome], is_quiet: bool) -> Iterator[Outcome]:
    with tqdm(desc="tokenizing", unit=" rows", delay=2, leave=False, disable=is_quiet or None) as bar:
        for outcome in outcomes:
            bar.update(outcome.rows)
            yield outcome


def _write(outcomes: Iterable[Outcome], sources: list[str], open_part: Callable[[str], BinaryIO]) -> dict[str, Json]:
    ids, trained, index, changes = map(open_part, ("ids", "trained", "index", "changes"))
    files: dict[str, int] = {}
    reasons: dict[str, int] = {}
    rows, start, notices = 0, 0, Tally()
    for outcome in outcomes:
        rows += outcome.rows
        notices.add(outcome.notices)
        records = []
        for e, digest in zip(outcome.examples, outcome.digests, strict=True):
            file, count = files.setdefault(e.file, len(files)), np.count_nonzero(e.trained)
            sizes = len(e), count, e.copied, e.tail
            records.append((start, e.line, e.row, digest, e.weight, *sizes, file, sources.index(e.source)))
            start += len(e)
            ids.write(e.ids.astype("<i4", copy=False).tobytes())
            trained.write(e.trained.tobytes())
        index.write(np.array(records, _INDEX).tobytes())
        numbered = [
            (line, FATES.index(fate), files.setdefault(file, len(files)), reasons.setdefault(reason, len(reasons)))
            for fate, file, line, reason in outcome.changes
        ]
        changes.write(np.array(numbered, _CHANGE).tobytes())
    return {"rows": rows, "files": list(files), "reasons": list(reasons), "notices": notices.to_json()}


def _after_move(file: str, moved: dict[str, str]) -> str:
    """A sheet's name may follow the path."""
    path, bracket, sheet = file.rpartition("[")
    return moved.get(file) or (moved[path] + bracket + sheet if path in moved else file)


class FileWatch:
    """Notices that a data file has changed while it is in use."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._stamps = {file: _stamp(file) for file in files}

    def changed_file(self) -> Path | None:
        return next((file for file, stamp in self._stamps.items() if _stamp(file) != stamp), None)


def _stamp(file: Path) -> tuple[int, int] | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
