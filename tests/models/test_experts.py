"""A mixture with far more experts than a short row can reach."""

import numpy as np
import paddle
import pytest

from paddle_sft import generate, load_model
from tests.support import toys
from tests.support.running import make_trainer


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    return toys.write_model(tmp_path_factory.mktemp("many"), **{**toys.MIXTRAL, "num_local_experts": 24})


def rows_given_to_experts(model):
    rows = []
    for expert in model.model.layers["0"].block_sparse_moe.experts:
        expert.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    return rows


def test_only_the_chosen_experts_run_and_the_others_get_zero_gradients(many):
    model, _ = load_model(many)
    rows = rows_given_to_experts(model)
    model.train()
    model(paddle.to_tensor([[5, 6, 7]])).square().sum().backward()
    assert sum(rows) == 3 * 2
    gradients = [expert.w2.weight.grad.numpy() for expert in model.model.layers["0"].block_sparse_moe.experts]
    assert sum(gradient.any() for gradient in gradients) == len(rows)


def test_a_generated_token_runs_only_its_own_experts(many):
    model, tokenizer = load_model(many)
    rows = rows_given_to_experts(model)
    generate(model, tokenizer, ["w5"], max_new_tokens=3)
    assert 0 < len(rows) <= sum(rows) < 24


@pytest.mark.parametrize("settings", [{}, {"recompute": True}, {"lora": True, "lora_target_modules": "w1,w2"}], ids=str)
def test_skipping_idle_experts_trains_as_running_them_does(many, settings):
    def trained(runs_idle, size):
        batch = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 2 // size}
        trainer = make_trainer(many, toys.random_rows(6, longest=4), weight_decay=1, max_steps=3, **batch, **settings)
        for layer in trainer.model.model.layers.values():
            layer.block_sparse_moe.sharding_stage = 3 * runs_idle
        trainer.train()
        return np.concatenate([weight.numpy().ravel() for weight in trainer.model.parameters()])

    np.testing.assert_allclose(trained(False, 1), trained(True, 2), atol=2e-5)
