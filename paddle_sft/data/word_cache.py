"""Encoding each distinct word once, for the tokenizers where that provably changes nothing.

Their patterns never look behind, and end a token wherever a run of ASCII letters or of digits meets other ASCII.
So a text can be cut there, unless that is inside an added token, and its parts give the same tokens as the whole.
"""

import re
from array import array
from itertools import chain
from typing import Any

import numpy as np
import tokenizers

# Token ids, and the characters that each covers, as `[tokens, 2]`.
Located = tuple[np.ndarray, np.ndarray]

# An added token that holds no place to cut, or that no other can overlap.
_HARMLESS_TOKEN = re.compile("[^A-Za-z0-9]+|<[^<]*>")
# Those of Llama 3 and of Qwen.
KNOWN_PATTERNS = [
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    + digits
    + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}{1,3}", r"\p{N}")
]
# About 20 MB.
_MOST_WORDS, _LONGEST_WORD = 100_000, 48


def locate_tokens(backend: tokenizers.Tokenizer, text: str) -> Located:
    encoding = backend.encode(text, add_special_tokens=False)
    offsets = np.fromiter(chain.from_iterable(encoding.offsets), np.int64, 2 * len(encoding))
    return np.array(encoding.ids, np.int32), offsets.reshape(-1, 2)


def can_cut_into_words(definition: dict[str, Any]) -> bool:
    """`definition` is the content of `tokenizer.json`."""
    splitter = definition.get("pre_tokenizer") or {}
    *before, last = splitter.get("pretokenizers") or [splitter]
    known = [
        [{"type": "Split", "pattern": {"Regex": p}, "behavior": "Isolated", "invert": False}] for p in KNOWN_PATTERNS
    ]
    has_own_pattern = last.get("use_regex", True) and all(step["type"] == "Digits" for step in before)
    return (
        definition.get("normalizer") in (None, {"type": "NFC"})
        and (last.get("type"), last.get("add_prefix_space")) == ("ByteLevel", False)
        and (has_own_pattern or before in known)
        and not definition["model"].get("dropout")
        and not any(
            token["lstrip"]
            or token["rstrip"]
            or token["single_word"]
            or not _HARMLESS_TOKEN.fullmatch(token["content"])
            for token in definition.get("added_tokens", [])
        )
    )


class WordCache:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend, self._words = backend, _Words(backend)
        added = sorted((token.content for token in backend.get_added_tokens_decoder().values()), key=len, reverse=True)
        tag = "|".join([*(re.escape(token) for token in added if token.startswith("<")), "<"])
        # It matches wherever it starts, so it never backtracks into a tag.
        word = rf"[^A-Za-z0-9<]*(?:(?:{tag})[^A-Za-z0-9<]*)*(?:[A-Za-z]+|[0-9]+|\Z)"
        self._word = re.compile(rf"{word}(?:(?=[^\0-\x7f]){word})*")

    def locate_tokens(self, text: str) -> Located:
        # Text in other scripts has few places to cut, and its parts seldom come again.
        if len(text.encode("ascii", "ignore")) < 0.9 * len(text):
            return locate_tokens(self._backend, text)
        try:
            joined = b"".join(map(self._words.__getitem__, self._word.findall(text)))
        except _UncoveredEndError:
            return locate_tokens(self._backend, text)
        records = np.frombuffer(joined, np.intc).reshape(-1, 3)
        offsets = np.empty((2, len(records)), np.int64)
        offsets[0], offsets[1] = records[:, 2], records[:, 1]
        np.subtract(np.add.accumulate(offsets[1], out=offsets[1]), offsets[0], out=offsets[0])
        return records[:, 0].astype(np.int32), offsets.T


class _UncoveredEndError(Exception):
    """A word's last token ends before the word does, as when the vocabulary lacks a byte."""


class _Words(dict[str, bytes]):
    """For each token of a word: its id, how far it ends after the token before, and how many characters it covers."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend

    def __missing__(self, word: str) -> bytes:
        encoding, numbers, reached = self._backend.encode(word, add_special_tokens=False), array("i"), 0
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            numbers.extend((token, end - reached, end - start))
            reached = end
        if reached != len(word):
            raise _UncoveredEndError
        if len(word) <= _LONGEST_WORD:
            if len(self) >= _MOST_WORDS:
                self.clear()
            self[word] = numbers.tobytes()
        return numbers.tobytes()
