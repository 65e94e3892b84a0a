"""The families' switches on 2 ranks, against one process. To cover a new switch, add a line to `RUNS`."""

from typing import NamedTuple

import numpy as np
import pytest

from paddle_sft.commands.main import main
from paddle_sft.kernels import attention
from paddle_sft.loading import precision
from paddle_sft.models.families import parse_architecture
from paddle_sft.models.shapes import constant_names
from paddle_sft.parallel import sharding
from tests.support import toys
from tests.support.checkpoints import read_state
from tests.support.families import config_of, write_family
from tests.support.running import flags, launch_jobs, logged
from tests.support.toys import assert_same_tensors, random_rows, read_lines, read_weights

MODES = {
    "tensor": {"tensor_parallel_degree": 2},
    "stage2": {"sharding": "stage2", "per_device_train_batch_size": 2},
    "stage3": {"sharding": "stage3", "per_device_train_batch_size": 2},
    "pipeline": {"pipeline_parallel_degree": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2},
}
METHODS = {
    "adamw": {},
    "recompute": {"recompute": True},
    "lora": {"lora": True, "lora_rank": 4},
    # On 16-bit files. One process holds them in float32.
    "lora_bf16": {"lora": True, "lora_rank": 4, "bf16": True, "new_special_tokens": "<new>"},
    "lomo": {"optim": "lomo", "learning_rate": 0.1},
    "adalomo": {"optim": "adalomo"},
}
# A case of tests/support/families.py, a method, and the modes.
RUNS = [
    ("phi3", "adamw", "tensor stage3"),
    ("phi3", "lora", "tensor pipeline"),
    ("qwen2", "lora_bf16", "tensor stage2 stage3 pipeline"),
    ("phi3", "adalomo", "tensor"),
    ("olmo2", "recompute", "tensor stage2 pipeline"),
    ("gemma2", "adamw", "tensor stage2 stage3 pipeline"),
    ("gpt_oss", "adamw", "tensor stage2 stage3 pipeline"),
    # The first pipeline stage has no experts here, and the last has none in the next.
    ("deepseek_v3", "recompute", "tensor stage2 stage3 pipeline"),
    ("qwen3_next", "adamw", "tensor stage2 stage3 pipeline"),
    ("deepseek_v3-plain-queries", "lora", "tensor"),
    ("ernie4_5_moe", "lomo", "tensor"),
    ("qwen3_5_text", "adamw", "stage2"),
    ("qwen3_5_text", "lora", "stage3"),
    ("qwen3_5_text", "adalomo", "tensor stage3"),
]
# These have weights outside the layers, or send more than the stream from one pipeline stage to the next.
RUNS += [
    ("gemma4_text", "recompute", "tensor stage3 pipeline"),
    ("gemma4_text-experts", "adamw", "tensor stage2"),
    ("opt-like-350m", "adamw", "tensor stage3 pipeline"),
]


class Case(NamedTuple):
    family: str
    method: str
    mode: str = "alone"

    def __str__(self):
        return "-".join(self)


CASES = [Case(family, method, mode) for family, method, modes in RUNS for mode in modes.split()]
FUSED = Case("phi3", "adamw", "tensor")
each_case = pytest.mark.parametrize("case", CASES, ids=str)


def scale_down_limits():
    """On the ranks. Stage 3 slices all but norms, biases and sinks, and attention takes some rows in blocks."""
    sharding.LARGEST_WHOLE_PARAMETER, attention.QUERY_BLOCK = 100, 16
    # Rounded matmuls would differ from one process's.
    precision._has_bfloat16_matmul = lambda: False


def train(home, case, **changes):
    settings = {
        "model_name_or_path": home / case.family,
        "dataset_name_or_path": home,
        "output_dir": home / str(case),
        "per_device_train_batch_size": 4,
        "learning_rate": 5e-3,
        "weight_decay": 2,
        # AdamW magnifies rounding where a gradient is near zero.
        "adam_epsilon": 1e-3,
        "max_grad_norm": 1,
        "logging_steps": 1,
        "save_steps": 1,
        "eval_with_do_generation": True,
        "max_new_tokens": 2,
        "eval_on_start": False,
    }
    return ["train", *flags(**settings | METHODS[case.method] | MODES.get(case.mode, {}) | changes)]


def resume(home, case, source):
    folders = {"output_dir": home / f"resumed-{case}", "resume_from_checkpoint": home / str(source) / "checkpoint-1"}
    return train(home, case, **folders)


@pytest.fixture(scope="module")
def home(tmp_path_factory, request):
    """What the selected cases leave, on 2 ranks and alone."""
    home = tmp_path_factory.mktemp("families")
    items = [item for item in request.session.items if item.path == request.path]
    cases = [case for case in CASES if any(item.callspec.params["case"] == case for item in items)]
    # The second step is short, so that the data ranks' rows differ in number too.
    toys.write_rows(home / "train.jsonl", random_rows(7))
    toys.write_rows(home / "dev.jsonl", random_rows(2, seed=1))
    for family in {case.family for case in cases}:
        write_family(home / family, family, stored_as="bfloat16" if family == "qwen2" else "float32")
    for alone in {Case(case.family, case.method) for case in cases}:
        assert main(train(home, alone, bf16=False)) == 0
    jobs = {mode: [train(home, case) for case in cases if case.mode == mode] for mode in MODES}
    if FUSED in cases:
        jobs["stage3"].append(resume(home, FUSED._replace(mode="stage3"), FUSED))
        jobs["tensor"].append(resume(home, FUSED, FUSED._replace(mode="alone")))
    slicing = {"function": "tests.parallel.test_families_on_ranks:scale_down_limits", "arguments": {}}
    launch_jobs(2, home, [[slicing], *jobs.values()])
    return home


def folders(home, case):
    return home / str(case), home / str(case._replace(mode="alone"))


@each_case
def test_losses_and_gradient_norms(home, case):
    ours, expected = (read_lines(folder / "metrics.jsonl") for folder in folders(home, case))
    assert len(logged(expected, "grad_norm")) == 2
    for metric in ("loss", "aux_loss", "grad_norm", "eval_loss"):
        assert logged(ours, metric) == pytest.approx(logged(expected, metric), rel=1e-5), metric


@each_case
def test_the_saved_weights_and_optimizer_state(home, case):
    ours, expected = folders(home, case)
    stem = "adapter" if case.method.startswith("lora") else "model"
    saved = read_weights(ours, stem)
    assert saved
    assert_same_tensors(saved, read_weights(expected, stem), 1e-5)
    assert_same_tensors(*(read_state(folder / "checkpoint-1") for folder in (ours, expected)), 1e-6)
    start = read_weights(home / case.family)
    for name in constant_names(parse_architecture(config_of(case.family))) if stem == "model" else ():
        np.testing.assert_array_equal(saved[name], start[name])


@each_case
def test_greedy_answers(home, case):
    ours, expected = (read_lines(folder / "generated_output.json") for folder in folders(home, case))
    assert ours == expected
    assert any(logged(ours, "output"))


@pytest.mark.parametrize("case", [FUSED], ids=str)
def test_fused_layers_resume_on_another_degree(home, case):
    alone = case._replace(mode="alone")
    assert main(resume(home, alone, case)) == 0
    for resumed in (alone, case, case._replace(mode="stage3")):
        assert_same_tensors(read_weights(home / f"resumed-{resumed}"), read_weights(home / str(alone)), 1e-5)
