"""Turning the name of a model or a data set into a local folder, downloading only what is asked for."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

from paddle_sft.errors import HubUnavailableError, InputError

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
TORCH_WEIGHTS, TORCH_INDEX = "pytorch_model.bin", "pytorch_model.bin.index.json"
TORCH_ADAPTER_WEIGHTS = "adapter_model.bin"
SENTENCEPIECE_MODEL = "tokenizer.model"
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
_downloads: ContextVar[str | None] = ContextVar("downloads", default=None)


@contextmanager
def downloading_into(cache_dir: str | None) -> Iterator[None]:
    token = _downloads.set(cache_dir or _downloads.get())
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
    folder = _download(name, tuple(files), "model", _downloads.get())
    older = [
        pattern
        for wanted, patterns in _OLDER_FORMS
        if wanted[0] in files and not any(any(folder.glob(one)) for one in wanted)
        for pattern in patterns
    ]
    return _download(name, (*files, *older), "model", _downloads.get()) if older else folder


def dataset_folder(name: str, files: tuple[str, ...]) -> Path:
    return _download(name, files, "dataset", _downloads.get())


@cache
def _download(name: str, files: tuple[str, ...], kind: str, cache_dir: str | None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
    from tqdm import tqdm

    class NoFileCounter(tqdm):
        """Each real download has a bar of its own. This one would also show when all is cached."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **{**options, "disable": True})

    try:
        options: dict[str, Any] = {"allow_patterns": list(files), "cache_dir": cache_dir, "tqdm_class": NoFileCounter}
        return Path(snapshot_download(name, repo_type=kind, **options))
    except GatedRepoError:
        problem = "the hub gates it; accept its terms on its page, then run `hf auth login`"
    except (RepositoryNotFoundError, HFValidationError):
        problem = f"the hub has no such {kind}; check the spelling, or run `hf auth login` if it is private"
    except OSError as error:
        problem = f"the hub cannot be reached ({type(error).__name__}); check the network, or give a local folder"
    subject = f"model_name_or_path: {name} is not a folder" if kind == "model" else f"{name} is not a file or a folder"
    raise HubUnavailableError(f"{subject}, and {problem}")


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
