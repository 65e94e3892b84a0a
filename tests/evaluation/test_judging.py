"""The metrics that follow from the references, on answers that the tests dictate."""

import json
import random

import pytest

from tests.data.test_reading_answers import TEMPLATES
from tests.support import chats
from tests.support.chats import TOOLS, call, result, says
from tests.support.pages import parse_page, section, table_in, text_of
from tests.support.running import logged, make_trainer
from tests.support.scripted import dictate, write_speaker
from tests.support.toys import edit_json, random_rows, read_lines, write_rows

HOSTILE = '<img src=x onerror="alert(1)">'


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    return write_speaker(tmp_path_factory.mktemp("speaker"))


@pytest.fixture
def judged(speaker, command, monkeypatch, tmp_path):
    """Runs `eval`, and gives its metrics without their prefix."""

    def run(rows, script, **settings):
        dictate(monkeypatch, speaker, script)
        job = {"model_name_or_path": speaker, "eval_dataset": write_rows(tmp_path / "dev.jsonl", rows)}
        results = command("eval", **job, eval_with_do_generation=True, output_dir=tmp_path / "out", **settings)
        return {name.removeprefix("eval_"): value for name, value in results.items()}

    return run


def asks(question, *rest):
    return {"tools": TOOLS, "messages": [{"role": "user", "content": question}, *rest]}


def tagged(port, name="tide"):
    return f'<tool_call>{{"name": "{name}", "arguments": {{"port": "{port}"}}}}</tool_call>'


def pairs(references):
    return [{"prompt": f"Q{index}.", "completion": text} for index, text in enumerate(references)]


def script_of(answers):
    return {f"Q{index}.": answer for index, answer in enumerate(answers)}


def test_calls_are_valid_then_well_named_then_right(judged):
    brest, both = says("", call("Brest")), says("", call("Brest"), call("Cork"))
    cases = [
        (brest, "<think>Or Cork?</think>Wait. " + tagged("Brest")),
        (both, tagged("Cork") + tagged("Brest")),
        (brest, tagged("Cork")),
        (brest, tagged("Brest", "moon")),
        (both, tagged("Brest")),
        (brest, tagged("Brest") * 2),
        (brest, tagged("Brest") + tagged("Cork")[:-5]),
        (brest, "It is low."),
        (says("Hello."), "Hi."),
        (says("Hello."), tagged("Brest")),
        (says("Hello."), "<tool_call>{"),
    ]
    rows = [asks(f"Q{index}.", reference) for index, (reference, _) in enumerate(cases)]
    metrics = judged(rows, script_of(answer for _, answer in cases))
    names = "tool_call_valid", "tool_name_accuracy", "tool_call_accuracy", "no_call_accuracy"
    assert [metrics[name] for name in names] == [6 / 8, 3 / 8, 2 / 8, 1 / 3]
    assert not {"json_valid", "label_accuracy"} & metrics.keys()


def test_a_row_is_judged_at_each_trained_call_and_stays_one_record(judged, speaker, tmp_path):
    exchanges = [says("", call("Brest")), result("R1."), says("", call("Cork")), result("R2.")]
    rows = [asks("Q1.", *exchanges, says("", call("Oban"), weight=0), result("R3."), says("Low."))]
    script = {"Q1.": tagged("Wrong"), "R1.": tagged("Cork"), "R2.": tagged("Oban"), "R3.": "Low."}
    metrics = judged(rows, script)
    assert (metrics["tool_call_accuracy"], metrics["exact_match"], metrics["samples"]) == (0.5, 1, 1)
    (record,) = read_lines(tmp_path / "out/generated_output.json")
    first, second = record["earlier_calls"]
    assert (record["output"], first["message"], second["message"], first["output"]) == ("Low.", 2, 4, tagged("Wrong"))
    assert "Brest" in second["prompt"]
    assert not any(word in second["prompt"] for word in ("Wrong", "Cork"))
    assert "dev.jsonl:1, message 4" in text_of(parse_page((tmp_path / "out/report.html").read_text()))
    seen = []
    hooks = {"compute_metrics": lambda given: seen.append((given.answers, given.rows, len(given.predictions))) or {}}
    make_trainer(speaker, None, rows, hooks=hooks, eval_with_do_generation=True).evaluate()
    assert seen == [(["Low."], rows, 1)]
    assert "tool_call_accuracy" not in judged(rows, script, last_turn_only=True)


