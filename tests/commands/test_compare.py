"""`eval` on several models."""

import csv
import json
import shutil
import weakref

import numpy as np
import pytest
from scipy import stats

from paddle_sft.commands.main import main
from paddle_sft.evaluation.intervals import Ratio, estimate
from tests.commands.test_ppl_on_ranks import leaves
from tests.evaluation.test_judging import HOSTILE, asks, pairs, script_of, tagged
from tests.support.chats import call, result, says
from tests.support.pages import parse_page, section, text_of
from tests.support.running import ROOT, flags, launch_jobs, make_trainer, run_python
from tests.support.scripted import dictate, write_speaker
from tests.support.toys import random_rows, read_lines, write_rows


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    return write_speaker(tmp_path_factory.mktemp("speaker"))


def without_times(metrics):
    return {name: value for name, value in metrics.items() if not name.endswith(("runtime", "second"))}


def test_each_model_gets_what_it_gets_alone_and_one_is_in_memory(llama, command, monkeypatch, tmp_path):
    from paddle_sft.loading import load

    rows = random_rows(9, longest=5) + [{"prompt": "w5", "choices": ["w6", "w7 w8"], "label": 1}] * 2
    data, adapter, small = write_rows(tmp_path / "dev.jsonl", rows), tmp_path / "adapter", tmp_path / "small"
    make_trainer(llama, rows[:9], lora=True, max_steps=4, output_dir=adapter).train()
    command("quantize", model_name_or_path=llama, dataset_name_or_path=data, quant_type="w8a16", output_dir=small)
    job = {"eval_dataset": f"dev={data}", "max_new_tokens": 3}
    alone = [
        command("eval", model_name_or_path=m, eval_with_do_generation=True, **job) for m in (llama, adapter, small)
    ]
    load_model, alive = load.load_model, []

    def watched(*given):
        assert not any(model() for model in alive)
        loaded = load_model(*given)
        alive.append(weakref.ref(loaded[0]))
        return loaded

    monkeypatch.setattr(load, "load_model", watched)
    record = (adapter / "all_results.json", adapter / "report.html")
    before = [file.exists() and file.read_bytes() for file in record]
    found = command("eval", "--model_name_or_path", llama, adapter, compare_with=small, output_dir=adapter, **job)
    assert len(alive) == 3
    assert [without_times(model["metrics"]) for model in found["results"]] == list(map(without_times, alone))
    first, tuned, _ = found["results"]
    for name in set(found["compared"]) - {"eval_dev_bleu4"}:
        difference = tuned["versus_first"][name]
        assert difference["difference"] == pytest.approx(tuned["metrics"][name] - first["metrics"][name], abs=1e-9)
        assert tuned["ci95"][name][0] <= tuned["metrics"][name] <= tuned["ci95"][name][1]
    assert (first["versus_first"], tuned["versus_first"]["eval_dev_loss"]["verdict"]) == (None, "better")
    assert json.loads((adapter / "comparison.json").read_text()) == found
    assert [file.exists() and file.read_bytes() for file in record] == before


def test_the_interval_of_a_difference_is_that_of_the_paired_t_test(speaker, command, monkeypatch, tmp_path):
    references = ["yes", "no"] * 10
    right = np.array([[1] * 8 + [0] * 12, [0] + [1] * 17 + [0] * 2, [1] * 12 + [0] * 8, [1] * 20])
    scripts = [
        script_of(true if hit else "no idea" for true, hit in zip(references, own, strict=True)) for own in right
    ]
    dictate(monkeypatch, speaker, *scripts)
    data = write_rows(tmp_path / "dev.jsonl", pairs(references))
    found = command("eval", "--model_name_or_path", *[speaker] * 4, eval_dataset=data, output_dir=tmp_path)
    _, better, little, perfect = (model["versus_first"] for model in found["results"])
    expected = stats.ttest_rel(right[1], right[0]).confidence_interval()
    assert better["eval_label_accuracy"]["difference_ci95"] == pytest.approx(list(expected))
    assert [better[f"eval_{name}"]["verdict"] for name in ("macro_f1", "loss")] == ["better", "no clear difference"]
    assert [one["eval_label_accuracy"]["verdict"] for one in (little, perfect)] == ["too little data", "better"]
    exact = stats.binomtest(20, 20).proportion_ci()
    assert found["results"][3]["ci95"]["eval_label_accuracy"] == pytest.approx(list(exact))
    assert logged_lines(tmp_path) == [1, *range(9, 21)]


