import csv
import json
import math
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from paddle_sft import load_model
from paddle_sft.commands.main import main
from paddle_sft.loading.tiny import create_tiny_model
from tests.support import toys
from tests.support.pages import parse_page, section, table_in, text_of
from tests.support.running import ROOT, flags, run_python
from tests.support.toys import BOS, VOCAB, random_rows, words, write_rows

IDS = np.random.default_rng(0).integers(5, VOCAB, 99).tolist()
PROSE = "".join(f"Line {i}: 你好, naïve wörld 🙂 {'and so on ' * (i % 4)}\n" for i in range(20))


@pytest.fixture
def text(tmp_path):
    (tmp_path / "words.txt").write_text(words(*IDS))
    return tmp_path / "words.txt"


@pytest.fixture
def prose(tmp_path):
    (tmp_path / "prose.txt").write_text(PROSE, encoding="utf-8")
    return tmp_path / "prose.txt"


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    """Two models with different tokenizers: one knows the words of PROSE, the other only bytes."""
    folders = [tmp_path_factory.mktemp(name) for name in ("merges", "bytes")]
    for folder, texts in zip(folders, [[PROSE[:150]], ["a"]], strict=True):
        create_tiny_model(folder, texts, seed=0)
    return folders


def with_weights(model, folder, change):
    shutil.copytree(model, folder)
    weights = toys.read_weights(model)
    save_file({**weights, "model.norm.weight": change(weights["model.norm.weight"])}, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def uniform(llama, tmp_path_factory):
    """All tokens are equally likely, which on random words beats a random model."""
    return with_weights(llama, tmp_path_factory.mktemp("uniform") / "model", np.zeros_like)


def window_losses(folder, ids, window, stride):
    """Position -> loss, from the plain logits of the first window that predicts it."""
    import paddle

    model, losses = load_model(folder)[0], {}
    for start in range(0, len(ids) - 1, stride):
        part = ids[start : start + window]
        log_probabilities = paddle.nn.functional.log_softmax(model(paddle.to_tensor(part))).numpy()
        for offset in range(1, len(part)):
            losses.setdefault(start + offset, -float(log_probabilities[offset - 1, part[offset]]))
    return losses


@pytest.mark.parametrize(
    ("window", "stride", "max_tokens", "scored"),
    [
        (16, None, None, 93),
        (33, None, None, 96),
        (16, 7, None, 99),
        (16, 1, 40, 39),
        (16, 16, 32, 30),
        (512, 9, 999, 99),
    ],
)
def test_a_text_is_scored_window_by_window(llama, text, command, window, stride, max_tokens, scored):
    settings = {"max_length": window, "stride": stride, "max_tokens": max_tokens, "max_tokens_per_pass": 40}
    result = command("ppl", model_name_or_path=llama, dataset_name_or_path=text, **settings)
    ids = [BOS, *IDS][:max_tokens]
    losses = window_losses(llama, ids, window, stride or window)
    size = sum(len(f" w{ids[position]}") for position in losses) - 1
    assert (result["scored_tokens"], len(losses), result["scored_bytes"]) == (scored, scored, size)
    assert result["loss"] == pytest.approx(np.mean(list(losses.values())), rel=1e-5)
    assert result["ppl"] == pytest.approx(math.exp(result["loss"]))
    assert result["bits_per_byte"] == pytest.approx(sum(losses.values()) / math.log(2) / size, rel=1e-5)


def test_the_interval_of_equal_windows_is_students_over_their_means(llama, text, command):
    result = command("ppl", model_name_or_path=llama, dataset_name_or_path=text, max_length=10)
    means = np.reshape(list(window_losses(llama, [BOS, *IDS], 10, 10).values()), (10, 9)).mean(1)
    margin = 2.262157 * means.std(ddof=1) / math.sqrt(10)
    assert result["ppl_ci95"] == pytest.approx(np.exp([means.mean() - margin, means.mean() + margin]), rel=1e-4)


def test_a_short_text_has_an_interval_from_64_tokens(llama, text, command):
    short, long = (command("ppl", model_name_or_path=llama, dataset_name_or_path=text, max_tokens=n) for n in (63, 64))
    assert (short["ppl_ci95"], short["groups"], long["groups"]) == (None, 1, 2)
    assert long["ppl_ci95"][0] < long["ppl"] < long["ppl_ci95"][1]


def test_chat_rows_score_as_in_eval_and_cut_rows_are_counted(llama, command, tmp_path):
    job = {"dataset_name_or_path": write_rows(tmp_path / "rows.jsonl", random_rows(12)), "max_length": 24}
    result = command("ppl", model_name_or_path=llama, output_dir=tmp_path / "out", **job, packing=True)
    expected = command("eval", model_name_or_path=llama, **job)
    assert result["ppl"] == pytest.approx(expected["eval_ppl"], rel=1e-5)
    assert (result["scored_tokens"], result["groups"]) == (expected["eval_tokens"], 12)
    assert result["truncated_rows"] == expected["eval_truncated_rows"] > 0
    assert f"{result['truncated_rows']} truncated" in (tmp_path / "out/ppl.md").read_text()
    page = parse_page((tmp_path / "out/report.html").read_text())
    assert table_in(section(page, "changed-rows"))[1][:3] == ["rows.jsonl", "truncated", str(result["truncated_rows"])]


def test_the_bytes_of_a_chat_are_those_of_its_answers(byte_level, command, tmp_path):
    turns = [("user", "Hi"), ("assistant", "你好"), ("user", "And?"), ("assistant", "naïve")]
    row = {"messages": [{"role": role, "content": content} for role, content in turns]}
    rows = write_rows(tmp_path / "rows.jsonl", [row])
    results = command("ppl", "--model_name_or_path", *byte_level, dataset_name_or_path=rows)["results"]
    assert [result["scored_bytes"] for result in results] == [12, 12]
    assert results[1]["versus_first"]["verdict"] == "too little data"


@pytest.mark.parametrize("limit", [{"max_tokens": 20}, {"max_tokens": 14}, {"max_samples": 2}, {"max_eval_samples": 2}])
def test_limits_keep_the_first_whole_rows(llama, command, tmp_path, limit):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "w5", "completion": "w6 w7"}] * 4)
    assert command("ppl", model_name_or_path=llama, eval_dataset=rows, **limit)["scored_tokens"] == 6


