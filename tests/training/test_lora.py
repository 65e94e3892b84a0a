"""LoRA, new tokens and NEFTune, through the trainer and the commands."""

import json
import shutil

import numpy as np
import paddle
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from paddle_sft import InputError, SFTConfig, SFTTrainer, load_model
from paddle_sft.models.layouts import Segments
from paddle_sft.models.parameters import stored_parameters, whole_weights
from paddle_sft.models.shapes import weight_shapes
from paddle_sft.peft.lora import merge_lora
from tests.support import toys
from tests.support.adapters import IDS, IDS_WITH_NEW, NEW_TOKENS, ROWS, logits_of, random_adapter, train_adapter
from tests.support.families import write_family
from tests.support.running import logged, make_trainer
from tests.support.toys import assert_same_tensors, read_weights


def adapter_weights(folder):
    return read_weights(folder, "adapter")


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return toys.write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", ROWS)


@pytest.fixture(scope="module")
def trained(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    return folder, train_adapter(llama, folder, new_special_tokens=NEW_TOKENS, num_train_epochs=3, weight_decay=0.5)


def test_a_new_adapter_changes_nothing(llama):
    np.testing.assert_array_equal(logits_of(llama, lora=True), logits_of(llama))


def weights_of(model):
    return {name: tensor.read() for name, tensor in whole_weights(model, "float32").items()}


def test_only_the_adapter_and_the_new_rows_learn_and_only_they_are_saved(llama, trained):
    folder, trainer = trained
    losses, weights = logged(trainer.state.log_history, "loss"), weights_of(trainer.model)
    assert losses[-1] < losses[0] - 0.3
    for name, array in read_weights(llama).items():
        np.testing.assert_array_equal(weights[name][: len(array)], array, err_msg=name)
    saved = adapter_weights(folder)
    rows = saved.pop("base_model.model.model.embed_tokens.token_adapter.trainable_tokens_delta")
    assert rows.shape == (2, 32)
    assert np.abs(rows[0] - rows[1]).max() > 0.01
    assert len(saved) == 2 * 7 * 2
    assert not read_weights(folder)
    with safe_open(folder / "adapter_model.safetensors", "np") as file:
        assert file.metadata()["paddle_sft_format_version"] == "1"


def test_saved_merged_in_memory_and_merged_by_the_command_are_the_trained_model(llama, trained, command, tmp_path):
    folder, trainer = trained
    expected = logits_of(trainer.model, IDS_WITH_NEW)
    model, tokenizer = load_model(folder)
    assert tokenizer.encode("<a> w7 <b>") == [61, 7, 62]
    np.testing.assert_array_equal(logits_of(model, IDS_WITH_NEW), expected)
    merge_lora(model)
    model.save_pretrained(tmp_path / "in-memory")
    command("merge", model_name_or_path=llama, lora_path=folder, output_dir=tmp_path / "merged")
    assert_same_tensors(read_weights(tmp_path / "in-memory"), read_weights(tmp_path / "merged"), 1e-6)
    for merged in (model, tmp_path / "merged"):
        np.testing.assert_allclose(logits_of(merged, IDS_WITH_NEW), expected, atol=1e-5)
    assert load_model(tmp_path / "merged")[1].encode("<b>") == [62]


def test_every_command_takes_the_adapter(llama, trained, command, rows):
    folder, trainer = trained
    loss, given = trainer.evaluate(ROWS)["eval_loss"], {"model_name_or_path": llama, "lora_path": folder}
    for model in (given, {"lora_path": folder}, {"model_name_or_path": folder}):
        assert command("eval", **model, eval_dataset=rows)["eval_loss"] == pytest.approx(loss)
    scored = command("ppl", "--compare_with", llama, folder, **given, dataset_name_or_path=rows)["results"]
    assert [row["loss"] == pytest.approx(loss) for row in scored] == [True, False, True]
    asking = {"prompt": "w7 w8", "max_new_tokens": 8}
    assert command("generate", **given, **asking) != command("generate", model_name_or_path=llama, **asking)


@pytest.mark.parametrize("settings", [{"recompute": True}, {"max_tokens_per_pass": 20}], ids=str)
@pytest.mark.parametrize("targets", ["all", "layers.1.self_attn.v_proj"])
def test_recomputing_and_slicing_give_the_same_adapter(llama, tmp_path, settings, targets):
    dropout = 0.2 if "recompute" in settings else 0
    for name, changes in {"plain": {}, "changed": settings}.items():
        train_adapter(llama, tmp_path / name, lora_target_modules=targets, lora_dropout=dropout, **changes)
    assert_same_tensors(adapter_weights(tmp_path / "changed"), adapter_weights(tmp_path / "plain"), 1e-6)


def test_recompute_runs_layers_again_although_the_embedding_is_frozen(llama):
    trainer, calls = make_trainer(llama, ROWS, lora=True, recompute=True), []
    trainer.model.model.layers["0"].register_forward_pre_hook(lambda *_: calls.append(1))
    trainer.train()
    assert len(calls) == 2


def test_lora_plus_multiplies_the_rate_of_b_alone(llama, tmp_path):
    # In the first step B is zero, so A moves only by its decay.
    for scale in (1, 4):
        train_adapter(llama, tmp_path / str(scale), lora_plus_scale=scale, max_steps=1, weight_decay=1)
    plain, plus = (adapter_weights(tmp_path / name) for name in "14")
    assert_same_tensors(plus, {name: array * (4 if "lora_B" in name else 1) for name, array in plain.items()}, 1e-7)
    assert all(array.any() for array in plain.values())


def test_a_checkpoint_resumes_bit_for_bit_with_dropout_and_noise(llama, tmp_path):
    noisy = {"lora_dropout": 0.2, "neftune": True}
    settings = {"new_special_tokens": NEW_TOKENS, "lora_plus_scale": 2, "num_train_epochs": 2, "save_steps": 3}
    train_adapter(llama, tmp_path / "whole", **settings, **noisy)
    settings["resume_from_checkpoint"] = tmp_path / "whole" / "checkpoint-3"
    train_adapter(llama, tmp_path / "resumed", **settings, **noisy)
    assert_same_tensors(adapter_weights(tmp_path / "resumed"), adapter_weights(tmp_path / "whole"), 0)
    for change in ({"lora_alpha": 3}, {"lora_rank": 2}, {"lora": False}):
        with pytest.raises(InputError, match="was trained with"):
            train_adapter(llama, tmp_path / "other", **settings, **noisy, **change)


def test_the_best_adapter_is_the_one_that_is_saved(llama, tmp_path, command, rows):
    # The largest loss comes first, so the best is not the last.
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    data = {"dataset_name_or_path": rows, "eval_dataset": rows, "eval_steps": 1, "max_steps": 3, "learning_rate": 1e-2}
    result = command("train", model_name_or_path=llama, output_dir=tmp_path, lora=True, **data, **best)
    assert result["best_step"] == 1
    assert_same_tensors(adapter_weights(tmp_path), adapter_weights(tmp_path / "checkpoint-1"), 0)
    assert command("eval", lora_path=tmp_path, eval_dataset=rows)["eval_loss"] == pytest.approx(result["eval_loss"])
    again = command("train", tmp_path / "run_config.yaml", output_dir=tmp_path / "again")
    assert again["eval_loss"] == result["eval_loss"]


def test_training_goes_on_from_an_adapter_and_may_add_tokens(llama, trained, tmp_path):
    folder, first = trained
    trainer = train_adapter(llama, tmp_path, lora=None, lora_path=folder, new_special_tokens="<c>,<a>", learning_rate=0)
    assert trainer.model.adapter.spec.token_rows == {"model.embed_tokens.weight": [61, 62, 63]}
    np.testing.assert_allclose(logits_of(tmp_path)[:, :63], logits_of(first.model), atol=1e-6)


@pytest.mark.parametrize("spare_rows", [0, 1, 5])
def test_new_tokens_start_as_the_mean_row_and_are_trained_without_lora(tmp_path, spare_rows):
    base = toys.write_model(tmp_path / "base", vocab_size=toys.VOCAB + spare_rows)
    start = weights_of(load_model(base, new_special_tokens=NEW_TOKENS)[0])
    train_adapter(base, tmp_path / "out", lora=None, new_special_tokens=NEW_TOKENS)
    for table in ("model.embed_tokens.weight", "lm_head.weight"):
        old = read_weights(base)[table][: toys.VOCAB]
        np.testing.assert_allclose(start[table][:63], [*old, old.mean(0), old.mean(0)], atol=1e-6)
        assert len(start[table]) == max(63, toys.VOCAB + spare_rows)
        assert np.abs(read_weights(tmp_path / "out")[table] - start[table])[61:63].max(1).min() > 1e-3
    assert load_model(tmp_path / "out")[1].decode([61, 7], skip_special_tokens=True) == "w7"


def test_neftune_noise_is_bounded_by_each_rows_own_length_and_only_in_training(llama):
    model, seen = make_trainer(llama, neftune_noise_alpha=8).model, []
    model.model.layers["0"].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].numpy()))
    for mode in (model.train, model.eval):
        mode()
        model(paddle.to_tensor(IDS), Segments([2, 8]))
    np.testing.assert_array_equal(seen[1], read_weights(llama)["model.embed_tokens.weight"][IDS])
    for noise, length in zip(np.split(seen[0] - seen[1], [2]), (2, 8), strict=True):
        bound = 8 / np.sqrt(length * 32)
        assert -bound <= noise.min() < -0.7 * bound < 0.7 * bound < noise.max() <= bound


