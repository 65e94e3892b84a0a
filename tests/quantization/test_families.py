"""The families of the table. A switch that a scale does not pass through shows here, as changed logits."""

import numpy as np
import paddle
import pytest

from paddle_sft import SFTConfig, load_model
from paddle_sft.models.families import parse_architecture
from paddle_sft.models.layouts import Segments
from paddle_sft.models.packed_linear import packed_layers
from paddle_sft.models.shapes import linear_shapes
from paddle_sft.quantization.budget import layer_harms
from paddle_sft.quantization.layer_plan import plan_layers
from tests.support.adapters import logits_of, train_adapter
from tests.support.families import CASES, OLD_CASES, config_of, write_family
from tests.support.quantizing import ROWS, Job

# Between them, these have every kind of site.
UNLIKE = [
    "phi3",
    "olmo2",
    "deepseek_v3",
    "gpt_oss",
    "qwen3_next",
    "gemma4_text",
    "gemma4_text-experts",
    "opt-like-350m",
]


def short_logits(model):
    """Of many short rows. Noise can change a router's choice, and with it the rest of a row."""
    with model.evaluating():
        return model(paddle.to_tensor(ROWS.ravel()), Segments([4] * 50)).numpy()


@pytest.mark.parametrize("family", [name for name in CASES if name not in OLD_CASES])
def test_scaling_alone_leaves_the_logits_unchanged(tmp_path, family):
    job = Job(write_family(tmp_path, family), skip_list_names="model", smooth=True)
    before, weights = logits_of(job.model), job.model.model.layers["0"].parameters()
    values = [parameter.numpy() for parameter in weights]
    job.run()
    np.testing.assert_allclose(logits_of(job.model), before, atol=1e-4)
    assert max(np.abs(new.numpy() - old).max() for new, old in zip(weights, values, strict=True)) > 0.01


def test_a_gain_of_one_plus_the_weight_is_scaled_to_what_bfloat16_holds(tmp_path):
    job = Job(write_family(tmp_path, "gemma2"), skip_list_names="model", smooth=True)
    before = logits_of(job.model)
    job.run("bfloat16")
    for block in job.model.model.layers.values():
        for norm in (block.input_layernorm, block.pre_feedforward_layernorm):
            norm.weight.set_value(norm.weight.astype("bfloat16").astype("float32"))
    np.testing.assert_allclose(logits_of(job.model), before, atol=1e-4)


@pytest.mark.parametrize("family", CASES)
def test_every_linear_layer_is_planned_and_only_gates_stay_float(family):
    architecture = parse_architecture(config_of(family))
    plan = plan_layers(architecture, SFTConfig())
    left = linear_shapes(architecture).keys() - plan.schemes.keys()
    assert left <= set(plan.float_layers)
    gates = {"gate", "router", "shared_expert_gate", "in_proj_a", "in_proj_b", "in_proj_ba"}
    assert {name.rpartition(".")[2] for name in left} <= gates
    assert not {name.rpartition(".")[2] for name in plan.schemes} & gates


@pytest.mark.parametrize("family", UNLIKE)
def test_int8_stays_near_float_reloads_alike_and_can_be_ranked_for_a_budget(tmp_path, family):
    job = Job(write_family(tmp_path, family), quant_type="a8w8")
    before, outcome = short_logits(job.model), job.run()
    after = short_logits(job.model)
    assert 0 < np.median(np.abs(after - before)) < 0.05 * np.median(np.abs(before))
    assert {name for name, _ in packed_layers(job.model)} == job.plan.schemes.keys()
    reloaded = load_model(job.save(tmp_path / "saved"))[0]
    np.testing.assert_allclose(short_logits(reloaded), after, atol=1e-5)
    harms = layer_harms(reloaded, job.calibration, outcome)
    assert all(harm > 0 for name, harm in harms.items() if ".experts." not in name)


def test_a_block_runs_as_often_with_many_experts_as_with_few(tmp_path):
    calls = {2: [], 12: []}
    for count, seen in calls.items():
        folder = write_family(
            tmp_path / str(count), "qwen2_moe", num_experts=count, num_hidden_layers=1, mlp_only_layers=[]
        )
        job = Job(folder, quant_type="wint8", do_gptq=False)
        job.model.model.layers["0"].register_forward_pre_hook(lambda *_, seen=seen: seen.append(1))
        job.run()
    assert calls[2] == calls[12] != []


def test_lora_trains_over_packed_experts_and_a_packed_delta_net(tmp_path):
    job = Job(write_family(tmp_path / "float", "qwen3_next"), quant_type="wint8", do_gptq=False)
    job.run()
    base = job.save(tmp_path / "base")
    trained = logits_of(train_adapter(base, tmp_path / "adapter", max_steps=1).model)
    assert np.abs(trained - logits_of(base)).max() > 0.01
    np.testing.assert_allclose(logits_of(tmp_path / "adapter"), trained, atol=1e-4)


def test_experts_that_transformers_reads_only_stacked_get_a_note():
    architecture = parse_architecture(config_of("gpt_oss"))
    assert "skip_list_names" in plan_layers(architecture, SFTConfig(quant_type="wint8")).notes()[0]
    assert plan_layers(architecture, SFTConfig(quant_type="wint8", skip_list_names="experts")).notes() == []
