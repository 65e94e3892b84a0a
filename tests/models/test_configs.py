import json
import shutil
from pathlib import Path

import pytest

from paddle_sft import InputError, SFTConfig
from paddle_sft.loading.description import model_source, read_spec
from paddle_sft.models.families import FAMILIES
from paddle_sft.models.gpt2_config import read_gpt2_config
from tests.support.toys import LLAMA, edit_json

STORED = Path(__file__).parents[1] / "released" / "6367f6a"


def read(folder, model_type, **changes):
    (folder / "config.json").write_text(
        json.dumps({**LLAMA, "model_type": model_type, "architectures": None, **changes})
    )
    return read_gpt2_config(folder) if model_type == "gpt2" else read_spec(folder)


@pytest.mark.parametrize(
    ("model_type", "name", "value"),
    [
        ("llama", "is_causal", False),
        ("qwen2", "is_causal", None),
        ("gpt2", "is_causal", False),
        ("gpt2", "pruned_heads", {"0": [1]}),
        ("mixtral", "norm_topk_prob", False),
        ("mixtral", "router_jitter_noise", 0.1),
        ("mistral", "use_sliding_window", False),
        ("qwen3", "use_qk_norm", False),
        ("llama", "use_rope", False),
        ("llama", "residual_multiplier", 0),
        ("llama", "output_multiplier", 0.5),
        ("llama", "rope_layers", []),
        ("llama", "rope_theta", float("inf")),
        ("llama", "rms_norm_eps", float("nan")),
        ("llama", "head_dim", 7),
    ],
)
def test_a_field_that_could_change_the_arithmetic_is_refused_whatever_its_value(tmp_path, model_type, name, value):
    with pytest.raises(InputError, match=f"config.json: {name}: "):
        read(tmp_path, model_type, **{name: value})


def test_all_such_fields_are_named_at_once_in_paddlenlps_layout_too(tmp_path):
    with pytest.raises(InputError, match=r"is_causal: False .*use_parallel_residual: True"):
        read(tmp_path, "llama", seq_length=64, is_causal=False, use_parallel_residual=True)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_field_that_asks_for_what_is_computed_changes_nothing(tmp_path, model_type):
    fields = {"is_causal": True, "norm_topk_prob": True, "use_mrope": False, "router_jitter_noise": 0.0}
    fields |= {"pruned_heads": {}, "attention_bias": False, "early_stopping": False, "never_set": None}
    fields = {name: value for name, value in fields.items() if name not in FAMILIES[model_type].model_fields}
    sizes = {"vocab_size_per_layer_input": LLAMA["vocab_size"]} if model_type == "gemma4_text" else {}
    plain, given = (read(tmp_path, model_type, num_key_value_heads=4, **sizes, **more) for more in ({}, fields))
    assert vars(given) == {**vars(plain), "source": {**plain.source, **fields}}


@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        *(("mixtral", name) for name, value in LLAMA.items() if type(value) is int and "token" not in name),
        *(("mixtral", name) for name in ("head_dim", "sliding_window", "num_local_experts")),
        *(("gpt2", name) for name in ("vocab_size", "n_positions", "n_embd", "n_layer", "n_head", "n_inner")),
    ],
)
def test_an_absurd_size_is_refused_with_its_limit(tmp_path, model_type, name):
    with pytest.raises(InputError, match=f"config.json: {name}: is past the limit of"):
        read(tmp_path, model_type, **{name: 10**13})


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"num_hidden_layers": 2000, "num_local_experts": 2000}, "num_local_experts: is past the limit"),
        ({"simplex_diffusion": {"max_length": 8, "num_diffusion_steps": 10**11}}, "num_diffusion_steps: is past the"),
        ({"rope_scaling": {"type": "linear", "factor": 10**400}}, "factor: must be a positive number below"),
        ({"_note": "a" * 10_000_000}, "the file is past the limit"),
    ],
    ids=range(4),
)
def test_sizes_are_limited_together_and_in_nested_fields(tmp_path, changes, expected):
    with pytest.raises(InputError, match=expected):
        read(tmp_path, "mixtral", **changes)


@pytest.mark.parametrize(
    "changes",
    [
        {"r": 10**12},
        {"rank_pattern": {"q_proj": 10**12}},
        {"alpha_pattern": {"q_proj": float("nan")}},
        {"lora_alpha": 1e300},
        {"trainable_token_indices": [10**12]},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_an_absurd_size_of_an_adapter_is_refused(tmp_path, changes):
    folder = shutil.copytree(STORED / "adapter", tmp_path / "adapter")
    edit_json(folder / "adapter_config.json", **changes)
    with pytest.raises(InputError, match=f"{next(iter(changes))}.* adapter_config.json.* past the limit"):
        model_source(SFTConfig(model_name_or_path=STORED / "llama", lora_path=folder))


@pytest.mark.parametrize("given_as", ["model_name_or_path", "lora_path"])
@pytest.mark.parametrize(("name", "field"), [("lora_rank", "r"), ("lora_alpha", "lora_alpha")])
def test_a_key_that_disagrees_with_a_continued_adapter_names_its_value(tmp_path, given_as, name, field):
    folder = shutil.copytree(STORED / "adapter", tmp_path / "adapter")
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(STORED / "llama"))
    own = json.loads((folder / "adapter_config.json").read_text())[field]
    with pytest.raises(InputError, match=f"{name}: is 48.* but the adapter has {own}"):
        model_source(SFTConfig(do_train=True, **{given_as: folder, name: 48}))
    assert model_source(SFTConfig(do_train=True, **{given_as: folder, name: own})).stored


def test_a_gpt2_far_larger_than_its_files_is_refused_before_it_is_built(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(bytes(1000))
    with pytest.raises(InputError, match=r"n_layer make [\d,]+ weights, but the files have 1,000 bytes"):
        read(tmp_path, "gpt2", n_layer=2000)


def test_gpt_oss_trains_its_auxiliary_loss_only_if_the_file_asks(tmp_path):
    weights = [
        read(tmp_path, "gpt_oss", router_aux_loss_coef=0.9, output_router_logits=asks).aux_loss_weight
        for asks in (False, True)
    ]
    assert weights == [0, 0.9]


def test_a_rope_field_that_is_not_implemented_is_named(tmp_path):
    with pytest.raises(InputError, match=r"attn_factor: is not implemented for rope_type yarn, .*attention_factor"):
        read(tmp_path, "qwen3", rope_scaling={"rope_type": "yarn", "factor": 4, "attn_factor": 0.9})


def test_longrope_is_saved_as_transformers_4_takes_it(tmp_path):
    factors = {"short_factor": [1, 1, 2, 2], "long_factor": [1, 2, 3, 4]}
    spec = read(tmp_path, "phi3", rope_parameters={"rope_type": "longrope", "rope_theta": 50, **factors})
    assert (spec.source["rope_theta"], spec.source["rope_scaling"]) == (50, {"type": "longrope", **factors})
