"""Training a small adapter, and seeing what a model computes."""

import re

import numpy as np
import paddle

from paddle_sft import load_model
from tests.support import toys
from tests.support.running import make_trainer

NEW_TOKENS = ["<a>", "<b>"]
IDS = [1, 3, 17, 8, 40, 4, 22, 9, 60, 2]
IDS_WITH_NEW = [*IDS, toys.VOCAB, 12, toys.VOCAB + 1, 30]
ROWS = [{**row, "completion": f"<a> {row['completion']} <b>"} for row in toys.random_rows(8)]


def train_adapter(base, folder, **settings):
    trainer = make_trainer(base, ROWS, output_dir=folder, per_device_train_batch_size=4, **{"lora": True, **settings})
    trainer.train()
    return trainer


def random_adapter(base, folder, unfrozen="^$", **settings):
    """Saves one without training: all that would be trained is moved at random. Returns the model."""
    model, tokenizer = load_model(base, lora=True, **settings)
    random = np.random.default_rng(0)
    for name, parameter in model.named_parameters():
        parameter.stop_gradient &= not re.search(unfrozen, name)
        if not parameter.stop_gradient:
            parameter.set_value(parameter.numpy() + random.normal(0, 0.05, parameter.shape).astype("float32"))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


def logits_of(model, ids=IDS, **settings):
    model = model if isinstance(model, paddle.nn.Layer) else load_model(model, **settings)[0]
    with model.evaluating():
        return model(paddle.to_tensor(ids)).numpy()