def test_a_model_and_an_adapter_replace_each_other_in_a_folder(llama, tmp_path):
    for lora in (False, True, False):
        train_adapter(llama, tmp_path, lora=lora, overwrite_output_dir=True)
        assert (bool(adapter_weights(tmp_path)), bool(read_weights(tmp_path))) == (lora, not lora)
        assert (tmp_path / "adapter_config.json").exists() == lora != (tmp_path / "config.json").exists()


def test_a_trainer_that_is_asked_for_lora_refuses_a_plain_model(llama):
    model, tokenizer = load_model(llama)
    with pytest.raises(InputError, match="lora: takes effect as the model loads"):
        SFTTrainer(model=model, tokenizer=tokenizer, args=SFTConfig(lora=True), train_dataset=ROWS)


def test_shapes_without_paddle_are_those_of_the_model(llama, mixtral, tmp_path):
    for folder in (llama, mixtral, toys.write_model(tmp_path, model_type="qwen3", architectures=["Qwen3ForCausalLM"])):
        model = load_model(folder)[0]
        assert weight_shapes(model.architecture) == {name: s.shape for name, s in stored_parameters(model).items()}


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"lora": True, "lora_target_modules": "q_proj,query"}, "query matches no linear layer"),
        ({"lora": True, "lora_target_modules": "proj"}, "proj matches no linear layer"),
        ({"lora": True, "lora_target_modules": "*_proj"}, "not a valid pattern"),
        ({"lora_r": 4}, "lora_rank: has no effect without LoRA"),
        ({"lora": True, "use_dora": True}, "use_dora: is not supported"),
        ({"lora_path": "no/such/folder"}, "lora_path: there is no folder"),
        ({"lora_path": "BASE"}, "has no adapter_config.json"),
        ({"lora_path": "ADAPTER", "lora_rank": 4}, "lora_rank: is 4, but the adapter has 8"),
        ({"lora_path": "ADAPTER", "lora_target": "q_proj"}, "names other layers"),
        ({"lora_path": "ADAPTER", "lora": False}, "merge"),
        ({"lora": True, "output_dir": "BASE", "overwrite_output_dir": True}, "never replaces what it reads"),
        ({"lora": True, "output_dir": "ADAPTER"}, "overwrite_output_dir"),
    ],
)
def test_bad_keys(llama, trained, rows, refusal, tmp_path, settings, complaint):
    settings = {name: {"BASE": llama, "ADAPTER": trained[0]}.get(value, value) for name, value in settings.items()}
    common = {"model_name_or_path": llama, "dataset_name_or_path": rows, "output_dir": tmp_path}
    assert complaint in refusal("train", **{**common, **settings})


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"use_dora": True}, "use_dora: True is not implemented"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"r": 4}, "has the shape"),
        ({"base_model_name_or_path": "/moved/away"}, "give it as model_name_or_path"),
    ],
)
def test_bad_adapter_configs(trained, refusal, tmp_path, changes, complaint):
    folder = shutil.copytree(trained[0], tmp_path / "adapter")
    toys.edit_json(folder / "adapter_config.json", **changes)
    assert complaint in refusal("merge", lora_path=folder, output_dir=tmp_path / "out")


