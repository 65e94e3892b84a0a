import json
import re
import shlex
import shutil
import socket
import threading

import pytest
from huggingface_hub import constants

from paddle_sft import InputError, SFTConfig
from paddle_sft.commands.main import main
from paddle_sft.errors import RunError
from paddle_sft.exporting import publishing
from paddle_sft.exporting.publishing import check_upload, upload, write_card
from paddle_sft.loading.description import model_source
from tests.support import toys
from tests.support.hub import READ_TOKEN, TOKEN, MockHub
from tests.support.running import flags, make_trainer

COMMON = {"README.md", "paddle_sft_card.json", "generation_config.json"}
COMMON |= {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
MODEL = {*COMMON, "config.json", "model.safetensors"}
ADAPTER = {*COMMON, "adapter_config.json", "adapter_model.safetensors"}


@pytest.fixture(scope="module")
def server():
    with MockHub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def hub(server, monkeypatch, tmp_path):
    server.clear()
    settings = {"ENDPOINT": server.url, "HF_HUB_OFFLINE": False, "HF_TOKEN_PATH": str(tmp_path / "no_token")}
    for name, value in {**settings, "HF_HUB_DISABLE_XET": True}.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    resolve = socket.getaddrinfo

    def only_the_mock(host, port, *more, **options):
        if (host, port) != server.server_address:
            pytest.fail(f"the client asked for {host}:{port}")
        return resolve(host, port, *more, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_the_mock)
    return server


@pytest.fixture
def job(llama, tmp_path):
    rows = toys.write_rows(tmp_path / "rows.jsonl", toys.random_rows(4, longest=8))
    paths = {"model_name_or_path": llama, "dataset_name_or_path": rows, "output_dir": tmp_path / "tuned"}
    return {**paths, "max_steps": 1, "push_to_hub": True}


@pytest.fixture
def result(llama, tmp_path):
    """A folder with a card, and the settings that upload it."""
    folder = shutil.copytree(llama, tmp_path / "result")
    config = SFTConfig(model_name_or_path=llama, output_dir=folder, push_to_hub=True)
    write_card(folder, "export", config, model_source(config), {})
    return folder, config


def test_a_run_uploads_its_result_and_nothing_else(command, hub, job):
    (out := job["output_dir"]).mkdir()
    for name in ("notes.txt", "LICENSE", "mine.gguf", "README.md"):
        (out / name).write_text("mine")
    command("train", **job, save_steps=1, eval_dataset=job["dataset_name_or_path"])
    assert (out / "checkpoint-1").is_dir()
    local = {name: (out / name.replace("README", "MODEL_CARD")).read_bytes() for name in MODEL}
    assert hub.files("me/tuned") == local
    assert list(hub.large_files.values()) == [local["model.safetensors"]]
    assert (hub.private, hub.requests.count("commit")) == ({"me/tuned": True}, 1)


def test_a_trainer_uploads_an_adapter_that_names_no_path(hub, llama, tmp_path):
    settings = {"push_to_hub": True, "hub_model_id": "team/ours", "hub_private_repo": False, "lora": True}
    trainer = make_trainer(llama, toys.random_rows(2), output_dir=tmp_path, max_steps=1, **settings)
    trainer.train()
    files = hub.files("team/ours")
    assert (set(files), hub.private["team/ours"]) == (ADAPTER, False)
    assert json.loads(files["adapter_config.json"])["base_model_name_or_path"] == llama.name
    assert not any(str(llama.parent).encode() in content for content in files.values())
    card = tmp_path / "README.md"
    card.write_text(card.read_text().replace("## Use", "For our help desk.\n\n## Use"))
    assert trainer.push_to_hub("With my words") == f"{hub.url}/team/ours"
    assert (b"For our help desk." in files["README.md"], hub.messages[-1]) == (True, "With my words")


def test_the_training_inside_quantize_is_not_uploaded(command, hub, job):
    command("quantize", **job, do_train=True, quant_type="weight_only_int8", eval_dataset=job["dataset_name_or_path"])
    assert list(hub.repositories) == ["me/tuned"]
    assert hub.requests.count("commit") == 1
    assert "quantization_config" in json.loads(hub.files("me/tuned")["config.json"])


@pytest.mark.parametrize("name", ["merge", "export"])
def test_merge_and_export_upload_and_spare_an_adapters_base(command, refusal, hub, llama, tmp_path, monkeypatch, name):
    base, adapter = shutil.copytree(llama, tmp_path / "cache"), tmp_path / "adapter"
    toys.edit_json(base / "config.json", _name_or_path="/home/alice/models/first")
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *given, **options: base)
    rows = toys.write_rows(tmp_path / "rows.jsonl", toys.random_rows(2))
    own = {"model_name_or_path": f"me/{name}", "dataset_name_or_path": rows, "lora": True, "max_steps": 1}
    command("train", **own, output_dir=adapter)
    assert "made from" in refusal(name, lora_path=adapter, push_to_hub=True, output_dir=tmp_path / name)
    assert publishing.main(flags(output_dir=adapter, hub_model_id=f"me/{name}")) == 1
    assert not hub.repositories
    command(name, lora_path=adapter, push_to_hub=True, output_dir=tmp_path / "out")
    assert set(hub.files("me/out")) == MODEL
    assert not any(b"alice" in content for content in hub.files("me/out").values())