def test_a_long_row_past_max_tokens_is_of_no_concern(llama, command, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "w5", "completion": words(*IDS[:n])} for n in (2, 90)])
    job = {"max_tokens": 10, "max_length": 20, "overlong": "error"}
    assert command("ppl", model_name_or_path=llama, eval_dataset=rows, **job)["scored_tokens"] == 3


def test_models_and_files_make_one_table_of_the_single_results(llama, uniform, text, command, tmp_path, capfd):
    rows, out = write_rows(tmp_path / "rows.jsonl", random_rows(20, longest=9)), tmp_path / "out"
    models = ["--model_name_or_path", llama, uniform, llama]
    result = command("ppl", *models, "--dataset_name_or_path", f"a={text}", f"b={rows}", max_length=20, output_dir=out)
    table = result["results"]
    assert [(row["data"], row["model"]) for row in table] == [
        (data, str(model)) for data in "ab" for model in models[1:]
    ]
    assert result["ppl"] == table[0]["ppl"]
    alone = command("ppl", model_name_or_path=llama, dataset_name_or_path=rows, max_length=20)["results"]
    assert alone == [{**table[3], "data": "rows.jsonl"}]
    for first, better, same in (table[:3], table[3:]):
        change = better["versus_first"]
        assert better["ppl"] == pytest.approx(VOCAB, rel=1e-5)
        assert (change["metric"], change["verdict"]) == ("loss", "better")
        assert change["ppl_ratio"] == pytest.approx(VOCAB / first["ppl"], rel=1e-5)
        assert change["ppl_ratio_ci95"][::-1] == pytest.approx(VOCAB / np.array(first["ppl_ci95"]), rel=1e-4)
        assert (same["versus_first"]["difference"], same["versus_first"]["verdict"]) == (0, "no clear difference")

    assert json.loads((out / "ppl_results.json").read_text()) == result == command("ppl", out / "run_config.yaml")
    cells = list(csv.DictReader((out / "ppl.csv").read_text().splitlines()))
    assert [float(row["ppl"]) for row in cells] == [row["ppl"] for row in table]
    assert float(cells[1]["difference_high"]) == table[1]["versus_first"]["difference_ci95"][1]
    shown = table_in(section(parse_page((out / "report.html").read_text()), "results"))
    assert (shown[2][2], shown[2][-1]) == ("61.00", "better")
    markdown = [line.strip("|").split("|") for line in (out / "ppl.md").read_text().splitlines() if line[:1] == "|"]
    assert [[cell.strip() for cell in line] for line in markdown[:1] + markdown[2:]] == shown
    assert main(["ppl", str(out / "run_config.yaml")]) == 0
    printed = capfd.readouterr().out.splitlines()[:7]
    assert [line.split() for line in printed] == [" ".join(row).split() for row in shown]


