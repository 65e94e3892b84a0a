"""Training a part of a model, and whole modules beside an adapter."""

import re

import numpy as np
import paddle
import pytest

from paddle_sft import InputError, SFTConfig, SFTTrainer, load_model
from paddle_sft.loading.description import model_source
from paddle_sft.models.shapes import weight_shapes
from tests.support import families, toys
from tests.support.checkpoints import read_state
from tests.support.running import make_trainer
from tests.support.toys import assert_same_tensors, read_weights

ROWS = toys.random_rows(4, longest=8)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return toys.write_model(tmp_path_factory.mktemp("base"), num_hidden_layers=3, tie_word_embeddings=True)


def train(base, folder, **settings):
    settings = {"per_device_train_batch_size": 2, "save_steps": 1, "weight_decay": 0.1, **settings}
    make_trainer(base, ROWS, output_dir=folder, **settings).train()
    return read_weights(folder, "adapter" if "lora" in settings else "model")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"trainable_modules": "mlp,norm"}, r"\.mlp\.|model\.norm"),
        ({"trainable_modules": r"layers.1,.*\.0\..*[qk]_proj"}, r"\.1\.|0\.self_attn\.[qk]"),
        ({"trainable_modules": "lm_head"}, "embed_tokens"),
        ({"trainable_modules": "", "lora_modules_to_save": ""}, "."),
        ({"freeze_modules": "embed_tokens"}, "layers|norm"),
        ({"trainable_modules": "mlp", "freeze_modules": "up_proj"}, "gate_proj|down_proj"),
        ({"freeze_trainable_layers": 1}, r"\.2\."),
        ({"freeze_trainable_layers": -1}, r"\.0\."),
        ({"freeze_trainable_layers": 9}, "layers"),
        ({"freeze_trainable_layers": 0, "freeze_extra_modules": "norm"}, r"model\.norm"),
        ({"finetuning_type": "freeze", "freeze_trainable_modules": "all"}, r"\.[12]\."),
        ({"finetuning_type": "freeze", "freeze_trainable_layers": 1, "freeze_trainable_modules": "mlp"}, r"2\.mlp"),
        ({"lora": True, "additional_target": "norm,layers.0.mlp"}, r"model\.norm|0\.mlp"),
    ],
    ids=str,
)
def test_the_keys_choose_these_weights(base, settings, expected):
    source = model_source(SFTConfig(model_name_or_path=base, **settings))
    names = weight_shapes(source.architecture)
    assert list(filter(source.trains, names)) == [name for name in names if re.search(expected, name)]


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"trainable_modules": "mlp,proj"}, "trainable_modules: proj matches no module.*q_proj"),
        ({"freeze_modules": "layers.3"}, "freeze_modules: layers.3 matches no module"),
        ({"freeze_modules": "("}, "freeze_modules: .* is not a valid pattern"),
        ({"freeze_modules": "model"}, "freeze_modules: leaves no weight"),
        ({"freeze_trainable_layers": 0}, "freeze_trainable_layers: leaves no weight"),
        ({"freeze_trainable_modules": "mlp"}, "no effect without freeze_trainable_layers"),
        ({"freeze_trainable_layers": 1, "freeze_trainable_modules": "norm"}, "matches no module of those layers"),
        ({"freeze_trainable_layers": 1, "lora": True}, "is for a run without LoRA"),
        ({"freeze_trainable_layers": 1, "new_special_tokens": "<a>"}, "new_special_tokens: could not be learned"),
        ({"lora_modules_to_save": "norm"}, "no effect without LoRA"),
        ({"lora_modules_to_save": "head", "lora": True}, "lora_modules_to_save: head matches no module"),
        ({"lora_modules_to_save": "layers", "lora": True}, "leaves LoRA no layer"),
    ],
    ids=str,
)
def test_a_bad_choice_is_refused_from_the_config_alone(base, settings, complaint):
    with pytest.raises(InputError, match=complaint):
        model_source(SFTConfig(model_name_or_path=base, **settings))


