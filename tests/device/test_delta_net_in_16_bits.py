"""A delta net keeps its state and its decays in float32, whatever the rest of the model computes in."""

from functools import cache

import numpy as np
import paddle
import pytest
from safetensors.numpy import save_file

from paddle_sft import generate, load_model
from paddle_sft.kernels.delta_rule import Chunks, DeltaInputs, delta_rule
from tests.kernels.test_delta_rule import drawn, with_gradients
from tests.support import toys
from tests.support.device import PRECISIONS, waits_of_a_step
from tests.support.families import write_family
from tests.support.running import logged, make_trainer

WAYS = {"full": {"recompute": True, "packing": True}, "lora": {"lora": True}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_family(tmp_path_factory.mktemp("delta"), "qwen3_5_text", layer_types=["linear_attention"] * 2)
    weights = toys.read_weights(folder)
    # The first head's decay rate is past the range of float16.
    weights["model.layers.1.linear_attn.A_log"][0] = 12
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


@cache
def losses(folder, way, precision=None):
    settings = {**PRECISIONS[precision], **({"scale_loss": 256} if "fp16" in precision else {})} if precision else {}
    rows = toys.random_rows(6, longest=30)
    trainer = make_trainer(folder, rows, max_steps=3, learning_rate=2e-3, **WAYS[way], **settings)
    trainer.train()
    return logged(trainer.state.log_history, "loss")


@pytest.mark.parametrize(("way", "precision"), [("full", "bf16-O1"), ("full", "fp16-O2"), ("lora", "bf16-O2")])
def test_training_follows_float32(folder, way, precision):
    assert losses(folder, way, precision) == pytest.approx(losses(folder, way), abs=0.02)
    assert losses(folder, way, precision) != losses(folder, way)


@pytest.mark.parametrize("precision", ["bf16-O1", "fp16-O2"])
def test_answers_follow_float32(folder, precision):
    def answers(**settings):
        return generate(*load_model(folder, **settings), ["w5 w6", "w7"], max_new_tokens=3)

    assert answers(**PRECISIONS[precision]) == answers()


def test_autocast_leaves_the_rule_alone():
    def results():
        return with_gradients(lambda *tensors: delta_rule(DeltaInputs(*tensors), Chunks([70, 9])), drawn(79))

    with paddle.amp.auto_cast(dtype="bfloat16"):
        found = results()
    for ours, expected in zip(found, results(), strict=True):
        np.testing.assert_array_equal(ours, expected)


def test_a_step_waits_no_more_often_than_with_attention(folder, llama):
    assert len(waits_of_a_step(folder, bf16=True)) == len(waits_of_a_step(llama, bf16=True))
