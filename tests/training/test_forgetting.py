"""`retain_dataset` is measured, `retain_kl_weight` holds the model, and `max_forgetting` binds the saved model."""

import numpy as np
import pytest

from paddle_sft.peft.lora import merge_lora
from tests.support import toys
from tests.support.running import logged, make_trainer

# The model learns the first, and then a task that contradicts it.
KNOWN = [{"prompt": f"w{5 + n}", "completion": toys.words(20 + n, 30, 31)} for n in range(6)]
TASK = [{"prompt": f"w{5 + n} w50", "completion": toys.words(40 + n, 55)} for n in range(6)]
QUICK = {"per_device_train_batch_size": 6, "lr_scheduler_type": "constant", "learning_rate": 1e-2, "max_steps": 8}


@pytest.fixture(scope="module")
def given(llama, tmp_path_factory):
    home = tmp_path_factory.mktemp("forgetting")
    make_trainer(llama, KNOWN, **QUICK, output_dir=home / "start").train()
    files = {"dataset_name_or_path": TASK, "eval_dataset": TASK, "retain_dataset": KNOWN}
    return {
        "model_name_or_path": home / "start",
        **{k: toys.write_rows(home / f"{k}.jsonl", v) for k, v in files.items()},
    }


def scored(command, given, tuned):
    models = {"model_name_or_path": given["model_name_or_path"], "compare_with": tuned}
    start, result = command("ppl", **models, dataset_name_or_path=given["retain_dataset"])["results"]
    return {"ppl": result["ppl"], "kl": result["kl"], "ppl_increase": result["ppl"] / start["ppl"] - 1}


@pytest.mark.parametrize("lora", [False, True])
def test_each_evaluation_measures_the_retained_rows_as_ppl_does(given, lora, tmp_path, command):
    result = command("train", **given, **QUICK, lora=lora, eval_steps=4, output_dir=tmp_path)
    expected = scored(command, given, tmp_path)
    assert {name: result[f"eval_retain_{name}"] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert result["before_eval_retain_kl"] == pytest.approx(0, abs=1e-6)
    assert len(logged(toys.read_lines(tmp_path / "metrics.jsonl"), "eval_retain_kl")) == 2
    assert "retain" in (tmp_path / "report.html").read_text()
    again = command("eval", **given | {"model_name_or_path": tmp_path})
    assert again["eval_retain_ppl"] == pytest.approx(expected["ppl"], rel=1e-4)
    assert again.get("eval_retain_kl") == (pytest.approx(expected["kl"], rel=1e-4) if lora else None)


def test_measuring_changes_no_weight_and_the_kl_term_holds_the_model(given, tmp_path, command):
    command("train", **given | {"retain_dataset": "null"}, **QUICK, output_dir=tmp_path / "plain")
    free, held = (command("train", **given, **QUICK, retain_kl_weight=w, output_dir=tmp_path / str(w)) for w in (0, 3))
    toys.assert_same_tensors(toys.read_weights(tmp_path / "0"), toys.read_weights(tmp_path / "plain"), 0)
    assert held["eval_retain_kl"] < free["eval_retain_kl"] / 2
    assert held["eval_loss"] < held["before_eval_loss"]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"lora": True},
        {"save_dtype": "bfloat16"},
        {"save_dtype": "bfloat16", "freeze_trainable_layers": 1},
        {"optim": "adalomo"},
        {"load_best_model_at_end": True, "eval_steps": 4},
    ],
    ids=str,
)
def test_the_saved_model_meets_the_budget_and_the_result_has_its_cost(given, settings, tmp_path, command):
    free = command("train", **given, **QUICK, **settings, output_dir=tmp_path / "free")
    bound = command("train", **given, **QUICK, **settings, max_forgetting=0.02, output_dir=tmp_path / "bound")
    assert free["eval_retain_ppl_increase"] > 0.05
    increase = scored(command, given, tmp_path / "bound")["ppl_increase"]
    assert 0.015 < increase <= 0.02
    assert (bound["forgetting"], bound["eval_retain_ppl_increase"]) == pytest.approx((increase,) * 2, abs=1e-4)
    assert bound["unscaled_eval_loss"] == pytest.approx(
        free["eval_loss"], rel=1e-2 if "save_dtype" in settings else 1e-6
    )
    assert bound["unscaled_eval_loss"] < bound["eval_loss"] < bound["before_eval_loss"]
    if not settings:
        start, tuned, saved = map(
            toys.read_weights, (given["model_name_or_path"], tmp_path / "free", tmp_path / "bound")
        )
        for name, weight in saved.items():
            np.testing.assert_allclose(
                weight - start[name], bound["update_scale"] * (tuned[name] - start[name]), atol=1e-6
            )


