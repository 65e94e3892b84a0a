"""A folder's tokenizer, from `tokenizer.json`, or else from `tokenizer.model` or `vocab.json` and `merges.txt`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from paddle_sft.config.hub import SENTENCEPIECE_MODEL, read_json_object
from paddle_sft.errors import InputError
from paddle_sft.files import Json, JsonObject

# The class with which transformers takes `tokenizer.json` as it stands.
_PLAIN_CLASS = "PreTrainedTokenizerFast"
# Classes that only split at added tokens and run SentencePiece, and whether they put a BOS before a text.
_SENTENCEPIECE_CLASSES = {
    **dict.fromkeys(["", "LlamaTokenizer", "GemmaTokenizer", "PreTrainedTokenizer", "TokenizersBackend"], True),
    **dict.fromkeys(["Ernie4_5_Tokenizer", "Ernie4_5Tokenizer"], False),
}
_GPT2_CLASS = "GPT2Tokenizer"
# For a folder that names no class.
_USUAL_CLASSES = {
    **dict.fromkeys(["gpt2", "opt"], _GPT2_CLASS),
    **dict.fromkeys(["ernie4_5", "ernie4_5_moe"], "Ernie4_5_Tokenizer"),
}
_STANDARD_TOKENS = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
_FLAGS = ("lstrip", "rstrip", "single_word", "normalized", "special")
_REMEDY = "to write a tokenizer.json, load the tokenizer with transformers and call save_pretrained"


@dataclass(frozen=True)
class StoredTokenizer:
    backend: Tokenizer
    # The content of `tokenizer.json`, and of `tokenizer_config.json`.
    definition: str
    settings: JsonObject
    # The content of `tokenizer.model`. Servers and PaddleFormers read it in place of `tokenizer.json`.
    sentencepiece: bytes | None


def can_read(folder: Path) -> bool:
    """Whether `read_tokenizer` knows the kind of the tokenizer in `folder`."""
    if (folder / "tokenizer.json").exists():
        return True
    name = _class_of(folder, _settings_in(folder))
    file = SENTENCEPIECE_MODEL if name in _SENTENCEPIECE_CLASSES else "vocab.json" if name == _GPT2_CLASS else None
    return file is not None and (folder / file).exists()


def read_tokenizer(folder: Path) -> StoredTokenizer:
    file, pieces, settings = folder / "tokenizer.json", folder / SENTENCEPIECE_MODEL, _settings_in(folder)
    if file.is_file():
        try:
            definition = file.read_text(encoding="utf-8-sig")
            backend = Tokenizer.from_str(definition)
        except Exception as error:  # `tokenizers` raises nothing narrower.
            raise InputError(f"{file}: cannot read the tokenizer ({error}); restore the file") from None
    else:
        backend, settings = _converted(folder, settings)
        definition = backend.to_str()
    return StoredTokenizer(backend, definition, settings, pieces.read_bytes() if pieces.is_file() else None)


def settings_to_save(settings: JsonObject, backend: Tokenizer, has_sentencepiece: bool) -> JsonObject:
    """For a folder that has `tokenizer.json`, and neither a class's own code nor `added_tokens.json`."""
    if "auto_map" in settings or str(settings.get("tokenizer_class")).startswith("Ernie4_5"):
        settings = _with_plain_class(settings)
    if not has_sentencepiece:
        return settings
    # Readers of `tokenizer.model` learn the added tokens from here.
    listed = settings.get("added_tokens_decoder") or {}
    added = {
        str(number): {"content": token.content, **{flag: getattr(token, flag) for flag in _FLAGS}}
        for number, token in sorted(backend.get_added_tokens_decoder().items())
        if str(number) in listed or not token.normalized or backend.model.id_to_token(number) is None
    }
    return {**settings, "added_tokens_decoder": added}


def named_tokens(settings: Mapping[str, Json]) -> dict[str, str]:
    tokens = {name: _text_of(value) for name, value in settings.items() if name.endswith("_token")}
    return {name: token for name, token in tokens.items() if isinstance(token, str)}


def _text_of(token: Json) -> Json:
    return token.get("content") if isinstance(token, dict) else token