@pytest.mark.parametrize(("edit", "is_kept"), [(lambda text: f"Mine\n{text.strip()}", True), (lambda _: "Mine", False)])
def test_an_edited_card_never_leaves_the_repository_without_one(hub, result, edit, is_kept):
    (card := result[0] / "README.md").write_text(edit(card.read_text()))
    upload(*result)
    assert (b"## Use" in (sent := hub.files("me/result")["README.md"]), b"Mine" in sent) == (True, is_kept)


def test_an_earlier_model_leaves_the_repository_and_other_files_stay(hub, result):
    stale = ["model-00001-of-00002.safetensors", "model.safetensors.index.json", "adapter_config.json"]
    kept = [".gitattributes", "model-q4_0.gguf", "onnx/config.json", "LICENSE"]
    hub.repositories["me/result"] = {"main": dict.fromkeys([*stale, *kept], b"old")}
    assert upload(*result) == f"{hub.url}/me/result"
    assert hub.files("me/result").keys() & {*stale, *kept} == set(kept)


def test_a_gguf_file_joins_the_others_on_its_branch(hub, llama, tmp_path):
    for name in ("new.gguf", "Modelfile", "mine.gguf"):
        (tmp_path / name).write_text(name)
    hub.repositories["me/x"] = {"main": {"old.gguf": b"", "config.json": b""}}
    settings = {"push_to_hub": True, "hub_model_id": "x", "hub_revision": "v2"}
    config = SFTConfig(model_name_or_path=llama, output_dir=tmp_path, **settings)
    write_card(tmp_path, "export", config, model_source(config), {"file": str(tmp_path / "new.gguf")})
    assert upload(tmp_path, config) == f"{hub.url}/me/x/tree/v2"
    assert set(hub.files("me/x")) == {"old.gguf", "config.json"}
    added = {"new.gguf", "Modelfile", "README.md", "paddle_sft_card.json"}
    assert set(hub.files("me/x", "v2")) == {*hub.files("me/x"), *added}


@pytest.mark.parametrize("stage", ["create", "store", "commit"])
def test_a_failed_upload_names_a_command_that_makes_up_for_it(hub, result, stage):
    folder, config = result
    hub.failures[stage] = 400
    with pytest.raises(RunError, match=r"upload failed \(HTTP 400\)") as failure:
        upload(folder, config.replace(hub_model_id="team/later", hub_private_repo=False))
    assert TOKEN not in str(failure.value)
    assert not any(branches["main"] for branches in hub.repositories.values())
    hub.failures.clear()
    words = shlex.split(re.search("`(.*)`", str(failure.value))[1])
    assert (words[:3], publishing.main(words[3:])) == (["python", "-m", publishing.__name__], 0)
    assert hub.files("team/later")["model.safetensors"] == (folder / "model.safetensors").read_bytes()
    assert hub.private == {"team/later": False}


