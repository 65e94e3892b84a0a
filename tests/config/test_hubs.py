import hashlib
import json
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest

from paddle_sft import InputError, load_dataset, load_model
from paddle_sft.config.hub import DESCRIPTION_FILES, WEIGHT_FILES, downloading_into, model_folder
from tests.support import toys

ROWS = [{"prompt": "w5", "completion": "w6 w7"}, {"prompt": "w8", "completion": "w9"}]


class ModelScope(BaseHTTPRequestHandler):
    """Lists and serves the files under `root/models/OWNER/NAME` and `root/datasets/OWNER/NAME`."""

    def do_GET(self):
        address = urlsplit(self.path)
        repository, _, action = address.path.removeprefix("/api/v1/").partition("/repo")
        folder, name = self.server.root / repository, dict(parse_qsl(address.query)).get("FilePath")
        if status := self.server.failures.get(name) or (not folder.is_dir() and 404):
            return self.answer(status, json.dumps({"Code": status, "Message": "Bearer secret"}).encode())
        if not action:
            self.server.fetched.append(name)
            return self.answer(200, (folder / name).read_bytes())
        contents = {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}
        files = [{"Path": n, "Size": len(c), "Sha256": hashlib.sha256(c).hexdigest()} for n, c in contents.items()]
        return self.answer(200, json.dumps({"Code": 200, "Data": {"Files": files}}).encode())

    def answer(self, status, content):
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *given):
        pass


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """One for all tests, since the client reads its settings once. With an endpoint named, it asks no other."""
    with ThreadingHTTPServer(("127.0.0.1", 0), ModelScope) as server, pytest.MonkeyPatch.context() as patch:
        endpoint, home = f"http://127.0.0.1:{server.server_port}", str(tmp_path_factory.mktemp("modelscope"))
        attempts = dict.fromkeys(["API_MAX_RETRIES", "DOWNLOAD_MAX_RETRIES", "REPO_TREE_PAGE_MAX_ATTEMPTS"], "1")
        for name, value in {"ENDPOINT": endpoint, "HOME": home, "CACHE": home, **attempts}.items():
            patch.setenv(f"MODELSCOPE_{name}", value)
        patch.setenv("no_proxy", "127.0.0.1")
        from modelscope_hub.config import get_default_config

        assert get_default_config().endpoint == endpoint
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def hub(server, tmp_path, llama, monkeypatch):
    # `failures` gives the status for a file's name, or under None for every listing.
    server.root, server.fetched, server.failures = tmp_path / "hub", [], {}
    server.settings = {"download_hub": "modelscope", "cache_dir": str(tmp_path / "cache")}
    server.model = shutil.copytree(llama, server.root / "models/some/base")
    (server.model / "pytorch_model.bin").write_bytes(b"older")
    (server.root / "datasets/some/rows").mkdir(parents=True)
    for split in ("train", "test"):
        toys.write_rows(server.root / f"datasets/some/rows/{split}.jsonl", ROWS)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: pytest.fail("it asked Hugging Face"))
    monkeypatch.setattr("paddle_sft.config.hub._origins", {})
    return server


def test_a_model_a_data_set_and_an_adapter_come_from_modelscope(hub, command, tmp_path):
    job = {"model_name_or_path": "some/base", "dataset_name_or_path": "some/rows", **hub.settings}
    command("inspect", **job)
    assert sorted(hub.fetched) == ["config.json", "tokenizer.json", "tokenizer_config.json", "train.jsonl"]
    adapter = hub.root / "models/some/adapter"
    command("train", **job, lora=True, max_steps=1, learning_rate=0.1, output_dir=adapter)
    assert hub.fetched[4:] == ["model.safetensors"]
    losses = [
        command("eval", model_name_or_path=name, eval_dataset="some/rows", **hub.settings)["eval_loss"]
        for name in ("some/adapter", adapter, "some/base")
    ]
    assert losses[0] == losses[1] != losses[2]
    assert "adapter_model.safetensors" in hub.fetched


def test_python_calls_use_it_too_and_a_loaded_model_stays_with_its_hub(hub):
    assert load_dataset("some/rows", **hub.settings) == ROWS
    load_model("some/base", **hub.settings)
    assert model_folder("some/base", DESCRIPTION_FILES).is_relative_to(hub.settings["cache_dir"])


def test_older_files_are_fetched_only_where_there_are_no_newer(hub):
    for name in ("vocab.json", "merges.txt", "tokenizer.model"):
        (hub.model / name).write_text("older")
    old = shutil.copytree(hub.model, hub.model.with_name("old"))
    for name in ("model.safetensors", "tokenizer.json"):
        (old / name).unlink()
    with downloading_into(hub.settings["cache_dir"], "modelscope"):
        model_folder("some/base", DESCRIPTION_FILES + WEIGHT_FILES)
        assert {"vocab.json", "tokenizer.model", "pytorch_model.bin"} & set(hub.fetched) == {"tokenizer.model"}
        model_folder("some/old", DESCRIPTION_FILES)
        assert {"vocab.json", "merges.txt", "pytorch_model.bin"} & set(hub.fetched) == {"vocab.json", "merges.txt"}
        assert (model_folder("some/old", DESCRIPTION_FILES + WEIGHT_FILES) / "pytorch_model.bin").exists()


@pytest.mark.parametrize(
    ("failures", "complaint"),
    [
        ({None: 404}, "has no such model; check the spelling"),
        ({None: 401}, "gates it; accept its terms"),
        ({"config.json": 403}, "gates it; accept its terms"),
        ({None: 503}, "cannot be reached"),
        ({"config.json": 503}, "cannot be reached"),
    ],
)
def test_a_modelscope_that_does_not_deliver(hub, refusal, failures, complaint):
    hub.failures = failures
    line = refusal("generate", model_name_or_path="some/base", prompt="w5", **hub.settings)
    assert f"model_name_or_path: some/base is not a folder, and ModelScope {complaint}" in line
    assert "secret" not in line


def test_the_cache_serves_while_modelscope_is_down(hub):
    with downloading_into(hub.settings["cache_dir"], "modelscope"):
        folder = model_folder("some/base", DESCRIPTION_FILES)
        hub.failures = {None: 503}
        assert model_folder("some/base", ["config.json"]) == folder


def test_a_missing_client_is_one_message(hub, monkeypatch):
    monkeypatch.setitem(sys.modules, "modelscope", None)
    with pytest.raises(InputError, match=r"^download_hub: .* extra .* `pip install modelscope`$"):
        load_model("some/base", **hub.settings)
