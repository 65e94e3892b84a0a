"""The manual's commands and every recipe run, with a tiny model in place of the hub's and small files as the data."""

import io
import os
import re
import shlex
import shutil
import subprocess
from itertools import pairwise
from pathlib import Path

import pytest

from paddle_sft import load_dataset
from paddle_sft.commands.main import main
from paddle_sft.config.recipes import SAMPLE
from paddle_sft.config.sources import read_config
from tests.support import toys
from tests.support.running import ROOT, flags, make_trainer, run_python

PAGES = [ROOT / "README.md", ROOT / "README_zh.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
RECIPES = sorted((ROOT / "configs").rglob("*.yaml"))
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    from paddle_sft.loading.tiny import create_tiny_model

    folder = tmp_path_factory.mktemp("tiny")
    create_tiny_model(folder, (text for row in load_dataset(SAMPLE) for text in row.values()), 0)
    return folder


@pytest.fixture
def workplace(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *given, **options: tiny)
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    monkeypatch.chdir(tmp_path)
    rows = [{**row, "answer": row["answer"] + "\n#### 3"} for row in load_dataset(SAMPLE)]
    for folder, names in {".": "train dev", "data/gsm8k": "train test"}.items():
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        for name, part in zip(names.split(), (rows[:20], rows[20:23]), strict=True):
            toys.write_rows(tmp_path / folder / f"{name}.jsonl", part)
    pairs = [{"prompt": a["question"], "chosen": a["answer"], "rejected": b["answer"]} for a, b in pairwise(rows[:21])]
    toys.write_rows(tmp_path / "pairs.jsonl", pairs)
    toys.write_rows(tmp_path / "chats.jsonl", rows[36:40])
    (tmp_path / "docs").mkdir()
    for file in (ROOT / "docs").glob("tickets.*"):
        shutil.copy(file, "docs")
    (tmp_path / "data/wikitext2").mkdir()
    for name, part in {
        "wiki.txt": rows[:9],
        "data/wikitext2/valid.txt": rows[9:30],
        "data/wikitext2/test.txt": rows[30:36],
    }.items():
        (tmp_path / name).write_text("\n\n".join(row["answer"] for row in part))
    shutil.copytree(ROOT / "configs", "configs")
    shutil.copytree(SAMPLE, "paddle_sft/sample")
    shutil.copytree(tiny, "data/reverse/model")
    for name in ("train", "dev"):
        toys.write_rows(tmp_path / f"data/reverse/{name}.jsonl", [{"prompt": "123=", "completion": "321"}] * 4)
    (tmp_path / "CONFIG.yaml").write_text("model_name_or_path: some/model")
    yield
    # It remembers where a name led.
    from paddle_sft.config.hub import _download

    _download.cache_clear()


def blocks(page, languages):
    return re.findall(rf"^```(?:{languages})\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def shell_lines(page):
    text = "".join(blocks(page, "sh|bash")).replace("\\\n", " ")
    for name, value in re.findall(r"^([A-Z]+)=(\S+)$", text, re.MULTILINE):
        text = text.replace(f"${name}", value)
    # Slurm's launch line is inside `bash -c '...'`.
    lines = re.sub(r"srun .*? -c '(.*)'", r"\1", text).splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


@pytest.mark.usefixtures("workplace")
def test_the_tutorial_ends_in_an_answer_from_llama_cpp(llama_server, monkeypatch):
    page = ROOT / "docs/tutorial.md"
    assert (ROOT / "docs/tickets.yaml").read_text().endswith(*blocks(page, "yaml"))
    monkeypatch.setenv("PATH", str(llama_server.parent), prepend=os.pathsep)
    *ours, last = shell_lines(page)
    for words in ours:
        assert main([*words[1:], "--num_train_epochs", "6", "--learning_rate", "1e-2"]) == 0, words
    assert (Path("sorter-gguf") / "all_results.json").read_text().count('"checked_in": "llama.cpp"') == 1
    asked = subprocess.run([*last, "-n", "8"], stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60)
    assert asked.returncode == 0, asked.stderr
    assert re.search("account|billing|bug|shipping", asked.stdout.partition("download it.")[2]), asked.stdout


@each_page
@pytest.mark.usefixtures("workplace")
def test_the_commands_of_a_page_run_in_order(page, tiny, capfd):
    if "--output_dir out" not in page.read_text(encoding="utf-8").replace("out/", ""):
        shutil.copytree(tiny, "out")
    for words in shell_lines(page):
        if words[0] == "paddle-sft":
            assert main([*words[1:], "--max_steps", "2", "--max_new_tokens", "4"]) == 0, (words, capfd.readouterr().err)
        elif words[0] == "make":
            assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text()
        # Launches have tests of their own, so only their script and its keys are checked here.
        for place, script in ((place, word) for place, word in enumerate(words) if word.startswith("tools/")):
            assert (ROOT / script).exists()
            if script.endswith(("run_sft.py", "report_ppl.py", "rank_memory.py")):
                read_config([re.sub("^CONFIG$", "CONFIG.yaml", word) for word in words[place + 1 :]])


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "trainer = " in "".join(blocks(page, "python"))], ids=lambda page: page.stem
)
@pytest.mark.usefixtures("workplace")
def test_the_python_of_a_page_runs(page, tiny):
    make_trainer(tiny, save_format="paddlenlp").save_model("paddlenlp_model")
    names = {}
    exec("\n".join(blocks(page, "python")), names)
    assert names["trainer"].state.global_step > 0


@pytest.mark.parametrize("name", ["lora", "perplexity", "quantization"])
@pytest.mark.usefixtures("workplace")
def test_the_function_of_a_page_runs(name, tiny):
    make_trainer(tiny, lora=True).save_model("adapter")
    names = {}
    exec("\n".join(blocks(ROOT / f"docs/{name}.md", "python")), names)
    assert names["result"]


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: f"{path.parent.name}-{path.stem}")
@pytest.mark.usefixtures("workplace")
def test_a_recipe_runs(recipe, tiny, command):
    config, small = read_config([str(recipe)]), {"model_name_or_path": tiny}
    if recipe.parent.name == "ptq":
        assert command("quantize", recipe, **small)["bytes_after"] < (tiny / "model.safetensors").stat().st_size * 1.01
        return
    small |= {"max_steps": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 1}
    if recipe.parent.name == "diffusion":
        small |= {"objective": "simplex_diffusion", "max_length": 128, "num_inference_diffusion_steps": 2}
    if "mistral" in recipe.name:
        small |= {"dataset_name_or_path": toys.write_rows(tiny.parent / "text.jsonl", [{"text": "Some text."}] * 99)}
    assert command("train", recipe, *flags(**small))["global_step"] == 2
    assert config.output_dir.startswith("outputs/")


@each_page
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        file = page.parent / target if target else page
        headings = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.MULTILINE) if anchor else []
        assert file.exists()
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings]


def test_the_settings_reference_is_that_of_the_code():
    assert run_python(ROOT / "tools/settings_reference.py").stdout == (ROOT / "docs/settings.md").read_text(), (
        "make docs"
    )
