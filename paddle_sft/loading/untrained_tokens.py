"""Finding tokens that pretraining never saw, such as the chat markers of a base model. Nothing here imports Paddle."""

from collections.abc import Sequence

import numpy as np

from paddle_sft.models.model_files import ModelFiles
from paddle_sft.models.shapes import table_names
from paddle_sft.models.spec import ModelSpec

# As a share of a typical row's distance from the mean. In SmolLM2, unseen markers are within 0.03 of another row,
# markers that were tuned afterwards 0.13 or more from any, and words 0.35 or more.
_TWIN_DISTANCE = 0.07
_ROWS_AT_ONCE = 4096


def untrained_among(tokens: Sequence[int], files: ModelFiles, architecture: ModelSpec) -> list[int]:
    """Training sets a token's row apart. Rows that it never saw all get the same updates, or none, and end as twins."""
    tokens = [token for token in tokens if token < architecture.vocab_size]
    tables = [name for name in table_names(architecture) if tokens and name in files.shapes]
    found = [_has_twin(tokens, files, name) for name in tables]
    return [token for index, token in enumerate(tokens) if any(of_table[index] for of_table in found)]


def _has_twin(tokens: list[int], files: ModelFiles, table: str) -> np.ndarray:
    def rows(start: int, count: int) -> np.ndarray:
        return files.read(table, (slice(start, start + count), slice(None))).astype(np.float32)

    size = files.shapes[table][0]
    # The first rows are those of frequent tokens.
    sample = rows(0, _ROWS_AT_ONCE)
    centre = sample.mean(0)
    spread = np.median(np.linalg.norm(sample - centre, axis=1))
    own = np.concatenate([rows(token, 1) for token in tokens])
    # A row of zeros needs no twin.
    nearest, own = np.square(own).sum(1), own - centre
    for start in range(0, size, _ROWS_AT_ONCE):
        others = rows(start, _ROWS_AT_ONCE) - centre
        squares = np.square(own).sum(1)[:, None] + np.square(others).sum(1) - 2 * own @ others.T
        squares[np.array(tokens)[:, None] == np.arange(start, start + len(others))] = np.inf
        nearest = np.fmin(nearest, np.nanmin(squares, axis=1))
    return nearest < (_TWIN_DISTANCE * spread) ** 2
