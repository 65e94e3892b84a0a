"""peft loads our adapters and we load peft's, with the same logits."""

import json

import numpy as np
import pytest

from paddle_sft import load_model
from paddle_sft.formats.tensor_writing import LazyTensor, write_tensors
from paddle_sft.models.families import parse_architecture
from paddle_sft.models.places import in_their_places
from paddle_sft.models.shapes import linear_shapes
from paddle_sft.peft.lora import merge_lora
from paddle_sft.peft.lora_spec import short_names
from tests.support import families, toys
from tests.support.adapters import IDS, IDS_WITH_NEW, NEW_TOKENS, logits_of, random_adapter, train_adapter

GROWN = toys.VOCAB + len(NEW_TOKENS)
NEW_IDS = [toys.VOCAB, toys.VOCAB + 1]
OURS = {
    "all": ("tied", {}),
    "named-rslora": ("untied", {"lora_target_modules": "q_proj,down_proj", "rslora": True, "lora_rank": 3}),
    "one-layer": ("tied", {"lora_target_modules": r".*\.1\.mlp\..*", "lora_alpha": 2.5}),
    "tokens-tied": ("tied", {"new_special_tokens": NEW_TOKENS}),
    "tokens-untied": ("untied", {"new_special_tokens": NEW_TOKENS}),
    "experts": ("mixtral", {}),
    "trained-on-4-bits": ("tied", {"load_in_4bit": True}),
    "granite": ("granite", {"new_special_tokens": NEW_TOKENS}),
    "whole-tied": ("tied", {"lora_modules_to_save": "lm_head,norm,layers.0.mlp", "new_special_tokens": NEW_TOKENS}),
    "whole-untied": ("untied", {"lora_modules_to_save": "embed_tokens,lm_head,down_proj"}),
    "beside-lomo": ("tied", {"optim": "lomo", "learning_rate": 0.1}),
}
THEIRS = {
    "default": ("tied", toys.VOCAB, {}),
    "all-rslora": ("untied", toys.VOCAB, {"target_modules": "all-linear", "use_rslora": True, "lora_dropout": 0.3}),
    "patterns": ("tied", toys.VOCAB, {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"1.self_attn.q_proj": 3}}),
    "one-layer": ("tied", toys.VOCAB, {"layers_to_transform": [1]}),
    "resized": ("tied", GROWN, {}),
    "tokens-tied": ("tied", GROWN, {"trainable_token_indices": NEW_IDS}),
    "tokens-untied": ("untied", GROWN, {"trainable_token_indices": {"embed_tokens": NEW_IDS, "lm_head": NEW_IDS}}),
    "whole-tables": ("tied", GROWN, {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "whole-head-and-norms": ("tied", toys.VOCAB, {"modules_to_save": ["lm_head", "input_layernorm"]}),
}


@pytest.fixture(scope="module")
def exchange(tmp_path_factory, ask_transformers, llama, mixtral):
    home = tmp_path_factory.mktemp("peft")
    bases = {"tied": llama, "untied": toys.write_model(home / "untied"), "mixtral": mixtral}
    bases["granite"] = toys.write_model(home / "granite", **toys.GRANITE)

    def case(side, name, base, tokens):
        ids = IDS_WITH_NEW if tokens == GROWN else IDS
        return {"base": bases[base], "adapter": home / side / name, "tokens": tokens, "ids": ids}

    ours = {}
    for name, (base, settings) in OURS.items():
        ours[name] = case("ours", name, base, GROWN if "new_special_tokens" in settings else toys.VOCAB)
        train_adapter(bases[base], ours[name]["adapter"], **settings)
    theirs = {name: {**case("theirs", name, *rest), "config": config} for name, (*rest, config) in THEIRS.items()}
    cases = {"ours": ours, "theirs": theirs}
    # Here each of Mixtral's experts is still a module.
    return cases, ask_transformers("peft_both_ways", major=4, **cases)


@pytest.mark.parametrize(("side", "name"), [("ours", n) for n in OURS] + [("theirs", n) for n in THEIRS])
def test_the_same_logits_as_peft_merged_or_not(exchange, command, tmp_path, side, name):
    case, expected = (part[side][name] for part in exchange)
    assert not exchange[1]["problems"].get(name)
    adapted = logits_of(case["base"], case["ids"], lora_path=case["adapter"])
    np.testing.assert_allclose(adapted, expected, atol=1e-4)
    assert np.abs(adapted[: len(IDS), : toys.VOCAB] - logits_of(case["base"])).max() > 0.01
    command("merge", lora_path=case["adapter"], output_dir=tmp_path)
    np.testing.assert_allclose(logits_of(tmp_path, case["ids"]), expected, atol=1e-4)


@pytest.mark.parametrize("name", THEIRS)
def test_an_adapter_from_peft_is_written_again_as_the_same_adapter(exchange, tmp_path, name):
    case, expected = (part["theirs"][name] for part in exchange)
    train_adapter(case["base"], tmp_path, lora_path=case["adapter"], learning_rate=0)
    np.testing.assert_allclose(logits_of(tmp_path, case["ids"]), expected, atol=1e-4)
    assert set(toys.read_weights(tmp_path, "adapter")) <= set(toys.read_weights(case["adapter"], "adapter"))


VISION = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
PICTURES = {**VISION, "image_size": 8, "patch_size": 4}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32}
GEMMA4_VISION = {**VISION, "num_key_value_heads": 2, "head_dim": 8, "patch_size": 2, "position_embedding_size": 4}
# The case of the text model, the class, and the rest of the config.
WRAPPED = {
    "gemma3": ("gemma3_text", "Gemma3", {"vision_config": PICTURES, "mm_tokens_per_image": 4}),
    "gemma4": ("gemma4_text-experts", "Gemma4", {"vision_config": GEMMA4_VISION}),
    "mistral3": ("mistral", "Mistral3", {"vision_config": {**PICTURES, "head_dim": 8}, "tie_word_embeddings": False}),
    "qwen3_5_moe": ("qwen3_5_moe_text", "Qwen3_5Moe", {"vision_config": QWEN_VISION, "tie_word_embeddings": False}),
}
TOKENS, LOMO = {"new_special_tokens": NEW_TOKENS}, {"optim": "lomo"}
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def way_of_naming(name):
    """Dense families whose layers have the same names are the same to peft. Each mixture has its own router."""
    architecture = parse_architecture(families.config_of(name))
    names = frozenset(short_names(linear_shapes(architecture)))
    return architecture.source["model_type"] if architecture.mixtures else (names, architecture.layout.namings)


