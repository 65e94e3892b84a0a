"""Writing files so that nothing half-written ever has a final name."""

import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import platformdirs
import xxhash

Json: TypeAlias = "bool | int | float | str | Sequence[Json] | Mapping[str, Json] | None"
# An object that is read field by field, where a `Json` value would need a check at each use.
JsonObject: TypeAlias = dict[str, Any]

_UPDATE = ".update"


def write_text(path: Path, text: str) -> None:
    with _written_whole(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_bytes(path: Path, content: bytes) -> None:
    with _written_whole(path) as partial:
        partial.write_bytes(content)


@contextmanager
def _written_whole(path: Path) -> Iterator[Path]:
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        move_into_place(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def move_into_place(partial: Path, final: Path) -> None:
    """Rename a file once its bytes are on the disk, so that a power cut cannot leave it empty."""
    flush_to_disk(partial)
    partial.replace(final)


def flush_to_disk(path: Path) -> None:
    """A file's bytes, or a folder's names. Windows cannot open a folder."""
    if path.is_dir() and os.name == "nt":
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def scratch_folder(path: Path) -> Iterator[Path]:
    """An empty folder at `path`. Whatever is still there at the end is removed."""
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir(parents=True)
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


@contextmanager
def replacing(folder: Path, obsolete: Iterable[str], markers: Collection[str]) -> Iterator[Path]:
    """An empty folder to write files in. They then appear in `folder`, and those named `obsolete` go, all at once.

    A stop at any moment leaves every name with its old content, or every name with its new. That takes links. On a file
    system without them, `markers` are absent while the files move, so that a mix never looks whole.
    """
    settle(folder)
    new = folder / _UPDATE / "new"
    try:
        new.mkdir(parents=True)
        yield new
        for file in new.iterdir():
            flush_to_disk(file)
        arriving = sorted(os.listdir(new), key=lambda name: name in markers)
        leaving = sorted({name for name in (*obsolete, *arriving) if (folder / name).exists()})
        if not (leaving and _switch_through_links(folder, leaving, arriving)):
            for name in sorted(leaving, key=lambda name: name not in markers):
                (folder / name).unlink()
            for name in arriving:
                (new / name).replace(folder / name)
    finally:
        settle(folder)


def _switch_through_links(folder: Path, leaving: list[str], arriving: list[str]) -> bool:
    """Each name becomes a link into `current`, which one rename then turns from the old files to the new."""
    work = folder / _UPDATE
    try:
        (work / "old").mkdir()
        (work / "current").symlink_to("old")
        for name in leaving:
            os.link((folder / name).resolve(), work / "old" / name)
    except OSError:
        return False

    def point(path: Path, target: str) -> None:
        (work / "link").symlink_to(target)
        (work / "link").replace(path)

    for part in (work / "old", work / "new", work):
        flush_to_disk(part)
    for name in dict.fromkeys([*leaving, *arriving]):
        point(folder / name, f"{_UPDATE}/current/{name}")
    flush_to_disk(folder)
    point(work / "current", "new")
    flush_to_disk(work)
    return True


def settle(folder: Path) -> None:
    """Ends a `replacing`, also one that was killed: each link gives way to the file that it shows."""
    work = folder / _UPDATE
    if not work.exists():
        return
    for path in list(folder.iterdir()):
        if path.is_symlink() and os.readlink(path) == f"{_UPDATE}/current/{path.name}":
            if path.exists():
                (work / "current" / path.name).replace(path)
            else:
                path.unlink()
    flush_to_disk(folder)
    shutil.rmtree(work)


def new_checksum() -> xxhash.xxh3_64:
    return xxhash.xxh3_64()


def checksum_of(path: Path) -> str:
    digest = new_checksum()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()


def user_cache() -> Path:
    return Path(os.environ.get("PADDLE_SFT_CACHE") or platformdirs.user_cache_dir("paddle_sft")).expanduser().absolute()
