"""Two ranks in 16 bits, on rows of which only some are longer than the window."""

import json
from functools import cache
from pathlib import Path
from unittest import mock

import paddle
import pytest

from paddle_sft import InputError, SFTTrainer, load_model
from paddle_sft.parallel import wrappers
from tests.support import toys
from tests.support.device import launch_on_device, peak_memory, train_and_report, waits_of_a_step
from tests.support.running import logged, make_trainer

MODES = {
    "data": {},
    "stage1": {"sharding": "stage1"},
    "stage2": {"sharding": "stage2"},
    "stage3": {"sharding": "stage3"},
    "tensor": {"tensor_parallel_degree": 2},
    "pipeline": {"pipeline_parallel_degree": 2},
}
RUNS = {
    "O1": {"bf16": True},
    "O2": {"bf16": True, "fp16_opt_level": "O2"},
    "lora": {"bf16": True, "lora": True},
    "8bit": {"bf16": True, "fp16_opt_level": "O2", "optim": "adamw_8bit", "freeze_trainable_layers": 1},
    "whole": {"bf16": True, "lora": True, "lora_modules_to_save": "norm,layers.1.mlp.up_proj"},
    "overflow": {"fp16": True, "scale_loss": 2**40},
    "eval": {"bf16": True, "do_train": False},
}
PAIRS = [(mode, run) for mode in MODES for run in RUNS if mode != "stage3" or run not in ("O2", "8bit")]


def reporting(measure):
    """As a job of a launch, in which every rank writes what it saw."""

    def job(model, result=None, mode=None):
        seen = measure(model, MODES.get(mode, {}))
        if result:
            Path(f"{result}.{paddle.distributed.get_rank()}").write_text(json.dumps(seen))
        return seen

    return job


@reporting
def waits(model, mode):
    return waits_of_a_step(model, bf16=True, **mode)


@reporting
def waits_with_dropout(model, mode):
    return waits_of_a_step(model, bf16=True, lora=True, lora_dropout=0.1, gradient_accumulation_steps=3, **mode)


@reporting
def own_step(model, mode):
    """In the last step one rank runs the hook, which asks for no autocast, and the other a filler pass."""

    class Own(SFTTrainer):
        def training_step(self, model, inputs):
            (loss := self.compute_loss(model, inputs)).backward()
            return loss.detach()

    size = 2 // paddle.distributed.get_world_size()
    settings = {"bf16": True, "per_device_train_batch_size": size, "learning_rate": 1e-3, **mode}
    trainer = make_trainer(model, toys.random_rows(3, longest=4), kind=Own, **settings)
    trainer.train()
    return logged(trainer.state.log_history, "loss")


@reporting
def reducing(model, mode):
    """The memory that summing the gradients takes, as a share of theirs."""
    shares, original = [], wrappers.Replicated.reduce_gradients

    def measured(self):
        with peak_memory() as peak:
            gradients = original(self)
        shares.append(peak[0] / sum(4 * int(gradient.size) for gradient in gradients.values()))
        return gradients

    with (
        mock.patch.object(wrappers.Replicated, "reduce_gradients", measured),
        mock.patch.object(wrappers, "_BUCKET_VALUES", 2**12),
    ):
        make_trainer(model, toys.random_rows(4), max_steps=1, bf16=True, recompute=True, **mode).train()
    return shares


@reporting
def diffusion(model, mode):
    size = 4 // paddle.distributed.get_world_size()
    settings = {"objective": "simplex_diffusion", "max_length": 12, "per_device_train_batch_size": size}
    rows = [{"prompt": toys.words(5 + i), "completion": toys.words(*range(6, 8 + i))} for i in range(4)]
    trainer = make_trainer(model, rows, max_steps=2, **settings, **mode)
    trainer.train()
    return logged(trainer.state.log_history, "loss")


@reporting
def one_card(model, mode):
    try:
        load_model(model, device="intel_hpu:3", **mode)
    except InputError as error:
        return str(error)
    return "loaded"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    # Wide enough that stage 3 slices the MLP's weights.
    config = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": 12}
    return toys.write_model(tmp_path_factory.mktemp("windowed"), **config, intermediate_size=1100)


