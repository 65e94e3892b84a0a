"""Runs of distillation, of DPO and with retained rows, which several test files compare."""

import json
from pathlib import Path

from tests.support.running import logged, make_trainer
from tests.support.toys import random_rows, write_rows

ROWS = random_rows(9, longest=12)
RETAINED = random_rows(6, seed=2, longest=12)
PAIRS = [
    {"prompt": good["prompt"], "chosen": good["completion"], "rejected": bad["completion"] + " w5"}
    for good, bad in zip(ROWS, random_rows(9, seed=1, longest=12), strict=True)
]
# Three steps, of which the last has one row, so that a data rank has none.
STEPS = {"per_device_train_batch_size": 4, "no_shuffle": True, "lr_scheduler_type": "constant", "device": "cpu"}
_LOGGED = ("loss", "grad_norm", "ppl", "ce_loss", "kd_loss", "retain_kl", "rewards/margins")


def retained_file(folder):
    return write_rows(folder / "retained.jsonl", RETAINED)


def trainer_for(model, callbacks=None, **settings):
    rows = PAIRS if settings.get("stage") == "dpo" else ROWS
    return make_trainer(model, rows, rows[:5], callbacks, **{**STEPS, "per_device_eval_batch_size": 2, **settings})


def train_case(model, folder, **settings):
    """Writes the result, and beside it what was logged and measured."""
    trainer = trainer_for(model, output_dir=folder, do_eval=True, **settings)
    metrics = trainer.train().metrics
    found = {name: values for name in _LOGGED if (values := logged(trainer.state.log_history, name))}
    # A pair that is won by a rounding error counts on one machine, and not on another.
    kept = (name for name in metrics if not name.startswith("train_") and "accura" not in name)
    found |= {name: metrics[name] for name in kept}
    if trainer.topology.is_main:
        Path(f"{folder}.json").write_text(json.dumps(found))
    return found
