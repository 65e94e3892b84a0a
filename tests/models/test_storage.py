"""On a CPU, frozen weights stay in their file's 16 bits. Widening is exact, so results are those of float32."""

import ml_dtypes
import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file

from paddle_sft import load_model
from paddle_sft.loading import precision, source
from paddle_sft.models import parameters
from paddle_sft.models.modules import head
from paddle_sft.objectives.diffusion.tables import whole_tables
from paddle_sft.peft.lora import merge_lora
from tests.support import toys
from tests.support.running import logged, make_trainer

ROWS, IDS = toys.random_rows(4), [[5, 9, 2, 30, 11]]
NEW_TOKEN = {"lora": True, "new_special_tokens": ["<new>"]}


@pytest.fixture(autouse=True)
def float32_matmuls(monkeypatch):
    monkeypatch.setattr(precision, "_has_bfloat16_matmul", lambda: False)


@pytest.fixture(scope="module", params=["bfloat16", "float16"])
def dtype(request):
    return request.param


@pytest.fixture(scope="module")
def folder(tmp_path_factory, dtype):
    changes = {"tie_word_embeddings": dtype == "bfloat16", "attention_bias": True}
    return toys.write_model(tmp_path_factory.mktemp(dtype), stored_as=dtype, **changes)


def types(model):
    return {name: str(weight.dtype).removeprefix("paddle.") for name, weight in model.named_parameters()}


def logits(model):
    with paddle.no_grad():
        return model(paddle.to_tensor(IDS)).numpy()


def test_only_frozen_matrices_and_tables_keep_the_type_of_the_file(folder, dtype, llama):
    for settings in ({"lora": True}, {"do_train": False}):
        model, _ = load_model(folder, bf16=True, **settings)
        for name, weight in model.named_parameters():
            assert types(model)[name] == (dtype if weight.ndim == 2 and ".lora_" not in name else "float32")
        np.testing.assert_allclose(logits(model), logits(load_model(folder)[0]), atol=1e-5)
    for path, settings in ((folder, {}), (folder, {"lora": True, "optim": "lomo"}), (llama, {"lora": True})):
        assert set(types(load_model(path, bf16=True, **settings)[0]).values()) == {"float32"}


@pytest.mark.parametrize("case", ["lora", "new token", "unfrozen", "loaded to evaluate"])
def test_training_and_saving_give_what_float32_does(folder, tmp_path, case, monkeypatch):
    monkeypatch.setattr(head, "LOGITS_PER_CHUNK", 1000)
    settings = {"new token": NEW_TOKEN, "loaded to evaluate": {}}.get(case, {"lora": True})
    results = []
    for bf16 in (False, True):
        trainer = make_trainer(folder, ROWS, bf16=bf16, max_steps=2, **settings)
        if case == "unfrozen":
            trainer.model.lm_head.weight.stop_gradient = False
        if case == "loaded to evaluate":
            model, tokenizer = load_model(folder, bf16=bf16, do_train=False)
            trainer = type(trainer)(model=model, tokenizer=tokenizer, args=trainer.config, train_dataset=ROWS)
        trainer.train()
        trainer.model.save_pretrained(saved := tmp_path / str(bf16))
        merge_lora(trainer.model)
        trainer.model.eval()
        history = [logged(trainer.state.log_history, name) for name in ("loss", "grad_norm")]
        results.append({"history": history, "merged": logits(trainer.model), **load_file(*saved.glob("*.safetensors"))})
    assert results[0].keys() == results[1].keys()
    for name, expected in results[0].items():
        np.testing.assert_allclose(results[1][name], expected, atol=5e-5, err_msg=name)


def test_a_new_tokens_row_acts_as_if_it_were_in_the_table(folder, monkeypatch):
    monkeypatch.setattr(head, "LOGITS_PER_CHUNK", 200)
    found = []
    for bf16 in (False, True):
        model, tokenizer = load_model(folder, bf16=bf16, **NEW_TOKEN)
        # A table that is trained is copied, with the rows put in.
        model.lm_head.weight.stop_gradient = bf16
        rows = model.lm_head.token_adapter.trainable_tokens_delta
        rows.set_value(np.random.default_rng(0).normal(size=rows.shape).astype("float32"))
        ids = paddle.to_tensor([[5, *tokenizer.encode("<new>"), 9, 4]])
        loss, scores = model(ids, labels=ids.roll(-1))
        hidden = paddle.to_tensor(np.random.default_rng(1).normal(size=[ids.size, rows.shape[0]]).astype("float32"))
        (loss + model.lm_head(hidden, ids[0])[0].sum()).backward()
        found.append([scores, rows.grad, model.model.layers["0"].mlp.up_proj.lora_B.weight.grad])
    for ours, expected in zip(found[1], found[0], strict=True):
        np.testing.assert_allclose(ours.numpy(), expected.numpy(), atol=2e-5)
    tables = whole_tables(model)
    with paddle.no_grad():
        np.testing.assert_allclose(tables.logits(hidden), model.lm_head(hidden), atol=1e-5)
        one_hot = paddle.nn.functional.one_hot(ids[0], model.architecture.vocab_size)
        np.testing.assert_allclose(tables.embedded(one_hot), model.model.embed_tokens(ids[0]), atol=1e-5)


def test_a_table_is_read_in_blocks_also_when_it_grows(folder, dtype, monkeypatch):
    stored = load_file(folder / "model.safetensors")["model.embed_tokens.weight"]
    assert stored.dtype == (ml_dtypes.bfloat16 if dtype == "bfloat16" else np.float16)
    for module in (parameters, source):
        monkeypatch.setattr(module, "TABLE_VALUES_AT_ONCE", 7 * stored.shape[1])
    read, sizes = source.ModelFiles.read, []

    def watched(files, name, index=None):
        array = read(files, name, index)
        sizes.extend([len(array)] * (name in parameters.TABLES))
        return array

    monkeypatch.setattr(source.ModelFiles, "read", watched)
    model, tokenizer = load_model(folder, new_special_tokens=["<new>"])
    table, new = model.model.embed_tokens.weight.numpy(), tokenizer.encode("<new>")[-1]
    assert max(sizes) == 7
    np.testing.assert_array_equal(table[:new], stored[:new].astype("float32"))
    np.testing.assert_allclose(table[new], table[:new].mean(0), atol=1e-6)


@pytest.mark.parametrize("way", ["load_checkpoint", "set_state_dict"])
def test_float32_values_are_not_rounded_into_a_16_bit_weight(folder, tmp_path, way):
    (trainer := make_trainer(folder, ROWS, max_steps=1, learning_rate=1e-4)).train()
    trainer.model.save_pretrained(tmp_path)
    model, _ = load_model(folder, bf16=True, do_train=False)
    getattr(model, way)(tmp_path if way == "load_checkpoint" else trainer.model.state_dict())
    for ours, tuned in zip(model.parameters(), trainer.model.parameters(), strict=True):
        np.testing.assert_array_equal(ours.numpy(), tuned.numpy())


def test_a_loop_of_ones_own_can_widen_the_model(folder):
    model, _ = load_model(folder, bf16=True, do_train=False)
    before = logits(model)
    model.float()
    assert set(types(model).values()) == {"float32"}
    np.testing.assert_allclose(logits(model), before, atol=1e-5)
