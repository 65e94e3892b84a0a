"""Process-wide set-up. A command may do this; the library may not."""

import atexit
import ctypes
import logging
import math
import os
import platform
import shutil
import signal
import sys
import warnings
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from paddle_sft.config.settings import SFTConfig
from paddle_sft.errors import require_paddle
from paddle_sft.workflows.caller import Caller, launched_ranks

if TYPE_CHECKING:
    from paddle_sft.data.tokenizer import Tokenizer
    from paddle_sft.objectives.base import Watcher
    from paddle_sft.training.trainer import SFTTrainer

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_SMALLEST_RETURNED_BYTES = 2**17
_PR_SET_PDEATHSIG = 1
_CLEAR_LINE = "\r\x1b[K"


class CommandLine(Caller):
    """What a command hands to its workflow."""

    def check_keys(self, command: str, config: SFTConfig, keywords: Collection[str]) -> None:
        """`read_config` has done that, and could name each key's file and line."""

    def start_paddle(self) -> None:
        start_paddle()

    def saving_on_signals(self, trainer: "SFTTrainer") -> AbstractContextManager[None]:
        from paddle_sft.commands.signals import SaveOnSignal

        return SaveOnSignal(trainer)

    @contextmanager
    def showing_drafts(self, tokenizer: "Tokenizer") -> Iterator["Watcher | None"]:
        """On a terminal, one line of standard error, which each step replaces."""
        steps = 0

        def show(tokens: list[int]) -> None:
            nonlocal steps
            steps += 1
            line = f"step {steps}: {tokenizer.decode(tokens, skip_special_tokens=True)}"
            # A character outside ASCII may take two columns, and a wrapped line could not be replaced.
            columns = shutil.get_terminal_size().columns // (1 if line.isascii() else 2) - 1
            printable = "".join(character if character.isprintable() else " " for character in line[:columns])
            print(_CLEAR_LINE + printable, end="", file=sys.stderr, flush=True)

        try:
            yield show if sys.stderr.isatty() else None
        finally:
            if steps:
                print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)


COMMAND_LINE = CommandLine()


def end_with_launcher() -> None:
    """A launcher that is killed cannot stop its ranks, so the kernel is asked to."""
    if "PADDLE_LOCAL_SIZE" in os.environ and sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def end_process(status: int) -> NoReturn:
    """A rank skips Paddle's native clean-up, which can abort a finished run while the other ranks disconnect."""
    if not (launched_ranks() > 1 and "paddle" in sys.modules):
        sys.exit(status)
    atexit.unregister(sys.modules["paddle"].base.core.ProcessGroupIdMap.destroy)
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def start_paddle() -> None:
    """Import Paddle quietly, with the CPU set up for speed. What the user has set in the environment stays."""
    require_paddle()
    is_first_import = "paddle" not in sys.modules
    threads = thread_count()
    if is_first_import:
        choose_mkl_path()
        _keep_freed_memory()
        os.environ.setdefault("GLOG_minloglevel", "2")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import paddle
        import paddlenlp.trainer  # noqa: F401
    for name in ("PaddleNLP", "gguf"):
        logging.getLogger(name).setLevel(logging.WARNING)
    if is_first_import:
        paddle.base.core.set_num_threads(threads)


def thread_count() -> int:
    """Paddle's default is one thread. The launcher passes that default on, so there 1 does not mean a choice."""
    ranks_here = os.environ.get("PADDLE_LOCAL_SIZE")
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    if chosen.isdigit() and int(chosen) > (1 if ranks_here else 0):
        return int(chosen)
    return max(1, _usable_cores() // int(ranks_here or 1))


def _usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # No container, or one with no limit.
        return cores


def choose_mkl_path() -> None:
    """Paddle's MKL takes a slow path on AMD unless it is told which instructions to use."""
    try:
        facts = set(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        return
    if "AuthenticAMD" in facts and "avx2" in facts:
        os.environ.setdefault("MKL_DEBUG_CPU_TYPE", "7" if "avx512f" in facts else "5")


def return_freed_memory_if_sliced(config: SFTConfig) -> None:
    """Stage 3 makes and frees each weight in every pass. The holes would take more memory than the slicing saves."""
    if config.sharding == "stage3" and launched_ranks() > 1 and _is_malloc_untuned():
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _SMALLEST_RETURNED_BYTES)
        # glibc reads this only at a start. It makes `start_paddle` leave malloc alone.
        os.environ["MALLOC_MMAP_THRESHOLD_"] = str(_SMALLEST_RETURNED_BYTES)


def _is_malloc_untuned() -> bool:
    return platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ)


def _keep_freed_memory() -> None:
    """glibc hands each large freed tensor back to the system, and the next one then pays for every page again."""
    if _is_malloc_untuned():
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
