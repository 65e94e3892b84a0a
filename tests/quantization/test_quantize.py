import json
import shutil

import numpy as np
import paddle
import pytest
from safetensors.numpy import save_file

from paddle_sft import load_model
from paddle_sft.loading.model import LanguageModel
from paddle_sft.quantization.grid import storable
from tests.quantization.conftest import FAMILIES, WIDE
from tests.support import toys
from tests.support.adapters import logits_of, train_adapter
from tests.support.quantizing import unusual_folders
from tests.support.running import flags, launch_jobs, make_trainer
from tests.support.toys import assert_same_tensors, read_weights

KINDS = {
    "a8w8": {},
    "static": {"act_quant_method": "avg"},
    "int8": {"quant_type": "weight_only_int8"},
    "int4": {"quant_type": "weight_only_int4"},
    "asymmetric": {"quant_type": "w4a16", "symmetric": False, "group_size": 16},
    "all_methods": {"do_awq": True, "smooth": True, "auto_clip": True, "do_gptq": True},
    "mixed": {"quant_type": "w4a16", "max_ppl_increase": 0.001, "skip_list_names": "0.mlp.down_proj"},
}


def edited(source, folder, edit):
    shutil.copytree(source, folder)
    weights = {name: array.copy() for name, array in read_weights(folder).items()}
    edit(weights)
    save_file(weights, folder / "model.safetensors")
    return folder


def tokenized(path, tokenizer):
    from paddle_sft import PackedDataset, load_dataset

    examples = PackedDataset(load_dataset(path), tokenizer).examples
    return [{"input_ids": e.ids.tolist(), "labels": np.where(e.trained, e.ids, -100).tolist()} for e in examples]


def test_transformers_loads_each_kind_and_gets_our_perplexity(
    quantize, command, quantization_rows, ask_transformers, tokenizer, tmp_path
):
    runs = {kind: quantize(name=kind, **settings) for kind, settings in KINDS.items()}
    runs |= {family: quantize(family, family, quant_type="w4a16") for family in list(FAMILIES)[1:]}
    rows, folders = tokenized(quantization_rows["eval_dataset"], tokenizer), {k: run[1] for k, run in runs.items()}
    ours, measured = (
        {kind: result["ppl_after"] for kind, (result, _) in runs.items()},
        quantization_rows["eval_dataset"],
    )
    for name, folder in unusual_folders(tmp_path / "unusual").items():
        folders[name], ours[name] = (
            folder,
            command("eval", model_name_or_path=folder, eval_dataset=measured)["eval_ppl"],
        )
    theirs = ask_transformers("perplexities", folders=folders, rows=rows)
    assert theirs == pytest.approx(ours, rel=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_figures_are_those_of_the_files_and_weights_stay_packed(quantize, command, quantization_rows, family):
    result, folder = quantize(family, quant_type="weight_only_int4")
    measured = {"model_name_or_path": folder, "eval_dataset": quantization_rows["eval_dataset"]}
    assert command("eval", **measured)["eval_ppl"] == pytest.approx(result["ppl_after"], rel=1e-5)
    assert result["ppl_after"] != result["ppl_before"]
    assert result["bytes_after"] == (folder / "model.safetensors").stat().st_size < result["bytes_before"] / 2
    assert isinstance(command("generate", model_name_or_path=folder, prompt="w5", max_new_tokens=3)["output"], str)
    floats = [name for name, parameter in load_model(folder)[0].named_parameters() if parameter.ndim == 2]
    assert all("embed" in name or "lm_head" in name or name.endswith("moe.gate.weight") for name in floats)
    assert all(layer["name"] in (folder / "report.html").read_text() for layer in result["layers"][:2])
    for kind in ("act", "weight"):
        assert len(json.loads((folder / f"{kind}_scales.json").read_text())) == len(result["layers"])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "method", [{"smooth": True}, {"smooth": True, "smooth_piecewise_search": True}, {"do_awq": True}], ids=str
)
def test_scaling_alone_leaves_the_logits_unchanged(quantize, wide_models, family, method):
    _, folder = quantize(family, skip_list_names="model", **method)
    np.testing.assert_allclose(logits_of(folder), logits_of(wide_models[family]), atol=1e-4)
    before, after = read_weights(wide_models[family]), read_weights(folder)
    assert max(np.abs(after[name] - before[name]).max() for name in before) > 0.01