def test_a_model_that_was_loaded_without_the_keys_is_refused(base):
    model, tokenizer = load_model(base)
    with pytest.raises(InputError, match="freeze_modules: takes effect as the model loads"):
        SFTTrainer(model=model, tokenizer=tokenizer, args=SFTConfig(freeze_modules="mlp"), train_dataset=ROWS)


def test_frozen_weights_stay_have_no_state_and_a_run_resumes_only_with_the_same(base, tmp_path):
    start, tuned = read_weights(base), train(base, tmp_path / "a", freeze_trainable_layers=1)
    changed = {name for name in start if not np.array_equal(start[name], tuned[name])}
    assert changed == {name for name in start if ".2." in name}
    assert {name.partition("/")[2] for name in read_state(tmp_path / "a/checkpoint-1")} == changed
    resuming = {"resume_from_checkpoint": tmp_path / "a/checkpoint-1"}
    assert_same_tensors(train(base, tmp_path / "b", trainable_modules="layers.2", **resuming), tuned, 0)
    for other in ({}, {"trainable_modules": "layers.2.mlp"}):
        with pytest.raises(InputError, match="other weights frozen"):
            train(base, tmp_path / "c", **other, **resuming)


def test_modules_beside_an_adapter_are_trained_and_resume(base, tmp_path):
    settings = {"lora": True, "lora_modules_to_save": "lm_head,down_proj", "new_special_tokens": "<a>"}
    tuned, name = train(base, tmp_path / "a", **settings), "model.layers.0.mlp.down_proj.weight"
    assert not np.array_equal(tuned[f"base_model.model.{name}"], read_weights(base)[name])
    assert not [name for name in tuned if "down_proj.lora" in name or "token_adapter" in name]
    settings["resume_from_checkpoint"] = tmp_path / "a/checkpoint-1"
    assert_same_tensors(train(base, tmp_path / "b", **settings), tuned, 0)
    with pytest.raises(InputError, match="other weights frozen"):
        train(base, tmp_path / "c", **settings | {"lora_modules_to_save": "lm_head,down_proj,norm"})
    with pytest.raises(InputError, match="which the adapter has an update for"):
        load_model(tmp_path / "a", lora_modules_to_save="up_proj")


@pytest.mark.parametrize("recompute", [False, True])
def test_the_backward_pass_ends_at_the_lowest_trained_layer(base, recompute):
    trainer, asks = make_trainer(base, ROWS, trainable_modules="layers.1", recompute=recompute), []
    for index, layer in trainer.model.model.layers.items():
        layer.register_forward_post_hook(lambda _, __, output, at=index: asks.append((at, not output.stop_gradient)))
    trainer.train()
    assert [asked for index, asked in asks if index == "0"] == [False]
    assert asks.count(("1", True)) == 1


def gradients(model, recompute):
    """Of a pass with the model's weights frozen as they are."""
    model.enable_recompute = recompute
    ids = paddle.to_tensor([[1, 7, 9, 30, 4, 12]])
    model(ids, labels=ids)[0].backward()
    found = {name: weight.grad.numpy() for name, weight in model.named_parameters() if weight.grad is not None}
    model.clear_gradients(set_to_zero=False)
    return found


@pytest.mark.parametrize("family", ["gpt_oss", "opt-like-350m"])
def test_any_one_module_gets_the_gradient_that_it_has_in_full_tuning(family, tmp_path):
    model, _ = load_model(families.write_family(tmp_path, family))
    model.train()
    expected = gradients(model, recompute=False)
    largest = max(np.abs(gradient).max() for gradient in expected.values())
    for chosen in {re.sub(r"\d+", "", name): name for name in expected}.values():
        for name, weight in model.named_parameters():
            weight.stop_gradient = name != chosen
        for recompute in (False, True):
            assert_same_tensors(gradients(model, recompute), {chosen: expected[chosen]}, 1e-5 * largest)