def _settings_in(folder: Path) -> JsonObject:
    return {
        **read_json_object(folder / "special_tokens_map.json", optional=True),
        **read_json_object(folder / "tokenizer_config.json", optional=True),
    }


def _class_of(folder: Path, settings: JsonObject) -> str:
    if not (name := settings.get("tokenizer_class")):
        config = read_json_object(folder / "config.json", optional=True)
        name = config.get("tokenizer_class") or _USUAL_CLASSES.get(str(config.get("model_type")), "")
    return str(name).removesuffix("Fast")


def _with_plain_class(settings: JsonObject) -> JsonObject:
    kept = {name: value for name, value in settings.items() if name != "auto_map"}
    # Left to itself, that class also gives `token_type_ids`, which `generate` refuses.
    return {**kept, "tokenizer_class": _PLAIN_CLASS, "model_input_names": ["input_ids", "attention_mask"]}


def _converted(folder: Path, settings: JsonObject) -> tuple[Tokenizer, JsonObject]:
    name, pieces = _class_of(folder, settings), folder / SENTENCEPIECE_MODEL
    if name in _SENTENCEPIECE_CLASSES and pieces.is_file():
        backend, defaults = _from_sentencepiece(pieces, settings, name)
    elif name == _GPT2_CLASS and (folder / "vocab.json").is_file():
        backend, defaults = _from_merges(folder, settings)
    elif pieces.is_file():
        raise InputError(f"{folder}: tokenizer_class {name} is not implemented for {pieces.name}; {_REMEDY}")
    else:
        raise InputError(f"{folder / 'tokenizer.json'} is missing; {_REMEDY}")
    settings = {**defaults, **settings}
    _check_tokens(folder, settings)
    _add_tokens(folder, backend, settings)
    # Their flags are now the backend's.
    settings = _with_plain_class({**settings, **named_tokens(settings)})
    for key in settings.keys() & _TOKEN_LISTS:
        if isinstance(settings[key], list):
            settings[key] = list(map(_text_of, settings[key]))
    if name == _GPT2_CLASS:
        settings.pop("added_tokens_decoder", None)
    _add_around_text(backend, settings)
    return backend, settings


def _from_sentencepiece(path: Path, settings: JsonObject, class_name: str) -> tuple[Tokenizer, JsonObject]:
    from paddle_sft.data.sentencepiece_model import converted, read_sentencepiece  # Protobuf takes a while to import.

    model = read_sentencepiece(path)
    if settings.get("add_prefix_space") is False:
        model.normalizer_spec.add_dummy_prefix = False
    backend = converted(path, model, spaces_every_part=settings.get("legacy") is not False)
    ids = {f"{role}_token": getattr(model.trainer_spec, f"{role}_id") for role in ("bos", "eos", "unk", "pad")}
    named = {name: model.pieces[number].piece for name, number in ids.items() if 0 <= number < len(model.pieces)}
    return backend, {**named, "add_bos_token": _SENTENCEPIECE_CLASSES[class_name] and "bos_token" in named}


def _from_merges(folder: Path, settings: JsonObject) -> tuple[Tokenizer, JsonObject]:
    vocabulary, file = read_json_object(folder / "vocab.json"), folder / "merges.txt"
    if not all(isinstance(number, int) and number >= 0 for number in vocabulary.values()):
        raise InputError(f"{folder / 'vocab.json'}: each token needs a whole number; restore the file")
    try:
        lines = file.read_text(encoding="utf-8-sig").split("\n")
        merges = [tuple(line.split()) for line in lines if line.strip() and not line.startswith("#version")]
        backend = Tokenizer(models.BPE(vocabulary, merges))
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise InputError(f"{file}: is missing, or does not fit vocab.json ({error}); restore both files") from None
    if not merges:
        raise InputError(f"{file}: holds no merges; restore the file")
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")))
    backend.decoder = decoders.ByteLevel()
    return backend, dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>")


def _is_text(token: Json) -> bool:
    """JSON can spell half of a surrogate pair, which is no character."""
    return isinstance(token, str) and not any("\ud800" <= character <= "\udfff" for character in token)


