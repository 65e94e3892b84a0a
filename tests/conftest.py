import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from paddle_sft.commands.main import main
from paddle_sft.commands.process import choose_mkl_path
from paddle_sft.data.tokenizer import Tokenizer
from tests.support import toys
from tests.support.families import CASES, OLD_CASES
from tests.support.running import ROOT, flags

REFERENCE = ROOT / ".venv-reference"
LLAMA_CPP = ROOT / "build/llama.cpp/bin"
# Before any test imports Paddle. The workers and their ranks already take all cores.
os.environ["OMP_NUM_THREADS"] = "1"
choose_mkl_path()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests stay on one worker, so that its slow fixtures are built once. The slowest files go first."""
    items[:] = [item for item in items if not _is_unknown_to_transformers_4(item)]
    items.sort(key=lambda item: (item.path.parent.name != "parallel", item.path.parent.name != "tests"))
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


def _is_unknown_to_transformers_4(item):
    params = item.callspec.params if hasattr(item, "callspec") else {}
    return params.get("major") == 4 and params.get("name") in CASES.keys() - OLD_CASES.keys()


@pytest.fixture(scope="session", autouse=True)
def own_token_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PADDLE_SFT_CACHE", str(tmp_path_factory.mktemp("token_cache")))
        yield


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    return Tokenizer(toys.write_tokenizer(tmp_path_factory.mktemp("tokenizer")))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return toys.write_model(tmp_path_factory.mktemp("llama"), tie_word_embeddings=True, attention_bias=True)


@pytest.fixture(scope="session")
def mixtral(tmp_path_factory):
    return toys.write_model(tmp_path_factory.mktemp("mixtral"), **toys.MIXTRAL, sliding_window=6)


@pytest.fixture
def command(capfd):
    """Runs a command with --json in this process, and gives its result."""

    def run(name, *arguments, **settings):
        capfd.readouterr()
        status = main([name, *map(str, arguments), *flags(**settings), "--json"])
        output = capfd.readouterr()
        assert status == 0, output.err
        return json.loads(output.out)

    return run


@pytest.fixture
def refusal(capfd):
    """Runs a command that must end with status 2, and gives its one line of complaint."""

    def run(name, *arguments, **settings):
        capfd.readouterr()
        status = main([name, *map(str, arguments), *flags(**settings)])
        output = capfd.readouterr()
        assert (status, output.out) == (2, "")
        (line,) = [line for line in output.err.splitlines() if line.startswith("error: ")]
        assert output.err.endswith(line + "\n")
        return line

    return run


@pytest.fixture(scope="session")
def ask_transformers(tmp_path_factory):
    if not (REFERENCE / ".installed").exists():
        give_up = pytest.fail if os.environ.get("PADDLE_SFT_REQUIRE_REFERENCE") else pytest.skip
        give_up("the comparison with transformers needs `make reference`")

    def ask(job, major=5, **request):
        folder = tmp_path_factory.mktemp(job)
        (folder / "request.json").write_text(json.dumps(request, default=str))
        environment = {**os.environ, "PYTHONPATH": str(REFERENCE / "transformers5") if major == 5 else ""}
        script = [REFERENCE / "bin/python", ROOT / "tests/support/transformers_side.py", job, folder]
        finished = subprocess.run(script, capture_output=True, text=True, env=environment, timeout=600)
        assert finished.returncode == 0, finished.stderr
        result = json.loads((folder / "answer.json").read_text())
        assert result["version"].startswith(f"{major}.")
        return result["answer"]

    return ask


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("PADDLE_SFT_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("the public data sets are not here; PADDLE_SFT_TEST_DATA names their folder")
    return folder


@pytest.fixture(scope="session")
def llama_server():
    """The program's path."""
    found = shutil.which("llama-server", path=LLAMA_CPP) or shutil.which("llama-server")
    if not found:
        give_up = pytest.fail if os.environ.get("PADDLE_SFT_REQUIRE_LLAMA_CPP") else pytest.skip
        give_up("the comparison with llama.cpp needs `make llama-cpp`")
    return Path(found)
