"""Contestants take turns, so that the machine's moods hit them all alike."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from paddle_sft.commands.process import choose_mkl_path, start_paddle, thread_count

HERE, OURS = Path(__file__).parent, "paddle_sft"
choose_mkl_path()
# Taken now: once this process imports Paddle, that sets OMP_NUM_THREADS to 1.
ENVIRONMENT = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(10**12),
    **os.environ,
    "OMP_NUM_THREADS": str(thread_count()),
}


class Contestant(NamedTuple):
    name: str
    # A folder beside `.venv`, or None for this one.
    environment: str | None
    script: str
    job: str
    settings: dict


def start_with_all_threads() -> None:
    """For a measurement in this process."""
    start_paddle()
    import paddle

    paddle.base.core.set_num_threads(int(ENVIRONMENT["OMP_NUM_THREADS"]))


def hold(contestants: list[Contestant], rounds: int, warm_up: bool = True) -> dict[str, list[dict]]:
    """Each one's reports. A first turn includes starting and loading, so it only warms up, unless that is the work."""
    reports, processes = {one.name: [] for one in contestants}, {}
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        for _ in range(rounds + warm_up):
            for number, one in enumerate(contestants):
                log = Path(scratch, f"{number}.log")
                if one.name in processes:
                    print(file=processes[one.name].stdin, flush=True)
                else:
                    log.with_suffix(".json").write_text(json.dumps(one.settings))
                    python = HERE.parents[1] / one.environment / "bin/python" if one.environment else sys.executable
                    pipes = {
                        "stdin": subprocess.PIPE,
                        "stdout": subprocess.PIPE,
                        "stderr": stack.enter_context(log.open("w")),
                    }
                    command = [python, HERE / one.script, one.job, log.with_suffix(".json")]
                    processes[one.name] = stack.enter_context(
                        subprocess.Popen(command, text=True, env=ENVIRONMENT, **pipes)
                    )
                if not (line := processes[one.name].stdout.readline()):
                    sys.exit(f"{one.name} failed:\n{log.read_text()[-3000:]}")
                reports[one.name].append(json.loads(line))
                # OpenMP's threads spin for a while after their work.
                time.sleep(0.3)
    return {name: own[warm_up:] for name, own in reports.items()}


def check_agreement(reports: dict[str, list[dict]], tolerance: float) -> None:
    ours, *peers = reports
    for peer in peers:
        for own, theirs in ((a["check"], b["check"]) for a, b in zip(reports[ours], reports[peer], strict=True)):
            if own != theirs and (isinstance(own, list) or not abs(own - theirs) <= tolerance * abs(own)):
                sys.exit(f"{peer} gave {theirs} where {ours} gave {own}, so the two did not do the same work")


def print_rows(work: str, reports: dict[str, list[dict]]) -> None:
    def spread(values: list[float], form: str) -> str:
        return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"

    ours = next(iter(reports.values()))
    for name, own in reports.items():
        ratios = [a["speed"] / b["speed"] for a, b in zip(ours, own, strict=True)]
        cells = work, name, spread([r["speed"] for r in own], ",.1f"), f"{own[-1]['peak_gb']:.2f}"
        print(f"| {' | '.join(cells)} | {'' if own is ours else spread(ratios, '.2f')} |", flush=True)