def test_a_special_token_that_marks_a_call_is_read_though_it_is_not_shown(judged, tmp_path):
    (template := tmp_path / "mistral.jinja").write_text(chats.MISTRAL)
    text = '[{"name": "tide", "arguments": {"port": "Brest"}, "id": "123456789"}]'
    rows = [asks(question, says("", call("Brest"))) for question in ("Q0.", "Q1.", "Q2.")]
    metrics = judged(rows, script_of(["[TOOL_CALLS]" + text, text, tagged("Brest")]), chat_template=template)
    assert metrics["tool_call_accuracy"] == 1 / 3
    assert logged(read_lines(tmp_path / "out/generated_output.json"), "output")[:2] == [text, text]


def test_calls_that_a_reference_spells_out_are_calls(judged):
    metrics = judged(pairs([tagged("Brest")] * 2), script_of([tagged("Brest").replace(": ", ":"), tagged("Cork")]))
    assert (metrics["tool_call_accuracy"], metrics["exact_match"]) == (0.5, 0)


def test_a_syntax_that_cannot_be_read_is_named_and_not_scored(speaker, tmp_path, caplog):
    lossy = (
        "{% for c in m.tool_calls %}run {{ c.function.name }} on {{ c.function.arguments.values() | join }}{% endfor %}"
    )
    template = chats.CHATML.replace("{{ m.content }}", "{{ m.content }}" + lossy)
    rows = [asks("Q0.", says("", call("Brest")), result("Low."), says("Low."))]
    trainer = make_trainer(speaker, None, rows, chat_template=template, eval_with_do_generation=True, max_new_tokens=2)
    assert "'run NAME on VALUE', a syntax that cannot be read back" in caplog.text
    metrics = trainer.evaluate()
    assert "eval_stop_rate" in metrics
    assert not [name for name in metrics if "call" in name or "tool" in name]


def test_a_call_that_the_template_garbles_is_named_and_not_scored(speaker, monkeypatch, caplog):
    dictate(monkeypatch, speaker, script_of(["<do tide><arg port>Brest</arg></do>"] * 2))
    rows = [asks("Q0.", says("", call("Brest"))), asks("Q1.", says("", call("a</arg></do>b")))]
    trainer = make_trainer(speaker, None, rows, chat_template=TEMPLATES["tags"], eval_with_do_generation=True)
    assert "are not judged: 1 (first at <rows>:2)" in caplog.text
    assert trainer.evaluate()["eval_tool_call_accuracy"] == 1


def test_json_is_judged_by_field_and_by_value(judged, tmp_path):
    references = [{"Team": "sales" if index % 2 else "it", "count": index, "tags": ["a"]} for index in range(6)]
    answers = [
        '<think>{"Team": "sales"}</think> {"tags": ["a"], "count": 0.0, "Team": "it", "more": 1}',
        '{"Team": "it", "count": true, "tags": ["a"]}',
        '{"Team": "it", "count": "2"}',
        '{"Team": "sales", "count": 3, "tags": ["a"]} Done.',
        '```json\n{"Team": "it", "count": 4, "tags": ["a"]}\n```',
        '{"Team": "sales", "count": NaN}',
    ]
    metrics = judged(pairs(map(json.dumps, references)), script_of(answers))
    assert (metrics["json_valid"], metrics["json_field_accuracy"]) == (3 / 6, 5 / 18)
    assert [metrics[f"field_{name}_accuracy"] for name in ("team", "count", "tags")] == [2 / 6, 1 / 6, 2 / 6]
    assert [metrics[f"field_team_{name}_f1"] for name in ("label_it", "label_sales", "macro")] == [4 / 6, 0, 2 / 6]
    assert not {"field_count_macro_f1", "label_accuracy"} & metrics.keys()
    table = table_in(section(parse_page((tmp_path / "out/report.html").read_text()), "confusions"))
    assert table[1:] == [["it", "2", "0", "1"], ["sales", "1", "0", "2"]]