def test_a_factor_on_the_branches_quantizes_as_the_same_factor_in_their_weights(quantize, tmp_path):
    def scale_branches(weights):
        for name in weights:
            weights[name] *= 0.25 if "o_proj" in name or "down_proj" in name else 1

    granite = toys.write_model(tmp_path / "a", **WIDE, **{**toys.GRANITE, "residual_multiplier": 0.25}, mlp_bias=True)
    folded = edited(granite, tmp_path / "b", scale_branches)
    toys.edit_json(folded / "config.json", residual_multiplier=1.0)
    settings = {"quant_type": "w4a16", "do_gptq": True, "gptq_refine": True}
    (_, first), (_, second) = (quantize(model, f"{model.name}-int4", **settings) for model in (granite, folded))
    np.testing.assert_allclose(logits_of(first), logits_of(second), atol=1e-4)


def test_experts_that_transformers_would_misread_get_a_note(quantize):
    assert "transformers" in str(quantize("mixtral", "a8w8", smooth=False)[0]["notes"])
    assert "transformers" not in str(quantize("mixtral", "int8", quant_type="wint8", smooth=False)[0]["notes"])


def test_gptq_has_a_lower_error_than_rounding_in_every_layer(quantize):
    result, _ = quantize(do_gptq=True)
    assert result["quant_type"] == "weight_only_int4"
    assert all(0 < layer["error"] < layer["rounding_error"] for layer in result["layers"])


def test_rounding_is_to_the_nearest_step_and_the_scales_file_holds_ranges(quantize, wide_models):
    _, folder = quantize(quant_type="wint8", do_gptq=False)
    name, stored = "model.layers.1.mlp.up_proj", read_weights(folder)
    weight = read_weights(wide_models["llama"])[f"{name}.weight"]
    codes = stored[f"{name}.weight_packed"].view(np.uint8).astype(int) - 128
    np.testing.assert_array_equal(codes, np.rint(weight / stored[f"{name}.weight_scale"]))
    ranges = json.loads((folder / "weight_scales.json").read_text())[f"{name}.weight_quanter"]
    np.testing.assert_allclose(ranges, np.abs(weight).max(1), rtol=1e-5)


def test_dead_channels_singular_hessians_and_idle_experts_give_finite_weights(quantize, wide_models, tmp_path):
    def silence(weights):
        weights["model.layers.0.input_layernorm.weight"][:3] = 0

    model = edited(wide_models["mixtral"], tmp_path / "model", silence)
    rows = toys.write_rows(tmp_path / "one.jsonl", [{"input_ids": [5, 5]}])
    result, folder = quantize(model, dataset_name_or_path=rows, do_gptq=True, do_awq=True, gptq_refine=True)
    assert all(np.isfinite(array).all() for array in read_weights(folder).values())
    for sign in ("always 0", "singular Hessian", "saw no token"):
        assert sign in " ".join(result["notes"])


def test_three_short_rows_calibrate_through_the_template(quantize, tmp_path):
    rows = [{"src": toys.words(*range(5, 5 + n)), "tgt": "w9"} for n in (1, 2, 7)]
    path, settings = toys.write_rows(tmp_path / "short.jsonl", rows), {"act_quant_method": "avg", "ptq_step": 128}
    result, folder = quantize(dataset_name_or_path=path, per_device_train_batch_size=3, **settings)
    # Each row also has BOS, two role names and EOS.
    assert (result["calibration_rows"], result["calibration_tokens"]) == (3, 1 + 2 + 7 + 3 * 5)
    # Alone in its batch, a row has no padding.
    _, alone = quantize(name="alone", dataset_name_or_path=path, per_device_train_batch_size=1, **settings)
    assert_same_tensors(read_weights(folder), read_weights(alone), 0)


def test_every_batch_counts_and_the_step_keys_end_them(quantize, quantization_rows, tmp_path):
    settings = {"no_shuffle": True, "per_device_train_batch_size": 2, "do_gptq": True}
    first = toys.write_rows(tmp_path / "six.jsonl", toys.read_lines(quantization_rows["dataset_name_or_path"])[:6])
    three = read_weights(quantize(name="three", gptq_step=3, **settings)[1])
    assert_same_tensors(three, read_weights(quantize(name="six", dataset_name_or_path=first, **settings)[1]), 0)
    two = read_weights(quantize(name="two", gptq_step=2, **settings)[1])
    assert any((two[name] != three[name]).any() for name in two)