def test_a_paired_interval_finds_what_the_models_own_intervals_hide(llama, text, command, tmp_path):
    sharper = with_weights(llama, tmp_path / "sharper", lambda weight: weight * 1.02)
    result = command("ppl", model_name_or_path=llama, compare_with=sharper, dataset_name_or_path=text, max_length=10)
    first, second = result["results"]
    assert first["ppl_ci95"][0] < second["ppl"] < first["ppl_ci95"][1]
    assert second["versus_first"]["verdict"] == "worse"


def test_different_tokenizers_are_compared_by_bits_per_byte_on_the_same_text(byte_level, prose, command):
    job = ["--model_name_or_path", *byte_level, *flags(dataset_name_or_path=prose, max_length=32, stride=16)]
    merges, single_bytes = command("ppl", *job)["results"]
    assert single_bytes["scored_bytes"] == single_bytes["scored_tokens"] == len(PROSE.encode()) - 1
    assert merges["scored_bytes"] == len(PROSE.removeprefix("Line").encode())
    change = single_bytes["versus_first"]
    assert single_bytes["ppl"] < merges["ppl"]
    assert (change["metric"], change["verdict"], "ppl_ratio" in change) == ("bits_per_byte", "worse", False)
    assert change["difference"] == pytest.approx(single_bytes["bits_per_byte"] - merges["bits_per_byte"])
    merges, single_bytes = command("ppl", *job, max_tokens=100)["results"]
    assert (merges["scored_tokens"], single_bytes["scored_bytes"]) == (99, merges["scored_bytes"] + len("Line") - 1)


def test_only_rows_that_both_models_scored_are_compared(byte_level, command, tmp_path):
    answers = ["Line", "and so on", PROSE[:60], "naïve", PROSE[:60]]
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Hi", "completion": answer} for answer in answers])
    shared = write_rows(tmp_path / "shared.jsonl", [toys.read_lines(rows)[index] for index in (0, 1, 3)])
    job = ["--model_name_or_path", *byte_level, "--dataset_name_or_path", rows, shared]
    results = command("ppl", *job, max_length=60, overlong="drop")["results"]
    assert [result["dropped_rows"] for result in results] == [0, 2, 0, 0]
    assert results[1]["versus_first"]["difference_ci95"] == pytest.approx(results[3]["versus_first"]["difference_ci95"])


def test_a_text_scores_the_same_however_it_was_saved(byte_level, prose, command, tmp_path):
    for encoding, line_end in [("utf-8-sig", "\r\n"), ("utf-16", "\n"), ("utf-32", "\r")]:
        (tmp_path / f"{encoding}.txt").write_bytes(PROSE.replace("\n", line_end).encode(encoding))
    results = command("ppl", model_name_or_path=byte_level[0], dataset_name_or_path=tmp_path / "*.txt")["results"]
    assert [result["data"] for result in results] == ["prose.txt", "utf-16.txt", "utf-32.txt", "utf-8-sig.txt"]
    assert len({(result["loss"], result["scored_bytes"]) for result in results}) == 1


def test_files_of_one_name_are_told_apart_by_their_paths(llama, text, command, tmp_path):
    (tmp_path / "other").mkdir()
    other = shutil.copy(text, tmp_path / "other")
    results = command("ppl", model_name_or_path=llama, dataset_name_or_path=text, eval_dataset=other)["results"]
    assert [result["data"] for result in results] == [str(text), other]


