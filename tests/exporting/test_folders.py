"""Merged folders, and what FastDeploy's loader asks of them."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from paddle_sft import InputError, SFTConfig
from paddle_sft.exporting.fastdeploy import adapt_for_fastdeploy, fastdeploy_problems, fastdeploy_warnings
from paddle_sft.exporting.folders import on_chosen_base, stop_tokens_of, stored_float_type, write_merged
from paddle_sft.formats.tensor_writing import LazyTensor
from paddle_sft.loading.description import model_source
from paddle_sft.models.families import parse_architecture, read_architecture
from paddle_sft.models.model_files import open_model
from tests.support import toys
from tests.support.families import YARN, config_of, write_family
from tests.support.layouts import config_in, contents, tensors_in
from tests.support.running import ROOT

RELEASED = ROOT / "tests/released/6367f6a"
LISTED = ["ernie4_5", "ernie4_5_moe", "qwen2", "qwen3", "qwen3_moe", "deepseek_v3", "glm4_moe", "gpt_oss"]


def opened(model, **settings):
    source = model_source(SFTConfig(model_name_or_path=str(model), **settings), settle="always")
    return source, open_model(source.base, source.base_architecture)


def merged(model, folder, save_format="huggingface", **settings):
    source, files = opened(model, **settings)
    folder.mkdir()
    write_merged(folder, source, files, stored_float_type(files), save_format)
    return folder


def for_fastdeploy(model, folder):
    adapt_for_fastdeploy(merged(model, folder), read_architecture(model))
    return folder


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_plain_model_keeps_its_precision_and_states_it_as_torch_dtype_alone(tmp_path, dtype):
    base = toys.write_model(tmp_path / "base", stored_as=dtype, dtype="float64")
    folder = merged(base, tmp_path / "merged")
    assert contents(folder) == contents(base)
    assert {name: value for name, value in config_in(folder).items() if "dtype" in name} == {"torch_dtype": dtype}
    assert config_in(merged(base, tmp_path / "paddlenlp", "paddlenlp"))["dtype"] == dtype


def test_no_inner_config_keeps_a_dtype():
    text = {**config_of("mistral"), "dtype": "float16"}
    given = {"model_type": "mistral3", "dtype": "float16", "text_config": text, "vision_config": {"dtype": "float16"}}
    saved = parse_architecture(given).config_json("bfloat16")
    assert '"dtype"' not in json.dumps(saved)
    stated = [config["torch_dtype"] for config in (saved, saved["text_config"], saved["vision_config"])]
    assert stated == ["bfloat16", "bfloat16", "float16"]


@pytest.mark.parametrize(
    ("model", "adapter"), [("llama", "adapter"), ("llama", "lora/checkpoint-2"), ("full/checkpoint-2", 0), ("w4a16", 0)]
)
def test_each_kind_of_source_gives_a_whole_float_folder(tmp_path, model, adapter):
    settings = {"lora_path": str(RELEASED / adapter)} if adapter else {}
    folder = merged(RELEASED / model, tmp_path / "merged", **settings)
    source, files = opened(folder)
    assert (source.stored, source.architecture.quantization) == (None, None)
    assert stop_tokens_of(source, files) == stop_tokens_of(*opened(RELEASED / model, **settings)) == {toys.EOS}
    name = "model.layers.0.self_attn.q_proj.weight"
    assert not np.array_equal(files.read(name), tensors_in(RELEASED / "llama")[name])
    assert fastdeploy_problems(folder) == []


def test_the_stop_tokens_are_the_listed_ones_and_the_templates(tmp_path):
    (toys.write_model(tmp_path) / "generation_config.json").write_text('{"eos_token_id": [7, 9]}')
    assert stop_tokens_of(*opened(tmp_path)) == {toys.EOS, 7, 9}


def test_a_model_with_no_adapter_has_no_base_to_choose(llama):
    source, _ = opened(llama)
    assert on_chosen_base(source, SFTConfig()) is source
    with pytest.raises(InputError, match="merge_base: there is no adapter"):
        on_chosen_base(source, SFTConfig(merge_base="quantized"))


@pytest.mark.parametrize("case", LISTED)
def test_a_folder_for_fastdeploy_is_the_same_model_with_its_defaults_spelled_out(tmp_path, case):
    base = write_family(tmp_path / "base", case)
    (base / "tokenizer.model").write_bytes(b"carried as it is")
    folder = merged(base, tmp_path / "merged")
    assert any("architectures must be given" in problem for problem in fastdeploy_problems(folder))
    adapt_for_fastdeploy(folder, before := read_architecture(base))
    assert fastdeploy_problems(folder) == []
    assert replace(read_architecture(folder), source={}) == replace(before, source={})
    expected = {
        "ernie4_5": {"tie_word_embeddings": True, "architectures": ["Ernie4_5ForCausalLM"]},
        "ernie4_5_moe": {"moe_use_aux_free": True, "moe_num_shared_experts": 2, "rope_theta": 500_000},
        "deepseek_v3": {"topk_method": "noaux_tc", "norm_topk_prob": True},
        "glm4_moe": {"partial_rotary_factor": 0.5},
    }.get(case, {})
    assert config_in(folder).items() >= {"hidden_act": "silu", **expected}.items()


def test_stacked_experts_are_taken_apart_for_fastdeploy(tmp_path):
    base = write_family(tmp_path / "base", "qwen3_moe", num_local_experts=5)
    source, files = opened(base)
    stacked = shutil.copytree(base, tmp_path / "stacked")
    tensors = {name: LazyTensor.of(files.read(name)) for name in files.shapes}
    replace(files.form, is_stacked=True).write(stacked, source.architecture, tensors, "float32", "huggingface")
    assert "have no model.layers.1.mlp.experts.0.gate_proj.weight" in fastdeploy_problems(stacked)[-1]
    folder = for_fastdeploy(stacked, tmp_path / "served")
    assert contents(folder) == contents(base)
    assert fastdeploy_problems(folder) == []
    assert not [path for path in folder.iterdir() if path.is_symlink() or path.is_dir()]


@pytest.mark.parametrize(
    ("file", "changes", "complaint"),
    [
        ("config.json", {"dtype": "float32"}, "torch_dtype and no dtype"),
        ("config.json", {"head_dim": None}, "does not fit|do not belong together"),
        ("tokenizer.model", None, "tokenizer.model is missing"),
        ("tokenizer_config.json", {"chat_template": None}, "no chat_template"),
        ("generation_config.json", None, "no eos_token_id"),
        ("model.safetensors", None, "not in safetensors"),
    ],
)
def test_each_broken_rule_of_fastdeploy_is_found(tmp_path, file, changes, complaint):
    base = write_family(tmp_path / "base", "ernie4_5")
    (base / "tokenizer.model").write_bytes(b"carried as it is")
    folder = for_fastdeploy(base, tmp_path / "served")
    toys.edit_json(folder / file, **changes) if changes else (folder / file).unlink()
    (problem,) = fastdeploy_problems(folder)
    assert any(words in problem for words in complaint.split("|"))


def test_fastdeploy_does_not_read_compressed_tensors():
    assert any(
        "only quantization_config that is read" in problem for problem in fastdeploy_problems(RELEASED / "w4a16")
    )


@pytest.mark.parametrize(
    ("case", "changes", "warning"),
    [
        *((case, {}, None) for case in ("qwen2", "qwen3", "qwen3_moe", "deepseek_v3", "glm4_moe", "gpt_oss")),
        ("ernie4_5", {"use_bias": False}, None),
        ("ernie4_5_moe", {"moe_layer_end_index": -1}, None),
        ("llama", {}, "does not list llama"),
        ("qwen2_moe", {}, "does not list qwen2_moe"),
        ("ernie4_5", {}, "no biases"),
        ("ernie4_5_moe", {}, "experts to every layer"),
        ("qwen3", {"rope_scaling": YARN}, "ignores rope_scaling"),
        ("qwen3_moe", {"tie_word_embeddings": True}, "does not tie"),
        ("deepseek_v3", {"q_lora_rank": None}, "needs q_lora_rank"),
        ("deepseek_v3", {"rope_scaling": None}, "needs a rope_scaling"),
    ],
)
def test_what_fastdeploy_would_not_run_gets_a_warning(case, changes, warning):
    warnings = fastdeploy_warnings(parse_architecture({**config_of(case), **changes}))
    assert [warning in found for found in warnings] == [True] if warning else warnings == []