@pytest.mark.parametrize("seed", range(3))
def test_f1_is_that_of_precision_and_recall_over_all_samples(judged, tmp_path, seed):
    draw, labels = random.Random(seed), {"C": "c", "C++": "c_2", "退款": "退款", HOSTILE: "img_src_x_onerror_alert_1"}
    references = [*labels, *draw.choices(list(labels), k=8)]
    answers = [draw.choices([true, true, *labels, "No idea"], k=2) for true in references]
    script = script_of([f"<think>C</think>\n{first}", f"{second}<s>\n"] for first, second in answers)
    metrics = judged(pairs(references), script, num_samples=2, per_device_eval_batch_size=5)
    outcomes = [(true, said) for true, samples in zip(references, answers, strict=True) for said in samples]
    expected = {}
    for label, part in labels.items():
        hits = outcomes.count((label, label))
        precision = hits and hits / [said for _, said in outcomes].count(label)
        recall = hits / (2 * references.count(label))
        expected[f"label_{part}_f1"] = hits and 2 * precision * recall / (precision + recall)
    expected["macro_f1"] = sum(expected.values()) / 4
    expected["label_accuracy"] = sum(true == said for true, said in outcomes) / 24
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    header, *table = table_in(section(parse_page((tmp_path / "out/report.html").read_text()), "confusions"))
    assert header[1:] == [*sorted(labels), "no label"]
    for true, *counts in table:
        assert list(map(int, counts)) == [outcomes.count((true, said)) for said in [*sorted(labels), "No idea"]]


def test_an_answer_stops_by_itself_or_runs_out_of_room(judged):
    metrics = judged(pairs(["one", "two", "three", "{}"]), script_of(["", "xyz", "xyzq", "xyzqj"]), max_new_tokens=4)
    assert metrics["stop_rate"] == 0.5
    assert not {"json_valid", "label_accuracy", "no_call_accuracy"} & metrics.keys()


def test_an_answer_at_the_models_last_position_has_not_stopped(command, monkeypatch, tmp_path):
    edit_json((model := write_speaker(tmp_path / "model")) / "config.json", max_position_embeddings=24)
    dictate(monkeypatch, model, script_of(["x", "x" * 30]))
    rows = write_rows(tmp_path / "test.jsonl", [{"prompt": "Q0."}, {"prompt": "Q1."}])
    job = {"model_name_or_path": model, "test_dataset": rows, "do_predict": True, "output_dir": tmp_path / "out"}
    assert command("eval", **job)["test_stop_rate"] == 0.5


def test_a_diffusion_model_has_the_metrics_for_each_number_of_steps(llama):
    rows = [{**row, "completion": f"w{5 + index % 2}"} for index, row in enumerate(random_rows(4))]
    settings = {"objective": "simplex_diffusion", "max_length": 16, "num_inference_diffusion_steps": [1, 2]}
    trainer = make_trainer(llama, None, rows, eval_with_do_generation=True, **settings)
    metrics, output = trainer.evaluate(), trainer.predict(rows)
    rooms = [16 - len(row["prompt"].split()) - 3 for row in rows]
    stopped = [(answer != -100).sum() < room for answer, room in zip(output.predictions, rooms, strict=True)]
    assert metrics["eval_stop_rate"] == metrics["eval_inference_2_stop_rate"] == sum(stopped) / 4
    assert "eval_inference_1_macro_f1" in metrics


def test_a_metric_of_the_answers_chooses_the_best_model(llama, command, tmp_path):
    rows = [{"prompt": f"w{10 + index % 2}", "completion": f"w{20 + index % 2}"} for index in range(8)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    job = {
        "model_name_or_path": llama,
        "dataset_name_or_path": data,
        "eval_dataset": data,
        "output_dir": tmp_path / "o",
    }
    job |= {
        "max_steps": 24,
        "eval_steps": 4,
        "learning_rate": 0.01,
        "max_new_tokens": 3,
        "eval_with_do_generation": True,
    }
    results = command("train", **job, metric_for_best_model="eval_macro_f1", load_best_model_at_end=True)
    history = [line for line in read_lines(tmp_path / "o/metrics.jsonl") if "eval_macro_f1" in line]
    assert (results["before_eval_macro_f1"], results["best_eval_macro_f1"]) == (0, 1)
    assert results["best_step"] == next(line["global_step"] for line in history if line["eval_macro_f1"] == 1) < 24


def test_a_best_metric_that_the_references_rule_out_is_refused_before_the_model_loads(refusal, tmp_path):
    (model := write_speaker(tmp_path / "model") / "model.safetensors").write_bytes(b"")
    data = write_rows(tmp_path / "rows.jsonl", pairs(["a", "b", "a", "b"]))
    job = {"model_name_or_path": model.parent, "dataset_name_or_path": data, "eval_dataset": data, "eval_steps": 1}
    job |= {"output_dir": tmp_path / "out", "metric_for_best_model": "json_valid"}
    assert "set eval_with_do_generation" in refusal("train", **job)
    line = refusal("train", **job, eval_with_do_generation=True)
    assert "json_valid needs answers that are JSON objects" in line
    assert "label_accuracy" in line
