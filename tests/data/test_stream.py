"""`lazy`, and the order in which a trainer takes rows."""

from collections import Counter
from itertools import count

import numpy as np
import pytest

from paddle_sft import InputError, PackedDataset, SFTConfig
from paddle_sft.datasets import stream
from paddle_sft.datasets.stream import RowStream
from paddle_sft.training.step_plan import StepPlan
from tests.support.running import logged, make_trainer
from tests.support.toys import assert_same_tensors, random_rows, read_weights, write_rows

LAZY = SFTConfig(lazy=True, max_steps=4, max_length=64)


def lines(packs):
    return [[example.line for example in pack] for pack in packs]


@pytest.mark.parametrize("packing", [True, False])
@pytest.mark.parametrize("no_shuffle", [True, False])
def test_a_pass_over_a_stream_has_every_row_once(tokenizer, monkeypatch, packing, no_shuffle):
    monkeypatch.setattr(stream, "WINDOW", 20)
    config, rows = LAZY.replace(packing=packing, no_shuffle=no_shuffle), random_rows(100)
    packs = RowStream(iter(rows), tokenizer, config).take(1000)
    order = [line for pack in lines(packs) for line in pack]
    assert (sorted(order), order == sorted(order)) == (list(range(1, 101)), no_shuffle)
    assert max(sum(map(len, pack)) for pack in packs) <= 64
    if no_shuffle:
        whole = PackedDataset(rows, tokenizer, config)
        assert lines(packs) == lines(map(whole.examples_of, range(len(whole))))


def test_a_stream_starts_again_and_counts_each_row_once(tokenizer):
    rows = RowStream([*random_rows(3), {"bad": 1}], tokenizer, LAZY.replace(no_shuffle=True, skip_bad_rows=True))
    assert lines(rows.take(7)) == [[1], [2], [3], [1], [2], [3], [1]]
    assert (rows.stat()["rows"], rows.stat()["skipped_rows"], rows.changed_rows()["skipped"]) == (4, 1, ["<rows>:4"])


def test_weights_hold_in_a_stream_with_no_end(tokenizer):
    sets = {"endless": ({"text": "w5"} for _ in count()), "small": random_rows(3)}
    config = LAZY.replace(no_shuffle=True, dataset_weights={"endless": 3, "small": 1})
    assert Counter(pack[0].source for pack in RowStream(sets, tokenizer, config).take(40)) == {
        "endless": 30,
        "small": 10,
    }


@pytest.mark.parametrize(
    "settings", [{"max_steps": -1}, {"validation_split": 0.5}, {"reverse_order": True}, {"save_strategy": "epoch"}]
)
def test_what_needs_a_length_is_refused(tokenizer, settings):
    with pytest.raises(InputError, match=f"{next(iter(settings))}: .*lazy"):
        RowStream(random_rows(3), tokenizer, LAZY.replace(**settings))


def test_a_stream_that_runs_dry_trains_as_the_list_does_and_then_ends_the_run(llama):
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "no_shuffle": True}
    rows, settings = random_rows(9), {**settings, "lr_scheduler_type": "constant", "do_eval": True}
    listed, lazy = (
        make_trainer(llama, rows, rows, **settings),
        make_trainer(llama, iter(rows), rows, max_steps=9, **settings),
    )
    expected, result = listed.train(), lazy.train()
    assert (result.global_step, result.metrics["eval_loss"]) == (3, expected.metrics["eval_loss"])
    assert logged(lazy.state.log_history, "loss") == logged(listed.state.log_history, "loss")


def test_a_lazy_run_resumes_exactly_and_only_on_the_same_rows(llama, command, refusal, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", random_rows(14))
    settings = {"model_name_or_path": llama, "dataset_name_or_path": data, "lazy": True, "packing": True}
    settings |= {"max_length": 48, "max_steps": 6, "save_steps": 4, "learning_rate": 1e-2}
    settings |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    assert command("train", **settings, output_dir=tmp_path / "whole")["train_rows"] == 14
    settings["resume_from_checkpoint"] = tmp_path / "whole/checkpoint-4"
    command("train", **settings, output_dir=tmp_path / "resumed")
    assert_same_tensors(read_weights(tmp_path / "resumed"), read_weights(tmp_path / "whole"), 0)
    write_rows(data, random_rows(14, seed=1))
    assert "other rows" in refusal("train", **settings, output_dir=tmp_path / "changed")


def test_group_by_length_gives_a_step_similar_rows_and_each_row_once(tokenizer):
    def steps(**settings):
        config = SFTConfig(per_device_train_batch_size=4, **settings)
        plan = StepPlan(PackedDataset(random_rows(203), tokenizer, config), config, 0, 1, 4096)
        return [step.passes[0].batch.lengths for step in plan.rest_of_epoch(0)]

    grouped, plain = steps(group_by_length=True), steps()
    assert sorted(sum(grouped, ())) == sorted(sum(plain, ()))
    assert sum(map(np.ptp, grouped)) < sum(map(np.ptp, plain)) / 5
    assert list(map(max, grouped[:-1])) != sorted(map(max, grouped[:-1]))


@pytest.mark.parametrize("keys", [{}, {"dataset_columns": "prompt,completion"}])
def test_a_lazy_run_stops_at_the_step_after_its_file_was_rewritten(keys, llama, refusal, tmp_path, monkeypatch):
    data, take = write_rows(tmp_path / "rows.jsonl", random_rows(14)), RowStream.take

    def take_and_rewrite(rows, count):
        packs = take(rows, count)
        write_rows(data, random_rows(15))
        return packs

    monkeypatch.setattr(RowStream, "take", take_and_rewrite)
    settings = {"model_name_or_path": llama, "dataset_name_or_path": data, "output_dir": tmp_path / "out"}
    assert f"{data}: the file changed during the run" in refusal("train", **settings, **keys, lazy=True, max_steps=3)
    assert not (tmp_path / "out/model.safetensors").exists()
