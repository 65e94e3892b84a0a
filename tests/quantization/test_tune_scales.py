"""Scales that are trained on the KL to the float model, and the figures that `quantize` gives of that KL."""

import numpy as np
import paddle
import pytest

from paddle_sft import load_model
from paddle_sft.models.packed_linear import packed_layers
from tests.quantization.conftest import WIDE
from tests.support import toys
from tests.support.quantizing import Job
from tests.support.toys import assert_same_tensors, read_weights

PLAIN = {"quant_type": "w4a16", "do_gptq": False, "per_device_train_batch_size": 1, "ptq_step": 32}
TUNED = {**PLAIN, "tune_scales": True, "tune_epochs": 4, "tune_learning_rate": 1e-2}


@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {"save_dtype": "bfloat16"}), ("mixtral", {"symmetric": False}), ("granite", {"group_size": -1})],
)
def test_it_lowers_the_kl_of_other_rows_and_keeps_the_integers(quantize, family, settings):
    (plain, first), (tuned, second) = (
        quantize(family, n, **keys | settings) for n, keys in {"a": PLAIN, "b": TUNED}.items()
    )
    assert tuned["methods"] == ["rounding", "tune_scales"]
    assert tuned["kl"] < plain["kl"]
    before, after = read_weights(first), read_weights(second)
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert changed == {name for name in before if name.endswith(("weight_scale", "norm.weight"))}


def test_a_tuning_that_harms_is_undone(quantize):
    result, folder = quantize(name="harmed", **TUNED | {"tune_learning_rate": 1})
    assert "so it was undone" in str(result["notes"])
    assert_same_tensors(read_weights(folder), read_weights(quantize(**PLAIN)[1]), 0)


def test_a_tuning_that_the_files_cannot_hold_is_not_claimed(quantize, tmp_path):
    model = toys.write_model(tmp_path / "model", stored_as="bfloat16", **WIDE)
    assert "so it was undone" in str(quantize(model, **TUNED | {"tune_learning_rate": 1e-5})[0]["notes"])


def test_its_keys_are_refused_without_it(refusal, llama, quantization_rows, tmp_path):
    given = {"model_name_or_path": llama, **quantization_rows, "output_dir": tmp_path / "out"}
    assert "tune_epochs: has no effect without tune_scales" in refusal("quantize", **given, tune_epochs=2)


def test_recomputing_a_long_pass_changes_nothing(quantize, monkeypatch):
    kept = quantize(name="kept", **TUNED)[1]
    monkeypatch.setattr("paddle_sft.quantization.scale_tuning._MOST_TOKENS_KEPT", 1)
    assert_same_tensors(read_weights(quantize(**TUNED, neftune_noise_alpha=15)[1]), read_weights(kept), 1e-6)


@pytest.mark.parametrize("settings", [{}, {"symmetric": False}, {"quant_type": "wint8"}], ids=str)
def test_the_gradient_of_the_scales_is_that_of_the_float_product(wide_models, settings):
    (job := Job(wide_models["llama"], **{"quant_type": "w4a16", "do_gptq": False, **settings})).run()
    layer, random = next(packed_layers(job.model))[1], np.random.default_rng(0)
    hidden, slopes = (random.standard_normal((9, size), np.float32) for size in (layer.inputs, layer.outputs))
    scales, weight = layer.scales.numpy(), layer.float_weight().numpy()
    layer.packed.scales.stop_gradient = False
    layer(paddle.to_tensor(hidden)).backward(paddle.to_tensor(slopes))
    expected = ((hidden.T @ slopes) * weight).reshape(len(scales), -1, layer.outputs).sum(1) / scales
    with paddle.no_grad():
        paddle.assign(layer.packed.scales.grad, layer.packed.scales.detach())
    np.testing.assert_allclose(layer.scales.numpy(), expected, rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize("quant_type", ["w4a16", "fp8"])
def test_kl_and_agreement_are_those_of_the_whole_logits(quantize, command, wide_models, tmp_path, quant_type):
    ids = np.random.default_rng(3).integers(5, toys.VOCAB, (3, 40))
    rows = toys.write_rows(tmp_path / "ids.jsonl", [{"input_ids": row} for row in ids.tolist()])
    result, folder = quantize(quant_type=quant_type, eval_dataset=rows)
    first, second = (
        paddle.nn.functional.log_softmax(load_model(model)[0](paddle.to_tensor(ids))[:, :-1]).numpy()
        for model in (wide_models["llama"], folder)
    )
    expected = (np.exp(first) * (first - second)).sum(-1).mean(), (first.argmax(-1) == second.argmax(-1)).mean()
    assert expected[0] > 1e-4
    base, small = command("ppl", "--model_name_or_path", wide_models["llama"], folder, dataset_name_or_path=rows)[
        "results"
    ]
    assert (base["kl"], base["top_token_agreement"]) == (None, None)
    for found in (result, small):
        assert (found["kl"], found["top_token_agreement"]) == pytest.approx(expected, rel=1e-3)


def test_the_kl_holds_no_more_than_its_first_tokens(quantize, command, wide_models, quantization_rows, monkeypatch):
    job = ["ppl", "--model_name_or_path", wide_models["llama"], quantize(**PLAIN)[1]]
    rows = {"dataset_name_or_path": quantization_rows["eval_dataset"]}
    first = command(*job, **rows, max_eval_samples=2)["results"][1]
    monkeypatch.setattr("paddle_sft.evaluation.divergence.MOST_TOKENS", first["scored_tokens"])
    assert command(*job, **rows)["results"][1]["kl"] == pytest.approx(first["kl"], rel=1e-5)