ONE_OF_EACH = {way_of_naming(name): name for name in reversed(families.CASES)}
OURS_IN_5 = {
    **{name: (name, {}) for name in [*ONE_OF_EACH.values(), *WRAPPED]},
    "rslora-dropout": ("ernie4_5_moe", {"rslora": True, "lora_dropout": 0.2, "lora_rank": 3, **TOKENS}),
    "narrow-tokens": ("opt-like-350m", {"lora_target_modules": "out_proj,fc1", **TOKENS}),
    "only-stacks": ("gpt_oss", {"lora_target_modules": "gate_up_proj"}),
    "only-up": ("gpt_oss", {"lora_target_modules": "up_proj,experts.down_proj"}),
    "only-shared": ("deepseek_v3", {"lora_target_modules": r".*(shared_experts|0\.mlp)\..*_proj"}),
    "one-layer": ("ernie4_5_moe", {"lora_target_modules": r".*layers\.1\..*"}),
    "lomo-constants": ("deepseek_v3", LOMO),
    "lomo-interleaved": ("gpt_oss", LOMO),
    "unfrozen": ("gpt_oss", {"lora_target_modules": "q_proj", "unfrozen": r"sinks|router|experts\.1\.up|model\.norm"}),
    "whole-experts": ("qwen3_moe", {"lora_modules_to_save": "layers.1.mlp,q_norm"}),
    "whole-tied": ("gemma3", {"lora_modules_to_save": "lm_head"}),
    "unfrozen-router": ("ernie4_5_moe", {"lora_target_modules": "q_proj", "unfrozen": r"\.gate\."}),
    "mixtral-rslora-dropout": ("mixtral-sharded", {"rslora": True, "lora_dropout": 0.2}),
    "mixtral-half-a-stack": ("mixtral-sharded", {"lora_target_modules": "w1,gate"}),
    "mixtral-lomo": ("mixtral-sharded", LOMO),
    "wrapped-tied": ("gemma3", {"lora_target_modules": r"model\.language_model\.layers\.1\..*", **TOKENS}),
    "wrapped-unfrozen": ("mistral3", {"unfrozen": "input_layernorm", **TOKENS}),
    "wrapped-lomo": ("gemma4", LOMO),
}
THEIRS_IN_5 = {
    "all-linear": ("deepseek_v3", {"target_modules": "all-linear"}),
    "renamed": ("opt", {"target_modules": "all-linear"}),
    "beside-mlp": ("gemma4_text-experts", {"target_modules": "all-linear"}),
    "old-names": ("qwen2_moe", {"target_modules": ["gate_proj", "up_proj", "q_proj"], "use_rslora": True}),
    "mixtral": ("mixtral-sharded", {"target_modules": "all-linear"}),
    "interleaved": ("gpt_oss", {"target_modules": ["v_proj"], "target_parameters": EXPERTS}),
    "down": ("qwen3_moe", {"target_modules": [], "target_parameters": EXPERTS[1:], "modules_to_save": ["gate"]}),
    "router-whole": ("glm4_moe", {"target_modules": ["q_proj"], "modules_to_save": ["gate"]}),
    "loaded-as-text": ("qwen3_5_moe", {"target_modules": ["in_proj_qkv"], "target_parameters": EXPERTS}),
    "wrapped": ("gemma3", {"target_modules": ["q_proj"], "modules_to_save": ["language_model.norm"]}),
}