def test_two_ranks_give_the_scales_of_one_process(quantize, wide_models, quantization_rows, tmp_path):
    cases = {"llama": {"act_quant_method": "avg", "max_samples": 7}, "mixtral": {"quant_type": "w4a16", "do_awq": True}}
    own = {"per_device_train_batch_size": 2, "ptq_step": 3, **quantization_rows}
    jobs = [
        ["quantize", *flags(model_name_or_path=wide_models[m], output_dir=tmp_path / f"{m}2", **own, **settings)]
        for m, settings in cases.items()
    ]
    launch_jobs(2, tmp_path, [jobs])
    for model, settings in cases.items():
        _, folder = quantize(model, model, per_device_train_batch_size=4, ptq_step=3, **settings)
        assert_same_tensors(read_weights(tmp_path / f"{model}2"), read_weights(folder), 1e-6)


def test_a_budget_raises_layers_until_it_holds_and_says_which(quantize, command, wide_models, tmp_path):
    # The model's own continuations: on random ones, noise is as likely to help as to hurt.
    prompts = toys.write_rows(tmp_path / "prompts.jsonl", toys.random_rows(48, 5))
    answers = command("generate", model_name_or_path=wide_models["llama"], eval_dataset=prompts, max_new_tokens=12)
    rows = [{"prompt": row["prompt"], "completion": row["output"] or "w5"} for row in answers["outputs"]]
    settings = {"quant_type": "w4a16", "do_gptq": False, "eval_dataset": toys.write_rows(tmp_path / "own.jsonl", rows)}
    plain, _ = quantize(name="plain", **settings)
    result, folder = quantize(max_ppl_increase=plain["ppl_increase"] / 2, **settings)
    assert result["budget_met"]
    assert result["ppl_increase"] <= plain["ppl_increase"] / 2
    raised = {layer["name"] for layer in result["layers"] if layer["scheme"] != "w4a16"}
    assert set(result["raised_layers"]) == raised
    assert 0 < len(raised) < len(result["layers"])
    assert plain["bytes_after"] < result["bytes_after"] < result["bytes_before"]
    assert not (folder / ".candidate").exists()


def test_the_default_group_is_the_largest_that_divides(quantize, tmp_path):
    assert quantize(quant_type="w4a16")[0]["group_size"] == 32
    model = toys.write_model(tmp_path / "model", **{**WIDE, "intermediate_size": 128})
    assert quantize(model, "other", quant_type="w4a16")[0]["group_size"] == 64


def test_an_adapter_is_merged_first(quantize, command, wide_models, tmp_path):
    train_adapter(wide_models["llama"], tmp_path / "adapter")
    command("merge", lora_path=tmp_path / "adapter", output_dir=tmp_path / "merged")
    settings = {"quant_type": "wint8", "do_gptq": False}
    expected = logits_of(quantize(tmp_path / "merged", "plain", **settings)[1])
    for name, given in {"a": {"lora_path": tmp_path / "adapter"}, "b": {"model": tmp_path / "adapter"}}.items():
        np.testing.assert_allclose(logits_of(quantize(name=name, **given, **settings)[1]), expected, atol=1e-3)


@pytest.mark.parametrize("lora", [{}, {"lora": True, "lora_rank": 2}])
def test_train_tunes_and_then_quantizes(command, wide_models, quantization_rows, tmp_path, lora):
    given = {"model_name_or_path": wide_models["llama"], **quantization_rows, "do_ptq": True, "learning_rate": 1e-2}
    tuned = command("train", **given, **lora, do_train=True, output_dir=tmp_path / "tuned")
    assert tuned["ppl_before"] == pytest.approx(tuned["eval_ppl"], rel=1e-5)
    assert command("train", **given, output_dir=tmp_path / "untuned")["ppl_before"] != tuned["ppl_before"]


