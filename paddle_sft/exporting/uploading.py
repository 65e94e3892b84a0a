"""Uploading a result to the Hugging Face hub, through the hub's own client."""

import json
import logging
import os
import shlex
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paddle_sft.config.hub import ADAPTER_CONFIG, CARD, CARD_RECORD, WEIGHT_FILES, read_json_object
from paddle_sft.config.problems import SettingError, shown
from paddle_sft.config.settings import SFTConfig
from paddle_sft.errors import InputError, RunError
from paddle_sft.exporting.cards import read_card
from paddle_sft.exporting.public_names import last_part, model_named
from paddle_sft.files import JsonObject
from paddle_sft.formats.card_files import card_with_seal
from paddle_sft.formats.model_folder import REPLACED_FILES, files_of_model, holds_model
from paddle_sft.reports.model_card import render_card

if TYPE_CHECKING:
    from huggingface_hub import HfApi

logger = logging.getLogger(__name__)

# Loaders would read these beside a new model, so they leave the repository.
_OF_AN_EARLIER_MODEL = (*REPLACED_FILES, *WEIGHT_FILES, "pytorch_model*.bin*", "adapter_model.bin")
_CONFIGS = {ADAPTER_CONFIG, "config.json", "tokenizer_config.json"}
_LOG_IN = "run `hf auth login` with a token that may write, or set HF_TOKEN"


def checked_repository(folder: Path, config: SFTConfig, bases: Sequence[str | None]) -> str:
    """OWNER/NAME, once the hub has accepted the token. It changes nothing there. `bases` must not be replaced."""
    from huggingface_hub import HfApi, constants, get_token

    name = _repository_name(folder, config)
    if constants.HF_HUB_OFFLINE:
        raise SettingError("push_to_hub", "cannot upload in offline mode; unset HF_HUB_OFFLINE, or remove the key")
    if not get_token():
        raise SettingError("push_to_hub", f"there is no token; {_LOG_IN}")
    api = HfApi()
    try:
        account = api.whoami()
        repository = name if "/" in name else f"{account['name']}/{name}"
        is_public = config.hub_private_repo and _is_public(api, repository)
    except Exception as error:  # The client's errors share no class across its versions.
        if _status(error) in (401, 403):
            raise SettingError("push_to_hub", f"the hub refuses the token; {_LOG_IN}") from None
        problem = f"the hub cannot be reached ({_reason(error)}); check the network, or remove the key"
        raise SettingError("push_to_hub", problem) from None
    _check_may_write(account, repository)
    if is_public:
        problem = f"{repository} exists and is public; make it private on the hub, or choose another hub_model_id"
        raise SettingError("hub_private_repo", problem)
    read = {
        name.lower()
        for name in (config.model_name_or_path, config.lora_path, *bases)
        if name and not os.path.exists(name)
    }
    if repository.lower() in read and config.hub_revision in (None, "main"):
        problem = f"{repository} is what this result is made from, and a run never replaces what it reads"
        raise SettingError("hub_model_id", f"{problem}; choose another, or set hub_revision")
    return repository


def send(folder: Path, config: SFTConfig, message: str) -> str:
    """One commit, so the repository never holds half of a result. Gives its address."""
    files, card = _files_to_send(folder), read_card(folder)
    bases = [step.base.hub_id for step in card.steps] if card else []
    try:
        address = _commit(checked_repository(folder, config, bases), files, config, message)
    except Exception as error:
        keys = {"output_dir": folder, **config.model_dump(include={"hub_model_id", "hub_private_repo", "hub_revision"})}
        flags = shlex.join(f"--{name}={value}" for name, value in keys.items() if value is not None)
        raise RunError(
            f"the upload failed ({error if isinstance(error, InputError) else _reason(error)}). The result in {folder} "
            f"is whole; upload it later with `python -m paddle_sft.exporting.publishing {flags}`"
        ) from None
    logger.info("uploaded to %s", address)
    return address


