"""LoRA with a new token on 2 ranks, against one process."""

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


def train(home, name, **settings):
    own = {"lora": True, "lora_rank": 2, "new_special_tokens": "<a>", "lora_plus_scale": 2, "learning_rate": 1e-2}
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
        == 0
    )
    launch_jobs(2, home, [[train(home, name, **settings)] for name, settings in CASES.items()])
    return home


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_save_the_adapter_of_one_process(home, case):
    alone = home / "-".join(["alone", *case.split("-")[1:]])
    assert_same_tensors(read_weights(home / case, "adapter"), read_weights(alone, "adapter"), 1e-5)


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
