import io
import json
import os
import pickle
import shutil
import subprocess
import zipfile

import numpy as np
import pytest

from paddle_sft import InputError, PackedDataset, load_dataset
from paddle_sft.formats.model_folder import fingerprint_of, replacing_model
from paddle_sft.formats.tensor_files import TensorFiles
from tests.support import toys
from tests.support.running import ROOT, logged, make_trainer

ROWS = [{"input_ids": [1, 5, 6, 2]}, {"input_ids": [1, 7, 8, 2]}, {"input_ids": [1, 9, 10, 2]}]


@pytest.fixture(scope="module")
def originals(tmp_path_factory, llama):
    """A model and its adapter, by the names of the files that torch would hold them in."""
    adapter = tmp_path_factory.mktemp("adapter")
    trainer = make_trainer(llama, ROWS, lora=True, max_steps=1, learning_rate=0.1)
    trainer.train()
    trainer.save_model(adapter)
    return {"pytorch_model": llama, "adapter_model": adapter}


@pytest.fixture(scope="module")
def saved(tmp_path_factory, ask_transformers, originals):
    """Written by torch itself. `ask_transformers` skips where there is no reference environment."""
    folder = tmp_path_factory.mktemp("torch")
    for name, original in originals.items():
        (weights,) = shutil.copytree(original, folder / name).glob("*.safetensors")
        weights.rename(weights.with_name("convert.safetensors"))
    script = [ROOT / ".venv-reference/bin/python", ROOT / "tests/support/torch_side.py", folder]
    subprocess.run(script, check=True, env={**os.environ, "PYTHONPATH": str(ROOT)}, timeout=300)
    return folder


def test_every_layout_that_torch_saves_gives_the_same_rows(saved):
    read = {file.stem: load_dataset(file) for file in saved.glob("good_*.pt")}
    assert len(read) == 11
    assert read == dict.fromkeys(read, ROWS)


def test_a_tuple_of_ids_mask_and_labels_loses_its_padding(saved, tokenizer):
    (pack,) = PackedDataset(load_dataset(saved / "masked.pt"), tokenizer)
    assert pack["input_ids"].tolist() == [1, 5, 6, 1, 7, 8, 1, 9, 10]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("rounded", ':1: "input_ids" is bfloat16, which rounds'), ("object", ": it needs .*TensorDataset")],
)
def test_what_cannot_be_read_right_is_refused(saved, name, expected):
    with pytest.raises(InputError, match=f"{name}.pt{expected}"):
        load_dataset(saved / f"{name}.pt")


def test_torchs_own_data_sets_and_loaders_give_each_row_once(saved):
    read = json.loads((saved / "loaders.json").read_text())
    assert len(read) == 7
    assert read == dict.fromkeys(read, ROWS)


@pytest.mark.parametrize("form", ["zip", "legacy", "shards"])
def test_weights_are_read_whole_and_in_parts_as_from_safetensors(saved, form):
    ours, expected = TensorFiles(saved / form, "model"), TensorFiles(saved / "safe", "model")
    assert ours.shapes == expected.shapes
    for name, shape in expected.shapes.items():
        for index in [(), (slice(1, 3),), (slice(None), slice(1, None, 2)), (slice(9, 9),)]:
            if len(index) <= len(shape):
                np.testing.assert_array_equal(ours.read(name, index), expected.read(name)[index], strict=True)


@pytest.mark.parametrize("name", ["pytorch_model", "adapter_model"])
def test_a_model_or_an_adapter_in_a_bin_file_computes_the_same(saved, originals, command, tmp_path, name):
    rows = toys.write_rows(tmp_path / "rows.jsonl", ROWS)
    ours, expected = (
        command("eval", model_name_or_path=folder, eval_dataset=rows)["eval_loss"]
        for folder in (saved / name, originals[name])
    )
    assert ours == expected


