"""Two data ranks whose rows are of very unequal length."""

import numpy as np
import pytest

from tests.support.checkpoints import read_state
from tests.support.running import flags, launch_jobs, logged
from tests.support.toys import assert_same_tensors, read_lines, read_weights, words, write_model, write_rows


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    """Each run's settings for one process, after the same has run on two ranks."""
    home = tmp_path_factory.mktemp("averaging")
    model = write_model(home / "model", model_type="qwen2", architectures=["Qwen2ForCausalLM"])
    common = {"model_name_or_path": model, "no_shuffle": True, "logging_steps": 1, "adam_epsilon": 1e-3}
    # In each step, rank 0 gets two long rows that are easy to learn, and rank 1 two short ones that are not.
    noise = iter(np.random.default_rng(0).permutation(range(20, 60)))
    rows = [{"text": words(*[5, 6] * 40) if i % 4 < 2 else words(next(noise))} for i in range(40)]
    curve = {**common, "dataset_name_or_path": write_rows(home / "curve.jsonl", rows), "learning_rate": 1e-2}
    rows = [{"text": "</s>"}, {"text": words(*range(5, 13))}]
    pair = {
        **common,
        "dataset_name_or_path": write_rows(home / "pair.jsonl", rows),
        "save_steps": 1,
        "max_grad_norm": 0,
    }
    jobs = [
        flags(**curve, output_dir=home / "averaged", per_device_train_batch_size=2),
        flags(**curve, output_dir=home / "apart", per_device_train_batch_size=2, average_tokens_across_devices=False),
        flags(**pair, output_dir=home / "pair", per_device_train_batch_size=1),
        flags(**pair, output_dir=home / "idle", per_device_train_batch_size=2, average_tokens_across_devices=False),
    ]
    launch_jobs(2, home, [[["train", *job] for job in jobs]])
    return home, curve, pair


def losses(folder):
    return np.array(logged(read_lines(folder / "metrics.jsonl"), "loss"))


def test_the_curve_equals_one_process_only_with_tokens_averaged_across_devices(two_ranks, command, tmp_path):
    home, curve, _ = two_ranks
    command("train", **curve, output_dir=tmp_path, per_device_train_batch_size=4)
    assert len(losses(tmp_path)) == 10
    assert np.abs(losses(home / "averaged") - losses(tmp_path)).max() < 1e-5
    assert_same_tensors(read_weights(home / "averaged"), read_weights(tmp_path), 1e-5)
    assert np.abs(losses(home / "apart") - losses(tmp_path)).max() > 0.5


def test_one_token_on_one_rank_and_nine_on_the_other(two_ranks, command, tmp_path):
    home, _, pair = two_ranks
    command("train", **pair, output_dir=tmp_path, per_device_train_batch_size=2)

    def gradient(folder):
        state = read_state(folder / "checkpoint-1")
        return {name: moment / 0.1 for name, moment in state.items() if name.startswith("moment1/")}

    assert losses(home / "pair") == pytest.approx(losses(tmp_path), abs=1e-5)
    assert_same_tensors(gradient(home / "pair"), gradient(tmp_path), 1e-5)
    # In a mean of the ranks' means, one with no trained token counts as 0.
    assert losses(home / "idle") == pytest.approx(losses(tmp_path) / 2, abs=1e-5)
