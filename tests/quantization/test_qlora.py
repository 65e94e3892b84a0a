"""A base that is rounded as it loads: the same model as one whose files hold the rounded weights."""

import json

import numpy as np
import pytest

from paddle_sft import InputError, SFTConfig, load_model
from paddle_sft.formats.integer_weight import IntegerWeight
from paddle_sft.formats.quantized_config import Scheme
from paddle_sft.formats.tensor_files import read_header
from paddle_sft.kernels.range_search import compiled_form, portable_form, round_by_search
from paddle_sft.models.packed_linear import packed_layers
from paddle_sft.models.shapes import linear_shapes
from paddle_sft.quantization.layer_plan import plan_layers
from tests.support import toys
from tests.support.adapters import logits_of, random_adapter
from tests.support.families import CASES, write_family


@pytest.fixture(scope="module")
def job(wide_models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("qlora")
    rows, others = (toys.write_rows(folder / f"{seed}.jsonl", toys.random_rows(8, seed)) for seed in (0, 1))
    files = {"model_name_or_path": wide_models["llama"], "dataset_name_or_path": rows, "eval_dataset": others}
    return {**files, "lora": True, "load_in_4bit": True, "max_steps": 4, "save_steps": 2, "learning_rate": 1e-2}


@pytest.mark.parametrize("seed", range(12))
def test_the_compiled_search_gives_the_bits_of_the_portable_one(seed):
    random = np.random.default_rng(seed)
    groups, size, bits, symmetric = random.integers(1, 4), random.integers(1, 40), [4, 8][seed % 2], seed % 3 == 0
    weight = random.standard_t(3, (random.integers(1, 300), groups * size)) * 10.0 ** random.integers(-6, 3)
    weight[0], weight[-1] = 0, abs(weight[-1])
    given = weight, random.random(groups * size), bits, int(groups), symmetric
    for ours, expected in zip(*(round_by_search(*given, form) for form in (compiled_form, portable_form)), strict=True):
        np.testing.assert_array_equal(ours, expected)


def test_the_search_beats_rounding_over_each_groups_whole_range():
    weight = np.random.default_rng(0).standard_normal((64, 128), np.float32)
    found = IntegerWeight(Scheme(4, 32, False), *round_by_search(weight, np.ones(128), 4, 4, False)).floats().T
    groups = weight.reshape(-1, 32)
    step = np.ptp(groups, axis=1, keepdims=True) / 15
    plain = np.rint(groups / step) * step - groups
    assert np.mean((found - weight) ** 2) < 0.95 * np.mean(plain**2)


@pytest.mark.parametrize("family", CASES)
def test_every_family_rounds_the_layers_that_quantize_would(tmp_path, family):
    plain, _ = load_model(write_family(tmp_path, family))
    model, _ = load_model(tmp_path, load_in_8bit=True)
    packed, floats = dict(packed_layers(model)), dict(plain.named_sublayers())
    assert packed.keys() == plan_layers(plain.architecture, SFTConfig()).schemes.keys()
    for name, layer in packed.items():
        weight = floats[name].weight
        np.testing.assert_allclose(layer.float_weight(), weight, atol=np.abs(weight.numpy()).max() / 100)
        weight.set_value(layer.float_weight())
    np.testing.assert_allclose(logits_of(model), logits_of(plain), atol=1e-4)


@pytest.mark.parametrize("bits", [4, 8])
def test_merge_uses_the_float_base_unless_told_to_use_the_rounded_one(mixtral, command, tmp_path, bits, caplog):
    adapter, key = tmp_path / "adapter", {f"load_in_{bits}bit": True}
    trained = logits_of(random_adapter(mixtral, adapter, new_special_tokens="<a>", **key))
    assert json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"] == str(mixtral)
    header = read_header(adapter / "adapter_model.safetensors")[1]
    assert json.loads(header["paddle_sft_base_quantization"])["bits"] == bits
    np.testing.assert_array_equal(logits_of(adapter, **key), trained)
    on_floats = logits_of(adapter)
    assert f"trained on a {bits}-bit base" in caplog.text
    assert np.abs(on_floats - trained).max() > 1e-3
    for base, chosen, expected in [("float", key, on_floats), ("quantized", {"merge_base": "quantized"}, trained)]:
        assert command("merge", lora_path=adapter, output_dir=tmp_path / base, **chosen)["base_weights"] == base
        assert "quantization_config" not in (tmp_path / base / "config.json").read_text()
        np.testing.assert_allclose(logits_of(tmp_path / base), expected, atol=1e-4)


def test_the_inputs_that_a_norm_makes_large_are_rounded_best(llama, tmp_path):
    def errors(folder):
        plain, rounded = (
            load_model(folder, load_in_4bit=rounds)[0].model.layers["0"].mlp.up_proj for rounds in (False, True)
        )
        return np.square(rounded.float_weight().numpy() - plain.weight.numpy()).mean(1)

    model, tokenizer = load_model(llama)
    gain = model.model.layers["0"].post_attention_layernorm.weight
    gain.set_value(np.where(np.arange(gain.shape[0]) == 3, 30, 1).astype(np.float32))
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert errors(tmp_path)[3] < errors(llama)[3] / 3


def test_a_layer_that_the_adapter_holds_whole_stays_float(llama, tmp_path):
    random_adapter(llama, tmp_path, unfrozen=r"1\.mlp\.up_proj", lora_target_modules="q_proj")
    model, _ = load_model(tmp_path, load_in_4bit=True)
    assert linear_shapes(model.architecture).keys() - dict(packed_layers(model)).keys() == {
        "model.layers.1.mlp.up_proj"
    }


def test_a_run_resumes_only_on_its_own_base_and_is_scored_on_it(job, command, refusal, tmp_path):
    whole = command("train", **job, output_dir=tmp_path / "whole")
    again = {**job, "output_dir": tmp_path / "again", "resume_from_checkpoint": tmp_path / "whole" / "checkpoint-2"}
    assert "trained with load_in_4bit True, not False" in refusal("train", **again | {"load_in_4bit": False})
    command("train", **again)
    toys.assert_same_tensors(*(toys.read_weights(tmp_path / name, "adapter") for name in ("again", "whole")), 0)
    tuned = {"model_name_or_path": tmp_path / "whole", "load_in_4bit": True}
    scored = {**tuned, "eval_dataset": job["eval_dataset"]}
    assert command("eval", **scored)["eval_loss"] == pytest.approx(whole["eval_loss"], abs=1e-5)
    assert command("ppl", **scored)["results"][0]["loss"] == pytest.approx(whole["eval_loss"], abs=1e-5)
    command("merge", lora_path=tmp_path / "whole", output_dir=tmp_path / "merged", merge_base="quantized")
    asked = {"prompt": "w5 w9", "max_new_tokens": 6}
    expected = command("generate", model_name_or_path=tmp_path / "merged", **asked)["output"]
    assert command("generate", **tuned, **asked)["output"] == expected


def test_quantize_says_how_much_of_the_gain_is_left(job, command, tmp_path):
    result = command("train", **job, do_train=True, do_ptq=True, quant_type="w4a16", do_gptq=False, output_dir=tmp_path)
    base, tuned, quantized = (
        command("eval", model_name_or_path=model, eval_dataset=job["eval_dataset"])["eval_loss"]
        for model in (job["model_name_or_path"], tmp_path / "float", tmp_path)
    )
    assert "quantization" in str(read_header(tmp_path / "float" / "adapter_model.safetensors")[1])
    found = [result[name] for name in ("loss_base", "loss_tuned", "loss_quantized", "gain_kept")]
    assert found == pytest.approx([base, tuned, quantized, (base - quantized) / (base - tuned)], abs=1e-4)
    assert f"{result['gain_kept']:.0%}" in (tmp_path / "report.html").read_text().split("gain kept")[1][:60]


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"lora": False}, "load_in_4bit: makes weights that cannot be trained"),
        ({"optim": "lomo"}, "optim: lomo trains the base too"),
        ({"load_in_8bit": True}, "load_in_8bit: cannot be true together"),
        ({"objective": "simplex_diffusion"}, "load_in_4bit: does not work with simplex_diffusion"),
        ({"bnb_4bit_quant_type": "fp4"}, "bnb_4bit_quant_type: is not supported"),
        ({"double_quantization": True}, "double_quantization: scales are not quantized"),
    ],
)
def test_what_does_not_go_with_it_is_refused_by_name(job, refusal, tmp_path, settings, complaint):
    assert complaint in refusal("train", **job | settings, output_dir=tmp_path)


