"""`report_to: swanlab`, with the real package in its offline mode."""

import json
import os
import signal
import socket
from importlib.util import find_spec

import pytest
import yaml

from paddle_sft import InputError, SFTConfig
from paddle_sft.commands.main import main
from paddle_sft.config.sources import read_config
from tests.support.running import ROOT, flags, launch_jobs, logged, make_trainer, run_python
from tests.support.toys import random_rows, write_rows

ROWS = random_rows(8)
STEPS = {"max_steps": 3, "per_device_train_batch_size": 2, "report_to": "swanlab"}


@pytest.fixture
def swanlab(tmp_path, monkeypatch):
    if not find_spec("swanlab"):
        pytest.skip("swanlab is not installed; it is in the extra `test`")
    for name in [name for name in os.environ if name.startswith("SWANLAB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("SWANLAB_MODE", "offline")
    monkeypatch.setenv("SWANLAB_ROOT", str(tmp_path / "home"))
    # SwanLab would take this name for the project, and refuse it.
    (tmp_path / "我的 实验").mkdir()
    monkeypatch.chdir(tmp_path / "我的 实验")
    import swanlab

    yield swanlab
    if swanlab.has_run():
        swanlab.finish()


@pytest.fixture
def connections(monkeypatch):
    """Every look-up and connection of this process is listed here, and none is made."""
    tried = []

    def refuse(*arguments, **options):
        tried.append(arguments)
        raise OSError("no network in this test")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    return tried


@pytest.fixture
def job(llama, tmp_path):
    rows = write_rows(tmp_path / "train.jsonl", ROWS)
    files = {"model_name_or_path": llama, "dataset_name_or_path": rows, "eval_dataset": rows}
    return {**files, **STEPS, "output_dir": tmp_path / "out", "logging_steps": 1, "eval_steps": 2}


class StoredRun:
    """What SwanLab wrote into a folder, which must hold just one run."""

    def __init__(self, folder):
        from swanlab.proto.swanlab.record.v1.record_pb2 import Record
        from swanlab.sdk.internal.core_python.store import DataStoreReader

        (file,) = folder.rglob("run-*.swanlab")
        reader = DataStoreReader()
        reader.open(file)
        self._records = [Record.FromString(data) for data in reader]
        reader.close()
        (self.start,) = self._all("start")
        self.has_finished = bool(self._all("finish"))
        stored = yaml.safe_load((file.parent / "files/config.yaml").read_text(encoding="utf-8"))
        self.settings = {name: entry["value"] for name, entry in stored.items()}

    def _all(self, kind):
        return [getattr(record, kind) for record in self._records if record.HasField(kind)]

    def curve(self, name):
        return {point.step: point.value.number for point in self._all("scalar") if point.key == name}


def curve(history, name):
    return pytest.approx({logs["global_step"]: logs[name] for logs in history if name in logs})


def history_in(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_a_trainer_logs_its_settings_steps_and_later_evaluations_with_no_network(swanlab, connections, llama, tmp_path):
    before = signal.getsignal(signal.SIGINT)
    trainer = make_trainer(llama, ROWS, ROWS[:2], **STEPS, logging_dir=tmp_path / "curves", run_name="微调")
    trainer.train()
    assert signal.getsignal(signal.SIGINT) == before
    loss = trainer.evaluate()["eval_loss"]
    swanlab.finish()

    run = StoredRun(tmp_path / "curves")
    assert (run.start.project, run.start.name) == ("paddle_sft", "微调")
    assert (run.settings["learning_rate"], run.settings["max_length"]) == (1e-2, trainer.config.max_length)
    assert run.curve("train/loss") == curve(trainer.state.log_history, "loss")
    assert list(run.curve("train/loss")) == [1, 2, 3]
    assert run.curve("eval/loss") == pytest.approx({3: loss})
    assert not connections


def test_each_trainer_gets_a_run_of_its_own(swanlab, llama, tmp_path, monkeypatch):
    monkeypatch.setenv("SWANLAB_PROJ_NAME", "tickets")
    trainers = [make_trainer(llama, ROWS, **STEPS, logging_dir=tmp_path / str(seed), seed=seed) for seed in (1, 2)]
    for trainer in trainers:
        trainer.train()
    swanlab.finish()
    for trainer in trainers:
        run = StoredRun(tmp_path / str(trainer.config.seed))
        assert (run.start.project, run.has_finished) == ("tickets", True)
        assert run.curve("train/loss") == curve(trainer.state.log_history, "loss")


def test_a_run_that_the_user_opened_gets_the_logs_and_stays_open(swanlab, llama, tmp_path):
    own = swanlab.init(project="mine", log_dir=str(tmp_path / "mine"))
    make_trainer(llama, ROWS, **STEPS, logging_dir=tmp_path / "unused").train()
    assert own.alive
    swanlab.finish()
    assert list(StoredRun(tmp_path / "mine").curve("train/loss")) == [1, 2, 3]
    assert not (tmp_path / "unused").exists()


def test_a_paddlenlp_model_logs_too(swanlab, llama, tmp_path):
    from paddlenlp.transformers import AutoModelForCausalLM

    from paddle_sft import SFTTrainer

    ours = make_trainer(llama, save_format="paddlenlp")
    ours.save_model(tmp_path / "stock")
    model = AutoModelForCausalLM.from_pretrained(str(tmp_path / "stock"))
    config = SFTConfig(**STEPS, output_dir=tmp_path / "out", logging_steps=1)
    trainer = SFTTrainer(model=model, tokenizer=ours.tokenizer, args=config, train_dataset=ROWS)
    trainer.train()
    swanlab.finish()
    found = StoredRun(tmp_path / "out/runs").curve("train/loss")
    assert list(found) == [1, 2, 3]
    assert list(found.values()) == pytest.approx(logged(trainer.state.log_history, "loss"))


def test_the_command_ends_its_run_and_prints_only_json(swanlab, job):
    finished = run_python(ROOT / "tools/run_sft.py", *flags(**job), "--json")
    assert finished.returncode == 0, finished.stderr
    assert json.loads(finished.stdout)["global_step"] == 3
    run, history = StoredRun(job["output_dir"] / "runs"), history_in(job["output_dir"])
    assert run.has_finished
    assert list(run.curve("eval/ppl")) == [2, 3]
    assert run.curve("eval/ppl") == curve(history, "eval_ppl")


def test_only_the_first_rank_logs(swanlab, job, tmp_path):
    launch_jobs(2, tmp_path, [[["train", *flags(**job)]]])
    assert StoredRun(job["output_dir"]).curve("train/loss") == curve(history_in(job["output_dir"]), "loss")


def test_without_a_login_the_message_says_what_to_do(swanlab, connections, job, monkeypatch, capfd):
    monkeypatch.delenv("SWANLAB_MODE")
    assert main(["train", *flags(**job)]) == 2
    assert "run `swanlab login` or set SWANLAB_MODE=offline" in capfd.readouterr().err
    assert not connections


def test_a_missing_package_is_named_before_the_model_is_looked_for(job, monkeypatch, capfd, tmp_path):
    monkeypatch.setattr("paddle_sft.checkpoint.run_folder.find_spec", lambda name: name != "swanlab")
    assert main(["train", *flags(**{**job, "model_name_or_path": tmp_path / "absent"})]) == 2
    assert "swanlab is not installed; run `pip install swanlab`" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("in_file", "as_flags", "expected"),
    [
        ("use_swanlab: true", "", ["swanlab"]),
        ("use_swanlab: true\nreport_to: none", "", ["swanlab"]),
        ("report_to: [swanlab, wandb]\nuse_swanlab: true", "", ["wandb", "swanlab"]),
        ("report_to: wandb", "--use_swanlab", ["wandb", "swanlab"]),
        ("use_swanlab: false\nreport_to: wandb", "", ["wandb"]),
        ("use_swanlab: true", "--use_swanlab false", []),
        ("use_swanlab: true", "--report_to none", []),
    ],
)
def test_use_swanlab_adds_to_the_dashboards_unless_a_flag_overrules_it(in_file, as_flags, expected, tmp_path):
    (tmp_path / "run.yaml").write_text(f"output_dir: out\n{in_file}")
    assert read_config([str(tmp_path / "run.yaml"), *as_flags.split()]).report_to == expected


def test_llama_factorys_names_for_the_run_and_its_folder_are_ours():
    theirs = SFTConfig(use_swanlab=True, swanlab_run_name="first", swanlab_logdir="curves", swanlab_mode="cloud")
    assert theirs == SFTConfig(report_to="swanlab", run_name="first", logging_dir="curves")


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("swanlab_mode", "SWANLAB_MODE"),
        ("swanlab_project", "SWANLAB_PROJ_NAME"),
        ("swanlab_workspace", "SWANLAB_WORKSPACE"),
        ("swanlab_api_key", "SWANLAB_API_KEY"),
        ("swanlab_lark_webhook_url", "remove the key"),
        ("swanlab_lark_secret", "remove the key"),
    ],
)
def test_its_other_keys_are_refused_without_showing_their_values(name, advice):
    with pytest.raises(InputError, match=f"^{name}: .*{advice}") as refusal:
        SFTConfig(**{name: "abc123"})
    assert "abc123" not in str(refusal.value)
