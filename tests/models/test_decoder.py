import shutil

import numpy as np
import paddle
import pytest
from safetensors.numpy import save_file

from paddle_sft import InputError, PackedDataset, load_model
from paddle_sft.models.layouts import Segments
from tests.support.running import make_trainer
from tests.support.toys import assert_same_tensors, edit_json, read_weights


@pytest.fixture
def copy(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "copy")


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_packed_rows_do_not_see_each_other(request, family):
    model, tokenizer = load_model(request.getfixturevalue(family))

    def second_rows_logits(first_row):
        (pack,) = PackedDataset([{"text": first_row}, {"text": "w7 w8"}], tokenizer, no_shuffle=True)
        layout = Segments(pack["lengths"].tolist())
        assert pack["position_ids"].tolist() == layout.positions.tolist() == [0, 1, 2, 3, 0, 1, 2, 3]
        assert pack["labels"][4] == -100
        return model(paddle.to_tensor(pack["input_ids"]), layout).numpy()[4:]

    alone = model(paddle.to_tensor([1, 7, 8, 2])).numpy()
    for first_row in ("w5 w6", "w9 w9"):
        np.testing.assert_allclose(second_rows_logits(first_row), alone, rtol=0, atol=1e-5)


def test_a_very_unlikely_token_costs_its_whole_loss(llama):
    trainer = make_trainer(llama)
    norm = trainer.model.model.norm.weight
    norm.set_value(norm * 200)
    logits = trainer.model(paddle.to_tensor([1, 5, 6])).numpy().astype(np.float64)
    losses = np.logaddexp.reduce(logits, axis=1) - logits[[0, 1, 2], [5, 6, 2]]
    assert losses.max() > 100
    assert trainer.evaluate([{"text": "w5 w6"}])["eval_loss"] == pytest.approx(losses.mean(), rel=1e-5)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"model_type": "gemma"}, "model_type: 'gemma' is not one of llama, mistral"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures: .* is not supported"),
        ({"hidden_act": "gelu"}, "hidden_act: 'gelu' is not implemented"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping: 50.0 is not implemented"),
        ({"sliding_window": 4}, "sliding_window: 4 is not implemented for llama"),
        ({"quantization_config": {"bits": 4}}, "quantization_config: .* is not implemented"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "rope_type: 'dynamic' is not one of"),
        ({"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"hidden_size": "wide"}, "config.json: hidden_size: "),
        ({"vocab_size": 50}, r"has the shape \[61, 32\], not \[50, 32\]"),
        ({"num_hidden_layers": 3}, "tensors are missing, the first being model.layers.2"),
        ({"attention_bias": False}, "8 tensors have no place in the model"),
        ({"intermediate_size": 40}, r"has the shape \[48, 32\], not \[40, 32\]"),
    ],
)
def test_a_config_that_we_would_compute_wrongly_is_refused(copy, changes, expected):
    edit_json(copy / "config.json", **changes)
    with pytest.raises(InputError, match=expected):
        load_model(copy)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "config.json"])
def test_a_cut_or_missing_file_is_named(copy, name):
    (copy / name).write_bytes((copy / name).read_bytes()[:-20])
    with pytest.raises(InputError, match=name):
        load_model(copy)
    (copy / name).unlink()
    with pytest.raises(InputError, match=name):
        load_model(copy)


def test_a_tied_head_may_be_stored_but_must_equal_the_embedding(copy):
    weights = read_weights(copy)
    save_file({**weights, "lm_head.weight": weights["model.embed_tokens.weight"].copy()}, copy / "model.safetensors")
    model, _ = load_model(copy)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    save_file({**weights, "lm_head.weight": weights["model.embed_tokens.weight"] * 2}, copy / "model.safetensors")
    with pytest.raises(InputError, match="differs from the embedding"):
        load_model(copy)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_weights_are_saved_in_save_dtype(mixtral, tmp_path, dtype):
    make_trainer(mixtral, save_dtype=dtype).save_model(tmp_path)
    saved = read_weights(tmp_path)
    assert {str(array.dtype) for array in saved.values()} == {dtype}
    expected = {name: array.astype(dtype).astype(np.float32) for name, array in read_weights(mixtral).items()}
    assert_same_tensors({name: array.astype(np.float32) for name, array in saved.items()}, expected, 0)
