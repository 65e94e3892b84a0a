"""LoRA with a new token, frozen weights and 8-bit moments on 2 ranks, against one process."""

import numpy as np
import pytest

from paddle_sft import load_model
from paddle_sft.commands.main import main
from tests.support import toys
from tests.support.adapters import IDS, ROWS, logits_of
from tests.support.running import flags, launch_jobs
from tests.support.toys import assert_same_tensors, read_weights

HALVED = {"per_device_train_batch_size": 2}
MODES = {
    "tensor": {"tensor_parallel_degree": 2},
    "data": {**HALVED, "recompute": True},
    "stage2": {**HALVED, "sharding": "stage2"},
    "stage3": {**HALVED, "sharding": "stage3"},
    "pipeline": {"pipeline_parallel_degree": 2},
}
BESIDE_LOMO = {"optim": "lomo", "lora_learning_rate": 1e-2}
# Large enough for stage 3 to slice the adapter too.
WIDE = {"lora_rank": 40}
CASES = {**MODES, **{f"{mode}-lomo": {**MODES[mode], **BESIDE_LOMO} for mode in ("tensor", "data", "stage3")}}
CASES["stage3-wide"] = {**MODES["stage3"], **WIDE}
CASES |= {f"{mode}-qlora": {**MODES[mode], "load_in_4bit": True} for mode in ("data", "pipeline")}
WHOLE = {"lora_modules_to_save": "embed_tokens,layers.1.mlp.up_proj"}
CASES |= {f"{mode}-whole": {**MODES[mode], **WHOLE} for mode in ("tensor", "stage3", "pipeline")}

ALL_MODES = {**MODES, "stage1": {**HALVED, "sharding": "stage1"}}
# Under a pipeline, the first stage trains nothing, or the last.
PARTS = {
    "top": {"freeze_trainable_layers": 1, "optim": "adamw_8bit", "recompute": True},
    "one": {"trainable_modules": "layers.0.mlp.up_proj"},
}
PART_CASES = [(mode, part) for mode in ALL_MODES for part in PARTS]


def train_part(home, name, part, mode=None, **settings):
    return train(home, name, lora=False, **ALL_MODES.get(mode, {}) | PARTS[part] | settings)


def part_jobs(home, mode, part):
    """8-bit moments also resume, from the ranks' own checkpoint and from that of one process."""
    starts = {"again": f"{mode}-top", "moved": "alone-top"} if part == "top" else {}
    return [train_part(home, f"{mode}-{part}", part, mode)] + [
        train_part(home, f"{mode}-{name}", part, mode, resume_from_checkpoint=home / start / "checkpoint-1")
        for name, start in starts.items()
    ]


def train(home, name, lora=True, **settings):
    own = {"lora": True, "lora_rank": 2, "new_special_tokens": "<a>", "lora_plus_scale": 2} if lora else {}
    own |= {"learning_rate": 1e-2}
    own |= {"per_device_train_batch_size": 4, "adam_epsilon": 1e-3, "save_steps": 1, "output_dir": home / name}
    return [
        "train",
        *flags(model_name_or_path=home / "base", dataset_name_or_path=home / "rows.jsonl", **own | settings),
    ]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("adapters")
    # The MLP is large enough for stage 3 to slice it.
    toys.write_model(home / "base", tie_word_embeddings=True, intermediate_size=1030)
    toys.write_rows(home / "rows.jsonl", ROWS)
    assert (
        main(train(home, "alone"))
        == main(train(home, "alone-lomo", **BESIDE_LOMO))
        == main(train(home, "alone-wide", **WIDE))
        == main(train(home, "alone-qlora", load_in_4bit=True))
        == main(train(home, "alone-whole", **WHOLE))
        == 0
    )
    for part in PARTS:
        assert main(train_part(home, f"alone-{part}", part)) == 0
    groups = [[train(home, name, **settings)] for name, settings in CASES.items()]
    launch_jobs(2, home, groups + [part_jobs(home, *case) for case in PART_CASES])
    return home


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_save_the_adapter_of_one_process(home, case):
    alone = home / "-".join(["alone", *case.split("-")[1:]])
    assert_same_tensors(read_weights(home / case, "adapter"), read_weights(alone, "adapter"), 1e-5)


@pytest.mark.parametrize("mode", ALL_MODES)
def test_two_ranks_train_one_weight_as_one_process_does(home, mode):
    assert_same_tensors(read_weights(home / f"{mode}-one"), read_weights(home / "alone-one"), 1e-5)


def assert_near_one_process(home, name):
    """A split weight has other blocks, and so other rounding. What is frozen must not differ at all."""
    start, expected, found = (read_weights(home / folder) for folder in ("base", "alone-top", name))
    for weight in start:
        moved = np.linalg.norm(expected[weight] - start[weight])
        assert bool(moved) == (".1." in weight)
        assert np.linalg.norm(found[weight] - expected[weight]) <= 0.01 * moved, weight


@pytest.mark.parametrize("mode", ALL_MODES)
def test_8_bit_moments_of_the_last_layer_resume_exactly_and_on_another_topology(home, mode):
    assert_same_tensors(read_weights(home / f"{mode}-again"), read_weights(home / f"{mode}-top"), 0)
    start = home / f"{mode}-top" / "checkpoint-1"
    assert main(train_part(home, f"{mode}-back", "top", resume_from_checkpoint=start)) == 0
    for name in ("top", "moved", "back"):
        assert_near_one_process(home, f"{mode}-{name}")


def test_one_process_resumes_a_tensor_parallel_run(home):
    assert main(train(home, "resumed", resume_from_checkpoint=home / "tensor" / "checkpoint-1")) == 0
    assert_same_tensors(read_weights(home / "resumed", "adapter"), read_weights(home / "tensor", "adapter"), 1e-5)


def test_a_tensor_parallel_adapter_with_a_new_token_merges_in_one_process(home, command):
    command("merge", model_name_or_path=home / "base", lora_path=home / "tensor", output_dir=home / "merged")
    with_token = [*IDS, toys.VOCAB, 7]
    np.testing.assert_allclose(
        logits_of(home / "merged", with_token), logits_of(home / "tensor", with_token), atol=1e-4
    )
    assert np.abs(logits_of(home / "merged")[:, : toys.VOCAB] - logits_of(home / "base")).max() > 0.01
    assert load_model(home / "merged")[1].encode("<a>") == [toys.VOCAB]