def test_bad_merges(llama, mixtral, trained, refusal, tmp_path):
    folder, out = shutil.copytree(trained[0], tmp_path / "adapter"), tmp_path / "out"
    assert "lora_path: is missing" in refusal("merge", model_name_or_path=llama, output_dir=out)
    assert "no place in the model" in refusal("merge", model_name_or_path=mixtral, lora_path=folder, output_dir=out)
    for place in (llama, folder):
        assert "never replaces what it reads" in refusal(
            "merge", lora_path=folder, output_dir=place, overwrite_output_dir=True
        )
    file = folder / "adapter_model.safetensors"
    save_file(load_file(file), file, metadata={"paddle_sft_format_version": "3"})
    assert "upgrade paddle_sft" in refusal("merge", lora_path=folder, output_dir=out)
    file.write_bytes(file.read_bytes()[:-9])
    assert "damaged" in refusal("merge", lora_path=folder, output_dir=out)
    assert not out.exists()
    assert json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"] == str(llama)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt_oss", {"rslora": True, "lora_alpha": 0.7, "lora_dropout": 0.2}),
        ("deepseek_v3", {"optim": "lomo", "lora_target_modules": "up_proj,gate"}),
    ],
    ids=str,
)
def test_an_adapter_on_stacked_experts_resumes_bit_for_bit(tmp_path, family, settings):
    base = write_family(tmp_path / "base", family)
    train_adapter(base, tmp_path / "whole", save_steps=1, **settings)
    train_adapter(base, tmp_path / "resumed", resume_from_checkpoint=tmp_path / "whole" / "checkpoint-1", **settings)
    assert_same_tensors(adapter_weights(tmp_path / "resumed"), adapter_weights(tmp_path / "whole"), 0)
    with safe_open(tmp_path / "whole" / "adapter_model.safetensors", "np") as file:
        assert file.metadata()["paddle_sft_format_version"] == "2"


