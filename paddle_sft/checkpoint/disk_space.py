"""Whether the disk has room for what a run will save. Nothing here imports Paddle."""

import logging
import math
from collections.abc import Iterable, Mapping
from typing import Protocol

import numpy as np

from paddle_sft.checkpoint.run_folder import check_room, free_bytes, output_folder
from paddle_sft.checkpoint.start import Start
from paddle_sft.config.settings import SFTConfig
from paddle_sft.loading.description import trains_base
from paddle_sft.models.model_files import FolderForm
from paddle_sft.models.shapes import weight_shapes
from paddle_sft.models.spec import ModelSpec
from paddle_sft.peft.freezing import frozen_weights
from paddle_sft.peft.lora_spec import AdapterSpec

logger = logging.getLogger(__name__)


class Length(Protocol):
    """How long a run is. A step plan has these."""

    total_steps: int

    @property
    def steps_per_epoch(self) -> int | None: ...


def model_bytes(architecture: ModelSpec, dtype: str, bits: Mapping[str, int] | None = None) -> int:
    """The size of the saved weights. `bits` gives the width of each layer that is quantized."""
    sizes = {name.removesuffix(".weight"): math.prod(shape) for name, shape in weight_shapes(architecture).items()}
    return sum(size * (bits or {}).get(name, 8 * np.dtype(dtype).itemsize) for name, size in sizes.items()) // 8


def check_room_for_run(
    config: SFTConfig,
    architecture: ModelSpec,
    adapter: AdapterSpec | None,
    plan: Length | None,
    start: Start,
    form: FolderForm | None = None,
) -> None:
    """Refuses a run that cannot save its model and one checkpoint, and warns of one that may fill the disk later.

    `form` knows the tensors that are carried along, once the weights are there.
    """
    if (folder := output_folder(config)) is None:
        return
    base = _values(weight_shapes(architecture).values()) if trains_base(config) or not adapter else 0
    own = _values(adapter.shapes(architecture).values()) if adapter else 0
    dtype = "float16" if (config.bf16 or config.fp16) and config.fp16_opt_level == "O2" else "float32"
    model = (base + own) * np.dtype(config.save_dtype or dtype).itemsize
    weights = (base + own) * np.dtype(dtype).itemsize
    if form and base:
        model, weights = model + form.carried_bytes(config.save_dtype or dtype), weights + form.carried_bytes(dtype)
    frozen = _values(map(weight_shapes(architecture).__getitem__, frozen_weights(config, architecture)))
    checkpoint = weights + round(config.moment_bytes * (own + (0 if config.fuses_update else base - frozen)))
    count = _checkpoints_to_come(config, plan, start.step) if plan else 0
    freed = sum(file.stat().st_size for path in start.replaced_checkpoints() for file in path.iterdir())
    before_evaluations, last_weights = _temporary_checkpoints(config, plan, start.step) if plan else (0, False)
    if count or before_evaluations:
        check_room(folder, model + checkpoint, "the model and one checkpoint", freed)
    elif last_weights:
        check_room(folder, model + weights, "the model, and its copy during the last evaluation,", freed)
    else:
        check_room(folder, model, "the model", freed)
    # The newest is written before the oldest goes.
    at_once = min(count, (config.save_total_limit or count) + 1)
    at_once = max(at_once, min(before_evaluations, 2))
    if (needed := model + checkpoint * at_once) > (free := free_bytes(folder) + freed):
        logger.warning(
            f"the model and {at_once} checkpoints take {needed / 1e6:,.1f} MB, and the disk of {folder} has "
            f"{free / 1e6:,.1f} MB free; lower save_total_limit, or the run will stop when the disk is full"
        )


def _checkpoints_to_come(config: SFTConfig, plan: Length, steps_done: int) -> int:
    return _events(config.save_strategy, config.save_steps, plan, steps_done, plan.total_steps)


def _temporary_checkpoints(config: SFTConfig, plan: Length, steps_done: int) -> tuple[int, bool]:
    """How many come before evaluations on the way, and whether the last step's weights are written for one."""
    interval = "no" if config.save_strategy == "no" else config.evaluation_interval
    on_the_way = _events(interval, config.eval_steps or config.logging_steps, plan, steps_done, plan.total_steps - 1)
    evaluates = config.do_eval or config.do_predict or config.evaluation_interval != "no"
    return on_the_way, bool(evaluates) and steps_done < plan.total_steps


def _events(strategy: str, steps: int, plan: Length, after: int, until: int) -> int:
    interval = {"steps": steps, "epoch": plan.steps_per_epoch or plan.total_steps}.get(strategy)
    return max(0, until // interval - after // interval) if interval else 0


def _values(shapes: Iterable[tuple[int, ...]]) -> int:
    return sum(map(math.prod, shapes))
