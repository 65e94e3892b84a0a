"""The base of the unpicklers that read users' files."""

import pickle
from typing import Any


def _load_bytearray(unpickler: Any) -> None:
    """Python's own fills an array of the stated length before it reads a byte."""
    unpickler.append(bytearray(unpickler.read(int.from_bytes(unpickler.read(8), "little"))))


class FrugalUnpickler(pickle._Unpickler):
    """Python's unpickler, whose memo is a dict. That of the one in C is an array, as long as any index in the file."""

    dispatch = {**pickle._Unpickler.dispatch, pickle.BYTEARRAY8[0]: _load_bytearray}  # noqa: RUF012
