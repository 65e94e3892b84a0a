"""`lazy`: packs from rows that are read as they are needed, and never counted beforehand."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, count, islice

import numpy as np

from paddle_sft.config.settings import SettingError, SFTConfig
from paddle_sft.data.encoding import FATES, Change, Outcome, RowEncoder, chunks_of
from paddle_sft.data.examples import Example
from paddle_sft.data.notices import Tally, report_notices
from paddle_sft.data.packing import pack_in_order, pack_tightly
from paddle_sft.data.readers import FileRows, rows_of
from paddle_sft.data.tokenizer import Tokenizer
from paddle_sft.datasets.holding_out import ChosenRows
from paddle_sft.datasets.ordering import shares_of
from paddle_sft.datasets.packed import LISTED, check_weights, named_sets, nothing_left
from paddle_sft.datasets.store import FileWatch, row_encoder
from paddle_sft.datasets.workers import encode_chunks
from paddle_sft.errors import InputError

logger = logging.getLogger(__name__)

# Examples are shuffled and packed this many at a time.
WINDOW = 4096
_NEED_ALL_ROWS = ("validation_split", "reverse_order", "group_by_length")
_INTERVALS = ("evaluation_strategy", "save_strategy", "logging_strategy")


class RowStream:
    """An iterator of packs. At its end it starts again, if the rows can be read again.

    Only the first rank reads it: a copy that is pickled has no rows.
    """

    def __init__(self, rows: Iterable[object], tokenizer: Tokenizer, config: SFTConfig) -> None:
        sets = named_sets(rows, tokenizer)
        _check_keys(config)
        self.config, self.tokenizer = config, tokenizer.configured(config)
        self.sources = list(sets) if len(sets) > 1 else []
        self._shares = shares_of(self.sources, config)
        self._counts = Counter[str]()
        self._first_changes: dict[str, list[Change]] = {fate: [] for fate in FATES}
        self._notices = Tally()
        # The count with which each notice was last logged.
        self._reported: dict[str, int] = {}
        self._has_read_all = False
        on_disk = (
            rows for rows in map(_source_of, sets.values()) if isinstance(rows, FileRows) and rows.can_be_read_again()
        )
        self._watch = FileWatch(file for rows in on_disk for file in rows.files)
        self._packs = self._all_passes({name if self.sources else "": rows for name, rows in sets.items()})
        # Bad rows at the start are found now, before the model loads.
        self._next_pack: list[Example] | None = next(self._packs)
        check_weights(self._notices, self._counts["rows"] - self._counts["skipped_rows"], config)
        self.report_notices()

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_packs": None}

    def take(self, count: int) -> list[list[Example]]:
        """Fewer only at the very end."""
        packs: list[list[Example]] = []
        try:
            while len(packs) < count and self._next_pack is not None:
                packs.append(self._next_pack)
                self._next_pack = next(self._packs, None)
        finally:
            # Also in place of a complaint about a row, which a half-written file would cause.
            self._refuse_changed_files()
        self.report_notices(recount=self._has_read_all)
        return packs

    def report_notices(self, recount: bool = False) -> None:
        """Logs the new ones. With `recount`, also those that more rows have by now."""
        counts = self._notices.counts()
        due = [
            text for text, n in counts.items() if text not in self._reported or (recount and self._reported[text] != n)
        ]
        report_notices(f"so far, {self._notices.line(text, self._counts['rows'])}" for text in due)
        self._reported |= {text: counts[text] for text in due}

    def has_ended(self) -> bool:
        return self._next_pack is None

    def stat(self) -> dict[str, int | float]:
        """Of the rows that were read so far, each counted once. Reading is up to a window ahead of training."""
        return {name: self._counts[name] for name in ("rows", *(f"{fate}_rows" for fate in FATES))}

    def changed_rows(self) -> dict[str, list[str]]:
        """Only the first few of each kind."""
        return {fate: [f"{c.file}:{c.line}" for c in changes] for fate, changes in self._first_changes.items()}

    def _refuse_changed_files(self) -> None:
        if changed := self._watch.changed_file():
            raise InputError(
                f"{changed}: the file changed during the run, and under lazy the rows are read as they are needed; "
                "put the old file back to go on from the last checkpoint, or start a new run"
            ) from None

    def _all_passes(self, sets: Mapping[str, Iterable[object]]) -> Iterator[list[Example]]:
        encoder = row_encoder(self.tokenizer, self.config)[0]
        for number in count():
            own = [self._examples(encoder, name, rows, counted=not number) for name, rows in sets.items()]
            if self._shares is not None:
                again = [self._repeated(encoder, name, rows) for name, rows in sets.items()]
                examples = _by_shares(own, again, self._shares)
            else:
                examples = chain.from_iterable(own) if self.config.no_shuffle else _in_turns(own)
            packs = self._packed(examples, number)
            if (first := next(packs, None)) is None:
                if number:
                    return
                changes = self._first_changes["dropped"] + self._first_changes["skipped"]
                raise nothing_left(next(iter(changes), None), self._counts["rows"], self.config)
            yield first
            yield from packs
            self._has_read_all = True
            if not all(map(_can_be_read_again, sets.values())):
                return

    def _repeated(self, encoder: RowEncoder, name: str, rows: Iterable[object]) -> Iterator[Example]:
        while _can_be_read_again(rows) and (first := next(again := self._examples(encoder, name, rows), None)):
            yield from chain([first], again)

    def _examples(
        self, encoder: RowEncoder, name: str, rows: Iterable[object], counted: bool = False
    ) -> Iterator[Example]:
        chunks = chunks_of(name, islice(rows_of(rows), self.config.max_samples))
        for outcome in encode_chunks(encoder, chunks, self.config.preprocessing_num_workers or 1):
            if counted:
                self._count(outcome)
            yield from outcome.examples

    def _count(self, outcome: Outcome) -> None:
        self._counts["rows"] += outcome.rows
        for change in outcome.changes:
            self._counts[f"{change.fate}_rows"] += 1
            if len(self._first_changes[change.fate]) < LISTED:
                self._first_changes[change.fate].append(change)
                logger.warning("%s %s:%d: %s", change.fate, change.file, change.line, change.reason)
        self._notices.add(outcome.notices)

    def _packed(self, examples: Iterator[Example], number: int) -> Iterator[list[Example]]:
        config, left_over = self.config, list[Example]()
        random = np.random.RandomState([config.order_seed, number])
        while window := left_over + (fresh := list(islice(examples, WINDOW))):
            packs = [[index] for index in range(len(window))]
            if config.packing:
                pack = pack_in_order if config.no_shuffle else pack_tightly
                packs = pack([len(example) for example in window], config.max_length)
            # The last pack may have room for what comes next.
            left_over = [window[index] for index in packs.pop()] if config.packing and len(fresh) == WINDOW else []
            for chosen in range(len(packs)) if config.no_shuffle else random.permutation(len(packs)):
                yield [window[index] for index in packs[chosen]]


def _check_keys(config: SFTConfig) -> None:
    if config.max_steps <= 0:
        raise SettingError("max_steps", "is missing; under lazy the data has no length, so set the number of updates")
    for name in _NEED_ALL_ROWS:
        if getattr(config, name):
            raise SettingError(name, "needs all rows at once, which lazy does not have; remove one of the two")
    for name in _INTERVALS:
        if getattr(config, name) == "epoch":
            raise SettingError(name, "cannot be epoch under lazy, which has no epochs; use steps")


def _source_of(rows: Iterable[object]) -> Iterable[object]:
    return rows.whole if isinstance(rows, ChosenRows) else rows


def _can_be_read_again(rows: Iterable[object]) -> bool:
    rows = _source_of(rows)
    return rows.can_be_read_again() if isinstance(rows, FileRows) else not isinstance(rows, Iterator)


def _in_turns(sets: Iterable[Iterator[Example]]) -> Iterator[Example]:
    going = list(sets)
    while going:
        for examples in list(going):
            if example := next(examples, None):
                yield example
            else:
                going.remove(examples)


def _by_shares(own: list[Iterator[Example]], again: list[Iterator[Example]], shares: np.ndarray) -> Iterator[Example]:
    """The set that is furthest behind its share comes next, until each has been through once."""
    taken, unfinished = np.zeros(len(own)), set(range(len(own)))
    while True:
        source = int(((taken + 0.5) / shares).argmin())
        if not (example := next(own[source], None)):
            unfinished.discard(source)
            if not unfinished:
                return
            example = next(again[source], None)
        taken[source] += 1 if example else np.inf
        if example:
            yield example
