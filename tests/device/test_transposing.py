"""Weights and an optimizer's state go to the files and back without the host transposing any."""

import pytest

from paddle_sft.arrays import in_row_order, is_transposed_view
from paddle_sft.formats import tensor_writing
from paddle_sft.parallel import transfer
from tests.support import toys
from tests.support.running import make_trainer


@pytest.mark.parametrize("layout", ["huggingface", "paddlenlp"])
def test_the_device_transposes(llama, tmp_path, monkeypatch, layout):
    def watch(array):
        seen.append(is_transposed_view(array))
        return in_row_order(array)

    seen = []
    for module in (tensor_writing, transfer):
        monkeypatch.setattr(module, "in_row_order", watch)
    make_trainer(llama).model.save_pretrained(tmp_path / "saved", layout=layout)
    toys.write_tokenizer(tmp_path / "saved")
    make_trainer(tmp_path / "saved").model.save_pretrained(tmp_path / "again")
    toys.assert_same_tensors(toys.read_weights(tmp_path / "again"), toys.read_weights(llama), 0)
    rows, settings = toys.random_rows(8), {"max_steps": 2, "save_steps": 1, "per_device_train_batch_size": 2}
    make_trainer(llama, rows, **settings, output_dir=tmp_path / "a").train()
    make_trainer(llama, rows, **settings).train(tmp_path / "a" / "checkpoint-1")
    assert set(seen) == {False}
