"""Packed layers on the stand-in device: which get Paddle's weight-only operators, and that they train as the others."""

from unittest import mock

import pytest

from paddle_sft import load_model
from paddle_sft.formats.quantized_config import Scheme
from paddle_sft.kernels.weight_only import WeightOnlyWeight
from paddle_sft.loading.rounded_base import SCHEMES
from paddle_sft.models.packed_linear import packed_layers
from tests.support import toys
from tests.support.running import logged, make_trainer


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """The MLP's width is no whole number of tiles."""
    return toys.write_model(tmp_path_factory.mktemp("base"), hidden_size=128, num_hidden_layers=1, attention_bias=True)


def with_operators(model):
    return [name.split(".")[-1] for name, layer in packed_layers(model) if isinstance(layer.packed, WeightOnlyWeight)]


@pytest.fixture(scope="module")
def in_groups(base, tmp_path_factory):
    """A quantized folder with zero points, and groups of 64."""
    folder = tmp_path_factory.mktemp("in_groups")
    with mock.patch.dict(SCHEMES, {4: Scheme(4, 64, symmetric=False)}):
        for part in load_model(base, load_in_4bit=True):
            part.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_qlora_in_16_bits_follows_float32(base, in_groups, precision):
    folder, settings = (base, {"load_in_8bit": True}) if precision == "bf16" else (in_groups, {})
    settings |= {"lora": True, "max_steps": 3, "per_device_train_batch_size": 2, "learning_rate": 1e-3}
    ours, plain = (make_trainer(folder, toys.random_rows(6), **settings, **{precision: on}) for on in (True, False))
    assert with_operators(ours.model) == ["q_proj", "k_proj", "v_proj", "o_proj"]
    assert not with_operators(plain.model)
    ours.train()
    plain.train()
    for name in ("loss", "grad_norm"):
        assert logged(ours.state.log_history, name) == pytest.approx(logged(plain.state.log_history, name), rel=0.03)


def test_groups_that_the_operators_do_not_take_are_unpacked(base):
    assert not with_operators(load_model(base, load_in_4bit=True, bf16=True, do_train=False)[0])


def test_a_layer_in_their_layout_is_saved_as_it_was_read(in_groups, tmp_path):
    model, _ = load_model(in_groups, bf16=True, do_train=False)
    assert with_operators(model)
    model.save_pretrained(tmp_path, "float32")
    ours, read = toys.read_weights(tmp_path), toys.read_weights(in_groups)
    packed = [name for name in read if ".weight_" in name]
    toys.assert_same_tensors(*({name: tensors[name] for name in packed} for tensors in (ours, read)), 0)
