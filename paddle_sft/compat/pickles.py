"""The base of the unpicklers that read users' files."""

import pickle
from types import SimpleNamespace
from typing import IO, Any


def _load_bytearray(unpickler: Any) -> None:
    """Python's own fills an array of the stated length before it reads a byte."""
    unpickler.append(bytearray(unpickler.read(int.from_bytes(unpickler.read(8), "little"))))


class FrugalUnpickler(pickle._Unpickler):
    """Python's unpickler, whose memo is a dict. That of the one in C is an array, as long as any index in the file."""

    dispatch = {**pickle._Unpickler.dispatch, pickle.BYTEARRAY8[0]: _load_bytearray}  # noqa: RUF012

    def __init__(self, file: IO[bytes]) -> None:
        def whole_line() -> bytes:
            """Python's own would take a name that is cut short for another name."""
            if not (line := file.readline()).endswith(b"\n"):
                raise EOFError("it is cut short")
            return line

        super().__init__(SimpleNamespace(read=file.read, readline=whole_line))
