"""Builds the files in `cpu/` for this machine on first use, keeps the result in the user's cache, and calls into it."""

import ctypes
import os
import shlex
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import paddle
import xxhash

from paddle_sft.files import user_cache

PADDLE_LIBRARIES = Path(paddle.__file__).with_name("libs")
_SOURCES = sorted(Path(__file__).with_name("cpu").glob("*.[ch]"))
_FLAGS = ["-O3", "-march=native", "-fPIC", "-fopenmp", "-fno-math-errno", "-fno-trapping-math"]


class UnavailableError(RuntimeError):
    """This machine cannot have the compiled operators. The message says why."""


def call(name: str, *arguments: paddle.Tensor | int | float) -> int:
    """Tensors must be contiguous. A Python int is a `count`, and a float a double."""
    return getattr(library(), name)(*map(_as_c_value, arguments))


def _as_c_value(value: paddle.Tensor | int | float) -> ctypes.c_int64 | ctypes.c_double | ctypes.c_void_p:
    if isinstance(value, int):
        return ctypes.c_int64(value)
    return ctypes.c_double(value) if isinstance(value, float) else ctypes.c_void_p(value.data_ptr())


def cpu_flags() -> list[str]:
    lines = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
    return next((line.split()[2:] for line in lines if line.startswith("flags")), [])


@cache
def library() -> ctypes.CDLL:
    # Linked with Paddle's own OpenMP, since a second pool of threads would spin against the first.
    linked = [PADDLE_LIBRARIES / name for name in ("libmklml_intel.so", "libiomp5.so")]
    if sys.platform != "linux" or not all(path.exists() for path in linked):
        raise UnavailableError("they need Linux and a Paddle wheel with MKL")
    # Machines with different CPUs may share a home folder.
    digest = xxhash.xxh3_128_hexdigest(repr([*map(Path.read_bytes, _SOURCES), _FLAGS, linked, cpu_flags()]).encode())
    path = user_cache() / f"operators-{digest}.so"
    try:
        if not path.exists():
            _build(path, linked)
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise UnavailableError(f"{error}; install a C compiler such as gcc, or set CC") from None


def _build(path: Path, linked: list[Path]) -> None:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        units = [source for source in _SOURCES if source.suffix == ".c"]
        link = [
            "-shared",
            # Or another library's `rotate` could take the place of ours.
            "-Wl,-Bsymbolic",
            *(f"{unit.stem}.o" for unit in units),
            *linked,
            f"-Wl,-rpath,{linked[0].parent}",
            "-lm",
            "-o",
            "cpu.so",
        ]
        for arguments in ([*_FLAGS, "-c", *units], link):
            run = subprocess.run([*compiler, *map(str, arguments)], cwd=scratch, capture_output=True, text=True)
            if run.returncode:
                raise UnavailableError(f"{compiler[0]} failed: {run.stderr.strip()[-300:]}")
        Path(scratch, "cpu.so").replace(path)
