"""A contestant is a process that does one piece of work each time it is given the turn. It imports nothing of ours."""

import json
import os
import sys
import time
from pathlib import Path

_channel = None
_started = 0.0


def serve(jobs: dict) -> None:
    """`python SCRIPT JOB SETTINGS.json`. Standard output is for the reports alone."""
    global _channel
    _channel = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    with open(sys.argv[2]) as file:
        settings = json.load(file)
    restart_clock()
    jobs[sys.argv[1]](**settings)


def restart_clock() -> None:
    global _started
    _started = time.perf_counter()


def end_turn(units: float, check: object, seconds: float | None = None) -> None:
    """Reports the work since the last turn, and waits for the next. `check` must agree among the contestants."""
    seconds = seconds or time.perf_counter() - _started
    # getrusage would start from the parent's peak.
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e9
    print(json.dumps({"speed": units / seconds, "check": check, "peak_gb": peak}), file=_channel)
    if not sys.stdin.readline():
        os._exit(0)
    restart_clock()
