"""The rows of the files that a path stands for."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paddle_sft.config.hub import downloading_into
from paddle_sft.config.settings import SFTConfig
from paddle_sft.config.token_keys import RowKeys
from paddle_sft.data.readers.kinds import file_rows
from paddle_sft.data.readers.locate import files_of
from paddle_sft.data.rows import TOO_LARGE, Row
from paddle_sft.errors import InputError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class FileRows:
    """Each iteration reads the files again and holds only a few rows. A row that cannot be read has a `problem`."""

    files: list[Path]
    config: RowKeys

    def __iter__(self) -> Iterator[Row]:
        is_empty, first_bad = True, None
        for file in self.files:
            for row in file_rows(file, self.config):
                is_empty = False
                if row.problem and not self.config.skip_bad_rows:
                    first_bad = row if first_bad is None else first_bad
                    # Callers read ahead of the row that they judge, which is slow among rows of this size.
                    if row.problem == TOO_LARGE:
                        first_bad.checked()
                yield row
        if is_empty:
            raise InputError(f"{self.files[0]}: the file has no rows")

    def can_be_read_again(self) -> bool:
        return all(file.is_file() for file in self.files)

    def as_list(self) -> list[Row]:
        """Under `skip_bad_rows` the unreadable rows stay, for the data set to count."""
        return [row if self.config.skip_bad_rows else row.checked() for row in self]


def load_dataset(path: str | Path, split: str = "train", **settings: Any) -> list[Row]:
    """The rows of a file or a pattern, or of one split of a folder or a hub data set: train, dev or test.

    Its settings are `encoding`, `sample_by`, `skip_bad_rows`, `download_hub`, `cache_dir` and the `*_field` keys.
    """
    config = SFTConfig(**settings)
    with downloading_into(config.cache_dir, config.download_hub if "download_hub" in settings else None):
        rows = FileRows(files_of(path, split), config).as_list()
    for row in rows:
        if row.problem:
            logger.warning("skipped %s: %s", row.place, row.problem)
    return [row for row in rows if not row.problem]
