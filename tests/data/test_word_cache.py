"""Encoding word by word gives the ids and offsets of encoding the whole text."""

import json

import numpy as np
import pytest
import tokenizers
from tokenizers import AddedToken, Regex, models, normalizers, trainers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Metaspace, Sequence, Split

from paddle_sft.data import word_cache
from paddle_sft.data.word_cache import KNOWN_PATTERNS, WordCache, can_cut_into_words, locate_tokens

TAGS = ["<|im_end|>", "<|im_end|>>", "<t1>", "<a b>"]
PIECES = [*"aabsS1120  \n\r\t'.<>|_-", "'re", "'ll", "   ", "im", "<|im_", "\x1c", *TAGS] * 4
PIECES += ["é", "e\u0301", "你", "٣", "²", "\xa0", "\u2028", "😀", "\x04"]
BYTES = ByteLevel(add_prefix_space=False, use_regex=False)
KINDS = {
    "gpt2": {"pre_tokenizer": ByteLevel(add_prefix_space=False)},
    "smollm2": {"pre_tokenizer": Sequence([Digits(True), ByteLevel(add_prefix_space=False)])},
    "llama3": {"pre_tokenizer": Sequence([Split(Regex(KNOWN_PATTERNS[0]), "isolated"), BYTES])},
    "qwen": {
        "pre_tokenizer": Sequence([Split(Regex(KNOWN_PATTERNS[1]), "isolated"), BYTES]),
        "normalizer": normalizers.NFC(),
    },
}


def texts(seed):
    random = np.random.default_rng(seed)
    return ["".join(PIECES[i] for i in random.integers(len(PIECES), size=random.integers(40))) for _ in range(1500)]


def trained(added=(*TAGS, "\t\t"), **parts):
    """It merges whatever its pattern lets it, so a cut in a wrong place shows. Like SmolLM2, it lacks a byte."""
    backend = tokenizers.Tokenizer(models.BPE())
    for name, part in parts.items():
        setattr(backend, name, part)
    corpus = [text.replace("\x04", "") for text in texts(0)]
    backend.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=3000, show_progress=False))
    backend.add_tokens(list(added))
    return backend


def differs(backend):
    cache = WordCache(backend)
    return [
        text
        for text in texts(1)
        if not all(map(np.array_equal, cache.locate_tokens(text), locate_tokens(backend, text)))
    ]


@pytest.mark.parametrize("kind", KINDS)
def test_known_tokenizers_give_the_same_tokens_and_offsets(kind, monkeypatch):
    monkeypatch.setattr(word_cache, "_MOST_WORDS", 500)
    backend = trained(**KINDS[kind])
    assert can_cut_into_words(json.loads(backend.to_str()))
    assert differs(backend) == []


@pytest.mark.parametrize(
    "change",
    [
        {"pre_tokenizer": BYTES},
        {"pre_tokenizer": Metaspace()},
        {"pre_tokenizer": ByteLevel(add_prefix_space=True)},
        {"pre_tokenizer": Sequence([Split(Regex(r"\w+"), "isolated"), BYTES])},
        {"normalizer": normalizers.Prepend("_")},
        {"added": ["a1"]},
        {"added": [AddedToken("<t1>", single_word=True)]},
    ],
)
def test_tokenizers_that_would_differ_are_not_cut(change):
    backend = trained(**{**KINDS["gpt2"], **change})
    assert differs(backend)
    assert not can_cut_into_words(json.loads(backend.to_str()))
