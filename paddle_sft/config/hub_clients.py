"""Fetching some files of a repository with each hub's own client. Both keep a cache, which serves without a network."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

from paddle_sft.errors import HubUnavailableError, InputError

logger = logging.getLogger(__name__)

Hub = Literal["huggingface", "modelscope"]


def _from_huggingface(name: str, kind: str, patterns: list[str], cache_dir: str | None) -> str:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
    from tqdm import tqdm

    class NoFileCounter(tqdm):
        """Each real download has a bar of its own. This one would also show when all is cached."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **{**options, "disable": True})

    try:
        options: dict[str, Any] = {"allow_patterns": patterns, "cache_dir": cache_dir, "tqdm_class": NoFileCounter}
        return snapshot_download(name, repo_type=kind, **options)
    except GatedRepoError:
        problem = _gated("the hub", "hf auth login")
    except (RepositoryNotFoundError, HFValidationError):
        problem = _absent("the hub", "hf auth login", kind)
    except OSError as error:
        problem = _unreachable("the hub", error)
    raise HubUnavailableError(problem)


def _from_modelscope(name: str, kind: str, patterns: list[str], cache_dir: str | None) -> str:
    try:
        from modelscope import snapshot_download
    except ImportError:
        raise InputError(
            "download_hub: modelscope needs the extra of that name; run `pip install modelscope`"
        ) from None
    options = {"repo_type": kind, "allow_patterns": patterns, "cache_dir": cache_dir}
    try:
        return snapshot_download(name, **options)
    except Exception as error:  # Its errors share no class.
        failure = error
    # One file's failure, such as that of a gated model's weights, comes wrapped.
    cause = next(iter(getattr(failure, "failed_files", {}).values()), failure)
    status = getattr(getattr(cause, "response", None), "status_code", None)
    if status in (401, 403):
        raise HubUnavailableError(_gated("ModelScope", "modelscope login"))
    if status in (400, 404) and cause is failure:
        raise HubUnavailableError(_absent("ModelScope", "modelscope login", kind))
    # After a download that broke off, the cache holds only a part.
    if cause is failure:
        with suppress(Exception):
            cached = snapshot_download(name, local_files_only=True, **options)
            logger.warning("ModelScope cannot be reached, so %s is read as the cache has it", name)
            return cached
    raise HubUnavailableError(_unreachable("ModelScope", cause))


def _gated(hub: str, login: str) -> str:
    return f"{hub} gates it; accept its terms on its page, then run `{login}`"


def _absent(hub: str, login: str, kind: str) -> str:
    return f"{hub} has no such {kind}; check the spelling, or run `{login}` if it is private"


def _unreachable(hub: str, error: Exception) -> str:
    """The error's own text may hold a token."""
    return f"{hub} cannot be reached ({type(error).__name__}); check the network, or give a local folder"


# Each takes an id, "model" or "dataset", file patterns and a cache folder, and gives the folder with those files.
CLIENTS: dict[Hub, Callable[[str, str, list[str], str | None], str]] = {
    "huggingface": _from_huggingface,
    "modelscope": _from_modelscope,
}
