"""What only these two have: borrowed keys and values, inputs for each layer, and learned positions."""

import json

import numpy as np
import paddle
import pytest

from paddle_sft import InputError, load_model
from paddle_sft.inference.kv_cache import KVCache
from paddle_sft.models.families import parse_architecture
from paddle_sft.models.layouts import SharedPrefixes
from tests.support import toys
from tests.support.adapters import IDS_WITH_NEW, NEW_TOKENS, logits_of
from tests.support.families import config_of, write_family
from tests.support.layouts import contents, rewrite, tensors_in


def test_a_cache_holds_borrowed_keys_and_values_once(tmp_path):
    model, _ = load_model(write_family(tmp_path, "gemma4_text"))
    prompts = SharedPrefixes([np.array([1, 7, 8])])
    cache = KVCache(prompts)
    with model.evaluating():
        model(paddle.to_tensor(prompts.ids), cache)
    assert list(cache._layers) == [0, 1]


def test_the_unused_keys_of_layers_that_borrow_are_saved_again(tmp_path):
    folder = write_family(tmp_path / "model", "gemma4_text")
    expected = logits_of(folder)
    rewrite(folder, {**tensors_in(folder), "model.layers.3.self_attn.k_proj.weight": np.ones((24, 32), np.float32)})
    load_model(folder)[0].save_pretrained(tmp_path / "saved")
    np.testing.assert_array_equal(logits_of(folder), expected)
    assert contents(tmp_path / "saved") == contents(folder)


def test_new_tokens_get_rows_in_both_of_gemmas_embeddings(tmp_path):
    folder = write_family(tmp_path / "model", "gemma4_text")
    model, tokenizer = load_model(folder, new_special_tokens=NEW_TOKENS)
    model.save_pretrained(tmp_path / "saved")
    tokenizer.save_pretrained(tmp_path / "saved")
    config = json.loads((tmp_path / "saved" / "config.json").read_text())
    assert config["vocab_size_per_layer_input"] == config["vocab_size"] == toys.VOCAB + len(NEW_TOKENS)
    np.testing.assert_array_equal(logits_of(tmp_path / "saved", IDS_WITH_NEW), logits_of(model, IDS_WITH_NEW))
    np.testing.assert_allclose(logits_of(model)[:, : toys.VOCAB], logits_of(folder), atol=1e-5)


def test_opt_is_read_and_saved_without_the_prefix_of_its_head(tmp_path):
    """As opt-350m is published."""
    folder = write_family(tmp_path / "model", "opt-like-350m")
    expected = logits_of(folder)
    rewrite(folder, {name.removeprefix("model."): array for name, array in tensors_in(folder).items()})
    toys.edit_json(folder / "config.json", prefix="</s>", init_std=0.02, layerdrop=0.0, activation_dropout=0.0)
    load_model(folder)[0].save_pretrained(tmp_path / "saved")
    np.testing.assert_array_equal(logits_of(folder), expected)
    assert contents(tmp_path / "saved") == contents(folder)


def test_a_row_past_the_learned_positions_is_refused(tmp_path):
    model, _ = load_model(write_family(tmp_path, "opt", max_position_embeddings=6))
    assert len(logits_of(model, [7] * 6)) == 6
    with pytest.raises(InputError, match="7 tokens is past its 6 positions"):
        logits_of(model, [7] * 7)


@pytest.mark.parametrize(
    ("family", "name", "value"),
    [
        ("gemma4_text", "use_bidirectional_attention", "all"),
        ("gemma4_text", "num_kv_shared_layers", 3),
        ("gemma4_text", "vocab_size_per_layer_input", 50),
        ("gemma4_text", "enable_moe_block", True),
        ("gemma4_text", "per_layer_config", {"1": {"intermediate_size": 8}}),
        ("gemma4_text", "per_layer_config", {"1": {"head_dim": 8}}),
        ("gemma4_text", "per_layer_config", {"4": {"head_dim": 8}}),
        ("gemma4_text", "rope_parameters", {"rope_theta": 100.0}),
        ("gemma4_text-experts", "top_k_experts", 6),
        ("opt", "layerdrop", 0.1),
        ("opt", "layer_norm_elementwise_affine", False),
        ("opt", "activation_function", "silu"),
    ],
)
def test_a_field_that_is_not_computed_is_refused_by_name(family, name, value):
    with pytest.raises(InputError, match=f"^{name}: "):
        parse_architecture({**config_of(family), name: value})


@pytest.mark.parametrize(
    ("family", "settings", "words"),
    [
        ("gemma4_text", {"objective": "simplex_diffusion"}, "hidden_size_per_layer_input"),
        ("opt-like-350m", {"objective": "simplex_diffusion"}, "word_embed_proj_dim"),
        ("gemma4_text", {"lora": True, "new_special_tokens": NEW_TOKENS}, "cannot add tokens"),
    ],
)
def test_a_pair_that_cannot_work_is_refused_before_the_weights_are_read(tmp_path, family, settings, words):
    (write_family(tmp_path, family) / "model.safetensors").unlink()
    with pytest.raises(InputError, match=words):
        load_model(tmp_path, **settings)
