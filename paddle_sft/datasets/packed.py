"""`PackedDataset`: rows, tokenized, fitted into `max_length` and grouped into packs."""

import hashlib
import logging
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from paddle_sft.config.settings import SettingError, SFTConfig, config_from
from paddle_sft.config.token_keys import LengthKeys, RowKeys
from paddle_sft.data.batch import Batch
from paddle_sft.data.chat.formats import NO_WEIGHT_NOTICE
from paddle_sft.data.chat.token_rows import IGNORED_LABEL
from paddle_sft.data.encoding import FATES, Change
from paddle_sft.data.examples import Example
from paddle_sft.data.notices import Tally, report_notices
from paddle_sft.data.tokenizer import Tokenizer
from paddle_sft.datasets.ordering import make_packs, shares_of
from paddle_sft.datasets.store import build_store
from paddle_sft.errors import InputError

__all__ = ["IGNORED_LABEL", "PackedDataset", "evaluation_config", "fingerprint_bytes", "named_sets"]

logger = logging.getLogger(__name__)

# A message lists at most this many rows.
LISTED = 20


class PackedDataset:
    """Rows as packs of whole examples that do not see each other.

    `rows` is a list, a torch-style data set or loader, or a mapping from names to those. Settings come from `config`,
    from keywords such as `max_length=1024`, or both. Without a config, packing is on.
    """

    def __init__(
        self,
        rows: Iterable[object] | Mapping[str, Iterable[object]],
        tokenizer: Tokenizer,
        config: SFTConfig | None = None,
        **settings: Any,
    ) -> None:
        sets = named_sets(rows, tokenizer)
        self.config = config = config_from(config or SFTConfig(packing=True), settings)
        self.sources = list(sets) if len(sets) > 1 else []
        shares_of(self.sources, config)
        self.tokenizer = tokenizer.configured(config)
        self.examples = build_store(sets, self.tokenizer, config)
        self._report()
        self.packs = make_packs(self.examples, self.sources, config, config.pack_cached_folder)

    def __len__(self) -> int:
        return len(self.packs)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        """One pack, with no padding: `input_ids`, `labels` and `position_ids` `[tokens]`, and `lengths` `[examples]`.

        `labels` are not shifted, and are -100 where a token is not trained.
        """
        batch = Batch.of(self.examples_of(index))
        labels = np.full_like(batch.input_ids, IGNORED_LABEL)
        labels[batch.scored + 1] = batch.targets
        return {
            "input_ids": batch.input_ids,
            "labels": labels,
            "position_ids": np.concatenate([np.arange(length) for length in batch.lengths]),
            "lengths": np.array(batch.lengths),
        }

    @property
    def cache_hit(self) -> bool:
        return self.examples.entry.was_found

    def examples_of(self, pack: int) -> list[Example]:
        return [self.examples[index] for index in self.packs[pack]]

    def pack_lengths(self) -> np.ndarray:
        lengths = self.examples.records["length"][self.packs.members].astype(np.int64)
        return np.add.reduceat(lengths, self.packs.edges[:-1])

    def stat(self) -> dict[str, int | float]:
        """`rows` are those that were read, kept or not. Tokens are those of one epoch."""
        tokens = int(self.pack_lengths().sum())
        return {
            "rows": self.examples.row_count,
            "tokens": tokens,
            "trained_tokens": int(self.examples.records["trained"][self.packs.members].sum(dtype=np.int64)),
            "packs": len(self),
            "mean_example_length": tokens / len(self.packs.members),
            "mean_pack_length": tokens / len(self),
            "packing_efficiency": tokens / int(self.pack_lengths().clip(min=self.config.max_length).sum()),
            **{f"{fate}_rows": self.examples.count_of(fate) for fate in FATES},
        }

    def changed_rows(self) -> dict[str, list[str]]:
        """The `file:line` of each row that was truncated, split, dropped or skipped."""
        return {fate: [f"{change.file}:{change.line}" for change in self.examples.changes(fate)] for fate in FATES}

    def notices(self) -> list[str]:
        """What rows have that is neither trained nor context, each with its count and its first `file:line`."""
        return self.examples.notices.lines(self.examples.row_count)

    def require_weights(self) -> None:
        """Refuses a `weight_field` that no row has."""
        store = self.examples
        check_weights(store.notices, store.row_count - store.count_of("skipped"), self.config)

    def fingerprint(self) -> str:
        """Differs whenever a token, a mask, a weight or a pack does."""
        return self._fingerprint

    @cached_property
    def _fingerprint(self) -> str:
        digest = hashlib.sha256()
        for pack in range(len(self)):
            digest.update(fingerprint_bytes(self.examples_of(pack)))
        return digest.hexdigest()

    def _report(self) -> None:
        store = self.examples
        if not len(store):
            first = next(iter(store.changes("dropped", 1) or store.changes("skipped", 1)), None)
            raise nothing_left(first, store.row_count, self.config)
        for fate in FATES:
            first_changes = store.changes(fate, LISTED)
            _report_changes(fate, first_changes, store.count_of(fate), store.row_count, self.config)
        report_notices(self.notices())
        if not store.records["weight"].any():
            raise SettingError("weight_field", f"is 0 in every row from {store.place(0)} on, which leaves no loss")


