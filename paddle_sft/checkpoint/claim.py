"""Holding `output_dir` while a run writes there, and the note that lets the same command go on after a stop."""

import errno
import logging
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from paddle_sft.checkpoint.run_folder import (
    RESULT_FILES,
    RUN_CONFIG,
    UNFINISHED,
    check_spares_inputs,
    checkpoints_in,
    inputs_of,
)
from paddle_sft.config.hub import read_json_object
from paddle_sft.config.settings import SettingError, SFTConfig
from paddle_sft.config.upload_keys import UploadKeys
from paddle_sft.errors import RunError
from paddle_sft.files import JsonObject, settle, write_json
from paddle_sft.formats.model_folder import MODEL_FILES, holds_model

logger = logging.getLogger(__name__)

_LOCK = ".lock"
_NOTE_VERSION = 1
# No space, over the quota, or over the limit on a file's size.
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

# A command's name and its settings.
Command = JsonObject


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """One live run to a folder. The system drops the lock when its process dies, so it is never stale."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / _LOCK, timeout=0, thread_local=False)
    try:
        lock.acquire()
    except Timeout:
        raise SettingError(
            "output_dir", f"{folder} is in use by a run that is still going; stop that one, or choose another folder"
        ) from None
    except NotImplementedError:
        logger.warning("the file system of %s has no locks: see to it that no other run uses the folder", folder)
    try:
        yield
    finally:
        # Windows cannot remove an open file.
        with suppress(OSError):
            (folder / _LOCK).unlink()
        lock.release()


def check_not_in_use(folder: Path) -> None:
    if (folder / _LOCK).exists():
        with locked(folder):
            pass


def read_note(folder: Path | None) -> JsonObject:
    """The note of the run that was stopped in `folder`. It is empty if the last run there finished."""
    return read_json_object(folder / UNFINISHED, optional=True) if folder else {}


def is_repeat(note: JsonObject, command: Command) -> bool:
    """Whether `command` is the one that left the note. An older release wrote fewer of its settings down."""
    before = {"name": "train", **note["command"]} if note else {}
    return bool(note) and all(_is_same(before.get(name, value), value) for name, value in command.items())


def _is_same(before: object, now: object) -> bool:
    """A path may be spelled in another way, such as with the slash that a shell completes."""
    if isinstance(before, list) and isinstance(now, list):
        return len(before) == len(now) and all(map(_is_same, before, now))
    if isinstance(before, str) and isinstance(now, str):
        with suppress(OSError, ValueError):
            return os.path.samefile(os.path.expanduser(before), os.path.expanduser(now))
    return before == now


def command_of(name: str, config: SFTConfig) -> Command:
    idle = {"output_dir", "overwrite_output_dir", *UploadKeys.model_fields}
    return {"name": name, **config.model_dump(mode="json", exclude=idle)}


def is_free_to_replace(folder: Path, config: SFTConfig, name: str) -> bool:
    """What a stopped run of the same command has left there needs no `overwrite_output_dir`."""
    return config.overwrite_output_dir or is_repeat(read_note(folder), command_of(name, config))


def check_may_replace(folder: Path, config: SFTConfig, name: str, model_folders: Iterable[Path]) -> None:
    """For `merge`, `quantize` and `export`."""
    check_not_in_use(folder)
    check_spares_inputs(folder, inputs_of(config, model_folders))
    if (holds_model(folder) or checkpoints_in(folder)) and not is_free_to_replace(folder, config, name):
        raise SettingError("output_dir", f"{folder} already holds a model; choose another, or set overwrite_output_dir")


@contextmanager
def writing_into(folder: Path, command: Command, **facts: object) -> Iterator[None]:
    """The command counts as finished once the block ends without an error."""
    with explaining_failed_writes(folder), locked(folder):
        mark_unfinished(folder, command, (), **facts)
        yield
        mark_finished(folder)


def mark_unfinished(folder: Path, command: Command, written: Collection[str] = (), **facts: object) -> None:
    """Leaves the note. From here until `mark_finished`, a model and its results in `folder` count as this run's.

    A user's file that has the name of one of ours is set aside. `written` names those that this run already wrote.
    """
    settle(folder)
    if not (holds_model(folder) or any((folder / name).exists() for name in (UNFINISHED, RUN_CONFIG))):
        for name in (*MODEL_FILES, *RESULT_FILES):
            if name not in written:
                set_aside(folder / name)
    write_json(folder / UNFINISHED, {"format_version": _NOTE_VERSION, "command": command, **facts})


def mark_finished(folder: Path) -> None:
    (folder / UNFINISHED).unlink(missing_ok=True)


def set_aside(path: Path) -> None:
    """Renames a file or folder that no run of ours wrote, but whose name the run needs."""
    if path.exists():
        names = (path.with_name(f"kept-{number}-{path.name}") for number in count(1))
        kept = path.rename(next(name for name in names if not name.exists()))
        logger.warning("%s was in the way, and is now %s", path, kept.name)


@contextmanager
def explaining_failed_writes(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # Paddle raises OSError too, with no number.
        if error.errno is None:
            raise
        if error.errno in _NO_ROOM:
            problem = f"there is no room left on the disk of {folder}; free some space, or lower save_total_limit"
        else:
            problem = f"{error.filename or folder}: {error.strerror}"
        raise RunError(f"{problem}. What was saved before is whole, and the same command goes on from it") from error
