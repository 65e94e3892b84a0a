"""Distillation, DPO and retention in 16 bits, against float32."""

import pytest

from tests.support import toys
from tests.support.device import PRECISIONS, copies_to_host
from tests.support.objectives import retained_file, train_case, trainer_for


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    home = tmp_path_factory.mktemp("objectives")
    teacher = toys.write_model(home / "teacher", seed=1, hidden_size=64, vocab_size=64)
    retain = {"retain_dataset": retained_file(home), "retain_kl_weight": 1.0}
    cases = {
        "kd": {"teacher_model_name_or_path": teacher, "kd_temperature": 2.0},
        "dpo": {"stage": "dpo", **retain, "max_forgetting": 1.0},
        "dpo_lora": {"stage": "dpo", "lora": True, **retain},
    }
    return {name: {**settings, "device": "auto", "learning_rate": 1e-3} for name, settings in cases.items()}


@pytest.mark.parametrize("name", ["kd", "dpo", "dpo_lora"])
def test_the_losses_follow_float32(llama, cases, name, tmp_path):
    exact = train_case(llama, tmp_path / "exact", **cases[name])
    for precision in ("bf16-O1", "bf16-O2"):
        found = train_case(llama, tmp_path / precision, **cases[name], **PRECISIONS[precision])
        assert found["loss"] != exact["loss"]
        assert found["loss"] == pytest.approx(exact["loss"], abs=0.02), precision
        assert found["grad_norm"] == pytest.approx(exact["grad_norm"], rel=0.05), precision


@pytest.mark.parametrize("name", ["kd", "dpo_lora"])
def test_a_second_model_adds_no_wait_for_the_device_to_a_step(llama, cases, name):
    def waits(steps, settings):
        trainer = trainer_for(llama, **{**settings, "max_steps": steps, "do_eval": False})
        with copies_to_host() as copies:
            trainer.train()
        return len(copies)

    assert waits(3, cases[name]) - waits(1, cases[name]) == waits(3, {"device": "auto"}) - waits(1, {"device": "auto"})
