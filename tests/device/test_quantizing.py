"""`quantize` on the stand-in device: what reaches the host, what the device holds, and the result."""

import gc

import numpy as np
import paddle
import pytest

from tests.support import toys
from tests.support.device import copies_to_host, peak_memory
from tests.support.families import write_family
from tests.support.vocabularies import write_byte_level

WIDE = {"hidden_size": 64, "intermediate_size": 160}
RECIPES = {
    "refined": {"quant_type": "w4a16", "symmetric": False},
    "static": {"act_quant_method": "avg", "smooth": True, "smooth_piecewise_search": True, "smooth_k_piece": 1},
    "searches": {"do_awq": True, "auto_clip": True, "do_gptq": True},
}


@pytest.fixture
def quantize(command, tmp_path):
    measured = toys.write_rows(tmp_path / "measured.jsonl", toys.random_rows(4, 2, 30))
    device = paddle.get_device()

    def run(model, name, rows=8, longest=60, **settings):
        data = toys.write_rows(tmp_path / f"{name}.jsonl", toys.random_rows(rows, 1, longest))
        given = {"model_name_or_path": model, "dataset_name_or_path": data, "eval_dataset": measured, **settings}
        return command("quantize", **given, output_dir=tmp_path / name)

    yield run
    paddle.set_device(device)


@pytest.mark.parametrize("recipe", RECIPES)
def test_copies_to_the_host_do_not_grow_with_the_calibration_tokens(quantize, tmp_path, recipe):
    model, copied = toys.write_model(tmp_path / "model", **WIDE, num_hidden_layers=1), []
    for rows, longest in [(4, 20), (12, 60)]:
        with copies_to_host() as copies:
            quantize(model, f"rows{rows}", rows, longest, **RECIPES[recipe])
        copied.append(sum(values for values, place in copies if "/quantization/" in place))
    # Only the searches' paths differ, by a few numbers. One more token of one site would be 64.
    assert copied[0] > 0
    assert abs(copied[1] - copied[0]) < 64


def test_the_device_holds_one_block_however_many_the_model_has(quantize, tmp_path):
    widths, peaks = {"hidden_size": 128, "intermediate_size": 256}, []
    for blocks in (2, 6):
        model = toys.write_model(tmp_path / f"model{blocks}", **widths, num_hidden_layers=blocks)
        gc.collect()
        with peak_memory() as peak:
            quantize(model, f"blocks{blocks}", 2, 20, quant_type="wint8", do_gptq=False)
        peaks += peak
    # Four more blocks add less than the int8 codes of one MLP.
    assert peaks[1] - peaks[0] < 3 * 128 * 256 < peaks[0]


@pytest.mark.parametrize("recipe", ["refined", "static"])
def test_the_result_is_that_of_the_cpu(quantize, command, tmp_path, recipe):
    model = toys.write_model(tmp_path / "model", **WIDE, num_hidden_layers=1)
    ours, _ = (quantize(model, device, device=device, **RECIPES[recipe]) for device in ("auto", "cpu"))
    # The CPU scores the same files, since one other level moves the perplexity by more than this.
    scored = command(
        "eval", model_name_or_path=tmp_path / "auto", eval_dataset=tmp_path / "measured.jsonl", device="cpu"
    )
    assert ours["ppl_after"] == pytest.approx(scored["eval_ppl"], rel=1e-4)
    found = toys.read_weights(tmp_path / "auto")
    for name, tensor in toys.read_weights(tmp_path / "cpu").items():
        # A weight that lies between two levels may go either way.
        assert np.isclose(found[name], tensor, rtol=1e-3 * (tensor.dtype.kind == "f"), atol=0).mean() > 0.99, name


@pytest.mark.parametrize(("recipe", "family"), [("searches", {}), ("refined", toys.MIXTRAL)])
def test_each_layers_error_follows_that_on_the_cpu(quantize, tmp_path, recipe, family):
    """A level that goes the other way changes the inputs of all later layers, and with them many of their levels."""
    model = toys.write_model(tmp_path / "model", **WIDE, **family, num_hidden_layers=1)
    results = (quantize(model, device, device=device, **RECIPES[recipe]) for device in ("auto", "cpu"))
    ours, expected = ([layer["error"] for layer in result["layers"]] for result in results)
    # The first three layers have the same inputs on both.
    assert ours[:3] == pytest.approx(expected[:3], rel=0.002)
    assert ours == pytest.approx(expected, rel=0.05)


def test_a_budget_and_an_adapter_work_with_blocks_on_the_host(quantize, command, tmp_path):
    model = toys.write_model(tmp_path / "model", **WIDE, num_hidden_layers=1)
    rows, adapter = toys.write_rows(tmp_path / "train.jsonl", toys.random_rows(4, 2, 30)), tmp_path / "adapter"
    tuning = {"lora": True, "max_steps": 2, "learning_rate": 1e-2, "new_special_tokens": "<new>"}
    command("train", model_name_or_path=model, dataset_name_or_path=rows, output_dir=adapter, **tuning)
    result = quantize(adapter, "out", quant_type="w4a16", do_gptq=False, max_ppl_increase=1e-4, bf16=True)
    tuned = command("eval", model_name_or_path=adapter, eval_dataset=rows)
    assert np.log(result["ppl_before"]) == pytest.approx(tuned["eval_loss"], abs=0.02)
    assert result["raised_layers"]


@pytest.mark.parametrize("family", ["glm4_moe", "gemma4_text"])
def test_constants_and_the_layers_outside_the_blocks_reach_the_device(quantize, tmp_path, family):
    model, settings = write_family(tmp_path / "model", family), {"quant_type": "wint8", "do_gptq": False}
    ours, expected = (quantize(model, device, 2, 20, device=device, **settings) for device in ("auto", "cpu"))
    assert ours["ppl_after"] == pytest.approx(expected["ppl_after"], rel=1e-4)


@pytest.mark.parametrize("precision", [{}, {"bf16": True}, {"fp16": True}], ids=str)
def test_tuning_the_scales_lowers_the_kl(quantize, tmp_path, precision):
    model = toys.write_model(tmp_path / "model", **WIDE, num_hidden_layers=1)
    plain = {"quant_type": "w4a16", "do_gptq": False, "per_device_train_batch_size": 1, **precision}
    tuning = {**plain, "tune_scales": True, "tune_epochs": 4, "tune_learning_rate": 1e-2}
    tuned = quantize(model, "tuned", 16, **tuning)["kl"]
    assert tuned < quantize(model, "plain", 16, **plain)["kl"]
    if not precision:
        assert tuned == pytest.approx(quantize(model, "cpu", 16, **tuning, device="cpu")["kl"], rel=1e-3)


def test_a_calibrated_gguf_file_is_as_good_as_the_cpus(command, tmp_path):
    model = toys.write_model(tmp_path / "model", **WIDE, num_hidden_layers=1, vocab_size=1024, eos_token_id=1)
    rows = toys.write_rows(tmp_path / "rows.jsonl", toys.random_rows(8, 1, 20))
    given = {"model_name_or_path": write_byte_level(model), "dataset_name_or_path": rows, "llama_cpp": False}
    device = paddle.get_device()
    ours, expected = (
        command("export", **given, gguf_type="iq4_nl", device=name, output_dir=tmp_path / name)["kl"]
        for name in ("auto", "cpu")
    )
    paddle.set_device(device)
    assert ours == pytest.approx(expected, rel=0.25)
