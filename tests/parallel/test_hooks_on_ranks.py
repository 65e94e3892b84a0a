"""A user's hooks give on two ranks what they give on one."""

import json

import pytest

from tests.support import toys
from tests.support.hooks import train_case
from tests.support.running import launch_jobs

MODES = {
    "stage2": {"sharding": "stage2", "per_device_train_batch_size": 2},
    "stage3": {"sharding": "stage3", "per_device_train_batch_size": 2},
    "tensor": {"tensor_parallel_degree": 2},
    "pipeline": {"pipeline_parallel_degree": 2},
}
HOOKS = ("loss", "optimizer", "collator")
# The last step has one row, so that a data rank has none.
SETTINGS = {"per_device_train_batch_size": 4, "device": "cpu", "no_shuffle": True}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("hooks")
    # Wide enough for stage 3 to slice it.
    model = toys.write_model(home / "model", intermediate_size=1100, tie_word_embeddings=True)
    for case in HOOKS:
        train_case(case, model, home / case, **SETTINGS)

    def job(case, mode):
        arguments = {"case": case, "model": model, "folder": home / f"{mode}-{case}", **SETTINGS, **MODES[mode]}
        return {"function": "tests.support.hooks:train_case", "arguments": arguments}

    launch_jobs(2, home, [[job(case, mode) for case in HOOKS] for mode in MODES])
    return home


@pytest.mark.parametrize("case", HOOKS)
@pytest.mark.parametrize("mode", MODES)
def test_two_ranks_equal_one_process_or_the_pair_is_refused(home, mode, case):
    found, expected = (json.loads((home / f"{name}.json").read_text()) for name in (f"{mode}-{case}", case))
    if (mode, case) == ("pipeline", "loss"):
        assert found["refusal"].startswith("pipeline_parallel_degree: does not work with your own compute_loss")
        return
    assert found == {name: pytest.approx(values, rel=1e-4, abs=1e-5) for name, values in expected.items()}
    toys.assert_same_tensors(toys.read_weights(home / f"{mode}-{case}"), toys.read_weights(home / case), 1e-5)