@pytest.mark.parametrize("form", ["zip", "legacy"])
def test_weights_that_are_cut_short_anywhere_are_refused_on_opening(saved, tmp_path, form):
    content = (saved / form / "pytorch_model.bin").read_bytes()
    for length in [*range(0, len(content), 97), len(content) - 1]:
        (tmp_path / "pytorch_model.bin").write_bytes(content[:length])
        with pytest.raises(InputError, match=r"pytorch_model\.bin: not a file that torch\.save wrote, or a damaged"):
            TensorFiles(tmp_path, "model")


def test_a_training_state_and_a_missing_shard_are_named(saved, tmp_path):
    shutil.copy(saved / "shards/pytorch_model.bin.index.json", tmp_path)
    with pytest.raises(InputError, match=r"00001-of-00002\.bin: the file is missing"):
        TensorFiles(tmp_path, "model")
    shutil.copy(saved / "wrapped.bin", tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="holds no named tensors"):
        TensorFiles(tmp_path, "model")


def test_bin_files_belong_to_the_model_unless_it_has_safetensors(saved, llama, tmp_path):
    assert fingerprint_of(saved / "zip") != fingerprint_of(saved / "shards")
    old, both = shutil.copytree(saved / "shards", tmp_path / "old"), shutil.copytree(llama, tmp_path / "both")
    shutil.copy(llama / "config.json", old)
    shutil.copy(saved / "zip/pytorch_model.bin", both)
    assert fingerprint_of(both) == fingerprint_of(llama)
    for folder in (old, both):
        with replacing_model(folder):
            pass
    assert (os.listdir(old), os.listdir(both)) == ([], ["pytorch_model.bin"])


def write_archive(path, objects, storage=b""):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a/data.pkl", objects)
        archive.writestr("a/data/0", storage)


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_file_cannot_run_code(tmp_path, is_zip):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    objects = pickle.dumps([MakesAFolder()], protocol=2)
    write_archive(tmp_path / "a.pt", objects) if is_zip else (tmp_path / "a.pt").write_bytes(objects)
    with pytest.raises(InputError, match=r"mkdir, which is not loaded"):
        load_dataset(tmp_path / "a.pt")
    (tmp_path / "a.pt").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"mkdir, which is not loaded"):
        TensorFiles(tmp_path, "model")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("offset", "size", "stride", "expected"), [(1, 2, 2, [5, 7]), (1, 4, 1, None), (0, 2, 4, None), (0, 2, -1, None)]
)
def test_a_tensor_cannot_reach_outside_its_storage(tmp_path, offset, size, stride, expected):
    objects = io.BytesIO()
    objects.write(b"ctorch._utils\n_rebuild_tensor_v2\n((Vstorage\nctorch\nLongStorage\nV0\nVcpu\nI4\ntQ")
    objects.write(f"I{offset}\n(I{size}\nt(I{stride}\nttR.".encode())
    write_archive(tmp_path / "a.pt", objects.getvalue(), np.arange(4, 8, dtype="<i8").tobytes())
    if expected:
        assert load_dataset(tmp_path / "a.pt") == [{"input_ids": expected}]
    else:
        with pytest.raises(InputError, match="outside its storage"):
            load_dataset(tmp_path / "a.pt")


class Indexed:
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return {"input_ids": np.array([ROWS[index % 3]["input_ids"]])}


class Endless:
    def __iter__(self):
        while True:
            yield from ROWS


class Loader:
    dataset, batch_size = None, 2

    def __iter__(self):
        ids = np.array([row["input_ids"] for row in ROWS])
        return iter([{"input_ids": ids[:2]}, {"input_ids": ids[2:]}])


def test_the_trainer_takes_look_alikes_of_torchs_data_sets(llama):
    def losses(rows, eval_rows):
        trainer = make_trainer(llama, rows, eval_rows, max_steps=2, per_device_train_batch_size=1, no_shuffle=True)
        trainer.train()
        return [*logged(trainer.state.log_history, "loss"), trainer.evaluate()["eval_loss"]]

    expected = losses(ROWS, ROWS)
    for rows, eval_rows in [(Indexed(), Loader()), (Loader(), Indexed()), (Endless(), iter(ROWS))]:
        assert losses(rows, eval_rows) == expected
