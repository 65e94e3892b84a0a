"""Distillation, DPO and retention give on two ranks what they give on one."""

import json

import pytest

from paddle_sft import quantize
from tests.support import toys
from tests.support.objectives import ROWS, retained_file, train_case
from tests.support.running import launch_jobs

HALVED = {"per_device_train_batch_size": 2}
MODES = {
    "stage2": {"sharding": "stage2", **HALVED},
    "stage3": {"sharding": "stage3", **HALVED},
    "tensor": {"tensor_parallel_degree": 2},
    "pipeline": {"pipeline_parallel_degree": 2},
}
CASES = ("kd", "quantized_teacher", "dpo", "dpo_lora", "dpo_continued", "experts")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("objectives")
    # Wide enough for stage 3 to slice the layers and the tables, of which the ranks get unequal shares.
    wide = {"intermediate_size": 1100, "vocab_size": 1101}
    model = toys.write_model(home / "model", **wide, tie_word_embeddings=True)
    experts = toys.write_model(home / "experts_model", **toys.MIXTRAL)
    teacher = toys.write_model(home / "teacher", seed=1, intermediate_size=1120, vocab_size=1200, num_hidden_layers=3)
    data = {"dataset_name_or_path": toys.write_rows(home / "rows.jsonl", ROWS), "device": "cpu"}
    quantize(model_name_or_path=teacher, quant_type="w8a16", output_dir=home / "small", **data)
    train_case(model, home / "adapter", lora=True, lora_rank=32)
    retain = {"retain_dataset": retained_file(home), "retain_kl_weight": 0.5, "max_forgetting": 0.0001}
    cases = {
        "kd": {"teacher_model_name_or_path": teacher, "kd_temperature": 2.0},
        "quantized_teacher": {"teacher_model_name_or_path": home / "small", "lora": True},
        "dpo": {"stage": "dpo", **retain},
        "dpo_lora": {"stage": "dpo", "lora": True},
        "dpo_continued": {"stage": "dpo", "lora_path": home / "adapter", **retain},
        "experts": {"stage": "dpo", **retain, "model": experts, "tensor_parallel_output": False},
    }
    cases = {name: {"model": model, **settings} for name, settings in cases.items()}
    for name, settings in cases.items():
        train_case(folder=home / name, **settings)

    def job(name, mode):
        arguments = {"folder": home / f"{mode}-{name}", **cases[name], **MODES[mode]}
        return {"function": "tests.support.objectives:train_case", "arguments": arguments}

    launch_jobs(2, home, [[job(name, mode) for name in CASES] for mode in MODES])
    return home


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("mode", MODES)
def test_two_ranks_equal_one_process(home, mode, case):
    found, expected = (json.loads((home / f"{name}.json").read_text()) for name in (f"{mode}-{case}", case))
    assert found == {name: pytest.approx(values, rel=1e-4, abs=1e-5) for name, values in expected.items()}
    ours, alone = (toys.read_weights(home / name, "[am]") for name in (f"{mode}-{case}", case))
    toys.assert_same_tensors(ours, alone, 1e-5)
