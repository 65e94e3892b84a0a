"""What tensor-parallel ranks exchange, against the formula of docs/distributed.md, and what experts cost."""

import json
from contextlib import ExitStack
from pathlib import Path

import paddle
import pytest
from paddlenlp.trainer import TrainerCallback

from tests.support import toys
from tests.support.device import Exchange, add_cuda_flags, copies_to_host, exchanges, launch_on_device, train_and_report
from tests.support.running import make_trainer

HIDDEN, LAYERS, EXPERTS, RANK = 32, 2, 16, 3
ROW = {"prompt": toys.words(5, 6, 7), "completion": toys.words(*range(8, 45))}
TENSOR = {"tensor_parallel_degree": 2}
LORA = {"bf16": True, "lora": True, "lora_rank": RANK, "lora_target_modules": "all-linear"}
COUNTED = {
    "float32": ("dense", {}),
    "O1": ("dense", {"bf16": True}),
    "O2": ("dense", {"bf16": True, "fp16_opt_level": "O2"}),
    "recompute": ("dense", {"bf16": True, "recompute": True}),
    "experts": ("experts", {"bf16": True}),
    "lora": ("dense", LORA),
    "dropout": ("dense", {**LORA, "lora_dropout": 0.5}),
    "dropout-recompute": ("dense", {**LORA, "lora_dropout": 0.5, "recompute": True}),
}
HALVED = {"per_device_train_batch_size": 2}
# Groups of runs with the same degrees. Data ranks have other rows, and so other idle experts.
WITH_EXPERTS = [
    {
        "tensor": {**TENSOR, "per_device_train_batch_size": 4},
        "tensor-lora": {**TENSOR, "per_device_train_batch_size": 4, "lora": True, "lora_target_modules": "w1,w2"},
    },
    {"data-O2": {**HALVED, "bf16": True, "fp16_opt_level": "O2"}, "data-lomo": {**HALVED, "optim": "lomo"}},
    *({stage: {**HALVED, "sharding": stage}} for stage in ("stage1", "stage2", "stage3")),
]


class StepWatcher(TrainerCallback):
    def on_step_begin(self, *_, **__):
        self.stack = ExitStack()
        self.calls = self.stack.enter_context(exchanges())

    def on_step_end(self, *_, **__):
        self.stack.close()


def count_a_step(model, result, settings):
    """On each rank: the exchanges of a step of one pass, and which values the adapters of the last layer dropped."""
    add_cuda_flags()
    watcher, seen = StepWatcher(), {"q_proj": [], "k_proj": []}
    trainer = make_trainer(model, [ROW], callbacks=[watcher], max_steps=2, per_device_train_batch_size=1, **settings)
    layer = trainer.model.model.layers[str(LAYERS - 1)]
    layer.register_forward_pre_hook(lambda _, inputs: seen.update(tokens=len(inputs[0])))
    trainer.model.lm_head.register_forward_pre_hook(lambda _, inputs: seen.update(trained=len(inputs[0])))
    for name in ("q_proj", "k_proj") if settings.get("lora") else ():
        getattr(layer.self_attn, name).lora_A.register_forward_pre_hook(
            lambda _, inputs, name=name: seen[name].append((inputs[0].astype("float32") == 0).flatten().tolist())
        )
    trainer.train()
    Path(f"{result}.{trainer.topology.world.rank}").write_text(json.dumps({**seen, "calls": watcher.calls}))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    experts = {**toys.MIXTRAL, "num_local_experts": EXPERTS}
    return {
        "dense": toys.write_model(tmp_path_factory.mktemp("dense")),
        "experts": toys.write_model(tmp_path_factory.mktemp("experts"), **experts),
    }