def test_a_run_within_its_budget_keeps_all_of_its_update(given, tmp_path, command):
    command("train", **given, **QUICK, output_dir=tmp_path / "free")
    result = command("train", **given, **QUICK, max_forgetting=1000, output_dir=tmp_path / "bound")
    assert (result["update_scale"], "unscaled_eval_loss" in result) == (1, False)
    toys.assert_same_tensors(toys.read_weights(tmp_path / "bound"), toys.read_weights(tmp_path / "free"), 0)


def test_without_evaluation_rows_the_cost_is_that_on_the_training_rows(given, tmp_path, command):
    expected = command("train", **given, **QUICK, max_forgetting=0.02, output_dir=tmp_path / "a")
    found = command(
        "train", **given | {"eval_dataset": "null"}, **QUICK, max_forgetting=0.02, output_dir=tmp_path / "b"
    )
    for prefix in ("", "unscaled_"):
        assert found[f"{prefix}train_sample_loss"] == pytest.approx(expected[f"{prefix}eval_loss"], rel=1e-5)
    assert found["eval_retain_ppl"] == pytest.approx(expected["eval_retain_ppl"])


def test_plain_text_is_retained_beside_a_task_with_its_own_columns(given, tmp_path, command):
    (tmp_path / "task.csv").write_text("Ask,Reply\nw5,w6\nw7,w8\n")
    (tmp_path / "known.txt").write_text("w9 w10 w11\nw12 w13\n")
    columns = {"dataset_name_or_path": tmp_path / "task.csv", "prompt_field": "Ask", "response_field": "Reply"}
    (tmp_path / "half.csv").write_text("Ask,prompt,completion\nw5,w6,w7 w8\n")
    for name, tokens in {"known.txt": 7, "half.csv": 3, "task.csv": 4}.items():
        found = command(
            "inspect", model_name_or_path=given["model_name_or_path"], **columns, retain_dataset=tmp_path / name
        )
        assert found["eval_sets"]["retain"]["trained_tokens"] == tokens


@pytest.mark.parametrize("metric", ["retain_kl", "retain_ppl_increase"])
def test_the_least_forgetting_can_choose_the_best_model(given, metric, tmp_path, command):
    best = {"metric_for_best_model": metric, "load_best_model_at_end": True, "eval_steps": 2}
    assert command("train", **given, **QUICK, **best, output_dir=tmp_path)["best_step"] == 2


def test_rows_can_be_given_in_python(given):
    trainer = make_trainer(
        given["model_name_or_path"], TASK, hooks={"retain_dataset": KNOWN}, **QUICK, max_forgetting=0.02
    )
    assert 0 < trainer.train().metrics["eval_retain_ppl_increase"] <= 0.02


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"retain_dataset": "null", "max_forgetting": 0.02}, "retain_dataset: is missing"),
        ({"retain_dataset": "./nowhere.jsonl"}, "retain_dataset: "),
        ({"max_forgetting": -0.1}, "max_forgetting: "),
        ({"retain_kl_weight": 1, "optim": "lomo"}, "retain_kl_weight: does not work with optim lomo"),
        ({"eval_dataset": "null", "eval_with_do_generation": True}, "eval_with_do_generation: has no rows"),
        ({"eval_dataset": "null", "load_best_model_at_end": True, "eval_steps": 1}, "metric_for_best_model: loss"),
    ],
)
def test_what_cannot_work_is_refused(given, settings, problem, tmp_path, refusal):
    assert problem in refusal("train", **given | settings, output_dir=tmp_path / "out")
    assert not (tmp_path / "out" / "model.safetensors").exists()


def test_once_the_adapter_is_merged_only_the_perplexity_is_left(given):
    trainer = make_trainer(
        given["model_name_or_path"], TASK, retain_dataset=given["retain_dataset"], lora=True, **QUICK
    )
    before = trainer.train().metrics
    merge_lora(trainer.model)
    after = trainer.evaluate()
    assert after["eval_retain_ppl"] == pytest.approx(before["eval_retain_ppl"], rel=1e-4)
    assert "eval_retain_kl" not in after
