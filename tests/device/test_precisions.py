"""Each command, in each 16-bit precision, against float32."""

from functools import cache
from importlib import import_module

import numpy as np
import paddle
import pytest

from paddle_sft import load_model
from paddle_sft.kernels.attention import Bounds, attend
from paddle_sft.kernels.selection import choose_operators
from paddle_sft.loading import load
from paddle_sft.parallel import device
from paddle_sft.parallel.device import device_kind
from tests.support import toys
from tests.support.device import PRECISIONS, calls_of
from tests.support.running import logged, make_trainer

ROWS = toys.random_rows(40, longest=12)
WAYS = {
    "full": {},
    "recompute": {"recompute": True, "packing": True, "max_length": 48},
    "lora": {"lora": True, "new_special_tokens": ["<a>"]},
    "8bit-part": {"optim": "adamw_8bit", "freeze_modules": "embed_tokens,layers.0", "recompute": True},
    "lora-whole": {"lora": True, "lora_modules_to_save": "lm_head,norm"},
    "lomo": {"optim": "lomo", "learning_rate": 0.02},
    "adalomo": {"optim": "adalomo", "learning_rate": 0.02},
}
each_precision = pytest.mark.parametrize("precision", PRECISIONS)


@cache
def losses(model, way, precision=None):
    # A first loss scale that this model does not overflow, so that no step is skipped.
    steps = 20 if way in ("full", "lora") else 3
    settings = {"max_steps": steps, "per_device_train_batch_size": 2, "learning_rate": 2e-3, **WAYS[way]}
    settings |= {**PRECISIONS[precision], **({"scale_loss": 256} if "fp16" in precision else {})} if precision else {}
    trainer = make_trainer(model, ROWS, **settings)
    assert all(weight.place.is_custom_place() for weight in trainer.model.parameters())
    trainer.train()
    return logged(trainer.state.log_history, "loss")


@each_precision
@pytest.mark.parametrize("way", WAYS)
def test_training_follows_float32(llama, way, precision):
    assert losses(llama, way, precision) == pytest.approx(losses(llama, way), abs=0.02)
    assert losses(llama, way, precision) != losses(llama, way)


@pytest.mark.parametrize(
    ("way", "precision"),
    [
        *(("full", name) for name in PRECISIONS),
        ("lora", "bf16-O1"),
        ("lora", "fp16-O2"),
        ("adalomo", "fp16-O2"),
        ("8bit-part", "bf16-O2"),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(llama, tmp_path, way, precision):
    settings = {"max_steps": 2, "save_steps": 1, "per_device_train_batch_size": 2, **WAYS[way], **PRECISIONS[precision]}
    make_trainer(llama, ROWS, **settings, output_dir=tmp_path / "a").train()
    make_trainer(llama, ROWS, **settings, output_dir=tmp_path / "b").train(tmp_path / "a" / "checkpoint-1")
    (ours,), (expected,) = ((tmp_path / name).glob("*.safetensors") for name in "ba")
    assert ours.read_bytes() == expected.read_bytes()


def test_eval_generate_and_quantize_follow_float32(llama, command, tmp_path):
    data = toys.write_rows(tmp_path / "rows.jsonl", ROWS[:12])

    def results(name, **settings):
        job = {"model_name_or_path": llama, **settings}
        quantized = {"dataset_name_or_path": data, "quant_type": "weight_only_int8", "output_dir": tmp_path / name}
        loss, ppl = command("eval", **job, eval_dataset=data)["eval_loss"], command("quantize", **job, **quantized)
        answer = command("generate", **job, prompt="w5 w6", max_new_tokens=2)["output"]
        return [loss, float(paddle.log(paddle.to_tensor(ppl["ppl_after"])))], answer

    expected, answer = results("float32")
    for name, settings in PRECISIONS.items():
        assert results(name, **settings) == (pytest.approx(expected, abs=0.02), answer), name


@pytest.mark.parametrize("precision", ["fp16-O1", "fp16-O2"])
def test_fp16_skips_an_overflow_and_unscales_the_gradient(llama, precision):
    def step(**settings):
        trainer = make_trainer(llama, ROWS, max_steps=1, **settings)
        before = [weight.numpy() for weight in trainer.model.parameters()]
        trainer.train()
        is_same = all(map(np.array_equal, before, (weight.numpy() for weight in trainer.model.parameters())))
        return is_same, trainer.state.log_history[0]

    is_same, logs = step(**PRECISIONS[precision], scale_loss=2**40)
    assert (is_same, logs["loss_scale"]) == (True, 2**39)
    is_same, logs = step(**PRECISIONS[precision], scale_loss=256)
    assert (is_same, logs["grad_norm"]) == (False, pytest.approx(step()[1]["grad_norm"], rel=0.01))


def test_attention_takes_the_float32_values_of_a_layer_with_a_bias():
    choose_operators(device_kind(), "bfloat16")
    query, key, value = (paddle.randn([9, 2, 8]).astype("bfloat16") for _ in range(3))
    with paddle.amp.auto_cast(dtype="bfloat16"):
        ours, expected = (attend(query, key, v, Bounds([4, 5]), None, 0.0) for v in (value.astype("float32"), value))
    np.testing.assert_array_equal(ours.numpy(), expected.numpy())


def test_bf16_works_on_a_plug_in_device_that_autocast_does_not_know(llama, monkeypatch):
    monkeypatch.setattr(import_module("paddle.amp.auto_cast"), "_is_custom_device_bfloat16_supported", lambda: False)
    device._working_dtype.cache_clear()
    trainer, dtypes = make_trainer(llama, ROWS, max_steps=1, bf16=True), set()
    trainer.model.model.layers["0"].mlp.up_proj.register_forward_post_hook(lambda *call: dtypes.add(call[-1].dtype))
    trainer.train()
    assert dtypes == {paddle.bfloat16}


def test_float32_says_once_what_bf16_would_save(llama):
    load._recommend_bfloat16.cache_clear()
    with calls_of(load.logger, "warning") as warnings:
        load_model(llama, bf16=True)
        assert not warnings
        load_model(llama)
        load_model(llama)
    assert ["with bf16" in message for message, *_ in warnings] == [True]
