"""Packed layers on the stand-in device: which get Paddle's weight-only operators, and that they train as the others."""

import pytest

from paddle_sft import load_model
from paddle_sft.kernels.weight_only import WeightOnlyWeight
from paddle_sft.models.packed_linear import packed_layers
from tests.support import toys
from tests.support.running import logged, make_trainer


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """The MLP's width is no whole number of tiles."""
    return toys.write_model(tmp_path_factory.mktemp("base"), hidden_size=128, num_hidden_layers=1, attention_bias=True)


def with_operators(model):
    return [name.split(".")[-1] for name, layer in packed_layers(model) if isinstance(layer.packed, WeightOnlyWeight)]


@pytest.mark.parametrize(("key", "precision"), [("load_in_8bit", "bf16"), ("load_in_4bit", "fp16")])
def test_qlora_in_16_bits_follows_float32(base, key, precision):
    settings = {"lora": True, key: True, "max_steps": 3, "per_device_train_batch_size": 2, "learning_rate": 1e-3}
    ours, plain = (make_trainer(base, toys.random_rows(6), **settings, **{precision: on}) for on in (True, False))
    assert with_operators(ours.model) == ["q_proj", "k_proj", "v_proj", "o_proj"]
    assert not with_operators(plain.model)
    ours.train()
    plain.train()
    for name in ("loss", "grad_norm"):
        assert logged(ours.state.log_history, name) == pytest.approx(logged(plain.state.log_history, name), rel=0.03)


def test_a_layer_in_their_layout_is_saved_as_any_other(base, tmp_path):
    for name, in_16_bits in [("ours", True), ("plain", False)]:
        model, _ = load_model(base, load_in_4bit=True, bf16=in_16_bits, do_train=False)
        model.save_pretrained(tmp_path / name, "bfloat16")
    toys.assert_same_tensors(toys.read_weights(tmp_path / "ours"), toys.read_weights(tmp_path / "plain"), 0)
