"""Multimodal, stacked and scaled folders against transformers: as they are read, and after each way of saving them."""

import shutil

import ml_dtypes
import numpy as np
import paddle
import pytest

from paddle_sft import load_model, merge, quantize
from tests.support import toys
from tests.support.families import config_of
from tests.support.layouts import config_in, contents, rewrite, tensors_in, to_fp8, to_mxfp4
from tests.support.running import make_trainer

IDS = [1, 7, 30, 12, 9, 44, 21, 5, 33, 18]
TEXT = {name: value for name, value in toys.LLAMA.items() if name not in ("model_type", "architectures")}
VISION = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
PICTURES = {**VISION, "image_size": 8, "patch_size": 4}
MISTRAL3 = {
    "model_type": "mistral3",
    "text_config": {**TEXT, "model_type": "mistral"},
    "vision_config": {**PICTURES, "head_dim": 8},
    "image_token_index": 60,
}
GEMMA3 = {
    "model_type": "gemma3",
    "text_config": {**config_of("gemma3_text"), "final_logit_softcapping": 2.0},
    "vision_config": PICTURES,
    "mm_tokens_per_image": 4,
}
QWEN_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_heads": 2,
    "out_hidden_size": 32,
    "patch_size": 2,
    "num_position_embeddings": 4,
}
QWEN = {
    kind: {"model_type": kind, "text_config": config_of(f"{kind}_text"), "vision_config": QWEN_VISION}
    for kind in ("qwen3_5", "qwen3_5_moe")
}
GEMMA4 = {
    "model_type": "gemma4",
    "text_config": config_of("gemma4_text-experts"),
    "vision_config": {**VISION, "num_key_value_heads": 2, "head_dim": 8, "patch_size": 2, "position_embedding_size": 4},
}
# The class, its config, and whether it is saved under the published names or those that it has in memory.
CASES = {
    "mistral3": ("Mistral3ForConditionalGeneration", {**MISTRAL3, "tie_word_embeddings": False}, True),
    "mistral3_tied": ("Mistral3ForConditionalGeneration", MISTRAL3, False),
    "mixtral_stacked": ("MixtralForCausalLM", {**TEXT, "model_type": "mixtral", "num_local_experts": 5}, False),
    "gemma3": ("Gemma3ForConditionalGeneration", GEMMA3, True),
    "gemma4": ("Gemma4ForConditionalGeneration", GEMMA4, True),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", {**QWEN["qwen3_5"], "tie_word_embeddings": True}, True),
    "qwen3_5_moe": ("Qwen3_5MoeForConditionalGeneration", QWEN["qwen3_5_moe"], False),
    "gpt_oss": ("GptOssForCausalLM", {**config_of("gpt_oss"), "intermediate_size": 64}, True),
}
SAVED = ("tuned", "checkpoint", "merged", "quantized")
FILES = {"preprocessor_config.json": "{}", "tekken.json": "{}", "LICENSE": "terms"}


def our_logits(folder):
    with paddle.no_grad():
        return load_model(folder, device="cpu")[0](paddle.to_tensor([IDS]))[0].numpy()


def is_text(name):
    return "language_model" in name or "lm_head" in name


@pytest.fixture(scope="module")
def folders(tmp_path_factory, ask_transformers):
    root = tmp_path_factory.mktemp("whole")
    cases = {name: dict(zip(("class", "config", "original"), case, strict=True)) for name, case in CASES.items()}
    ask_transformers("make_whole_folders", cases=cases, folder=root)
    found = {name: toys.write_tokenizer(root / name) for name in CASES}
    source = found["mistral3"]
    rewrite(source, {n: a if is_text(n) else a.astype(ml_dtypes.bfloat16) for n, a in tensors_in(source).items()})
    for name, text in {**FILES, "consolidated.safetensors": "old", "params.json": "{}"}.items():
        (source / name).write_text(text)
    rewrite(found["qwen3_5_moe"], {**tensors_in(found["qwen3_5_moe"]), "mtp.fc.weight": np.ones((32, 64), np.float16)})
    found["fp8_blocks"] = toys.write_model(root / "fp8_blocks")
    to_fp8(found["fp8_blocks"], [8, 16])
    found["fp8_tensors"] = shutil.copytree(source, root / "fp8_tensors")
    to_fp8(found["fp8_tensors"], None, activation_scheme="static")
    found["mxfp4"] = shutil.copytree(found["gpt_oss"], root / "mxfp4")
    to_mxfp4(found["mxfp4"])
    for name in list(found):
        found[f"{name}_again"] = root / f"{name}_again"
        model, tokenizer = load_model(found[name], device="cpu")
        model.save_pretrained(found[f"{name}_again"])
        tokenizer.save_pretrained(found[f"{name}_again"])

    steps = {"max_steps": 1, "learning_rate": 1e-2, "new_special_tokens": ["<new>"]}
    for name, settings in {"tuned": {"save_strategy": "steps", "save_steps": 1}, "adapter": {"lora": True}}.items():
        trainer = make_trainer(source, toys.random_rows(4), output_dir=root / name, **steps, **settings)
        trainer.train()
        trainer.save_model()
    merge(lora_path=root / "adapter", output_dir=root / "merged")
    rows = toys.write_rows(root / "rows.jsonl", toys.random_rows(8))
    quantize(
        model_name_or_path=source,
        output_dir=root / "quantized",
        dataset_name_or_path=rows,
        eval_dataset=rows,
        quant_type="w8a16",
    )
    return {**found, **{name: root / name for name in SAVED}, "checkpoint": root / "tuned" / "checkpoint-1"}


@pytest.fixture(scope="module")
def theirs(folders, ask_transformers):
    return ask_transformers("logits_of_folders", folders=folders, ids=IDS)


SOURCES = [*CASES, "fp8_blocks", "fp8_tensors", "mxfp4"]


@pytest.mark.parametrize("name", SOURCES)
def test_a_folder_gives_the_logits_of_transformers_and_so_does_its_saved_copy(folders, theirs, name):
    np.testing.assert_allclose(our_logits(folders[name]), theirs[name]["logits"], rtol=0, atol=1e-5)
    np.testing.assert_allclose(theirs[f"{name}_again"]["logits"], theirs[name]["logits"], rtol=0, atol=1e-5)
    assert theirs[f"{name}_again"]["problems"] == []
    assert "quantization_config" not in config_in(folders[f"{name}_again"])


@pytest.mark.parametrize("name", CASES)
def test_the_saved_copy_has_the_same_tensors_under_the_same_names(folders, name):
    assert contents(folders[f"{name}_again"]) == contents(folders[name])


@pytest.mark.parametrize("name", SAVED)
def test_each_way_of_saving_keeps_the_other_tensors_the_files_and_the_class(folders, theirs, name):
    folder, saved = folders[name], contents(folders[name])
    others = {key: array for key, array in contents(folders["mistral3"]).items() if not is_text(key)}
    assert others
    assert others.items() <= saved.items()
    assert {file: (folder / file).read_text() for file in FILES} == FILES
    assert not any((folder / file).exists() for file in ("consolidated.safetensors", "params.json"))
    config = config_in(folder)
    assert config["architectures"] == ["Mistral3ForConditionalGeneration"]
    assert config["text_config"]["vocab_size"] == toys.VOCAB + (name != "quantized")
    assert theirs[name]["problems"] == []
    np.testing.assert_allclose(our_logits(folder), theirs[name]["logits"], rtol=0, atol=1e-5)
