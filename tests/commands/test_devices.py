"""What is said about accelerators where there is none: their names, their memory, and the image for them."""

import re
from types import SimpleNamespace

import pytest

from paddle_sft import SFTConfig
from paddle_sft.workflows import inspect
from tests.support import toys
from tests.support.running import ROOT


@pytest.mark.parametrize("name", ["gpu:1", "xpu", "npu", "mlu", "gcu:0", "sdaa", "metax_gpu"])
def test_the_name_of_any_accelerator_is_taken(name):
    assert SFTConfig(device=name).device == name


@pytest.mark.parametrize(
    ("package", "cards", "expected"),
    [
        ("paddlepaddle", "0", "cpu"),
        ("paddlepaddle-gpu", "0", "gpu"),
        ("paddlepaddle_gpu", "", "cpu"),
        ("paddlepaddle-xpu", "", "gpu"),
        ("paddle_custom_npu", "", "gpu"),
    ],
)
def test_inspect_estimates_for_the_device_at_hand(llama, command, tmp_path, monkeypatch, package, cards, expected):
    monkeypatch.setattr(inspect, "distributions", lambda: [SimpleNamespace(metadata={"Name": package})])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", cards)
    data = toys.write_rows(tmp_path / "rows.jsonl", toys.random_rows(2))
    assert command("inspect", model_name_or_path=llama, dataset_name_or_path=data)["memory"]["device"] == expected


def test_the_image_has_the_script_that_its_launch_line_names():
    text = (ROOT / "Dockerfile").read_text()
    folder, script = re.search(r"--ipc=host .*\n.*distributed\.launch .* (/\S+/)(\S+\.py)", text).groups()
    assert re.search(rf"^COPY .*tools/{script} .*{folder}$", text, re.MULTILINE)
    assert (ROOT / "tools" / script).exists()