def _repository_name(folder: Path, config: SFTConfig) -> str:
    from huggingface_hub.utils import validate_repo_id

    name = config.hub_model_id or Path(os.path.abspath(folder)).name
    try:
        validate_repo_id(name)
        if name.isascii():
            return name
    except ValueError:
        pass
    subject = shown(name) if config.hub_model_id else f"is unset, and the name of output_dir, {shown(name)},"
    raise SettingError(
        "hub_model_id",
        f"{subject} cannot name a repository; give NAME or OWNER/NAME, in up to 96 letters, digits and single - _ .",
    )


def _is_public(api: "HfApi", repository: str) -> bool:
    return api.repo_exists(repository) and not api.repo_info(repository).private


def _check_may_write(account: dict[str, Any], repository: str) -> None:
    """A fine-grained token need not list its organizations, so only the upload can tell what it may do."""
    role, owner = account.get("auth", {}).get("accessToken", {}).get("role"), repository.partition("/")[0]
    if role == "read":
        raise SettingError("push_to_hub", f"the token may only read; {_LOG_IN}")
    owners = [account["name"], *(organization["name"] for organization in account.get("orgs", []))]
    if role == "write" and owner.lower() not in map(str.lower, owners):
        raise SettingError(
            "hub_model_id", f"the token cannot write for {owner}; use {' or '.join(owners)} as the owner"
        )


def _files_to_send(folder: Path) -> dict[str, Path | bytes]:
    """By their names in the repository."""
    card = read_card(folder)
    if not (card or holds_model(folder)):
        raise SettingError("output_dir", f"{folder} holds no result to upload; give the output_dir of a finished run")
    names = [*card.files, CARD_RECORD] if card else files_of_model(folder)
    files: dict[str, Path | bytes] = {path.name: path for path in folder.iterdir() if path.name in names}
    if card and (lost := [name for name in card.files if name not in (*files, "Modelfile")]):
        raise SettingError("output_dir", f"{folder} has lost {lost[0]}; restore it, or make the result again")
    if card and (text := card_with_seal(folder, card.seal)):
        files[CARD] = text
    elif card:
        logger.warning("no card in %s ends with its checksum, so the card is uploaded as it was first written", folder)
        files[CARD] = render_card(card, last_part(folder)).encode()
    for name in files.keys() & _CONFIGS:
        if (public := _without_local_paths(fields := read_json_object(folder / name))) != fields:
            files[name] = json.dumps(public, indent=2).encode()
    return files


def _without_local_paths(fields: JsonObject) -> JsonObject:
    """A path of this machine is of no use to others, and may hold a user's name."""
    public = dict(fields)
    for name, value in fields.items():
        if isinstance(value, dict):
            public[name] = _without_local_paths(value)
        elif name.endswith(("name_or_path", "_file")) and isinstance(value, str) and os.path.isabs(value):
            public[name] = model_named(value, "huggingface").name
    return public


def _commit(repository: str, files: dict[str, Path | bytes], config: SFTConfig, message: str) -> str:
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    api, revision = HfApi(), config.hub_revision
    api.create_repo(repository, private=config.hub_private_repo is not False, exist_ok=True)
    if revision not in (None, "main"):
        api.create_branch(repository, branch=str(revision), exist_ok=True)
    # A GGUF file joins those of other types.
    patterns = () if any(name.endswith(".gguf") for name in files) else _OF_AN_EARLIER_MODEL
    there = [name for name in api.list_repo_files(repository, revision=revision) if "/" not in name]
    stale = [name for name in there if name not in files and any(fnmatchcase(name, one) for one in patterns)]
    if stale:
        logger.warning("the commit removes an earlier model's %s from %s", ", ".join(stale), repository)
    logger.info("uploading %d files to %s", len(files), repository)
    operations: list[CommitOperationAdd | CommitOperationDelete] = [*map(CommitOperationDelete, stale)]
    operations += [CommitOperationAdd(*file) for file in sorted(files.items())]
    api.create_commit(repository, operations, commit_message=message, revision=revision)
    return f"{api.endpoint}/{repository}" + (f"/tree/{revision}" if revision else "")


def _status(error: BaseException) -> int | None:
    """A failure of one large file comes wrapped."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status or (_status(error.__cause__) if error.__cause__ else None)


def _reason(error: Exception) -> str:
    """The error's own text may hold a token."""
    return f"HTTP {status}" if (status := _status(error)) else type(error).__name__
