"""`doctor --self_test` on an accelerator."""

import json

from paddle_sft.commands.main import main
from paddle_sft.kernels.swiglu import swiglu


def test_every_check_passes(command):
    outcomes = {check["check"]: check["outcome"] for check in command("doctor", "--self_test")["checks"]}
    assert "failed" not in outcomes.values()
    lora = "LoRA on 1 ranks = one plain pass", "LoRA in bfloat16 = float32"
    packed = "fast weight-only matmul in bfloat16 = portable"
    for check in (
        "fast attention in bfloat16 = portable",
        "float16 under O2 = float32",
        "resumed = unbroken",
        *lora,
        packed,
    ):
        assert outcomes[check] == "passed"


def test_a_broken_fused_operator_fails_it(monkeypatch, capfd):
    monkeypatch.setitem(swiglu.forms, "accelerator", lambda gate, up: gate * up)
    assert main(["doctor", "--self_test", "--json"]) == 1
    failed = [check["check"] for check in json.loads(capfd.readouterr().out)["checks"] if check["outcome"] == "failed"]
    assert failed
    assert all("SwiGLU" in name for name in failed)
