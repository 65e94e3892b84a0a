"""Turning the name of a model or a data set into a local folder, downloading only what is asked for."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from paddle_sft.config.hub_clients import CLIENTS, Hub
from paddle_sft.errors import HubUnavailableError, InputError

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
TORCH_WEIGHTS, TORCH_INDEX = "pytorch_model.bin", "pytorch_model.bin.index.json"
TORCH_ADAPTER_WEIGHTS = "adapter_model.bin"
SENTENCEPIECE_MODEL = "tokenizer.model"
# A model card, and what ours says as JSON.
CARD, CARD_RECORD = "README.md", "paddle_sft_card.json"
# What describes a model. These are small, so settings and data are checked before any weights are fetched.
DESCRIPTION_FILES = [
    "config.json",
    ADAPTER_CONFIG,
    "generation_config.json",
    "tokenizer.json",
    SENTENCEPIECE_MODEL,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    CARD,
    CARD_RECORD,
]
WEIGHT_FILES = [
    "model.safetensors",
    "model.safetensors.index.json",
    "model-*-of-*.safetensors",
    # As Qwen3.5 names its shards.
    "model.safetensors-*-of-*.safetensors",
    "model_state*.pdparams*",
]
# Files that are wanted, and the older forms that are fetched only from a repository that has none of them.
_OLDER_FORMS = [
    (WEIGHT_FILES, [TORCH_WEIGHTS, TORCH_INDEX, "pytorch_model-*-of-*.bin"]),
    ([ADAPTER_WEIGHTS], [TORCH_ADAPTER_WEIGHTS]),
    (["tokenizer.json"], ["added_tokens.json", "vocab.json", "merges.txt", "sentencepiece.bpe.model"]),
]

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class _Origin(NamedTuple):
    hub: Hub = "huggingface"
    cache_dir: str | None = None


_downloads: ContextVar[_Origin | None] = ContextVar("downloads", default=None)
# Where each model came from. Saving one looks at its folder again, after `load_model` has returned.
_origins: dict[str, _Origin] = {}


@contextmanager
def downloading_into(cache_dir: str | None, hub: Hub | None = None) -> Iterator[None]:
    """What is None stays as it was."""
    outer = _downloads.get() or _Origin()
    token = _downloads.set(_Origin(hub or outer.hub, cache_dir or outer.cache_dir))
    try:
        yield
    finally:
        _downloads.reset(token)


def model_folder(name_or_path: str | Path, files: list[str]) -> Path:
    path = Path(name_or_path).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise InputError(f"model_name_or_path: {path} is a file; give the folder that holds config.json")
    name = str(name_or_path)
    if not _HUB_ID.fullmatch(name):
        raise InputError(f"model_name_or_path: there is no folder {name}")
    origin = _downloads.get() or _origins.get(name, _Origin())
    folder = _download(name, tuple(files), "model", origin)
    _origins[name] = origin
    older = [
        pattern
        for wanted, patterns in _OLDER_FORMS
        if wanted[0] in files and not any(any(folder.glob(one)) for one in wanted)
        for pattern in patterns
    ]
    return _download(name, (*files, *older), "model", origin) if older else folder


def dataset_folder(name: str, files: tuple[str, ...]) -> Path:
    return _download(name, files, "dataset", _downloads.get() or _Origin())


@cache
def _download(name: str, files: tuple[str, ...], kind: str, origin: _Origin) -> Path:
    try:
        return Path(CLIENTS[origin.hub](name, kind, list(files), origin.cache_dir))
    except HubUnavailableError as problem:
        subject = (
            f"model_name_or_path: {name} is not a folder" if kind == "model" else f"{name} is not a file or a folder"
        )
        raise HubUnavailableError(f"{subject}, and {problem}") from None


def read_json_object(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; is {path.parent} the right folder?") from None
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON ({error}); restore the file") from None
    if not isinstance(value, dict):
        raise InputError(f"{path}: expected a JSON object; restore the file")
    return value