def _check_tokens(folder: Path, settings: JsonObject) -> None:
    for key, value in settings.items():
        if problem := _problem_with(key, value, settings):
            is_newer = key in read_json_object(folder / "tokenizer_config.json", optional=True)
            file = folder / ("tokenizer_config.json" if is_newer else "special_tokens_map.json")
            raise InputError(f"{file}: {key}: {problem}; correct it, or restore the file")


def _problem_with(key: str, value: Json, settings: JsonObject) -> str | None:
    if key in _TOKEN_LISTS and value:
        tokens = list(value.values()) if isinstance(value, dict) else value
        if not isinstance(tokens, list) or not all(_is_text(_text_of(token)) for token in tokens):
            return "should be a list of tokens, each of valid text"
    elif (key in _STANDARD_TOKENS and value) or (key.endswith("_token") and isinstance(_text_of(value), str)):
        if not _is_text(_text_of(value)):
            return "should be valid text"
        if key in ("bos_token", "eos_token") and not _text_of(value) and settings.get(f"add_{key}"):
            return f"is empty, but add_{key} asks for it"
    return None


def _add_tokens(folder: Path, backend: Tokenizer, settings: JsonObject) -> None:
    """As transformers' Python classes do: each is found in the text as it was written, before the model sees that."""
    named, known = named_tokens(settings), backend.get_added_tokens_decoder()
    lists = [value.values() if isinstance(value, dict) else value or [] for value in map(settings.get, _TOKEN_LISTS)]
    special = [*filter(None, map(named.get, _STANDARD_TOKENS)), *(str(_text_of(t)) for one in lists for t in one)]
    # Such as ERNIE's `sys_start_token`.
    special += [token for token in named.values() if backend.token_to_id(token) is not None]
    all_special = {*special, *named.values(), *(token.content for token in known.values() if token.special)}
    listed = sorted(_listed_tokens(folder, settings), key=lambda one: one[0])
    tokens = {}
    for _, text, flags in listed:
        is_special = text in all_special or bool(flags.get("special"))
        # SentencePiece's own runs of spaces are found once the spaces are marked.
        if is_special or "▁" not in text or backend.token_to_id(text) is None:
            strips = {flag: bool(flags.get(flag)) for flag in ("lstrip", "rstrip", "single_word")}
            tokens[text] = AddedToken(text, **strips, normalized=False, special=is_special)
    for text in special:
        tokens.setdefault(text, AddedToken(text, normalized=False, special=True))
    backend.add_tokens(list(tokens.values()))
    for number, text, _ in listed:
        if (given := backend.token_to_id(text)) != number:
            raise InputError(
                f"{folder}: the added token {text!r} is listed as {number}, but the vocabulary makes it {given}; "
                "restore the tokenizer's files, or put the model's own tokenizer.json beside them"
            )


def _listed_tokens(folder: Path, settings: JsonObject) -> Iterator[tuple[int, str, JsonObject]]:
    """The id, text and flags of each. As in transformers, `added_tokens.json` counts only without the newer list."""
    newer = settings.get("added_tokens_decoder")
    file = folder / ("tokenizer_config.json" if newer else "added_tokens.json")
    older = {} if newer else read_json_object(file, optional=True)
    try:
        tokens = [(int(number), flags["content"], flags) for number, flags in (newer or {}).items()]
        tokens += [(int(number), text, {}) for text, number in older.items()]
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
        raise InputError(f"{file}: each added token needs a text and a whole number; restore the file") from None
    for number, text, flags in tokens:
        if not _is_text(text):
            key = f"added_tokens_decoder.{number}" if newer else ascii(text)
            raise InputError(f"{file}: {key}: should be valid text; correct it, or restore the file")
        yield number, text, flags


def _add_around_text(backend: Tokenizer, settings: JsonObject) -> None:
    named = named_tokens(settings)
    ends = {
        role: named[key] for role in ("bos", "eos") if (key := f"{role}_token") in named and settings.get(f"add_{key}")
    }
    parts = [part for part in ("bos", "$A", "eos") if part in ("$A", *ends)]
    tokens = [{"id": role, "ids": [backend.token_to_id(text)], "tokens": [text]} for role, text in ends.items()]
    pair = [*parts, *(f"{part.replace('$A', '$B')}:1" for part in parts)]
    backend.post_processor = processors.TemplateProcessing(parts, pair, tokens)
