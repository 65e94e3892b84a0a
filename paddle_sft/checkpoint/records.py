"""The folder `checkpoint-N`: a model plus the optimizer's state, in safetensors and JSON only. No Paddle here."""

import logging
import secrets
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from paddle_sft.checkpoint.claim import set_aside
from paddle_sft.checkpoint.run_folder import checkpoints_in
from paddle_sft.config.hub import read_json_object
from paddle_sft.config.settings import SettingError
from paddle_sft.errors import InputError
from paddle_sft.files import JsonObject, checksum_of, flush_to_disk, scratch_folder, write_json
from paddle_sft.formats.tensor_writing import Written

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
RECORD, TRAINER_STATE = "checkpoint.json", "trainer_state.json"
# An empty file in each checkpoint past the one that a run was sent back to.
_ABANDONED = ".abandoned"
_WRITING, _DELETING = ".checkpoint.partial", ".deleting"

Record = JsonObject


class DamagedCheckpointError(SettingError):
    """A file is missing, cut or changed, as after an interrupted copy."""

    def __init__(self, checkpoint: Path, problem: str) -> None:
        super().__init__("resume_from_checkpoint", f"{checkpoint} {problem}; give a whole checkpoint-N folder")
        self.problem = f"{checkpoint} {problem}"

    def __reduce__(self) -> tuple[object, ...]:
        return SettingError, self.args


def read_record(checkpoint: Path, verify: bool = False) -> Record:
    """The record of a checkpoint that has all its files, at their sizes. `verify` also reads them all."""
    try:
        record = read_json_object(checkpoint / RECORD)
    except InputError:
        raise DamagedCheckpointError(checkpoint, f"has no readable {RECORD}") from None
    if record.get("format_version") not in range(1, FORMAT_VERSION + 1):
        raise SettingError(
            "resume_from_checkpoint",
            f"{checkpoint} has format {record.get('format_version')}, and this version reads formats "
            f"up to {FORMAT_VERSION}; upgrade paddle_sft",
        )
    if not isinstance(record.get("files"), dict):
        raise DamagedCheckpointError(checkpoint, f"has a {RECORD} that lists no files")
    for name, size in record["files"].items():
        if not (checkpoint / name).is_file():
            raise DamagedCheckpointError(checkpoint, f"has lost {name}")
        status = (checkpoint / name).stat()
        if size not in (None, status.st_size):
            raise DamagedCheckpointError(checkpoint, f"has {status.st_size:,} bytes in {name}, not {size:,}")
        expected = record.get("checksums", {}).get(name) if verify else None
        if expected and _checksum((checkpoint / name).resolve(), status.st_ctime_ns) != expected:
            raise DamagedCheckpointError(checkpoint, f"has other bytes in {name} than were written, by its checksum")
    return record


@lru_cache(maxsize=1024)
def _checksum(path: Path, changed_at: int) -> str:
    """Cached, since a start is checked before the model loads and again after. `changed_at` keeps it fresh."""
    return checksum_of(path)


def newest_whole_checkpoint(folder: Path) -> Path | None:
    """The one that a run resumes from if none is named."""
    for path in reversed(own_checkpoints(folder).values()):
        if not (path / _ABANDONED).exists() and is_whole(path):
            return path
    return None


def is_whole(checkpoint: Path) -> bool:
    return _problem_of(checkpoint, verify=True) is None


def own_checkpoints(folder: Path) -> dict[int, Path]:
    return {step: path for step, path in checkpoints_in(folder).items() if (path / RECORD).exists()}


def _problem_of(checkpoint: Path, verify: bool = False) -> str | None:
    try:
        read_record(checkpoint, verify)
    except DamagedCheckpointError as error:
        return error.problem
    return None


def leave_later_checkpoints(start: Path, step: int, is_named: bool) -> None:
    """Marks the checkpoints past `start` as abandoned. They stay on the disk, but a restart will not pick them."""
    (start / _ABANDONED).unlink(missing_ok=True)
    for later, path in checkpoints_in(start.parent).items():
        if later > step and not (path / _ABANDONED).exists():
            if problem := _problem_of(path, verify=not is_named):
                logger.warning("passing over a damaged checkpoint: %s", problem)
            if (path / RECORD).exists():
                (path / _ABANDONED).touch()


