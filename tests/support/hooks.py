"""Subclasses and collators, as users write them."""

import json
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F

from paddle_sft import InputError, PackedDataset, SFTTrainer
from tests.support.running import logged, make_trainer
from tests.support.toys import random_rows

ROWS = random_rows(9)


class OwnCrossEntropy(SFTTrainer):
    """The default loss, written out. It hands the model nothing but `input_ids`."""

    def compute_loss(self, model, inputs, return_outputs=False):
        labels = inputs.pop("labels")
        summed = F.cross_entropy(model(inputs["input_ids"]), labels, reduction="sum")
        return summed / inputs.get("num_items_in_batch", int((labels != -100).sum()))


class OwnOptimizer(SFTTrainer):
    def create_optimizer(self, lr_scheduler=None):
        self.optimizer = paddle.optimizer.Momentum(lr_scheduler, 0.9, self.model.parameters())


def shifted_items(rows, tokenizer):
    packs = PackedDataset(rows, tokenizer, packing=False, no_shuffle=True)
    return [{"input_ids": pack["input_ids"][:-1], "labels": pack["labels"][1:]} for pack in packs]


def pad_on_the_left(items):
    width = max(len(item["input_ids"]) for item in items)

    def table(rows, filler):
        return np.array([[filler] * (width - len(row)) + list(row) for row in rows])

    return {
        "input_ids": table([item["input_ids"] for item in items], 0),
        "labels": table([item["labels"] for item in items], -100),
        "attention_mask": table([[1] * len(item["labels"]) for item in items], 0),
    }


def train_case(case, model, folder, **settings):
    """Writes the weights, the losses and a last evaluation, or the refusal."""
    settings = {"model_name_or_path": model, "output_dir": folder, "save_steps": 1, **settings}
    kind = {"loss": OwnCrossEntropy, "optimizer": OwnOptimizer}.get(case)
    rows, hooks = ROWS, {}
    if case == "collator":
        from paddle_sft.data.tokenizer import Tokenizer

        rows, hooks = shifted_items(ROWS, Tokenizer(Path(model))), {"data_collator": pad_on_the_left}
    trainer = make_trainer(model, rows, rows[:3], hooks=hooks, kind=kind, **settings)
    try:
        trainer.train()
        found = {name: logged(trainer.state.log_history, name) for name in ("loss", "grad_norm")}
        found["eval_loss"] = [trainer.evaluate()["eval_loss"]]
    except InputError as error:
        found = {"refusal": str(error)}
    if trainer.topology.is_main:
        Path(f"{folder}.json").write_text(json.dumps(found))
    return found
