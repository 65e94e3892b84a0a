"""`paddle-sft`: picks the command, and turns its outcome into output and an exit status."""

import json
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from difflib import get_close_matches
from typing import Any, NoReturn

from paddle_sft import __version__
from paddle_sft.commands.doctor import diagnose, diagnosis_text
from paddle_sft.commands.help import PURPOSES, command_help, overview
from paddle_sft.commands.process import end_process, end_with_launcher, return_freed_memory_if_sliced
from paddle_sft.config.hub import downloading_into
from paddle_sft.config.settings import SFTConfig
from paddle_sft.config.sources import read_config
from paddle_sft.errors import InputError, PaddleMissingError, RunError, StoppedError
from paddle_sft.training.out_of_memory import explaining_lack_of_memory
from paddle_sft.workflows.caller import is_first_rank, launched_ranks


def run_and_exit(*command: str) -> NoReturn:
    """The entry point of `paddle-sft`, and of the scripts in `tools/`, which name their command."""
    end_process(main([*command, *sys.argv[1:]]))


def main(arguments: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name in ("--help", "-h", "--version"):
        print(f"paddle-sft {__version__}" if name == "--version" else overview())
        return 0
    try:
        if name not in PURPOSES:
            raise InputError(_no_such_command(name))
        if "--help" in rest or "-h" in rest:
            print(command_help(name))
        else:
            return _run(name, [argument for argument in rest if argument != "--json"], as_json="--json" in rest)
    except StoppedError as stop:
        print(stop, file=sys.stderr)
        return 128 + stop.signal if stop.signal == signal.SIGTERM else 1
    except (InputError, PaddleMissingError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 1
    return 0


def _no_such_command(name: str) -> str:
    hint = "".join(f"; the nearest is {close}" for close in get_close_matches(name, PURPOSES, n=1, cutoff=0.7))
    return f"{name} is not a command{hint} (--help lists them all)"


def _run(name: str, arguments: list[str], as_json: bool) -> int:
    end_with_launcher()
    with _logging_to_stderr():
        config = read_config(arguments, name, launched_ranks())
    return_freed_memory_if_sliced(config)
    run, describe = _command(name)
    with (
        _logging_to_stderr(config.log_level),
        _stdout_kept_clean() if as_json else nullcontext(),
        explaining_lack_of_memory(config),
        downloading_into(config.cache_dir, config.download_hub),
    ):
        result = run(config)
    encoding = sys.stdout.encoding or "utf-8"
    escapes = not encoding.lower().startswith("utf")
    if is_first_rank() and (text := json.dumps(result, ensure_ascii=escapes) if as_json else describe(result)):
        print(text.encode(encoding, "backslashreplace").decode(encoding))
    return int(name == "doctor" and bool(result.get("failed")))


def _command(name: str) -> tuple[Callable[[SFTConfig], Mapping[str, object]], Callable[[Any], str]]:
    """Imported late, so that --help and a bad setting do not wait, and `doctor` runs where a package is broken."""
    if name == "doctor":
        return diagnose, diagnosis_text
    from paddle_sft.commands.table import COMMANDS

    return COMMANDS[name]


@contextmanager
def _logging_to_stderr(level: str | None = None) -> Iterator[None]:
    logger, handler = logging.getLogger("paddle_sft"), logging.StreamHandler()
    before = logger.level, logger.propagate
    logger.setLevel((level or "info").upper() if is_first_rank() else logging.ERROR)
    logger.propagate = False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before[0])
        logger.propagate = before[1]


@contextmanager
def _stdout_kept_clean() -> Iterator[None]:
    """Standard output is for the result. Paddle prints there, from C++ too, so the descriptor is moved as well."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)
