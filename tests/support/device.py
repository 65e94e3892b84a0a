"""Running on the stand-in device, and watching its memory and what is copied to the host."""

import json
import os
import traceback
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import paddle
from paddlenlp.trainer import TrainerCallback

from paddle_sft.kernels.selection import choose_operators
from paddle_sft.optim.update import LossScale
from paddle_sft.parallel.device import device_kind
from tests.support import toys
from tests.support.running import launch_jobs, logged, make_trainer

PRECISIONS = {
    f"{kind}-{level}": {kind: True, "fp16_opt_level": level} for kind in ("bf16", "fp16") for level in ("O1", "O2")
}


def add_cuda_flags():
    """Paddle's flash attention reads two flags that only a CUDA build has."""
    cuda, original = {"FLAGS_cudnn_deterministic": False, "FLAGS_flash_attn_version": 2}, paddle.get_flags
    paddle.get_flags = paddle.base.framework.get_flags = lambda names: cuda if names[0] in cuda else original(names)


def launch_on_device(ranks, scratch, groups):
    """As `launch_jobs`. The device itself ends the job if two ranks disagree on the order, size or type of a call."""
    (scratch / "mail").mkdir(parents=True)
    with mock.patch.dict(os.environ, STAND_IN_MAIL=str(scratch / "mail")):
        launch_jobs(ranks, scratch, groups)


class Exchange(NamedTuple):
    # `all_reduce`, `all_gather`, `reduce_scatter`, `send`, `broadcast_from_R` or `reduce_to_R`.
    kind: str
    # What this rank hands in: its slice for an all-gather, the whole for a reduce-scatter.
    bytes: int
    dtype: str
    ranks: int


@contextmanager
def exchanges():
    """On a rank of `launch_on_device`. Gives a list, which then holds an `Exchange` for each call made meanwhile."""
    log = Path(os.environ["STAND_IN_MAIL"], f"exchanges.{os.getpid()}")
    found, start = [], log.stat().st_size if log.exists() else 0
    yield found
    lines = log.read_text()[start:].splitlines() if log.exists() else []
    found.extend(Exchange(kind, int(size), dtype, int(ranks)) for kind, size, dtype, ranks in map(str.split, lines))


@contextmanager
def copies_to_host():
    """Gives a list of `(values, file:line)`, one for each time that Python reads a tensor and so waits for it."""
    copies, depth = [], [0]

    def watching(original):
        def read(tensor, *arguments, **options):
            if not (depth[0] or tensor.place.is_cpu_place()):
                ours = [frame for frame in traceback.extract_stack() if "/paddle_sft/" in frame.filename]
                copies.append((int(tensor.size), f"{ours[-1].filename}:{ours[-1].lineno}" if ours else "test"))
            depth[0] += 1
            try:
                return original(tensor, *arguments, **options)
            finally:
                depth[0] -= 1

        return read

    names = ["numpy", "item", "tolist", "cpu", "__array__", "__bool__", "__float__", "__int__", "__index__"]
    with ExitStack() as stack:
        for name in names:
            stack.enter_context(mock.patch.object(paddle.Tensor, name, watching(getattr(paddle.Tensor, name))))
        yield copies


def waits_of_a_step(model, rows=None, **settings):
    """The copies to the host from the end of a run's second step to the end of its third."""
    ends = []

    class Mark(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            ends.append(len(copies))

    rows = toys.random_rows(24, longest=12) if rows is None else rows
    trainer = make_trainer(model, rows, callbacks=[Mark()], max_steps=3, per_device_train_batch_size=1, **settings)
    with copies_to_host() as copies:
        trainer.train()
    return copies[ends[1] : ends[2]]


@contextmanager
def calls_of(owner, name, keyword=None):
    """Gives a list of each call's positional arguments, or of its `keyword`."""
    calls, original = [], getattr(owner, name)

    def record(*arguments, **options):
        calls.append(options[keyword] if keyword else arguments)
        return original(*arguments, **options)

    with mock.patch.object(owner, name, record):
        yield calls


@contextmanager
def peak_memory():
    """Gives a list, which then holds the most bytes that the device had in use beyond those at the start."""
    paddle.device.reset_max_memory_allocated()
    found, before = [], paddle.device.memory_allocated()
    yield found
    found.append(paddle.device.max_memory_allocated() - before)


def train_and_report(model, result, settings):
    """Two steps and an evaluation. Under a launch, every rank writes what it saw."""
    add_cuda_flags()
    rows = toys.random_rows(8, longest=16)
    trainer = make_trainer(model, rows, rows, max_steps=2, learning_rate=1e-3, **settings)
    with mock.patch.object(LossScale, "halve", autospec=True, side_effect=LossScale.halve) as halve:
        if settings.get("do_train", True):
            trainer.train()
    losses = [*logged(trainer.state.log_history, "loss"), trainer.evaluate()["eval_loss"]]
    report = {"losses": losses, "overflows": halve.call_count, "operators": choose_operators(device_kind(), "bfloat16")}
    if result:
        Path(f"{result}.{trainer.topology.world.rank}").write_text(json.dumps(report))
    return report
