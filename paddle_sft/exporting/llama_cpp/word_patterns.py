"""The ways in which llama.cpp cuts a text into words for byte-level BPE. A file names one; it cannot bring its own."""

from typing import NamedTuple

import regex

from paddle_sft.files import JsonObject

_ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DEEPSEEK = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"""
    + _SPACES
)


def _by_letters(number: str, letters: str = r"\p{L}", no_sign: str = r"\p{L}") -> str:
    return rf"{_ENDINGS}|{_LEAD}{letters}+|{number}| ?[^\s{no_sign}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(number: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class Cutting(NamedTuple):
    # Each cuts what the one before it leaves.
    patterns: tuple[str, ...]
    # A word that is a token is taken whole.
    ignores_merges: bool = False


# By the value of `tokenizer.ggml.pre`.
CUTTINGS = {
    "gpt-2": Cutting((_GPT2,)),
    "smollm": Cutting((_DIGIT, _GPT2)),
    "llama-bpe": Cutting((_by_letters(_DIGITS),), ignores_merges=True),
    "dbrx": Cutting((_by_letters(_DIGITS),)),
    "qwen2": Cutting((_by_letters(_DIGIT),)),
    "qwen35": Cutting((_by_letters(_DIGIT, r"[\p{L}\p{M}]", r"\p{L}\p{M}"),)),
    "deepseek-v3": Cutting((_DIGITS, "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+", _DEEPSEEK)),
    "gpt-4o": Cutting((_by_case(_DIGITS, _ENDINGS + "?"),)),
    "tekken": Cutting((_by_case(_DIGIT),), ignores_merges=True),
}


def cutting_name(steps: list[JsonObject], ignores_merges: bool) -> str | None:
    """For the steps of a pre-tokenizer in `tokenizer.json`."""
    patterns = tuple(pattern for pattern in map(_pattern_of, steps) if pattern != "")
    names = [name for name, cutting in CUTTINGS.items() if cutting.patterns == patterns]
    # Merging nearly always arrives at a word's own token, so the patterns count for more. The check has the last word.
    return min(names, key=lambda name: CUTTINGS[name].ignores_merges != ignores_merges, default=None)


def is_cut_otherwise(steps: list[JsonObject], text: str) -> bool:
    """In the patterns that go by case, llama.cpp knows only the case of ASCII, and takes no mark for part of a word."""
    for pattern in filter(None, map(_pattern_of, steps)):
        theirs = pattern.replace(_UPPER, r"[^\P{L}a-z]").replace(_LOWER, r"[^\P{L}A-Z]")
        if theirs != pattern and regex.findall(theirs, text) != regex.findall(pattern, text):
            return True
    return False


def _pattern_of(step: JsonObject) -> str | None:
    """Empty for a step that cuts nothing, and None for one that no pattern describes."""
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return _GPT2 if step.get("use_regex", True) else ""
        case {"type": "Digits", "individual_digits": True}:
            return _DIGIT
        case {"type": "Split", "pattern": {"Regex": str(pattern)}}:
            # Our patterns leave no gaps, so to keep only their matches is to isolate them.
            if step["behavior"] == "Isolated" or (step["behavior"] == "Removed" and step["invert"]):
                return pattern.replace("\r", r"\r").replace("\n", r"\n")
    return None