def logged_lines(folder):
    return [row["line"] for row in read_lines(folder / "comparison_differences.jsonl")]


def test_the_interval_of_a_macro_f1_holds_the_truth_95_times_in_100():
    random, chances, hits = np.random.default_rng(0), np.array([[6, 1, 1], [1, 4, 1], [1, 1, 4]]) / 20, 0
    truth = (2 * chances.diagonal() / (chances.sum(0) + chances.sum(1))).mean()
    for _ in range(1000):
        true, said = np.eye(3)[np.array(np.divmod(random.choice(9, 80, p=chances.ravel()), 3))]
        found = estimate(Ratio(2 * true * said, true + said))
        hits += abs(found.value - truth) < found.margin
    assert hits / 1000 == pytest.approx(0.95, abs=0.025)


def test_the_page_shows_differing_calls_first_and_all_text_stays_text(speaker, monkeypatch, tmp_path, capfd):
    monkeypatch.chdir(tmp_path)
    name = shutil.copytree(speaker, f"=1+1|{HOSTILE}")
    rows = [
        asks(f"Q{index}. </p><script>", says("", call("Brest")), result(f"R{index}."), says(HOSTILE))
        for index in range(2)
    ]
    same = {"Q0.": tagged("Brest"), "R1.": "Low."}
    scripts = same | {"Q1.": tagged("Cork"), "R0.": "\x1b[2J"}, same | {"Q1.": tagged("Brest"), "R0.": "</p>" + HOSTILE}
    dictate(monkeypatch, speaker, *scripts)
    job = flags(eval_dataset=write_rows(tmp_path / "dev.jsonl", rows), output_dir="out")
    assert main(["eval", "--model_name_or_path", str(speaker), name, *job]) == 0
    printed = capfd.readouterr().out
    assert "The answers differ on 2 of 4 prompts." in printed
    assert [line.split()[2] for line in printed.splitlines() if line.startswith("tool_call_accuracy")] == ["0.500"]
    page = parse_page((tmp_path / "out/comparison.html").read_text())
    calls, texts = map(text_of, section(page, "differences").iter("article"))
    assert "dev.jsonl:2, message 2" in calls
    assert f"{tagged('Cork')} worse tool_call_accuracy 0 {name} {tagged('Brest')} better" in calls
    assert all(text in texts for text in ("</p><script>", "\\x1b[2J", "</p>" + HOSTILE))
    assert r"=1+1\|\<img" in (tmp_path / "out/comparison.md").read_text()
    with (tmp_path / "out/comparison.csv").open() as file:
        assert {row["model"] for row in csv.DictReader(file)} == {str(speaker), f"'{name}"}


def test_losses_on_other_tokens_are_not_compared_but_answers_are(llama, speaker, command, tmp_path):
    data = write_rows(tmp_path / "dev.jsonl", random_rows(3))
    job = {"model_name_or_path": llama, "compare_with": speaker, "eval_dataset": data}
    differences = command("eval", **job, max_new_tokens=2)["results"][1]["versus_first"]
    assert "eval_rouge1" in differences
    assert not {"eval_loss", "eval_accuracy"} & differences.keys()
    assert command("eval", **job, eval_with_do_generation=False)["compared"] == ["eval_loss", "eval_accuracy"]


def test_a_tasks_own_metrics_are_compared_and_its_answers_are_no_labels(speaker, command, monkeypatch, tmp_path):
    rows = [{"question": f"Q{index}.", "answer": f"#### {index % 2}"} for index in range(8)]
    dictate(monkeypatch, speaker, script_of(["It is 7."] * 8), script_of(["So 0.", "So 1."] * 4))
    job = {"eval_task": "gsm8k", "eval_dataset": write_rows(tmp_path / "test.jsonl", rows)}
    found = command("eval", model_name_or_path=speaker, compare_with=speaker, **job)
    assert found["compared"] == ["eval_loss", "eval_accuracy", "eval_stop_rate", "eval_exact_match"]
    difference = found["results"][1]["versus_first"]["eval_exact_match"]
    assert (difference["difference"], difference["groups"], difference["verdict"]) == (1, 8, "better")


