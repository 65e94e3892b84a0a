"""A tokenizer as the keys of a GGUF file: its tokens, how they merge, its template and its stop tokens."""

import json
import re
from collections.abc import Collection, Iterable
from typing import Any, NoReturn

import gguf
from gguf import Keys, TokenType

from paddle_sft.data.chat.conversation import Conversation
from paddle_sft.data.templates.habits import QUESTION
from paddle_sft.data.tokenizer import Tokenizer
from paddle_sft.errors import InputError
from paddle_sft.exporting.llama_cpp.chat_template import file_template
from paddle_sft.exporting.llama_cpp.stop_tokens import STOP_TEXTS, stop_keys
from paddle_sft.exporting.llama_cpp.word_patterns import cutting_name
from paddle_sft.files import JsonObject

SPACE = "▁"
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
# In a model of such a name, llama.cpp drops the white space after every added token but these.
STRIPPING_NAME, NEVER_STRIPPING = re.compile("phi-?3", re.IGNORECASE), ("<unk>", "<s>", "<|endoftext|>")


def check_vocabulary(tokenizer: Tokenizer) -> None:
    """Refuses a tokenizer of a kind that llama.cpp does not have."""
    _Vocabulary(tokenizer)


def add_vocabulary(
    writer: gguf.GGUFWriter, tokenizer: Tokenizer, vocab_size: int, stop_token_ids: Collection[int]
) -> None:
    """Call it after `writer.add_name`: llama.cpp goes by the model's name too, so this may have to change it."""
    vocabulary = _Vocabulary(tokenizer)
    stops = {number for number in (*stop_token_ids, *tokenizer.stop_token_ids()) if 0 <= number < vocab_size}
    tokens, types = vocabulary.listed(vocab_size, stops)
    writer.add_tokenizer_model(vocabulary.model)
    writer.add_tokenizer_pre(vocabulary.pre)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    if vocabulary.model == "llama":
        writer.add_token_scores(vocabulary.scores(tokens))
    else:
        # llama.cpp insists on a merge. No byte-level text has this one.
        writer.add_token_merges([" ".join(pair) for pair in vocabulary.merges] or [f"{SPACE} {SPACE}"])
    writer.add_add_space_prefix(vocabulary.adds_space)
    writer.add_add_bos_token(vocabulary.adds_bos)
    writer.add_add_eos_token(False)
    # Without a BOS, llama.cpp would take whichever token is number 1 or 11.
    writer.add_bos_token_id(tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id)
    for key, number in (
        (Keys.Tokenizer.UNK_ID, tokenizer.unk_token_id),
        (Keys.Tokenizer.PAD_ID, tokenizer.pad_token_id),
    ):
        if number is not None and number < vocab_size:
            writer.add_uint32(key, number)
    for key, number in stop_keys(tokens, tokenizer.eos_token_id, stops).items():
        writer.add_uint32(key, number)
    writer.add_chat_template(file_template(tokenizer))
    _fit_name(writer, strips_like_phi3(vocabulary.added.values()))


def added_bos(tokenizer: Tokenizer) -> str:
    """What an engine puts before each prompt by itself."""
    return str(tokenizer.bos_token) if _Vocabulary(tokenizer).adds_bos else ""


def definition_of(tokenizer: Tokenizer) -> Any:
    """The content of `tokenizer.json`, with every default filled in."""
    return json.loads(tokenizer._backend.to_str())


def strips_like_phi3(added: Iterable[JsonObject]) -> bool:
    """Whether most added tokens swallow the white space after them, and those that llama.cpp then needs are there."""
    strips, needed = {token["content"]: token["rstrip"] for token in added}, {*NEVER_STRIPPING, "</s>"}
    others = [strips[text] for text in strips.keys() - needed]
    return strips.keys() >= needed and 2 * sum(others) > len(others)


def _fit_name(writer: gguf.GGUFWriter, strips: bool) -> None:
    given = writer.kv_data[0].pop(Keys.General.NAME, None)
    name = given.value if given else ""
    if not strips:
        name = STRIPPING_NAME.sub(lambda found: f"{found[0][:3]} 3", name)
    elif not STRIPPING_NAME.search(name):
        name = f"{name} (Phi-3)".lstrip()
    writer.add_name(name)