@pytest.mark.parametrize("optim", ["adamw", "lomo"])
def test_a_routers_choice_bias_stays_as_it_was_through_training_and_merging(command, tmp_path, optim):
    base, name = write_family(tmp_path / "base", "glm4_moe"), "model.layers.1.mlp.gate.e_score_correction_bias"
    model = train_adapter(base, tmp_path / "adapter", optim=optim, max_steps=1, save_dtype="bfloat16").model
    command("merge", lora_path=tmp_path / "adapter", output_dir=tmp_path / "merged", save_dtype="bfloat16")
    merge_lora(model)
    model.save_pretrained(tmp_path / "in-memory", "bfloat16")
    for folder in ("merged", "in-memory"):
        np.testing.assert_array_equal(read_weights(tmp_path / folder)[name], read_weights(base)[name], strict=True)


def test_mixtrals_adapter_has_matrices_for_each_expert_in_the_first_format(mixtral, tmp_path):
    random_adapter(mixtral, tmp_path)
    with safe_open(tmp_path / "adapter_model.safetensors", "np") as file:
        assert file.metadata()["paddle_sft_format_version"] == "1"
    assert "base_model.model.model.layers.1.block_sparse_moe.experts.2.w3.lora_B.weight" in adapter_weights(tmp_path)
    targets = json.loads((tmp_path / "adapter_config.json").read_text())["target_modules"]
    assert targets == ["q_proj", "k_proj", "v_proj", "o_proj", "gate", "w1", "w3", "w2"]


def test_what_peft_cannot_hold_of_stacked_experts_is_refused(refusal, rows, tmp_path):
    base = write_family(tmp_path / "base", "qwen3_moe")
    given = {"model_name_or_path": base, "output_dir": tmp_path / "out"}
    complaint = refusal("train", **given, dataset_name_or_path=rows, lora=True, lora_target_modules="experts.0.up_proj")
    assert "names only some of model.layers.1.mlp.experts" in complaint
    random_adapter(base, tmp_path / "adapter")
    toys.edit_json(tmp_path / "adapter" / "adapter_config.json", rank_pattern={"gate_up_proj": 6})
    assert "experts.base_layer.lora_A.weight has the shape" in refusal("merge", **given, lora_path=tmp_path / "adapter")
    toys.edit_json(tmp_path / "adapter" / "adapter_config.json", peft_version="0.18.1")
    assert "not 0.18.1; merge the adapter" in refusal("merge", **given, lora_path=tmp_path / "adapter")