def test_names_stay_text_in_every_file(llama, text, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "=1+1;@x|<img src=x>*[a](b)\x1b"
    shutil.copytree(llama, name)
    shutil.copy(text, "-2+3.txt")
    command("ppl", model_name_or_path=llama, compare_with=name, dataset_name_or_path="-2+3.txt", output_dir="out")
    cells = list(csv.reader((tmp_path / "out/ppl.csv").read_text().splitlines()))[2]
    assert cells[:3] == [r"'=1+1;'@x|<img src=x>*[a](b)\x1b", "'-2+3.txt", "'-2+3.txt"]
    assert r"=1+1;@x\|\<img src=x\>\*\[a\](b)\\x1b" in (tmp_path / "out/ppl.md").read_text()
    page = parse_page((tmp_path / "out/report.html").read_text())
    assert table_in(section(page, "results"))[2][1] == r"=1+1;@x|<img src=x>*[a](b)\x1b"


def test_the_page_draws_each_interval_against_its_axis(llama, uniform, text, command, tmp_path):
    job = {"model_name_or_path": llama, "compare_with": uniform, "dataset_name_or_path": text, "max_length": 10}
    first, second = command("ppl", **job, output_dir=tmp_path / "out")["results"]
    change = [100 * (ratio - 1) for ratio in second["versus_first"]["ppl_ratio_ci95"]]
    figures = parse_page((tmp_path / "out/report.html").read_text()).iter("figure")
    for figure, expected in zip(figures, [first["ppl_ci95"], change], strict=True):
        ticks = [(float(tick.get("x").rstrip("%")), float(text_of(tick))) for tick in figure.iter("text")]
        ends = [float(figure.find(".//line[@class='interval']").get(end).rstrip("%")) for end in ("x1", "x2")]
        assert np.interp(ends, *zip(*ticks, strict=True)) == pytest.approx(expected, abs=0.1)


def test_the_report_of_another_run_in_the_folder_stays(llama, text, command, tmp_path):
    out = shutil.copytree(llama, tmp_path / "run")
    (out / "report.html").write_text("the training run")
    command("ppl", model_name_or_path=out, dataset_name_or_path=text, output_dir=out)
    assert (out / "report.html").read_text() == "the training run"
    assert (out / "ppl_report.html").exists()
    assert not (out / "run_config.yaml").exists()


def test_all_models_get_the_window_of_the_shortest_context(llama, text, command, refusal, tmp_path):
    short = toys.write_model(tmp_path / "short", max_position_embeddings=25)
    job = {"model_name_or_path": llama, "compare_with": short, "dataset_name_or_path": text}
    assert [(row["max_length"], row["scored_tokens"]) for row in command("ppl", **job)["results"]] == [(25, 96)] * 2
    assert f"max_length: 26 is past the 25 positions of {short}" in refusal("ppl", **job, max_length=26)
    assert "stride: 26 would skip tokens" in refusal("ppl", **job, stride=26)


@pytest.mark.parametrize(
    ("name", "content", "settings", "complaint"),
    [
        ("a.txt", None, {}, "a.txt: cannot read the text"),
        ("a.txt", b"", {}, "a.txt: the text has fewer than 2 tokens"),
        ("a.txt", b"w5\ncaf\xe9", {}, "a.txt:2: not UTF-8"),
        ("a.txt", "w5 w6".encode("utf-16-le"), {}, "a.txt:1: not UTF-8"),
        ("a.txt", b"w5 w6", {"validation_split": 0.5}, "validation_split: holds out rows"),
        ("a.jsonl", b'{"prompt": "w5", "completion": "w6"}', {"stride": 4}, "stride: moves the window over a .txt"),
        ("a.jsonl", b'{"prompt": "w5", "completion": "w6"}', {"max_tokens": 3}, "max_tokens: is less than the first"),
        ("a.jsonl", b'{"prompt": "w5"}', {}, "a.jsonl:1: "),
    ],
)
def test_bad_data_is_refused(llama, refusal, tmp_path, name, content, settings, complaint):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    assert complaint in refusal("ppl", model_name_or_path=llama, dataset_name_or_path=tmp_path / name, **settings)


def test_a_diverged_model_is_named(llama, text, refusal, tmp_path):
    broken = with_weights(llama, tmp_path / "broken", lambda weight: weight * np.nan)
    assert f"{broken}: its loss on words.txt is not a number" in refusal(
        "ppl", model_name_or_path=broken, dataset_name_or_path=text
    )


def test_other_commands_take_one_model(llama, text, refusal):
    assert "only eval and ppl compare" in refusal("generate", "--model_name_or_path", llama, llama, eval_dataset=text)


def test_the_tool_finds_missing_weights_before_it_imports_paddle(llama, text, tmp_path):
    empty = shutil.copytree(llama, tmp_path / "empty", ignore=shutil.ignore_patterns("*.safetensors"))
    arguments = flags(model_name_or_path=llama, compare_with=empty, dataset_name_or_path=text)
    finished = run_python("-X", "importtime", ROOT / "tools/report_ppl.py", *arguments)
    assert finished.returncode == 2
    assert f"error: {empty}: there is no model.safetensors" in finished.stderr
    assert not [line for line in finished.stderr.splitlines() if line.endswith(" paddle")]