def test_a_base_that_cannot_be_rounded_is_refused(llama, refusal, tmp_path):
    load_model(llama, load_in_4bit=True)[0].save_pretrained(tmp_path / "rounded")
    model, tokenizer = load_model(llama)
    weight = model.model.layers["1"].mlp.up_proj.weight
    weight.set_value(np.full(weight.shape, np.nan, np.float32))
    model.not_finite_before_training = weight.size
    model.save_pretrained(tmp_path / "damaged")
    for name, complaint in [("rounded", "already quantized"), ("damaged", "1.mlp.up_proj cannot be quantized")]:
        tokenizer.save_pretrained(tmp_path / name)
        with pytest.raises(InputError, match=complaint):
            load_model(tmp_path / name, load_in_4bit=True)
    random_adapter(llama, tmp_path / "adapter")
    merging = {"lora_path": tmp_path / "adapter", "output_dir": tmp_path / "out", "merge_base": "quantized"}
    assert "merge_base: the adapter was not trained with" in refusal("merge", **merging)


@pytest.mark.parametrize(
    ("settings", "bits"),
    [
        ({"quantization_bit": 4, "quantization_method": "bnb", "double_quantization": False}, 4),
        ({"quantization_bit": "8"}, 8),
        ({"weight_quantize_algo": "weight_only_int8"}, 8),
        ({"weight_quantize_algo": "nf4"}, 4),
        ({"load_in_4bit": True, "load_in_8bit": False, "bnb_4bit_quant_type": "nf4", "use_bnb_nested_quant": False}, 4),
        ({"quantization_bit": "none", "quantization_method": "hqq", "double_quantization": True}, None),
    ],
)
def test_other_tools_names_ask_for_the_same(settings, bits):
    assert SFTConfig(**settings).load_bits == bits


def test_a_mixture_stays_float_if_an_adapter_holds_one_of_its_experts(tmp_path):
    adapter = {"lora": True, "lora_target_modules": "q_proj", "lora_modules_to_save": "experts.0"}
    model, _ = load_model(write_family(tmp_path, "qwen3_moe"), load_in_8bit=True, **adapter)
    packed = [name for name, _ in packed_layers(model)]
    assert packed
    assert not [name for name in packed if ".experts." in name]
