"""What llama.cpp makes of a GGUF file's tokenizer and template, worked out from the file alone."""

import re
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any

import gguf
import tokenizers
from gguf import Keys, TokenType
from tokenizers import Regex, models, pre_tokenizers

from paddle_sft.data.chat.conversation import Conversation
from paddle_sft.data.templates.template import ChatTemplate
from paddle_sft.errors import InputError
from paddle_sft.exporting.llama_cpp.chat_template import DATE_FORMAT
from paddle_sft.exporting.llama_cpp.stop_tokens import STOP_KEYS, stops_of
from paddle_sft.exporting.llama_cpp.vocabulary import BYTE_TOKENS, NEVER_STRIPPING, SPACE, STRIPPING_NAME
from paddle_sft.exporting.llama_cpp.word_patterns import CUTTINGS

_KEYS = Keys.Tokenizer
_FOUND_WHOLE = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
_Encoder = Callable[[str], list[int]]


class FileTokenizer:
    def __init__(self, path: Path) -> None:
        self._path, self._fields = path, gguf.GGUFReader(path).fields
        self._tokens: list[str] = self._read(_KEYS.LIST)
        self._ids = {token: number for number, token in enumerate(self._tokens)}
        self._stops = stops_of(self._ids, {key: self._read(key) for key in STOP_KEYS if key in self._fields})
        kinds = zip(self._tokens, self._read(_KEYS.TOKEN_TYPE), strict=True)
        whole = [token for token, kind in kinds if kind in _FOUND_WHOLE]
        self._whole = sorted(whole, key=lambda token: -len(token.encode()))
        self._strips = bool(Keys.General.NAME in self._fields and STRIPPING_NAME.search(self._read(Keys.General.NAME)))
        self._bos, model = self._read(_KEYS.BOS_ID), self._read(_KEYS.MODEL)
        self._adds_bos = self._read(_KEYS.ADD_BOS) or model == "gemma4"
        self._encode = {"gpt2": self._byte_level, "llama": self._by_scores, "gemma4": self._by_lines}[model]()
        named = {"bos_token": self._tokens[self._bos], "eos_token": self._tokens[self._read(_KEYS.EOS_ID)]}
        self._template = ChatTemplate(self._read(_KEYS.CHAT_TEMPLATE), named, str(path))

    def prompt(self, chat: Conversation) -> str:
        """Without the BOS that `tokenize` adds."""
        given = {"enable_thinking": True, "date_string": datetime.now().strftime(DATE_FORMAT), **chat.variables}
        text = self._template.render(Conversation(chat.messages, chat.tools, given), for_generation=True)
        return text.removeprefix(self._tokens[self._bos]) if self._adds_bos else text

    def tokenize(self, text: str) -> list[int]:
        parts: list[str | int] = [text]
        for token in self._whole:
            if token in text:
                parts = [piece for part in parts for piece in self._cut(part, token)]
        ids = [
            number
            for part in parts
            if part != ""
            for number in ([part] if isinstance(part, int) else self._encode(part))
        ]
        return [self._bos] * self._adds_bos + ids + [self._read(_KEYS.EOS_ID)] * self._read(_KEYS.ADD_EOS)

    def stop_token_ids(self) -> set[int]:
        return self._stops

    def _cut(self, part: str | int, token: str) -> list[str | int]:
        if isinstance(part, int):
            return [part]
        spaces = r"\s*" if self._strips and token not in NEVER_STRIPPING else ""
        first, *rest = re.split(re.escape(token) + spaces, part, flags=re.ASCII)
        return [first, *(piece for text in rest for piece in (self._ids[token], text))]

    def _read(self, key: str) -> Any:
        if key not in self._fields:
            raise InputError(f"{self._path}: has no {key}; export it again")
        return self._fields[key].contents()

    def _merging(self, **options: bool) -> tokenizers.Tokenizer:
        pairs = [(merge[: (cut := merge.index(" ", 1))], merge[cut + 1 :]) for merge in self._read(_KEYS.MERGES)]
        merges = [pair for pair in pairs if all(part in self._ids for part in (*pair, "".join(pair)))]
        return tokenizers.Tokenizer(models.BPE(self._ids, merges, **options))

    def _byte_level(self) -> _Encoder:
        if (cutting := CUTTINGS.get(self._read(_KEYS.PRE))) is None:
            raise InputError(f"{self._path}: only llama.cpp knows its {_KEYS.PRE}; export it again")
        backend = self._merging(ignore_merges=cutting.ignores_merges)
        cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in cutting.patterns]
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([*cuts, as_bytes])
        return lambda text: backend.encode(text).ids

    def _by_lines(self) -> _Encoder:
        backend = self._merging(byte_fallback=True)

        def encode_run(run: str) -> list[int]:
            return [self._ids[run]] if run[0] == "\n" and run in self._ids else backend.encode(run).ids

        return lambda text: [n for run in re.findall("[^\n]+|\n+", text.replace(" ", SPACE)) for n in encode_run(run)]

    def _by_scores(self) -> _Encoder:
        # llama.cpp merges as SentencePiece does. Protobuf takes a while to import.
        from sentencepiece import SentencePieceProcessor
        from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec

        model, kinds, of_bytes = ModelProto(), ModelProto.SentencePiece, set(BYTE_TOKENS)
        model.trainer_spec.model_type, model.trainer_spec.byte_fallback = TrainerSpec.BPE, True
        model.normalizer_spec.add_dummy_prefix = self._read(_KEYS.ADD_PREFIX)
        model.normalizer_spec.remove_extra_whitespaces = False
        for token, score in zip(self._tokens, self._read(_KEYS.SCORES), strict=True):
            model.pieces.add(piece=token, score=score, type=kinds.BYTE if token in of_bytes else kinds.NORMAL)
        model.pieces.add(piece="\ufdd0", type=kinds.UNKNOWN)
        return SentencePieceProcessor(model_proto=model.SerializeToString()).encode
