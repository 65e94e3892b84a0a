"""Each family, as saved by transformers 4 and 5: the same logits, answers and training, and a folder it reloads."""

import numpy as np
import paddle
import pytest

from paddle_sft import PackedDataset, generate, load_model
from paddle_sft.formats import tensor_writing
from paddle_sft.kernels import attention
from tests.support import toys
from tests.support.families import CASES, config_of
from tests.support.running import logged, make_trainer

PROMPT = toys.words(*np.random.default_rng(1).integers(5, toys.VOCAB, 90))
ROWS = toys.random_rows(9)
each_case = pytest.mark.parametrize("name", CASES)


@pytest.fixture(scope="module", params=[4, 5], ids=["transformers4", "transformers5"])
def major(request):
    return request.param


@pytest.fixture(scope="module")
def names(major, request):
    """Of the cases that were selected."""
    selected = [item.callspec.params for item in request.session.items if item.path == request.path]
    return list(dict.fromkeys(params["name"] for params in selected if params["major"] == major))


@pytest.fixture(scope="module")
def made(major, names, ask_transformers, tmp_path_factory, tokenizer):
    folder, ids = tmp_path_factory.mktemp("made"), tokenizer.encode(f"<s> user {PROMPT} assistant")
    cases = {
        name: {
            "config": config_of(name),
            "dtype": name.split("-")[-1] if name.endswith("16") else "float32",
            "shard_size": "20KB" if name.endswith("sharded") else "1GB",
        }
        for name in names
    }
    results = ask_transformers("make_models", major, folder=folder, cases=cases, ids=ids)
    assert all(len(list((folder / name).glob("*.safetensors"))) > 1 for name in names if name.endswith("sharded"))
    return {name: {"folder": toys.write_tokenizer(folder / name), "ids": ids, **results[name]} for name in names}


@pytest.fixture(scope="module")
def trained(major, made, ask_transformers, tmp_path_factory, tokenizer):
    ours, cases = {}, {}
    for name in made:
        cases[name] = {"start": made[name]["folder"], "saved": tmp_path_factory.mktemp("saved")}
        settings = {"no_shuffle": True, "lr_scheduler_type": "constant", "weight_decay": 0.1}
        trainer = make_trainer(
            made[name]["folder"], ROWS, output_dir=cases[name]["saved"], per_device_train_batch_size=3, **settings
        )
        with pytest.MonkeyPatch.context() as patch:
            if name.endswith("sharded"):
                patch.setattr(tensor_writing, "SHARD_BYTES", 20_000)
            trainer.train()
        ours[name] = {"history": trainer.state.log_history, "loss": trainer.evaluate(ROWS[:3])["eval_loss"]}
    rows = [{key: row[key].tolist() for key in row} for row in PackedDataset(ROWS, tokenizer, packing=False)]
    chat = [{"role": "user", "content": "w5"}, {"role": "assistant", "content": "w6"}]
    theirs = ask_transformers("train_and_reload", major, cases=cases, steps=[rows[:3], rows[3:6], rows[6:]], chat=chat)
    return {name: (ours[name], theirs[name]) for name in made}


@each_case
@pytest.mark.parametrize("portable_block", [None, 1024, 16])
def test_logits_match(made, name, portable_block, monkeypatch):
    model, _ = load_model(made[name]["folder"])
    if portable_block:
        monkeypatch.setattr(attention, "QUERY_BLOCK", portable_block)
        monkeypatch.setattr(attention.attend, "_approved", {})
    logits = model(paddle.to_tensor([made[name]["ids"]]))[0].numpy()
    np.testing.assert_allclose(logits, made[name]["logits"], rtol=0, atol=1e-5)


@each_case
def test_greedy_answers_match(made, name):
    model, tokenizer = load_model(made[name]["folder"])
    answer, _ = generate(model, tokenizer, [PROMPT, "w5"], max_new_tokens=12)
    assert answer == tokenizer.decode(made[name]["greedy"], skip_special_tokens=True)


@each_case
def test_training_matches_step_by_step(trained, name):
    ours, theirs = trained[name]
    for metric in ("loss", "grad_norm", *["aux_loss"] * ("router_aux_loss_coef" in CASES[name])):
        assert logged(ours["history"], metric) == pytest.approx(logged(theirs["steps"], metric), abs=1e-4)
    assert theirs["weight_gap"] < 1e-4


@each_case
def test_transformers_reloads_our_model_with_the_same_loss_and_template(trained, name):
    ours, theirs = trained[name]
    assert theirs["reloaded_loss"] == pytest.approx(ours["loss"], abs=1e-5)
    assert theirs["reloaded_ids"] == [toys.BOS, 3, 5, 4, 6, toys.EOS]