def test_a_diffusion_model_is_compared_by_its_answers_and_not_its_loss(llama, command, tmp_path):
    make_trainer(llama, objective="simplex_diffusion", max_length=16).save_model(tmp_path / "diffusion")
    job = {"eval_dataset": write_rows(tmp_path / "dev.jsonl", random_rows(2, longest=3)), "max_length": 16}
    found = command("eval", model_name_or_path=llama, compare_with=tmp_path / "diffusion", max_new_tokens=2, **job)
    assert "eval_stop_rate" in found["results"][1]["versus_first"]
    assert "eval_loss" in found["results"][1]["metrics"].keys() - found["results"][1]["versus_first"].keys()


def test_all_models_are_checked_before_paddle_is_imported(llama, refusal, tmp_path):
    empty = shutil.copytree(llama, tmp_path / "empty", ignore=shutil.ignore_patterns("*.safetensors"))
    job = {"model_name_or_path": llama, "eval_dataset": write_rows(tmp_path / "dev.jsonl", random_rows(3))}
    finished = run_python("-X", "importtime", "-m", "paddle_sft", "eval", *flags(**job, compare_with=empty), cwd=ROOT)
    assert finished.returncode == 2
    assert f"error: {empty}: there is no model.safetensors" in finished.stderr
    assert not [line for line in finished.stderr.splitlines() if line.endswith(" paddle")]
    assert "do_predict: is for one model" in refusal("eval", **job, compare_with=llama, do_predict=True)


def test_two_ranks_give_the_results_of_one_process(speaker, command, tmp_path):
    rows = [asks(f"Q{index}.", says("", call("Brest")), result("Low."), says("ab"[index % 2])) for index in range(5)]
    job = ["--model_name_or_path", speaker, write_speaker(tmp_path / "other", seed=1)]
    job += flags(eval_dataset=write_rows(tmp_path / "dev.jsonl", rows), max_new_tokens=3, num_samples=2)
    modes = {"data": {}, "tensor": {"tensor_parallel_degree": 2}}
    launch_jobs(2, tmp_path, [[["eval", *job, *flags(**modes[mode], output_dir=tmp_path / mode)]] for mode in modes])
    command("eval", *job, output_dir=tmp_path / "alone")

    def found_in(folder):
        results = json.loads((folder / "comparison.json").read_text())["results"]
        assert "eval_tool_call_accuracy" in results[1]["versus_first"]
        results = [{**model, "metrics": without_times(model["metrics"])} for model in results]
        return leaves([results, read_lines(folder / "comparison_differences.jsonl")])

    expected = [
        pytest.approx(x, rel=1e-4, abs=1e-5) if isinstance(x, float) else x for x in found_in(tmp_path / "alone")
    ]
    for mode in modes:
        assert found_in(tmp_path / mode) == expected, mode


def test_retained_rows_are_compared_and_the_saved_settings_run_again(llama, command, refusal, tmp_path):
    data = write_rows(tmp_path / "dev.jsonl", random_rows(4, longest=5))
    job = {"model_name_or_path": llama, "compare_with": llama, "eval_dataset": data, "max_new_tokens": 2}
    found = command("eval", **job, retain_dataset=data, output_dir=tmp_path / "out")
    assert "retain_ppl" in (tmp_path / "out/comparison.csv").read_text()
    # Four equal rows do not show that the two are equal.
    assert found["results"][1]["versus_first"]["eval_stop_rate"]["difference_ci95"][0] < -0.5
    assert command("eval", tmp_path / "out/comparison_run_config.yaml")["compared"] == found["compared"]
    assert "retain_dataset: " in refusal("eval", **job, retain_dataset=tmp_path / "none.jsonl")


def test_the_name_of_a_set_may_start_that_of_a_metric(llama, command, refusal, tmp_path):
    data = write_rows(tmp_path / "dev.jsonl", random_rows(4, longest=5))
    job = {"model_name_or_path": llama, "dataset_name_or_path": data, "eval_dataset": f"label={data}", "eval_steps": 1}
    assert command("train", **job, metric_for_best_model="label_accuracy", output_dir=tmp_path / "a")["best_step"] == 1
    line = refusal("train", **job, metric_for_best_model="label_json_valid", output_dir=tmp_path / "b")
    assert "is measured on answers" in line
