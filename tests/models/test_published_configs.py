"""`inspect` on the `config.json` of published models, with no weights."""

import json
import shutil

import pytest

from tests.support import toys

NOT_IMPLEMENTED = {"GLM-5", "Llama-4-Scout-17B-16E-Instruct", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"}


@pytest.fixture
def folders(real_data, tmp_path):
    files = sorted((real_data / "model_configs").glob("*.json"))
    for file in files:
        shutil.copy(file, toys.write_tokenizer(tmp_path / file.stem) / "config.json")
    return {file.stem: tmp_path / file.stem for file in files}


@pytest.fixture
def rows(tmp_path):
    return toys.write_rows(tmp_path / "rows.jsonl", toys.random_rows(3))


def test_inspect_counts_the_parameters_that_transformers_does(folders, rows, command, ask_transformers):
    known = {name: folder for name, folder in folders.items() if name not in NOT_IMPLEMENTED}
    assert len(known) >= 34
    ours = {
        name: command("inspect", model_name_or_path=folder, dataset_name_or_path=rows)["parameters"]
        for name, folder in known.items()
    }
    assert ours == ask_transformers("count_parameters", folders=known)


def test_another_family_is_refused_with_the_list_of_ours(folders, rows, refusal):
    for name in NOT_IMPLEMENTED:
        model_type = json.loads((folders[name] / "config.json").read_text())["model_type"]
        message = refusal("inspect", model_name_or_path=folders[name], dataset_name_or_path=rows)
        assert f"model_type: '{model_type}' is not one of llama, " in message
        assert "ernie4_5" in message