@pytest.fixture(scope="module")
def reports(model, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("ranks")

    def job(mode, run):
        size = 4 if mode in ("tensor", "pipeline") else 2
        settings = {**MODES[mode], **RUNS[run], "per_device_train_batch_size": size}
        arguments = {"model": model, "result": scratch / f"{mode}-{run}", "settings": settings}
        return {"function": "tests.support.device:train_and_report", "arguments": arguments}

    def measuring(function, mode):
        arguments = {"model": model, "result": scratch / f"{mode}-{function}", "mode": mode}
        return {"function": f"tests.device.test_ranks:{function}", "arguments": arguments}

    groups = {mode: [job(*pair) for pair in PAIRS if pair[0] == mode] + [measuring("waits", mode)] for mode in MODES}
    groups["data"] += [measuring("reducing", "data"), measuring("diffusion", "data"), measuring("one_card", "data")]
    groups["tensor"].append(measuring("waits_with_dropout", "tensor"))
    groups["stage3"].append(measuring("own_step", "stage3"))
    launch_on_device(2, scratch, list(groups.values()))
    return lambda mode, run: [json.loads((scratch / f"{mode}-{run}.{rank}").read_text()) for rank in range(2)]


@cache
def one_rank(model, **settings):
    return train_and_report(model, None, {**settings, "per_device_train_batch_size": 4})["losses"]


@pytest.mark.parametrize(("mode", "run"), [pair for pair in PAIRS if pair[1] != "overflow"])
def test_two_ranks_in_16_bits_follow_one_in_float32(reports, model, mode, run):
    part = {name: RUNS[run][name] for name in ("freeze_trainable_layers", "lora_modules_to_save") if name in RUNS[run]}
    expected = one_rank(model, lora="lora" in RUNS[run], do_train=run != "eval", **part)
    assert reports(mode, run)[0]["losses"] == pytest.approx(expected, abs=0.02)
    assert "attention" in reports(mode, run)[0]["operators"]


@pytest.mark.parametrize("mode", MODES)
def test_an_overflow_skips_the_step_on_every_rank(reports, model, mode):
    untrained = one_rank(model, lora=False, do_train=False)[-1]
    for rank in reports(mode, "overflow"):
        assert rank["overflows"] == 2
        assert rank["losses"][-1] == pytest.approx(untrained, abs=0.005)


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "pipeline"])
def test_a_step_waits_for_the_device_twice_on_each_rank(reports, mode):
    assert list(map(len, reports(mode, "waits"))) == [2, 2], reports(mode, "waits")


def test_shared_dropout_adds_no_wait(reports):
    assert list(map(len, reports("tensor", "waits_with_dropout"))) == [2, 2]


def test_stage_3_gathers_in_one_type_whatever_a_training_step_does(reports, model):
    assert reports("stage3", "own_step")[0] == pytest.approx(own_step(model), abs=0.02)


def test_lora_on_experts_under_tensor_parallelism_and_stage_3(tmp_path):
    model = toys.write_model(tmp_path / "model", **{**toys.MIXTRAL, "num_local_experts": 2}, intermediate_size=2200)
    lora, split = {"lora": True, "lora_rank": 40}, {**MODES["tensor"], **MODES["stage3"], "recompute": True}
    tolerances = {False: 1e-4, True: 0.02}
    jobs = [
        {
            "function": "tests.support.device:train_and_report",
            "arguments": {
                "model": model,
                "result": tmp_path / str(bf16),
                "settings": {**lora, **split, "bf16": bf16, "per_device_train_batch_size": 2},
            },
        }
        for bf16 in tolerances
    ]
    launch_on_device(4, tmp_path, [jobs])
    for bf16, tolerance in tolerances.items():
        found = json.loads((tmp_path / f"{bf16}.0").read_text())["losses"]
        assert found == pytest.approx(one_rank(model, **lora), abs=tolerance)


def test_data_ranks_sum_their_gradients_with_no_second_copy(reports):
    assert max(share for rank in reports("data", "reducing") for share in rank) < 0.25


def test_diffusion_on_two_ranks_equals_one(reports, model):
    assert reports("data", "diffusion")[0] == pytest.approx(diffusion(model), rel=1e-4)


def test_one_card_for_all_ranks_is_refused(reports):
    assert all("is not this rank's card" in message for message in reports("data", "one_card"))