def test_a_run_whose_upload_fails_is_finished(hub, job, capfd):
    hub.failures["commit"] = 403
    assert main(["train", *flags(**job)]) == 1
    assert "is whole; upload it later" in capfd.readouterr().err
    names = {path.name for path in job["output_dir"].iterdir()}
    assert names >= {*MODEL, "all_results.json"}
    assert ".unfinished.json" not in names


@pytest.mark.parametrize(
    ("settings", "token", "complaint"),
    [
        ({"hub_model_id": "a/b/c"}, TOKEN, "hub_model_id: 'a/b/c' cannot name a repository"),
        ({"output_dir": "my model"}, TOKEN, "hub_model_id: is unset, and the name of output_dir"),
        ({"output_dir": None}, TOKEN, "output_dir: is missing"),
        ({}, "", "push_to_hub: there is no token"),
        ({}, "hf_Revoked", "push_to_hub: the hub refuses the token"),
        ({}, READ_TOKEN, "push_to_hub: the token may only read"),
        ({"hub_model_id": "others/x"}, TOKEN, "hub_model_id: the token cannot write for others; use me or team"),
        ({"hub_model_id": "open", "hub_private_repo": True}, TOKEN, "hub_private_repo: me/open exists and is public"),
        ({"model_name_or_path": "me/out"}, TOKEN, "hub_model_id: me/out is what this result is made from"),
    ],
)
def test_an_upload_that_cannot_work_is_refused_and_changes_nothing(hub, monkeypatch, settings, token, complaint):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.repositories["me/open"], hub.private["me/open"] = {"main": {}}, False
    with pytest.raises(InputError, match=f"^{complaint}"):
        check_upload(SFTConfig(**{"output_dir": "out", "push_to_hub": True, **settings}))
    assert set(hub.requests) <= {"account", "info"}


def test_a_run_is_refused_before_it_trains(hub, job, llama, refusal, monkeypatch):
    hub.failures["account"] = 500
    assert "the hub cannot be reached (HTTP 500)" in refusal("train", **job)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="offline mode"):
        make_trainer(llama, toys.random_rows(2), output_dir=job["output_dir"], push_to_hub=True).train()
    assert not list(job["output_dir"].glob("*"))


def test_nothing_is_sent_without_the_key_or_by_another_rank(hub, result, monkeypatch):
    folder, config = result
    assert upload(folder, config.replace(push_to_hub=False)) is None
    monkeypatch.setenv("PADDLE_TRAINER_ID", "1")
    assert (check_upload(config), upload(folder, config), hub.requests) == (None, None, [])


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"hub_strategy": "end", "hub_always_push": False, "push_to_hub_revision": False}, {}),
        ({"push_to_hub_model_id": "x", "push_to_hub_organization": "team"}, {"hub_model_id": "team/x"}),
        ({"push_to_hub_organization": "team"}, {"hub_model_id": "team/out"}),
        ({"hub_model_revision": "v1"}, {"hub_revision": "v1"}),
    ],
)
def test_other_tools_keys_take_effect_with_push_to_hub(theirs, ours, caplog):
    both = {"push_to_hub": True, "output_dir": "runs/out"}
    assert SFTConfig(**theirs, **both) == SFTConfig(**ours, **both)
    assert "no effect" not in caplog.text
    assert SFTConfig(**theirs) == SFTConfig()


def test_llama_factorys_key_uploads_by_itself():
    assert SFTConfig(export_hub_model_id="me/x") == SFTConfig(hub_model_id="me/x", push_to_hub=True)


@pytest.mark.parametrize(
    ("name", "value"), [("hub_strategy", "every_save"), ("hub_always_push", True), ("push_to_hub_revision", True)]
)
def test_uploading_checkpoints_is_refused_by_name(name, value):
    assert SFTConfig(**{name: value}) == SFTConfig()
    with pytest.raises(InputError, match=f"{name}: only the final result is uploaded"):
        SFTConfig(**{name: value}, push_to_hub=True)
