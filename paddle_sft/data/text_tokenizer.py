"""`TextTokenizer`: a model's tokenizer and its special tokens, with the calls of PaddleNLP's tokenizers."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, SupportsInt

import numpy as np
import tokenizers
from numpy.typing import ArrayLike

from paddle_sft.config.hub import read_json_object
from paddle_sft.data.chat.token_rows import IGNORED_LABEL
from paddle_sft.data.tokenizer_sources import named_tokens, read_tokenizer
from paddle_sft.errors import InputError, require_paddle

# What fills each field that has a value for every token. `input_ids` are filled with the pad token.
_FILLERS = {"attention_mask": 0, "labels": IGNORED_LABEL, "position_ids": 0, "token_type_ids": 0}
# transformers writes a huge `model_max_length` for a model that has no limit.
_NO_LIMIT = 10**18


class BatchEncoding(dict[str, Any]):
    """`input_ids`, `attention_mask` and so on, as lists, arrays or tensors. Each is also an attribute."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class TextTokenizer:
    """Turns plain text into token ids and back. It knows nothing of conversations."""

    def __init__(self, folder: Path, new_special_tokens: Sequence[str] = ()) -> None:
        stored = read_tokenizer(folder)
        self._backend, self._definition, self._settings = stored.backend, stored.definition, stored.settings
        self._sentencepiece = stored.sentencepiece
        if new_special_tokens:
            self._backend.add_special_tokens(list(new_special_tokens))
            self._definition = self._backend.to_str()
        self._backend.no_truncation()
        self._backend.no_padding()
        # Counted once, since the backend copies its whole vocabulary to count it.
        self._size: int = self._backend.get_vocab_size()
        # GPT-2 names its EOS only by id, in config.json.
        eos_id = read_json_object(folder / "config.json", optional=True).get("eos_token_id")
        if "eos_token" not in self._settings and isinstance(eos_id, int) and 0 <= eos_id < len(self):
            self._settings["eos_token"] = self._backend.id_to_token(eos_id)
        self._special_tokens = named_tokens(self._settings)
        self.eos_token = self._special_tokens.get("eos_token", "")
        self.eos_token_id: int = self._backend.token_to_id(self.eos_token)
        if self.eos_token_id is None:
            raise InputError(f"{folder / 'tokenizer_config.json'}: set eos_token to the token that ends a text")
        self.bos_token, self.unk_token = self._special_tokens.get("bos_token"), self._special_tokens.get("unk_token")
        self.bos_token_id: int | None = self._backend.token_to_id(self.bos_token or "")
        self.unk_token_id: int | None = self._backend.token_to_id(self.unk_token or "")
        pad_id = self._backend.token_to_id(self._special_tokens.get("pad_token", ""))
        self.pad_token_id: int = self.eos_token_id if pad_id is None else pad_id
        self.padding_side: str = self._settings.get("padding_side") or "right"
        self.truncation_side: str = self._settings.get("truncation_side") or "right"
        limit = self._settings.get("model_max_length")
        self.model_max_length = int(min(limit, _NO_LIMIT)) if limit and isinstance(limit, int | float) else _NO_LIMIT
        self._ids_before, self._ids_after = self._ids_around_text()
        # The BOS, if the model expects one at the start of a text.
        self.text_prefix = (self.bos_token or "") if self._ids_before[:1] == [self.bos_token_id] else ""
        # The post-processor would add a second BOS after the template's, and trims white space out of offsets.
        self._backend.post_processor = tokenizers.processors.ByteLevel(trim_offsets=False)

    def __len__(self) -> int:
        return self._size

    def __call__(
        self,
        text: str | Sequence[str],
        *,
        add_special_tokens: bool = True,
        padding: bool | str = False,
        truncation: bool | str | None = None,
        max_length: int | None = None,
        padding_side: str | None = None,
        pad_to_multiple_of: int | None = None,
        return_tensors: str | None = None,
        return_attention_mask: bool | None = None,
        **options: object,
    ) -> BatchEncoding:
        """`input_ids` and `attention_mask`: lists, or `[texts, length]` with `return_tensors` "pd" or "np".

        `add_special_tokens` adds what the model's own tokenizer would, which is usually a BOS or nothing.
        """
        refuse_options("tokenizer", options)
        texts = [text] if isinstance(text, str) else text
        if not (isinstance(texts, Sequence) and all(isinstance(one, str) for one in texts)):
            raise InputError("tokenizer: expected a text or a list of texts; for messages, use apply_chat_template")
        before, after = (self._ids_before, self._ids_after) if add_special_tokens else ([], [])
        limit = self._truncation_limit(truncation, max_length, padding) - len(before) - len(after)
        rows = [before + self._truncated(self.encode(one), limit) + after for one in texts]
        inputs = {"input_ids": rows[0] if isinstance(text, str) and not return_tensors else rows}
        return self.pad(
            inputs, padding, max_length, padding_side, pad_to_multiple_of, return_attention_mask, return_tensors
        )

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """Unlike a call, it adds no token unless it is asked to: chat templates write their own."""
        ids = self._backend.encode(text, add_special_tokens=False).ids
        return self._ids_before + ids + self._ids_after if add_special_tokens else ids

    def decode(self, ids: Iterable[SupportsInt] | int, skip_special_tokens: bool = False, **options: object) -> str:
        """The -100 with which labels are padded is left out."""
        refuse_options("decode", options)
        numbers = _plain(ids)
        tokens = [
            token for token in map(int, [numbers] if isinstance(numbers, int) else numbers) if token != IGNORED_LABEL
        ]
        return self._backend.decode(tokens, skip_special_tokens=skip_special_tokens)

    def batch_decode(
        self, sequences: Iterable[ArrayLike], skip_special_tokens: bool = False, **options: object
    ) -> list[str]:
        """A text for each row of a list, or of an array or a tensor `[rows, length]`."""
        refuse_options("batch_decode", options)
        return [self.decode(row, skip_special_tokens) for row in _plain(sequences)]

    def pad(
        self,
        encoded_inputs: Mapping[str, ArrayLike] | Sequence[Mapping[str, ArrayLike]],
        padding: bool | str = True,
        max_length: int | None = None,
        padding_side: str | None = None,
        pad_to_multiple_of: int | None = None,
        return_attention_mask: bool | None = None,
        return_tensors: str | None = None,
        **options: object,
    ) -> BatchEncoding:
        """Brings a list of items, or a mapping of lists, to one length. `labels` are padded with -100.

        `padding` is true or "longest", "max_length", or false. Fields that are not per token pass through.
        """
        refuse_options("pad", options)
        if isinstance(encoded_inputs, Mapping):
            fields = {name: _plain(value) for name, value in encoded_inputs.items()}
        else:
            names = encoded_inputs[0] if encoded_inputs else ["input_ids"]
            fields = {name: [item[name] for item in encoded_inputs] for name in names}
        if "input_ids" not in fields:
            raise InputError(f"pad: needs input_ids, and got {', '.join(fields) or 'nothing'}")
        is_batch = len(fields["input_ids"]) > 0 and np.ndim(fields["input_ids"][0]) > 0
        fields = {name: list(map(_plain, value if is_batch else [value])) for name, value in fields.items()}
        if return_attention_mask is not False:
            fields.setdefault("attention_mask", [[1] * len(ids) for ids in fields["input_ids"]])
        width = self._padded_length(max(map(len, fields["input_ids"])), padding, max_length, pad_to_multiple_of)
        is_left = _is_left("padding_side", padding_side or self.padding_side)
        for name, filler in {"input_ids": self.pad_token_id, **_FILLERS}.items():
            if name in fields:
                fields[name] = [_padded(name, row, width, filler, is_left) for row in fields[name]]
        return BatchEncoding(
            {name: _converted(name, rows if is_batch else rows[0], return_tensors) for name, rows in fields.items()}
        )

    @property
    def pad_token(self) -> str:
        """The EOS, if the model names no other."""
        return self._backend.id_to_token(self.pad_token_id)

    @pad_token.setter
    def pad_token(self, token: str) -> None:
        if (number := self._backend.token_to_id(token or "")) is None:
            raise InputError(f"pad_token: {token!r} is no token; give it to load_model in new_special_tokens")
        self.pad_token_id, self._settings = number, {**self._settings, "pad_token": token}

    @property
    def vocab_size(self) -> int:
        """Without the added tokens, which `len` counts too."""
        return self._backend.get_vocab_size(with_added_tokens=False)

    def get_vocab(self) -> dict[str, int]:
        return self._backend.get_vocab()

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> int | list[int | None] | None:
        """What is no token gets `unk_token_id`, which may be None."""

        def id_of(token: str) -> int | None:
            number = self._backend.token_to_id(token)
            return self.unk_token_id if number is None else number

        return id_of(tokens) if isinstance(tokens, str) else list(map(id_of, tokens))

    def convert_ids_to_tokens(self, ids: ArrayLike, skip_special_tokens: bool = False) -> str | list[str]:
        if isinstance(numbers := _plain(ids), int):
            return self._backend.id_to_token(numbers)
        added = self._backend.get_added_tokens_decoder() if skip_special_tokens else {}
        return [self._backend.id_to_token(n) for n in map(int, numbers) if not (n in added and added[n].special)]

    def _ids_around_text(self) -> tuple[list[int], list[int]]:
        """What the post-processor of `tokenizer.json` adds. `add_bos_token` and `add_eos_token` overrule it."""
        probe = self._backend.encode(self.eos_token)
        own = [index for index, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        before, after = probe.ids[: own[0]], probe.ids[own[-1] + 1 :]
        if (adds_bos := self._settings.get("add_bos_token")) is not None and self.bos_token_id is not None:
            before = [self.bos_token_id] if adds_bos else []
        if (adds_eos := self._settings.get("add_eos_token")) is not None:
            after = [self.eos_token_id] if adds_eos else []
        return before, after

    def _truncation_limit(self, truncation: bool | str | None, max_length: int | None, padding: bool | str) -> int:
        if truncation not in (None, False, True, "do_not_truncate", "longest_first", "only_first"):
            raise InputError(f"truncation: {truncation!r} is not implemented; use true or false")
        # As in PaddleNLP, `max_length` alone truncates.
        cuts = not padding and max_length is not None if truncation is None else truncation
        if cuts in (False, "do_not_truncate"):
            return _NO_LIMIT
        return self.model_max_length if max_length is None else max_length

    def _truncated(self, ids: list[int], limit: int) -> list[int]:
        if limit < 0:
            raise InputError("max_length: leaves no room for the special tokens; raise it")
        return ids[max(0, len(ids) - limit) :] if _is_left("truncation_side", self.truncation_side) else ids[:limit]

    def _padded_length(self, longest: int, padding: bool | str, max_length: int | None, multiple: int | None) -> int:
        """0 for no padding."""
        lengths = {False: 0, "do_not_pad": 0, True: longest, "longest": longest}
        lengths["max_length"] = max_length or self.model_max_length
        # PaddleNLP's `PaddingStrategy` has these names as its values.
        if (length := lengths.get(getattr(padding, "value", padding))) is None:
            raise InputError(f'padding: {padding!r} is not implemented; use true, false or "max_length"')
        if length >= _NO_LIMIT:
            raise InputError('padding: "max_length" needs max_length, since this tokenizer names no limit')
        return length + -length % (multiple or 1)


def refuse_options(call: str, options: Mapping[str, object]) -> None:
    """For options that PaddleNLP has and we do not. One that is switched off asks for nothing."""
    for name, value in options.items():
        if value is not None and value is not False and name != "verbose":
            raise InputError(f"{call}: {name} is not implemented; remove it")


def _plain(value: Any) -> Any:
    """An array or a tensor as nested lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def _is_left(name: str, side: str) -> bool:
    if side not in ("left", "right"):
        raise InputError(f'{name}: should be "left" or "right", got {side!r}')
    return side == "left"


def _padded(name: str, row: Sequence[int], width: int, filler: int, is_left: bool) -> Sequence[int]:
    # A classifier's item has one number as its `labels`.
    if not isinstance(row, Sequence) or len(row) >= width:
        return row
    if row and isinstance(row[0], Sequence):
        raise InputError(f"pad: {name} should have one number for each token; pad it in your own collator")
    filling = [filler] * (width - len(row))
    return [*filling, *row] if is_left else [*row, *filling]


def _converted(name: str, values: ArrayLike, kind: str | None) -> Any:
    if kind is None:
        return values
    if kind not in ("pd", "np"):
        raise InputError(f'return_tensors: {kind!r} is not implemented; use "pd" or "np"')
    try:
        array = np.array(values, np.int64 if name == "input_ids" else None)
    except ValueError:
        raise InputError(f"return_tensors: the rows of {name} differ in length; set padding or truncation") from None
    if kind == "np":
        return array
    if array.dtype.kind not in "biuf":
        raise InputError(f"return_tensors: {name} does not hold numbers; remove it from the items")
    require_paddle()
    import paddle

    return paddle.to_tensor(array, "float32" if array.dtype.kind == "f" else None)
