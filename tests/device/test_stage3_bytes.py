"""The bytes that sharding stage 3 exchanges in a step, against the formulas in docs/distributed.md."""

import json
import math
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import pytest
from paddlenlp.trainer import TrainerCallback

from paddle_sft.models.families import parse_architecture
from paddle_sft.models.shapes import EMBEDDING, weight_shapes
from tests.support import toys
from tests.support.device import add_cuda_flags, exchanges, launch_on_device, peak_memory, train_and_report
from tests.support.running import make_trainer

# Every matrix is large enough to be sliced, and needs no padding.
SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_key_value_heads": 4, "vocab_size": 512}
SIZES |= {"num_hidden_layers": 4}
SHAPES = weight_shapes(parse_architecture({**toys.LLAMA, **SIZES}))
TABLE = math.prod(SHAPES[EMBEDDING])
MATRICES = sum(math.prod(shape) for shape in SHAPES.values() if len(shape) == 2) - TABLE
NORMS = sum(shape[0] for shape in SHAPES.values() if len(shape) == 1)
ADAPTER = sum(8 * sum(shape) for name, shape in SHAPES.items() if "_proj" in name)
PASSES = 2
RUNS = {
    "float32": {},
    "bf16": {"bf16": True},
    "fp16": {"fp16": True, "scale_loss": 128},
    "recompute": {"bf16": True, "recompute": True},
    "lora": {"bf16": True, "lora": True},
}


def watch_second_step(model, result, settings):
    add_cuda_flags()
    watching, seen = ExitStack(), []

    class Watch(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 1:
                seen.extend(watching.enter_context(one) for one in (exchanges(), peak_memory()))

        def on_step_end(self, args, state, control, **_):
            watching.close()

    steps = {"max_steps": 2, "per_device_train_batch_size": 1, "gradient_accumulation_steps": PASSES}
    rows = toys.random_rows(8, longest=4)
    trainer = make_trainer(model, rows, callbacks=[Watch()], sharding="stage3", **steps, **settings)
    trainer.train()
    sent = Counter()
    for kind, size, dtype, ranks in seen[0]:
        # The device lists what a rank gives to a gather. Integers are the step's own book-keeping.
        sent[kind] += size * (ranks if kind == "all_gather" else 1) * ("float" in dtype)
    types = sorted({str(weight.dtype) for weight in trainer.model.parameters()})
    report = {**sent, "peak": seen[1][0], "types": types, "recomputes": trainer.model.enable_recompute}
    Path(f"{result}.{trainer.topology.world.rank}").write_text(json.dumps(report))


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("stage3")
    model = toys.write_model(scratch / "model", **SIZES)
    function = "tests.device.test_stage3_bytes:watch_second_step"
    jobs = [
        {"function": function, "arguments": {"model": model, "result": scratch / run, "settings": settings}}
        for run, settings in RUNS.items()
    ]
    launch_on_device(2, scratch, [jobs])
    return lambda run: Counter(json.loads((scratch / f"{run}.0").read_text()))


@pytest.mark.parametrize(("run", "width"), [("float32", 4), ("bf16", 2), ("fp16", 2)])
def test_full_tuning_gathers_each_weight_twice_and_scatters_its_gradient(report, run, width):
    weights = width * MATRICES + 4 * TABLE
    assert report(run)["all_gather"] == PASSES * 2 * weights
    assert report(run)["reduce_scatter"] == PASSES * weights
    assert report(run)["all_reduce"] == pytest.approx(4 * NORMS, abs=256)


def test_recompute_gathers_the_layers_once_more(report):
    in_layers = sum(math.prod(shape) * (1 + ("down_proj" in name)) for name, shape in SHAPES.items() if "_proj" in name)
    assert report("recompute")["all_gather"] == report("bf16")["all_gather"] + PASSES * 2 * in_layers


def test_lora_gathers_its_base_in_16_bits_and_sums_only_the_adapter(report):
    assert report("lora")["all_gather"] == PASSES * (4 * MATRICES + 2 * TABLE)
    assert report("lora")["reduce_scatter"] == 0
    assert report("lora")["all_reduce"] == pytest.approx(4 * ADAPTER, abs=256)


def test_a_pass_in_16_bits_keeps_no_whole_copy_of_the_weights(report):
    assert not report("bf16")["recomputes"]
    # Its 16-bit slices take `MATRICES` bytes on each of two ranks. A whole copy would take twice that on top.
    assert report("bf16")["peak"] - report("float32")["peak"] < 1.25 * MATRICES


def test_the_weights_are_float32_again_after_a_step(report):
    assert report("bf16")["types"] == ["paddle.float32"]


@pytest.mark.parametrize("family", [{"tie_word_embeddings": True}, toys.MIXTRAL], ids=["tied", "mixtral"])
def test_16_bit_slices_train_as_whole_weights_do(tmp_path, family):
    model = toys.write_model(tmp_path / "model", **family, intermediate_size=1100, vocab_size=1100)
    runs = [{"recompute": True}, {"optim": "adalomo"}, {"optim": "lomo", "fp16_opt_level": "O2"}]
    sliced = {"sharding": "stage3", "per_device_train_batch_size": 2, "bf16": True}
    arguments = [{"model": model, "result": tmp_path / str(i), "settings": sliced | run} for i, run in enumerate(runs)]
    function = "tests.support.device:train_and_report"
    launch_on_device(2, tmp_path, [[{"function": function, "arguments": one} for one in arguments]])
    for index, run in enumerate(runs):
        alone = train_and_report(model, None, {**run, "bf16": True, "per_device_train_batch_size": 4})
        assert json.loads((tmp_path / f"{index}.0").read_text())["losses"] == pytest.approx(alone["losses"], abs=0.02)