def write_base(folder, name):
    """Under the names that transformers reads. A multimodal one has only its text model's weights."""
    text, kind, outer = WRAPPED.get(name, (name, None, {}))
    tying = {key: outer[key] for key in outer.keys() & {"tie_word_embeddings"}}
    config = {**families.config_of(text), **tying}
    written, our_name = (
        toys.read_weights(toys.write_model(folder, **config)),
        parse_architecture(config).layout.our_name,
    )
    weights = {our_name(n): LazyTensor.of(a) for n, a in written.items()}
    config = {"model_type": name, "text_config": config, **outer} if kind else config
    architecture = parse_architecture(config)
    layout = architecture.layout
    write_tensors(folder, "model", in_their_places(weights, architecture, layout.namings[0], layout.always_stacked))
    (folder / "config.json").write_text(json.dumps(config))
    return {"base": folder, "class": kind and f"{kind}ForConditionalGeneration", "tokens": toys.VOCAB, "ids": IDS}


@pytest.fixture(scope="module")
def exchange_in_5(tmp_path_factory, ask_transformers):
    home = tmp_path_factory.mktemp("peft5")
    bases = {name: write_base(home / name, name) for name in {name for name, _ in OURS_IN_5.values()}}
    ours, models = {}, {}
    for name, (base, settings) in OURS_IN_5.items():
        grown = {"tokens": GROWN, "ids": IDS_WITH_NEW} if "new_special_tokens" in settings else {}
        ours[name] = {**bases[base], "adapter": home / "ours" / name, **grown}
        models[name] = random_adapter(bases[base]["base"], ours[name]["adapter"], **settings)
    theirs = {
        name: {**bases[base], "adapter": home / "theirs" / name, "config": config}
        for name, (base, config) in THEIRS_IN_5.items()
    }
    theirs["loaded-as-text"]["class"] = "AutoModelForCausalLM"
    theirs["vision"] = {**theirs["wrapped"], "adapter": home / "theirs" / "vision", "trains_vision": True}
    cases = {"ours": ours, "theirs": theirs}
    return cases, ask_transformers("peft_both_ways", **cases), models


@pytest.mark.parametrize("name", OURS_IN_5)
def test_peft_on_transformers_5_computes_what_our_adapter_does(exchange_in_5, command, tmp_path, name):
    cases, answers, models = exchange_in_5
    case, expected, model = cases["ours"][name], answers["ours"][name], models[name]
    assert not answers["problems"][name]
    adapted = logits_of(model, case["ids"])
    np.testing.assert_allclose(adapted, expected, atol=2e-4)
    np.testing.assert_array_equal(logits_of(case["adapter"], case["ids"]), adapted)
    command("merge", lora_path=case["adapter"], output_dir=tmp_path)
    merge_lora(model)
    for merged in (tmp_path, model):
        np.testing.assert_allclose(logits_of(merged, case["ids"]), expected, atol=2e-4)


@pytest.mark.parametrize("name", THEIRS_IN_5)
def test_an_adapter_from_transformers_5_is_read_merged_and_written_again(exchange_in_5, command, tmp_path, name):
    case, expected = (part["theirs"][name] for part in exchange_in_5[:2])
    model, _ = load_model(case["base"], lora_path=case["adapter"])
    assert np.abs(logits_of(case["base"]) - expected).max() > 0.01
    model.save_pretrained(tmp_path / "again")
    command("merge", model_name_or_path=case["base"], lora_path=case["adapter"], output_dir=tmp_path / "merged")
    for same in (model, tmp_path / "again", tmp_path / "merged"):
        np.testing.assert_allclose(logits_of(same), expected, atol=2e-4)


def test_an_adapter_that_has_trained_the_vision_tower_is_refused(exchange_in_5, refusal, tmp_path):
    case = exchange_in_5[0]["theirs"]["vision"]
    complaint = refusal("merge", model_name_or_path=case["base"], lora_path=case["adapter"], output_dir=tmp_path)
    assert "vision_tower" in complaint
    assert "outside the text model" in complaint
