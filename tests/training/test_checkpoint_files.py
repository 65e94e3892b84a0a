"""What writing a checkpoint costs, and what its record says."""

import psutil
import pytest

from paddle_sft.checkpoint.records import read_record
from paddle_sft.training.checkpointer import Checkpointer
from tests.support.running import make_trainer
from tests.support.toys import random_rows, write_model


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux counts the bytes that a process reads and writes")
@pytest.mark.parametrize("settings", [{}, {"lora": True, "lora_rank": 64}], ids=["full", "lora"])
def test_each_byte_is_written_once_and_no_tensor_is_read_back(tmp_path, monkeypatch, settings):
    def save(*arguments, **options):
        counts.append(psutil.Process().io_counters())
        original(*arguments, **options)
        counts.append(psutil.Process().io_counters())

    counts, original = [], Checkpointer.save
    monkeypatch.setattr(Checkpointer, "save", save)
    model, out = write_model(tmp_path / "model", intermediate_size=2000), tmp_path / "out"
    make_trainer(model, random_rows(8), output_dir=out, max_steps=1, save_steps=1, **settings).train()
    sizes = {file.name: file.stat().st_size for file in (out / "checkpoint-1").iterdir()}
    assert counts[1].write_chars - counts[0].write_chars == sum(sizes.values())
    assert counts[1].read_chars - counts[0].read_chars < min(n for name, n in sizes.items() if "tensors" in name) / 4
    record = read_record(out / "checkpoint-1", verify=True)
    assert record["checksums"].keys() == sizes.keys() - {"checkpoint.json", "trainer_state.json"}
    assert record["format_version"] == 2
