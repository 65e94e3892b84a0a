"""A `tokenizer.json` for PaddleNLP's folders, which often hold only a SentencePiece model or a list of merges."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash
from tokenizers import AddedToken, Tokenizer

from paddle_sft.config.hub import SENTENCEPIECE_MODEL, read_json_object
from paddle_sft.data.tokenizer_sources import can_read
from paddle_sft.errors import InputError, require_paddle
from paddle_sft.files import replacing, user_cache, write_text

if TYPE_CHECKING:
    from paddlenlp.transformers import PretrainedTokenizer

_VOCABULARIES = ("sentencepiece.bpe.model", SENTENCEPIECE_MODEL, "vocab.json", "merges.txt")
_PROBE = "She said: the 12 hens, 你好!\nYes."
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.json")


def tokenizer_folder(folder: Path) -> Path:
    """The folder itself, or else a conversion in the user's cache. Only converting imports Paddle."""
    if not _needs_paddlenlp(folder):
        return folder
    files = [folder / name for name in (*_VOCABULARIES, *_SETTINGS) if (folder / name).exists()]
    converted = user_cache() / f"tokenizer-{xxhash.xxh3_128_hexdigest(b''.join(map(Path.read_bytes, files)))}"
    if not (converted / "tokenizer.json").exists():
        require_paddle()
        from paddlenlp.transformers import AutoTokenizer

        try:
            tokenizer = AutoTokenizer.from_pretrained(str(folder))
        except Exception as error:  # Each of its tokenizers fails in its own way.
            raise InputError(
                f"{folder}: has no tokenizer.json, and PaddleNLP cannot read its tokenizer ({error})"
            ) from None
        with replacing(converted, [], markers=["tokenizer.json"]) as scratch:
            write_fast_tokenizer(tokenizer, scratch)
            # As they were: PaddleNLP rewrites a template when it saves.
            for file in (file for file in files if file.name in _SETTINGS and file.name != "special_tokens_map.json"):
                (scratch / file.name).write_bytes(file.read_bytes())
    return converted


def _needs_paddlenlp(folder: Path) -> bool:
    if can_read(folder):
        return False
    # Its class for Llama 3 has a file of that name too, in tiktoken's format.
    name = read_json_object(folder / "tokenizer_config.json", optional=True).get("tokenizer_class")
    own = [file for file in _VOCABULARIES if file != SENTENCEPIECE_MODEL or name == "Llama3Tokenizer"]
    return any((folder / file).exists() for file in own)


def write_fast_tokenizer(tokenizer: "PretrainedTokenizer", folder: Path) -> None:
    """Saves any PaddleNLP tokenizer with a `tokenizer.json`, and checks that this gives the same ids."""
    from paddlenlp.transformers.convert_slow_tokenizer import convert_slow_tokenizer

    tokenizer.save_pretrained(str(folder))
    if (folder / "tokenizer.json").exists():
        return
    try:
        backend = convert_slow_tokenizer(tokenizer)
    except (ValueError, ImportError) as error:
        raise InputError(f"tokenizer: PaddleNLP cannot write this one as a tokenizer.json ({error})") from None
    # The converters number added tokens in an order of their own.
    special = set(tokenizer.all_special_tokens)
    added = sorted(
        (tokenizer.convert_tokens_to_ids(token), token) for token in {*tokenizer.added_tokens_encoder, *special}
    )
    backend = Tokenizer.from_str(json.dumps({**json.loads(backend.to_str()), "added_tokens": []}))
    backend.add_tokens([AddedToken(token, normalized=False, special=token in special) for _, token in added])
    is_same = backend.encode(_PROBE, add_special_tokens=False).ids == tokenizer.convert_tokens_to_ids(
        tokenizer.tokenize(_PROBE)
    )
    if not is_same or any(backend.token_to_id(token) != number for number, token in added):
        raise InputError("tokenizer: converted, it gives other ids; put the model's own tokenizer.json beside it")
    write_text(folder / "tokenizer.json", backend.to_str())