class _Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        definition = definition_of(tokenizer)
        model = definition["model"]
        if model["type"] != "BPE":
            _refuse(f"is of type {model['type']}, not BPE")
        if model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
            _refuse("marks the parts of a word")
        self._tokenizer, self._ids = tokenizer, model["vocab"]
        self.added = {token["id"]: token for token in definition["added_tokens"]}
        self.merges = [tuple(pair.split(" ") if isinstance(pair, str) else pair) for pair in model["merges"]]
        # llama.cpp puts its BOS before every prompt, in place of the template's. So the template decides.
        self._prompt = tokenizer.render_prompt(Conversation([QUESTION]))
        self.adds_bos = bool(tokenizer.text_prefix) and self._prompt.startswith(tokenizer.text_prefix)
        normalizers = steps_of(definition["normalizer"], "normalizers")
        cuts = steps_of(definition["pre_tokenizer"], "pretokenizers")
        if any(step["type"] == "ByteLevel" for step in cuts):
            self.model, self.adds_space = "gpt2", False
            self.pre = _byte_level_name(normalizers, cuts, model["ignore_merges"])
        elif model["byte_fallback"] and all(token in self._ids for token in BYTE_TOKENS):
            self.adds_space = self._adds_space(normalizers, cuts)
            # Gemma 4's kind has the merges themselves, where the older has only scores. It always adds a BOS.
            starts_with_bos = bool(tokenizer.bos_token) and self._prompt.startswith(str(tokenizer.bos_token))
            is_gemma4 = "<turn|>" in self._ids and starts_with_bos and not self.adds_space
            self.model, self.pre = "gemma4" if is_gemma4 else "llama", "default"
            self.adds_bos |= is_gemma4
        else:
            _refuse("is neither byte-level nor has a token for each byte")

    def listed(self, size: int, stops: Collection[int]) -> tuple[list[str], list[TokenType]]:
        """The text and the type of each row of the embedding."""
        entries = {number: (text, TokenType.NORMAL) for text, number in self._ids.items()}
        if self.model != "gpt2":
            entries |= {self._ids[text]: (text, TokenType.BYTE) for text in BYTE_TOKENS}
        # Qwen's `</s>` is such a leftover, which no text gives. llama.cpp would find it in HTML, and stop at it.
        for text in STOP_TEXTS & self._ids.keys():
            if self._ids[text] not in (*stops, *self._tokenizer.encode(text)):
                del entries[self._ids[text]]
        for number, token in self.added.items():
            text = token["content"]
            if token["special"] or number in stops:
                is_unknown = self.model == "llama" and number == self._tokenizer.unk_token_id
                entries[number] = text, TokenType.UNKNOWN if is_unknown and number not in stops else TokenType.CONTROL
            elif self.model == "gpt2" or SPACE not in text:
                entries[number] = text, TokenType.USER_DEFINED
            elif token["normalized"] or text not in self._ids:
                # llama.cpp looks for added tokens before it marks the spaces.
                entries[number] = text.replace(SPACE, " ") if token["normalized"] else text, TokenType.USER_DEFINED
        rows = [entries.get(number, (f"[PAD{number}]", TokenType.UNUSED)) for number in range(size)]
        return [text for text, _ in rows], [kind for _, kind in rows]

    def scores(self, tokens: list[str]) -> list[float]:
        """llama.cpp joins the two neighbours that make the token of the highest score: that of the earliest merge."""
        ranks: dict[str, int] = {}
        for left, right in self.merges:
            ranks.setdefault(left + right, len(ranks))
        return [-float(ranks.get(token, len(ranks))) for token in tokens]

    def _adds_space(self, normalizers: list[JsonObject], cuts: list[JsonObject]) -> bool:
        """llama.cpp puts a space at the start and after every added token, or nowhere."""
        adds, marks = False, False
        for step in (*normalizers, *cuts):
            match step:
                case {"type": "Prepend", "prepend": "▁"}:
                    adds = True
                case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                    marks = True
                case {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme}:
                    starts_with_text = self._tokenizer.encode(self._prompt)[0] not in self.added
                    adds, marks = adds or scheme == "always" or (scheme == "first" and starts_with_text), True
                case {"type": "Split", "pattern": {"String": " "}} if marks:
                    pass  # Gemma's, which finds no space left.
                case {"type": "Replace", "pattern": {"Regex": str(pattern)}} if pattern.startswith(rf"\A{SPACE}(?="):
                    pass  # Ours, for the added tokens of a SentencePiece model.
                case _:
                    _refuse(f"has the step {step['type']}")
        if not marks:
            _refuse(f"does not write a space as {SPACE}")
        return adds


def _byte_level_name(normalizers: list[JsonObject], cuts: list[JsonObject], ignores_merges: bool) -> str:
    # llama.cpp leaves NFC out, which nearly all text is in already.
    if other := next((step for step in normalizers if step["type"] != "NFC"), None):
        _refuse(f"has the normalizer {other['type']}")
    return cutting_name(cuts, ignores_merges) or _refuse("has a pre_tokenizer of none of the known families")


def steps_of(part: Any, key: str) -> list[JsonObject]:
    if part and part["type"] == "Sequence":
        return [step for inner in part[key] for step in steps_of(inner, key)]
    return [part] if part else []


def _refuse(reason: str) -> NoReturn:
    raise InputError(
        f"the model's tokenizer {reason}, so a GGUF file would give other tokens; set export_format to huggingface"
    )
