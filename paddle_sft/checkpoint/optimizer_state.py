"""The optimizer's state in a checkpoint. Each rank writes its parts as it holds them, and any topology reads them."""

import json
import logging
import math
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path

import numpy as np

from paddle_sft.checkpoint.records import DamagedCheckpointError, Record
from paddle_sft.files import JsonObject, flush_to_disk
from paddle_sft.formats.tensor_files import Entry, TensorFiles, read_header
from paddle_sft.formats.tensor_writing import LazyTensor, Written, shard_name, split_by_size, write_file
from paddle_sft.models.parameters import StoredState, dtype_name
from paddle_sft.models.shapes import TABLES
from paddle_sft.parallel.group import Group
from paddle_sft.parallel.placement import Held, Index, Placement, holders_of, shape_of
from paddle_sft.parallel.transfer import to_host

logger = logging.getLogger(__name__)

_STEM, _PLACEMENTS = "optimizer", "placements"

Parts = dict[str, Placement]


def write_state(folder: Path, held: Held, world: Group) -> Written:
    """All ranks call this together, once the first has made `folder`. Each gets the facts of all files.

    A rank that does not see the folder sends its parts to the first, which writes them under the same names.
    """
    writers = {rank for rank, sees in enumerate(world.gather(os.access(folder, os.W_OK))) if sees or rank == 0}
    # 8-bit moments have a shape and a type of their own.
    own = {(name, part): (tuple(tensor.shape), dtype_name(tensor)) for name, (part, tensor) in held.items()}
    forms = {key: form for of_rank in world.gather(own) for key, form in of_rank.items()}

    def lazy(rank: int, name: str, placement: Placement) -> LazyTensor:
        shape, dtype = forms[name, placement]
        return LazyTensor(shape, "uint8" if dtype == "uint8" else "float32", partial(read, rank, name, shape))

    def read(rank: int, name: str, shape: tuple[int, ...]) -> np.ndarray:
        return to_host(held[name][1] if rank == world.rank else world.receive(shape, "float32", rank))

    shards = [
        (rank, {name: parts[name] for name in names})
        for rank, parts in sorted(_share_out(holders_of(held, world), writers).items())
        for names in split_by_size({name: lazy(rank, name, part).bytes for name, part in parts.items()})
    ]
    files = {folder / shard_name(_STEM, number, len(shards)): shard for number, shard in enumerate(shards, 1)}

    def write(path: Path, rank: int, parts: Parts) -> Written:
        tensors = {name: lazy(rank, name, part) for name, part in parts.items()}
        written = write_file(path, tensors, {_PLACEMENTS: json.dumps({name: asdict(p) for name, p in parts.items()})})
        flush_to_disk(path)
        return written

    written: Written = {}
    failure = None
    try:
        for path, (rank, parts) in files.items():
            if rank == world.rank and rank in writers:
                written |= write(path, rank, parts)
    except OSError as error:
        failure = error
    # All stop with the cause, and the first rank removes what was written.
    if failures := [error for error in world.gather(failure) if error]:
        raise failures[0]
    for path, (rank, parts) in files.items():
        if rank not in writers and world.is_first:
            _warn_of_unshared_folder()
            written |= write(path, rank, parts)
        elif rank not in writers and rank == world.rank:
            for name in parts:
                world.send(held[name][1].detach().astype("float32"), 0)
    return {name: facts for of_rank in world.gather(written) for name, facts in of_rank.items()}


def _share_out(holders: Mapping[str, Mapping[Placement, list[int]]], writers: Collection[int]) -> dict[int, Parts]:
    """Rank -> the parts that come from it. Of those that hold the same part, the one with least to write takes it."""
    shares: dict[int, Parts] = defaultdict(dict)
    values: dict[int, int] = defaultdict(int)
    for name, parts in holders.items():
        for placement, ranks in parts.items():
            rank = min(ranks, key=lambda rank: (rank not in writers, values[rank]))
            shares[rank][name] = placement
            values[rank] += math.prod(placement.shape)
    return shares


@cache
def _warn_of_unshared_folder() -> None:
    logger.warning(
        "some ranks cannot write to the first rank's output_dir, so they send it the optimizer's state; "
        "checkpoints are faster in a folder that all nodes share"
    )


def open_state(checkpoint: Path, record: Record) -> StoredState:
    if record["format_version"] == 1:
        return _WholeTensors(checkpoint)
    return _PartsOfRanks(checkpoint, [name for name in record["files"] if name.startswith(_STEM)])


class _PartsOfRanks:
    def __init__(self, folder: Path, files: list[str]) -> None:
        self.folder = folder
        self._parts: dict[str, list[tuple[Placement, Entry]]] = defaultdict(list)
        for file in files:
            entries, metadata = read_header(folder / file)
            placements = json.loads(metadata[_PLACEMENTS])
            for entry in entries:
                self._parts[entry.name].append((_placement_of(placements[entry.name]), entry))

    def __contains__(self, name: str) -> bool:
        return name in self._parts

    def parts(self, name: str) -> dict[Placement, Callable[[], np.ndarray]]:
        return {placement: partial(entry.read, None) for placement, entry in self._parts[name]}

    def read(self, name: str, index: Index) -> np.ndarray:
        pieces = []
        for placement, entry in self._parts[name]:
            for box in placement.boxes():
                stored = entry._replace(shape=box.shape, offset=entry.offset + 4 * box.start)
                for piece in box.pieces:
                    pairs = zip(index, piece.place, strict=True)
                    common = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
                    if min(shape_of(common)) > 0:
                        in_box = _moved(_within(piece.place, common), piece.within)
                        pieces.append((_within(index, common), partial(stored.read, in_box)))
        if sum(math.prod(shape_of(place)) for place, _ in pieces) != math.prod(shape_of(index)):
            raise DamagedCheckpointError(self.folder, f"lacks a part of {name}")
        if len(pieces) == 1:
            return pieces[0][1]()
        values = np.empty(shape_of(index), np.float32)
        for place, read in pieces:
            values[place] = read()
        return values


def _placement_of(stored: JsonObject) -> Placement:
    fields: JsonObject = {key: tuple(value) if isinstance(value, list) else value for key, value in stored.items()}
    return Placement(**fields)


def _within(outer: Index, inner: Index) -> Index:
    return tuple(slice(b.start - a.start, b.stop - a.start) for a, b in zip(outer, inner, strict=True))


def _moved(index: Index, to: Index) -> Index:
    return tuple(slice(a.start + b.start, a.stop + b.start) for a, b in zip(index, to, strict=True))


class _WholeTensors:
    """Format 1, in which each tensor is whole, and a linear layer's is [outputs, inputs]."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._files = folder, TensorFiles(folder, _STEM)

    def __contains__(self, name: str) -> bool:
        return name in self._files.shapes

    def parts(self, name: str) -> dict[Placement, Callable[[], np.ndarray]]:
        raise DamagedCheckpointError(self.folder, f"has {name}, which is not of its format")

    def read(self, name: str, index: Index) -> np.ndarray:
        if len(index) == 2 and not name.endswith(TABLES):
            return self._files.read(name, index[::-1]).T
        return self._files.read(name, index)
