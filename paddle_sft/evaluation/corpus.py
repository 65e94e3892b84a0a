"""A file as one model's tokens, ready to score: rows as they are, and a text as one stream cut into windows."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from paddle_sft.config.evaluation_keys import PerplexityKeys
from paddle_sft.data.examples import Example
from paddle_sft.data.tokenizer import Tokenizer
from paddle_sft.datasets.packed import PackedDataset
from paddle_sft.errors import InputError

# Neighbouring windows share a topic, so a long text gets long blocks, not more of them.
_MOST_BLOCKS = 30
# A text of fewer windows is cut inside them, as long as a block still has enough tokens.
_FEWEST_BLOCKS, _FEWEST_TOKENS = 5, 32
# `tokenizers` needs over 100 bytes a character while it works, so it is given a piece at a time.
_PIECE_CHARACTERS = 2**17
# Text on both sides of a piece, so that the tokens at its edges are those of the whole text.
_MARGIN_CHARACTERS = 2**12


class Examples(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Example: ...


@dataclass(frozen=True)
class Corpus:
    """The examples to score, and the groups that confidence intervals treat as independent.

    A group is a row, or a block of a text. It is the same row or block for every model, and may have no tokens.
    Taken in order, the examples' scored tokens fill one group after another.
    """

    examples: Examples
    # How many tokens are scored, `[examples]` and `[groups]`, and their UTF-8 bytes, `[groups]`.
    scored_by_example: np.ndarray
    scored_by_group: np.ndarray
    bytes_by_group: np.ndarray
    # Equal for two models only if they predict the same tokens.
    fingerprint: str
    # A fate such as "truncated" -> the "file:line" of each row that met it.
    changed_rows: dict[str, list[str]] = field(default_factory=dict)

    def part(self, indices: list[int]) -> "Corpus":
        scored = self.scored_by_example[indices]
        return Corpus([self.examples[i] for i in indices], scored, scored, np.zeros_like(scored), self.fingerprint)

    def group_finder(self) -> Callable[[int], np.ndarray]:
        """Gives, for the index of an example, the group of each of its scored tokens."""
        example_ends, group_ends = np.cumsum(self.scored_by_example), np.cumsum(self.scored_by_group)

        def groups_of(index: int) -> np.ndarray:
            end = example_ends[index]
            return np.searchsorted(group_ends, np.arange(end - self.scored_by_example[index], end), side="right")

        return groups_of


def fingerprint_of(arrays: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.astype("<i8").tobytes())
    return digest.hexdigest()


def row_corpus(dataset: PackedDataset) -> Corpus:
    examples = dataset.examples
    facts = [(example.row, example.trained.sum(), _trained_bytes(example, dataset)) for example in examples]
    rows, scored, sizes = np.array(facts, np.int64).T
    scored_by_row, bytes_by_row = (np.bincount(rows, part).astype(np.int64) for part in (scored, sizes))
    fingerprint = fingerprint_of(example.ids[example.trained] for example in examples)
    return Corpus(examples, scored, scored_by_row, bytes_by_row, fingerprint, dataset.changed_rows())


def _trained_bytes(example: Example, dataset: PackedDataset) -> int:
    """An end-of-turn token has no bytes: its spelling is the template's, not the answer's."""
    positions = np.flatnonzero(example.trained)
    spans = np.split(example.ids[positions], np.flatnonzero(np.diff(positions) > 1) + 1)
    return sum(len(dataset.tokenizer.decode(span.tolist(), skip_special_tokens=True).encode()) for span in spans)


@dataclass(frozen=True)
class Stream:
    ids: np.ndarray
    # Token i stands for the UTF-8 bytes of the text from `byte_ends[i - 1]` to `byte_ends[i]`.
    byte_ends: np.ndarray


class Windows:
    """Made on demand, since they may overlap. Each scores the tokens that no earlier one held, but not its first."""

    def __init__(self, ids: np.ndarray, file: str, length: int, stride: int) -> None:
        self._ids, self._file = ids, file
        starts = np.arange(1 + math.ceil(max(0, len(ids) - length) / stride)) * stride
        self._starts = starts[starts + 1 < len(ids)]
        self.ends = np.minimum(self._starts + length, len(ids))
        self.scored_from = np.maximum(self._starts + 1, np.concatenate([[0], self.ends[:-1]]))

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> Example:
        positions = np.arange(self._starts[index], self.ends[index])
        return Example(self._ids[positions], positions >= self.scored_from[index], self._file, 1)

    def scored_positions(self) -> np.ndarray:
        return np.concatenate([np.arange(start, end) for start, end in zip(self.scored_from, self.ends, strict=True)])


def text_corpora(
    text: str, file: str, tokenizers: Sequence[Tokenizer], window: int, keys: PerplexityKeys
) -> list[Corpus]:
    """One corpus a tokenizer. The first decides where `max_tokens` ends the text and where its blocks meet."""
    first = _tokenize(text, tokenizers[0], keys.max_tokens)
    streams = [first, *(_tokenize(text, other, last_byte=first.byte_ends[-1:].sum()) for other in tokenizers[1:])]
    # Tokens that share the last character also share its end, so the same tokenizer could seem to have more of them.
    streams = [first if _only_finishes_a_character(stream, first) else stream for stream in streams]
    if min(len(stream.ids) for stream in streams) < 2:
        raise InputError(f"{file}: the text has fewer than 2 tokens, so there is nothing to predict; give a longer one")
    windows = [Windows(stream.ids, file, window, keys.stride or window) for stream in streams]
    block_ends = first.byte_ends[_block_starts(windows[0], window) - 1]
    return [_corpus(stream, own_windows, block_ends) for stream, own_windows in zip(streams, windows, strict=True)]


def _block_starts(windows: Windows, length: int) -> np.ndarray:
    """The first token of every block but the first."""
    tokens = int(windows.ends[-1])
    count = min(_MOST_BLOCKS, len(windows), math.ceil(tokens / length))
    if count < (within_windows := min(_FEWEST_BLOCKS, tokens // _FEWEST_TOKENS)):
        return np.arange(1, within_windows) * tokens // within_windows
    return windows.ends[np.arange(1, count) * len(windows) // count - 1]


def _only_finishes_a_character(stream: Stream, first: Stream) -> bool:
    count = len(first.ids)
    return np.array_equal(stream.ids[:count], first.ids) and np.array_equal(stream.byte_ends[:count], first.byte_ends)


def _corpus(stream: Stream, windows: Windows, block_ends: np.ndarray) -> Corpus:
    positions = windows.scored_positions()
    ends = stream.byte_ends[positions]
    blocks, block_count = np.searchsorted(block_ends, ends), len(block_ends) + 1
    return Corpus(
        windows,
        scored_by_example=windows.ends - windows.scored_from,
        scored_by_group=np.bincount(blocks, minlength=block_count),
        bytes_by_group=np.bincount(blocks, ends - stream.byte_ends[positions - 1], block_count).astype(np.int64),
        fingerprint=fingerprint_of([stream.ids]),
    )


def _tokenize(text: str, tokenizer: Tokenizer, max_tokens: int | None = None, last_byte: float = math.inf) -> Stream:
    """As transformers does it: a BOS first if the model uses one, and no EOS."""
    bos = np.array(tokenizer.encode(tokenizer.text_prefix), np.int32)
    pieces, count = [Stream(bos, np.zeros(len(bos), np.int64))], len(bos)
    for piece in _pieces(text, tokenizer):
        pieces.append(piece)
        count += len(piece.ids)
        if count >= (max_tokens or math.inf) or (piece.byte_ends > last_byte).any():
            break
    byte_ends = np.maximum.accumulate(np.concatenate([piece.byte_ends for piece in pieces]))[:max_tokens]
    kept = int((byte_ends <= last_byte).sum())
    return Stream(np.concatenate([piece.ids for piece in pieces])[:kept], byte_ends[:kept])


def _pieces(text: str, tokenizer: Tokenizer) -> Iterator[Stream]:
    bytes_before = 0
    for start in range(0, len(text), _PIECE_CHARACTERS):
        lead = min(start, _MARGIN_CHARACTERS)
        with_margins = text[start - lead : start + _PIECE_CHARACTERS + _MARGIN_CHARACTERS]
        ((ids, offsets),) = tokenizer.encode_with_offsets([with_margins])
        starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
        own = (starts >= lead) & (starts < lead + _PIECE_CHARACTERS)
        byte_of = _byte_offsets(with_margins)
        yield Stream(np.array(ids, np.int32)[own], byte_of[ends[own]] - byte_of[lead] + bytes_before)
        bytes_before += len(text[start : start + _PIECE_CHARACTERS].encode())


def _byte_offsets(text: str) -> np.ndarray:
    """Where each character starts in UTF-8, and where the last one ends."""
    encoded = np.frombuffer(text.encode(), np.uint8)
    is_continuation = encoded & 0xC0 == 0x80
    return np.append(np.flatnonzero(~is_continuation), len(encoded))
