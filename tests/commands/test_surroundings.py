"""Bad models and bad machines get one message; `doctor` and `recipes`."""

import shutil

import numpy as np
import pytest
from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError
from safetensors.numpy import save_file

from tests.support import toys


@pytest.fixture
def job(llama, tmp_path):
    rows = toys.write_rows(tmp_path / "rows.jsonl", toys.random_rows(3))
    model = shutil.copytree(llama, tmp_path / "model")
    return {"model_name_or_path": model, "dataset_name_or_path": rows, "output_dir": tmp_path / "out"}


def with_weights(change):
    return lambda model: save_file(change(toys.read_weights(model)), model / "model.safetensors")


def with_config(**changes):
    return lambda model: toys.edit_json(model / "config.json", **changes)


DAMAGES = {
    "missing or damaged": lambda model: (model / "model.safetensors").write_bytes(b"cut"),
    "there is no model.safetensors": lambda model: (model / "model.safetensors").unlink(),
    "1 tensors are missing": with_weights(lambda weights: dict(list(weights.items())[1:])),
    "1 tensors have no place": with_weights(lambda weights: {**weights, "extra": np.ones(1)}),
    "'gemma' is not one of": with_config(model_type="gemma"),
    "'dynamic' is not one of": with_config(rope_scaling={"rope_type": "dynamic", "factor": 2}),
    "has the shape [61, 32], not [50, 32]": with_config(vocab_size=50),
    "past the model's 16 positions": with_config(max_position_embeddings=16),
    "unsafe": lambda model: toys.write_tokenizer(model, "{{ ''.__class__.__mro__[1].__subclasses__() }}"),
}


@pytest.mark.parametrize("complaint", DAMAGES)
def test_a_bad_model(job, refusal, complaint):
    DAMAGES[complaint](job["model_name_or_path"])
    assert complaint in refusal("train", **job, max_length=64)
    assert not job["output_dir"].exists()


@pytest.mark.parametrize(
    ("error", "complaint"), [(GatedRepoError, "accept its terms"), (LocalEntryNotFoundError, "cannot be reached")]
)
def test_a_hub_that_does_not_deliver(job, refusal, monkeypatch, error, complaint):
    def fail(*given, **options):
        raise error("Bearer hf_secret")

    monkeypatch.setattr("huggingface_hub.snapshot_download", fail)
    line = refusal("train", **{**job, "model_name_or_path": "some/closed-model"})
    assert complaint in line
    assert "hf_secret" not in line


def test_an_output_folder_that_cannot_be_written(job, refusal, monkeypatch):
    assert "output_dir" in refusal("train", **{**job, "output_dir": job["dataset_name_or_path"] / "out"})
    # The tests may run as root, for whom only a read-only mount says no.
    monkeypatch.setattr("os.access", lambda *given: False)
    assert "output_dir" in refusal("train", **job)


def test_no_value_of_the_environment_reaches_a_log_or_a_file(job, capfd, monkeypatch):
    from paddle_sft.commands.main import main
    from tests.support.running import flags

    monkeypatch.setenv("HF_TOKEN", "hf_NotForAnyFile")
    assert main(["train", *flags(**job, save_steps=1, report_to="visualdl")]) == main(["doctor"]) == 0
    files = [path.read_bytes() for path in job["output_dir"].rglob("*") if path.is_file()]
    assert not any(b"NotForAnyFile" in content for content in [*files, "".join(capfd.readouterr()).encode()])


def test_doctor_names_what_to_fix(command, monkeypatch, tmp_path):
    healthy = command("doctor", device="cpu")
    assert (healthy["device"], healthy["versions"]["paddlenlp"]) == ("cpu", "3.0.0b4")
    monkeypatch.setattr("paddle_sft.commands.doctor.version", lambda name: "2.6.2")
    problems = " ".join(set(command("doctor", device="cpu")["problems"]) - set(healthy["problems"]))
    assert all(advice in problems for advice in ("both Paddle wheels", "must be 3.3", "aistudio-sdk 0.2.6"))


def test_recipes_are_copied_and_never_over_an_edited_one(command, refusal, tmp_path):
    names = command("recipes", output_dir=tmp_path)["recipes"]
    assert all((tmp_path / name).exists() for name in [*names, "paddle_sft/sample/train.jsonl"])
    (tmp_path / "configs/sft/smollm2_sample.yaml").write_text("max_length: 9")
    assert "exists and differs" in refusal("recipes", output_dir=tmp_path)