def named_sets(rows: Iterable[object], tokenizer: Tokenizer) -> Mapping[str, Iterable[object]]:
    """Rows as a user gives them, by the name of their set. A single set has an empty name."""
    if not isinstance(tokenizer, Tokenizer):
        raise InputError(f"tokenizer: expected the one that load_model returns, got {type(tokenizer).__name__}")
    if not isinstance(rows, Mapping):
        return {"": rows}
    if not rows or any(isinstance(value, str | int | float | None) for value in rows.values()):
        raise InputError("expected a list of rows, such as load_dataset returns, or names for such lists; got one dict")
    return {str(name): value for name, value in rows.items()}


def fingerprint_bytes(pack: list[Example]) -> bytes:
    sizes = np.array([len(pack), *map(len, pack)], "<i8").tobytes()
    weights = np.array([example.weight for example in pack], "<f8")
    # Checkpoints hold the fingerprint of unweighted data without them.
    sizes += weights.tobytes() if (weights != 1).any() else b""
    return sizes + b"".join(example.ids.astype("<i4").tobytes() + example.trained.tobytes() for example in pack)


def evaluation_config(config: SFTConfig) -> SFTConfig:
    """Evaluation takes each row once, in file order, and has its own row limit."""
    in_order = {"no_shuffle": True, "reverse_order": False, "group_by_length": False, "dataset_weights": None}
    return config.replace(max_samples=config.max_eval_samples, lazy=False, **in_order)


def _report_changes(fate: str, first: Sequence[Change], count: int, rows: int, config: LengthKeys) -> None:
    if count and fate == "skipped":
        lines = [f"\n  {change.file}:{change.line}: {change.reason}" for change in first[:LISTED]]
        more = "\n  ...; `paddle-sft inspect --json` lists all" if count > LISTED else ""
        logger.warning("%d of %d rows are bad and were skipped:%s%s", count, rows, "".join(lines), more)
    elif count:
        places = ", ".join(f"{change.file}:{change.line}" for change in first[:3]) + (", ..." if count > 3 else "")
        message = "%d of %d rows are longer than max_length (%d) and were %s: %s"
        logger.warning(message, count, rows, config.max_length, fate, places)


def check_weights(notices: Tally, usable_rows: int, config: RowKeys) -> None:
    """For training rows only, since held-out ones often have no weights."""
    if 0 < usable_rows == notices.counts().get(NO_WEIGHT_NOTICE):
        raise SettingError("weight_field", f'no training row has a value in "{config.weight_field}"; check its name')


def nothing_left(first: Change | None, rows: int, config: LengthKeys) -> InputError:
    if first is None:
        return InputError("the data set has no rows")
    if first.fate == "skipped":
        return InputError(f"{first.file}:{first.line}: {first.reason} (none of the {rows} rows is left to use)")
    return InputError(
        f"{first.file}:{first.line}: this row and all other good ones are longer than "
        f"max_length ({config.max_length}); raise it, or set overlong to truncate"
    )