@pytest.mark.parametrize("settings", [KINDS["int4"], KINDS["asymmetric"]], ids=str)
def test_lora_trains_over_a_packed_base_and_merges_into_a_float_model(quantize, command, tmp_path, settings):
    _, base = quantize(**settings)
    trainer = train_adapter(base, tmp_path / "adapter", recompute=True)
    assert not [name for name, _ in trainer.model.named_parameters() if name.endswith("_proj.weight")]
    trained = logits_of(trainer.model)
    assert np.abs(trained - logits_of(base)).max() > 0.01
    np.testing.assert_allclose(logits_of(tmp_path / "adapter"), trained, atol=1e-5)
    command("merge", lora_path=tmp_path / "adapter", output_dir=tmp_path / "merged")
    np.testing.assert_allclose(logits_of(tmp_path / "merged"), trained, atol=1e-4)


def test_the_source_is_never_overwritten(refusal, wide_models, quantization_rows, tmp_path):
    model = shutil.copytree(wide_models["llama"], tmp_path / "model")
    (tmp_path / "link").symlink_to(model)
    train_adapter(model, tmp_path / "adapter")
    for source, output in [("model", "model"), ("model", "link"), ("adapter", "model"), ("adapter", "adapter")]:
        places = {"model_name_or_path": tmp_path / source, "output_dir": tmp_path / output}
        assert "never replaces what it reads" in refusal(
            "quantize", **places, **quantization_rows, overwrite_output_dir=True
        )
    assert_same_tensors(read_weights(model), read_weights(wide_models["llama"]), 0)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"shift": True}, "shift: needs biases"),
        ({"do_qat": True}, "do_qat: training through"),
        ({"quant_type": "a8w8c8"}, "KV cache"),
        ({"quant_type": "a8w8_fp8"}, "one scale for a whole tensor is not built"),
        ({"quant_type": "w4a16", "group_size": 64}, "64 does not divide the 96 inputs"),
        ({"quant_type": "w4a16", "act_quant_method": "avg"}, "leaves activations float"),
        ({"skip_list_names": "nothing"}, "no layer has 'nothing'"),
        ({"symmetric": False}, "symmetric: a8w8"),
    ],
)
def test_bad_keys(refusal, wide_models, quantization_rows, tmp_path, settings, complaint):
    given = {"model_name_or_path": wide_models["llama"], **quantization_rows, "output_dir": tmp_path / "out"}
    assert complaint in refusal("quantize", **given, **settings)
    assert not (tmp_path / "out").exists()


def test_a_quantized_model_is_neither_quantized_again_nor_trained_whole(quantize, refusal, quantization_rows, tmp_path):
    given = {"model_name_or_path": quantize()[1], **quantization_rows, "output_dir": tmp_path / "again"}
    assert "already quantized" in refusal("quantize", **given)
    assert "set lora" in refusal("train", **given)
    assert "lora_only" in refusal("train", **given, lora=True, optim="lomo")


@pytest.mark.parametrize("training", [False, True])
def test_ptq_loop_shows_hooks_every_real_token_and_restores_the_mode(llama, training):
    trainer, seen = make_trainer(llama, per_device_train_batch_size=2, no_shuffle=True), []
    trainer.model.train() if training else trainer.model.eval()
    trainer.model.model.embed_tokens.register_forward_pre_hook(lambda layer, ids: seen.append(ids[0].tolist()))
    rows = [{"input_ids": list(range(5, 7 + n))} for n in range(5)]
    trainer.ptq_loop(trainer.get_ptq_dataloader(rows), description="PTQ", max_eval_iters=2)
    assert seen == [row["input_ids"] for row in rows[:4]]
    assert trainer.model.training == training


@pytest.mark.parametrize(("is_saved", "count"), [(True, 2), (False, 0)])
def test_the_lists_of_scales_can_be_left_out(quantize, is_saved, count):
    _, folder = quantize(quant_type="wint8", do_gptq=False, save_scales_json=is_saved)
    assert len(list(folder.glob("*_scales.json"))) == count


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_scales_are_rounded_to_the_nearest_that_the_file_holds(dtype):
    scales = np.exp(np.random.default_rng(0).uniform(-20, 3, 1000)).astype(np.float32)
    expected = np.maximum(scales, 2.0**-24).astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(storable(paddle.to_tensor(scales), dtype).numpy(), expected)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_host_can_load_and_save_the_16_bit_blocks_of_an_accelerator(llama, tmp_path, dtype):
    LanguageModel.from_pretrained(llama, dtype).save_pretrained(tmp_path, "float32")
    assert_same_tensors(read_weights(tmp_path), read_weights(llama), 0.01)