@pytest.fixture(scope="module")
def reports(models, tmp_path_factory, request):
    scratch = tmp_path_factory.mktemp("exchanges")
    tests = [item for item in request.session.items if item.path == request.path and hasattr(item, "callspec")]
    selected = {item.callspec.params.get("name") for item in tests}

    def job(function, name, model, settings):
        arguments = {"model": models[model], "result": scratch / name, "settings": settings}
        return {"function": function, "arguments": arguments}

    count, train = "tests.device.test_exchanges:count_a_step", "tests.support.device:train_and_report"
    groups = [[job(count, name, model, {**TENSOR, **settings}) for name, (model, settings) in COUNTED.items()]]
    for runs in WITH_EXPERTS:
        groups.append([job(train, name, "experts", settings) for name, settings in runs.items()])
    groups = [[one for one in group if one["arguments"]["result"].name in selected] for group in groups]
    launch_on_device(2, scratch, list(filter(None, groups)))
    return lambda name, rank=0: json.loads((scratch / f"{name}.{rank}").read_text())


@pytest.mark.parametrize("name", COUNTED)
def test_a_tensor_parallel_step_exchanges_the_bytes_of_the_formula(reports, name):
    report, (model, settings) = reports(name), COUNTED[name]
    tokens, trained, is_lora = report["tokens"], report["trained"], settings.get("lora", False)
    computed = 2 if settings.get("bf16") else 4
    held = 2 if is_lora or name == "O2" else 4
    sums = (6 if settings.get("recompute") else 4) * LAYERS
    # With LoRA, nothing ahead of the first layer needs a gradient, but recomputing asks for one.
    sums -= is_lora and not settings.get("recompute")
    whole_weights = LAYERS * HIDDEN * (7 * RANK * is_lora + EXPERTS * (model == "experts"))
    expected = HIDDEN * (computed * (sums * tokens + trained) + held * tokens) + 20 * trained + 4 * whole_weights
    calls = [Exchange(*call) for call in report["calls"]]
    # Python's objects, such as the step's sums for the log, travel as bytes.
    assert 0 <= sum(call.bytes for call in calls if call.dtype != "uint8") - expected <= 64, calls
    assert sum(call.bytes for call in calls if call.dtype == "uint8") < 1000


@pytest.mark.parametrize("name", ["dropout"])
def test_ranks_drop_the_same_values_and_each_adapter_and_step_others(reports, name):
    first, second = reports(name, 0), reports(name, 1)
    assert (first["q_proj"], first["k_proj"]) == (second["q_proj"], second["k_proj"])
    masks = first["q_proj"] + first["k_proj"]
    assert len(set(map(tuple, masks))) == 4
    assert [sum(mask) / len(mask) for mask in masks] == pytest.approx([0.5] * 4, abs=0.07)


@pytest.mark.parametrize("name", ["dropout-recompute"])
def test_recomputing_drops_the_same_values_again(reports, name):
    masks = reports(name)["q_proj"]
    assert masks[0] == masks[1] != masks[2] == masks[3]


@pytest.mark.parametrize("name", [name for runs in WITH_EXPERTS for name in runs])
def test_two_ranks_with_idle_experts_follow_one_in_float32(reports, models, name):
    (settings,) = (runs[name] for runs in WITH_EXPERTS if name in runs)
    alone = {key: value for key, value in settings.items() if key.startswith(("lora", "optim"))}
    expected = train_and_report(models["experts"], None, {**alone, "per_device_train_batch_size": 4})["losses"]
    found = reports(name)["losses"]
    if settings.get("bf16"):
        # Rounding can send a token to another expert, which moves the loss of a small batch. This is that of all rows.
        assert found[-1] == pytest.approx(expected[-1], abs=0.02)
    else:
        assert found == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("recompute", [False, True])
def test_a_layer_of_experts_reads_only_its_counts_and_only_once(models, monkeypatch, recompute):
    trainer = make_trainer(models["experts"], [ROW], max_steps=1, bf16=True, recompute=recompute)
    made, to_tensor = [], paddle.to_tensor
    monkeypatch.setattr(paddle, "to_tensor", lambda *given, **named: made.append(1) or to_tensor(*given, **named))
    with copies_to_host() as copies:
        trainer.train()
    assert [values for values, place in copies if "/models/modules/" in place] == [EXPERTS] * LAYERS
    assert len(made) < EXPERTS * LAYERS, "no expert should need a copy to the device"
