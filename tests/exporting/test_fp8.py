"""Block FP8 folders: against transformers, which is run, and against the rules in vLLM's and FastDeploy's loaders."""

import re
import shutil

import ml_dtypes
import numpy as np
import paddle
import pytest

from paddle_sft import InputError, SFTConfig, load_model, merge
from paddle_sft.exporting.fastdeploy import fastdeploy_problems
from paddle_sft.exporting.fp8 import block_scales, plan_fp8, rounded, write_fp8
from paddle_sft.loading.description import model_source
from paddle_sft.models.families import FAMILIES, parse_architecture, read_architecture
from paddle_sft.models.model_files import open_model
from tests.support import toys
from tests.support.families import CASES, config_of
from tests.support.layouts import config_in, rewrite, tensors_in
from tests.support.running import ROOT

IDS = [1, 7, 30, 12, 9, 44, 21, 5, 33, 18]
FP8 = ml_dtypes.float8_e4m3fn
WIDE = {"hidden_size": 256, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
# For the families that have these fields.
WIDER = {
    **dict.fromkeys(["head_dim", "global_head_dim", "linear_key_head_dim", "linear_value_head_dim"], 64),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size", "ffn_dim", "q_lora_rank"], 128),
    **{"kv_lora_rank": 128, "qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 32},
}
ONE_OF_EACH = {"llama", "mistral", "granite", "mixtral-sharded", "gemma4_text-experts"} | (CASES.keys() & FAMILIES)
# Like SmolLM2-135M, whose sides 64 divides and 128 does not.
NARROW = {"hidden_size": 192, "intermediate_size": 256, "num_attention_heads": 3, "num_key_value_heads": 1}


def wide_config(case):
    config = config_of(case)
    config |= {**WIDE, **{name: size for name, size in WIDER.items() if config.get(name)}}
    config |= {"num_key_value_heads": 4} if case == "deepseek_v3" else {}
    return config | ({"rope_scaling": None} if case == "phi3" else {})


def quantized(base, folder, skipped=(), dtype="float32", **settings):
    source = model_source(SFTConfig(model_name_or_path=str(base), **settings), settle="always")
    plan = plan_fp8(source.architecture, skipped)
    folder.mkdir()
    return plan, write_fp8(folder, source, open_model(source.base, source.base_architecture), plan, dtype)


def weights_of(folder):
    files = open_model(folder, read_architecture(folder))
    return {name: files.read(name).astype(np.float32) for name in files.shapes}


def vllm_problems(folder):
    """By `Fp8Config`, `is_layer_skipped` and `validate_fp8_block_shape`, on one GPU."""
    described, tensors, problems = config_in(folder)["quantization_config"], tensors_in(folder), []
    ignored, block = described["ignored_layers"], described["weight_block_size"]
    if (described["quant_method"], described["activation_scheme"]) != ("fp8", "dynamic"):
        problems.append("blocks need dynamic activations")
    fused = {}
    for name, weight in tensors.items():
        layer = name.removesuffix(".weight")
        if weight.ndim != 2 or layer == name or "embed_" in name:
            continue
        module = re.sub(r"(\.experts)\.\d+\..*", r"\1", layer)
        if (module in ignored) == (weight.dtype == FP8):
            problems.append(f"{layer} is loaded as another type")
        if weight.dtype == FP8:
            scales = tensors[f"{name}_scale_inv"]
            if (scales.dtype, scales.shape) != (np.float32, tuple(np.ceil(np.divide(weight.shape, block)))):
                problems.append(f"{layer} has other scales")
        joined = re.sub(r"\.(q|k|v|gate|up|q_a|kv_a)_proj(_with_mqa)?$|\.w[13]$", ".fused", layer)
        fused.setdefault(joined, []).append(weight)
    for name, parts in fused.items():
        if len({part.dtype == FP8 for part in parts}) > 1:
            problems.append(f"{name} is only partly quantized")
        elif len(parts) > 1 and parts[0].dtype == FP8 and any(len(part) % block[0] for part in parts):
            problems.append(f"{name} has a block across two parts")
    return problems


@pytest.mark.parametrize("case", sorted(ONE_OF_EACH))
def test_each_family_is_read_back_and_keeps_to_the_rules_of_the_engines(tmp_path, case):
    base, folder = toys.write_model(tmp_path / "base", **wide_config(case)), tmp_path / "fp8"
    plan, errors = quantized(base, folder)
    before, after = weights_of(base), weights_of(folder)
    assert plan.block == 128
    for name, weight in before.items():
        error = np.linalg.norm(after[name] - weight) / np.linalg.norm(weight)
        assert error == pytest.approx(errors.get(name.removesuffix(".weight"), 0), rel=1e-3), name
    # Three bits of mantissa.
    assert all(0.02 < errors[layer] < 0.03 for layer in plan.layers)
    assert not [layer for layer in plan.layers if re.search(r"\.(gate|router|in_proj_(a|b|ba))$|router\.", layer)]
    assert bool(plan.float_layers) == bool(plan.notes) == (case.startswith(("gpt_oss", "gemma4", "deepseek")))
    assert vllm_problems(folder) == []
    # The toy has no tokenizer.model.
    problems = [problem for problem in fastdeploy_problems(folder) if "tokenizer.model" not in problem]
    assert len(problems) == (case == "gpt_oss"), problems


@pytest.fixture(scope="module")
def against_transformers(tmp_path_factory, ask_transformers):
    root, plans = tmp_path_factory.mktemp("fp8"), {}
    cases = {
        "dense": (wide_config("qwen3"), ["layers.1.self_attn.k_proj"]),
        "experts": (wide_config("qwen3_moe"), []),
        "float_experts": (wide_config("mixtral-sharded"), ["layers.0.block_sparse_moe"]),
        "narrow": (NARROW, []),
    }
    for name, (config, skipped) in cases.items():
        plans[name], _ = quantized(toys.write_model(root / f"{name}_base", **config), root / name, skipped)
    quantized(root / "dense_base", root / "half", dtype="bfloat16")
    folders = {name: root / name for name in [*cases, "half"]}
    return root, plans, ask_transformers("dequantized_folders", folders=folders, ids=IDS)


@pytest.mark.parametrize("name", ["dense", "experts", "float_experts", "narrow"])
def test_transformers_gets_our_weights_and_our_logits(against_transformers, name):
    root, plans, answers = against_transformers
    theirs = np.load(root / f"{name}.npz")
    for tensor, weight in weights_of(root / name).items():
        tensor = tensor.replace("block_sparse_moe", "mlp")
        if expert := re.fullmatch(r"(.*\.experts)\.(\d+)\.(\w+)\.weight", tensor):
            gate, up = np.split(theirs[f"{expert[1]}.gate_up_proj"][int(expert[2])], 2)
            down = theirs[f"{expert[1]}.down_proj"][int(expert[2])]
            found = {"gate_proj": gate, "w1": gate, "up_proj": up, "w3": up}.get(expert[3], down)
        else:
            found = theirs[tensor]
        np.testing.assert_array_equal(found, weight, err_msg=tensor)
    with paddle.no_grad():
        logits = load_model(root / name, device="cpu")[0](paddle.to_tensor([IDS]))[0].numpy()
    np.testing.assert_allclose(logits, answers[name]["logits"], rtol=0, atol=2e-5)
    modules = {re.sub(r"\.\w+\.experts\..*", ".mlp.experts", layer) for layer in plans[name].layers}
    assert set(answers[name]["in_fp8"]) == modules


def test_what_stays_float_has_the_type_that_was_asked_for(against_transformers):
    root, _, answers = against_transformers
    assert (answers["half"]["dtype"], answers["dense"]["dtype"]) == ("torch.bfloat16", "torch.float32")
    types = {array.dtype.name for name, array in tensors_in(root / "half").items() if "scale_inv" not in name}
    assert types == {"bfloat16", "float8_e4m3fn"}


def test_a_skipped_layer_takes_its_fused_ones_along_and_each_engine_learns_of_it(tmp_path):
    base, folder = toys.write_model(tmp_path / "base", **wide_config("qwen2")), tmp_path / "fp8"
    plan, _ = quantized(base, folder, ["layers.1.self_attn.k_proj"])
    assert plan.float_layers == tuple(f"model.layers.1.self_attn.{part}_proj" for part in "qkv")
    assert "q_proj and 1 more stay float too" in plan.notes[0]
    assert vllm_problems(folder) == fastdeploy_problems(folder) == []
    described = config_in(folder)["quantization_config"]
    assert "qwen2.layers.1.self_attn.qkv_proj" in described["modules_to_not_convert"]
    wrong = {**described, "modules_to_not_convert": described["ignored_layers"], "ignored_layers": ["lm_head"]}
    toys.edit_json(folder / "config.json", quantization_config=wrong)
    assert len(vllm_problems(folder)) == 3
    assert fastdeploy_problems(folder) == ["model.layers.1.self_attn.q_proj is float, but would not be loaded as such"]


@pytest.mark.parametrize(
    ("sizes", "block", "float_layers", "note"),
    [
        ({**WIDE, "intermediate_size": 192}, 128, 6, "gate_proj|down_proj and 5 more stay float, since 128 does not"),
        ({**WIDE, "num_key_value_heads": 1}, 128, 6, "k_proj and 5 more stay float"),
        (NARROW, 64, 0, "blocks of 128 fit no layer"),
        ({}, 128, 0, "smaller than a block"),
    ],
)
def test_no_block_is_cut_off_unless_it_is_the_only_one(tmp_path, sizes, block, float_layers, note):
    plan, _ = quantized(toys.write_model(tmp_path / "base", **sizes), tmp_path / "fp8")
    assert (plan.block, len(plan.float_layers), len(plan.notes)) == (block, float_layers, 1)
    assert re.search(note, plan.notes[0])
    assert bool(vllm_problems(tmp_path / "fp8")) == (not sizes)


@pytest.mark.parametrize(
    ("config", "skipped", "complaint"),
    [
        (WIDE, ["qproj"], "skip_list_names: no layer has 'qproj'"),
        (WIDE, ["proj"], "skip_list_names: leaves no layer"),
        ({"hidden_size": 200}, [], "quant_type: fp8 needs layers whose sides 64 divides"),
        (config_in(ROOT / "tests/released/6367f6a/w8a16"), [], "model_name_or_path: is already quantized"),
    ],
)
def test_what_cannot_be_is_refused(config, skipped, complaint):
    with pytest.raises(InputError, match=complaint):
        plan_fp8(parse_architecture({**toys.LLAMA, **config}), skipped)


def test_each_value_becomes_the_nearest_one_of_its_blocks_grid():
    weight = np.random.default_rng(0).normal(size=(8, 12)).astype(np.float32)
    weight[:4, :4], weight[4:, 8:] = 0, weight[4:, 8:] * 1e6
    scales, (codes, _) = block_scales(weight, 4), rounded(weight, 4)
    np.testing.assert_allclose(scales * 448, np.abs(weight).reshape(2, 4, 3, 4).max((1, 3)), rtol=1e-6, atol=1e-30)
    grid, scaled = (
        np.arange(256, dtype=np.uint8).view(FP8).astype(np.float64),
        weight / np.kron(scales, np.ones((4, 4))),
    )
    nearest = grid[np.nanargmin(np.abs(scaled[..., None] - grid), -1)]
    np.testing.assert_array_equal(codes.astype(np.float64), nearest)


def test_a_weight_that_is_not_finite_is_refused(tmp_path):
    tensors = tensors_in(base := toys.write_model(tmp_path / "base"))
    tensors["model.layers.1.mlp.up_proj.weight"][3, 4] = np.nan
    with pytest.raises(InputError, match=r"layers\.1\.mlp\.up_proj is not finite"):
        quantized(rewrite(base, tensors), tmp_path / "fp8")


def test_an_adapter_is_merged_ahead_of_the_rounding(tmp_path):
    released = ROOT / "tests/released/6367f6a"
    base, adapter = released / "llama", str(released / "adapter")
    merge(model_name_or_path=str(base), lora_path=adapter, output_dir=str(tmp_path / "merged"))
    quantized(tmp_path / "merged", tmp_path / "later")
    quantized(base, tmp_path / "at_once", lora_path=adapter)
    toys.assert_same_tensors(weights_of(tmp_path / "at_once"), weights_of(tmp_path / "later"), 0)


def test_a_vision_tower_is_carried_along_and_listed_as_float(tmp_path):
    text = toys.write_model(tmp_path / "text", **WIDE, model_type="mistral", architectures=None)
    tower = {"vision_tower.transformer.layers.0.attention.o_proj.weight": np.ones((128, 128), np.float16)}
    base = shutil.copytree(text, tmp_path / "base")
    (base / "config.json").write_text("{}")
    tensors = {f"language_model.{name}": array for name, array in tensors_in(text).items()}
    rewrite(base, {**tensors, **tower}, model_type="mistral3", text_config=config_in(text), tie_word_embeddings=False)
    plan, _ = quantized(base, folder := tmp_path / "fp8")
    assert len(plan.layers) == 14
    assert vllm_problems(folder) == []
    assert "quantization_config" not in config_in(folder)["text_config"]
    assert all(tensors_in(folder)[name].tobytes() == array.tobytes() for name, array in tower.items())