class Draft(NamedTuple):
    folder: Path
    # The files whose writers, on any rank, have taken their checksums. They are not read again.
    written: Written


@contextmanager
def new_checkpoint(output_dir: Path, record: Record) -> Iterator[Draft]:
    """A folder to fill. It gets its name only when it is whole, and on the disk."""
    final = output_dir / f"checkpoint-{record['global_step']}"
    with scratch_folder(output_dir / _WRITING) as scratch:
        # No other folder has this name, so a rank that finds it shares the disk.
        (folder := scratch / secrets.token_hex(8)).mkdir()
        yield (draft := Draft(folder, {}))
        files = dict(draft.written)
        for file in sorted(folder.iterdir()):
            flush_to_disk(file)
            # The trainer's state is written again after an evaluation.
            if file.name not in (*files, TRAINER_STATE):
                files[file.name] = file.stat().st_size, checksum_of(file)
        sizes = {TRAINER_STATE: None, **{name: size for name, (size, _) in sorted(files.items())}}
        checksums = {name: checksum for name, (_, checksum) in sorted(files.items())}
        write_json(
            folder / RECORD, {"format_version": FORMAT_VERSION, **record, "files": sizes, "checksums": checksums}
        )
        flush_to_disk(folder)
        remove_checkpoint(final)
        set_aside(final)
        folder.rename(final)
        # Before rotation removes an older one.
        flush_to_disk(output_dir)


def amend_checkpoint(checkpoint: Path, changes: Record, trainer_state: JsonObject) -> None:
    write_json(checkpoint / TRAINER_STATE, trainer_state)
    write_json(checkpoint / RECORD, {**read_record(checkpoint), **changes})


def remove_checkpoint(checkpoint: Path) -> None:
    """Removes only the files that its record lists. Another tool's checkpoint stays, as do a user's files in ours."""
    if not (checkpoint / RECORD).exists():
        return
    if checkpoint.is_symlink():
        # A user has moved it elsewhere.
        return set_aside(checkpoint)
    try:
        ours = [*read_json_object(checkpoint / RECORD)["files"], _ABANDONED, RECORD]
    except (InputError, KeyError, TypeError):
        return
    if all(path.name in ours or path.name.endswith(".partial") for path in checkpoint.iterdir()):
        # Renamed first, so that half of a checkpoint never has a checkpoint's name.
        shutil.rmtree(doomed := checkpoint.with_name(_DELETING), ignore_errors=True)
        shutil.rmtree(checkpoint.rename(doomed))
        return
    for name in ours:
        (checkpoint / Path(name).name).unlink(missing_ok=True)


def remove_leftovers(output_dir: Path) -> None:
    """Removes what a killed run was writing or deleting."""
    for name in (_WRITING, _DELETING):
        shutil.rmtree(output_dir / name, ignore_errors=True)


def rotate(output_dir: Path, step: int, keep: int | None, spared: Collection[int | None]) -> None:
    """Applies `save_total_limit` to the checkpoints up to `step`.

    These stay: `step` itself, `spared`, the start of a decay, and the newest `keep` that are not temporary.
    """
    earlier = {number: path for number, path in own_checkpoints(output_dir).items() if number <= step}
    usable = (n for n, path in earlier.items() if not ((path / _ABANDONED).exists() or _problem_of(path)))
    records = {number: read_record(earlier[number]) for number in usable}
    temporary = [number for number, record in records.items() if record.get("temporary")]
    newest = [number for number in (records if keep else earlier) if number not in temporary][-(keep or 0) :]
    staying = {step, *spared, *newest, *(number for number, record in records.items() if record["starts_decay"])}
    for number in earlier.keys() - staying:
        remove_checkpoint(earlier[number])


def remove_temporary(output_dir: Path, spared: Collection[int | None]) -> None:
    for step, path in own_checkpoints(output_dir).items():
        if step not in spared and not _problem_of(path) and read_record(path).get("temporary"):
            remove_checkpoint(path)
