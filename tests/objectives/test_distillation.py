"""Which teachers distillation takes, and what it holds in memory."""

import json

import pytest

from paddle_sft import load_model, quantize
from paddle_sft.commands.main import main
from paddle_sft.models.modules import head
from tests.support import toys
from tests.support.objectives import ROWS, train_case, trainer_for
from tests.support.running import flags


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return toys.write_model(tmp_path_factory.mktemp("teacher"), seed=1, stored_as="float16", hidden_size=64)


def test_no_model_ever_has_the_logits_of_a_whole_pass(llama, teacher, monkeypatch):
    widths, multiply = [], head.multiply

    def watched(left, right, *others, **named):
        product = multiply(left, right, *others, **named)
        widths.extend([len(product)] * (product.shape[1] == toys.VOCAB))
        return product

    monkeypatch.setattr(head, "multiply", watched)
    monkeypatch.setattr(head, "LOGITS_PER_CHUNK", 12 * toys.VOCAB)
    trainer = trainer_for(llama, teacher_model_name_or_path=teacher)
    trainer.train()
    assert trainer.evaluate()["eval_tokens"] > 12
    assert max(widths) == 4


def test_a_teacher_keeps_the_16_bits_of_its_files(llama, teacher, monkeypatch):
    loaded, load = [], type(load_model(llama)[0]).from_pretrained
    monkeypatch.setattr(load.__self__, "from_pretrained", lambda *given: loaded.append(load(*given)) or loaded[-1])
    trainer_for(llama, teacher_model_name_or_path=teacher)
    assert [str(model.lm_head.weight.dtype) for model in loaded] == ["paddle.float32", "paddle.float16"]


def test_a_ratio_of_0_is_plain_tuning(llama, teacher, tmp_path):
    found = train_case(llama, tmp_path / "a", teacher_model_name_or_path=teacher, kd_ratio=0)
    for name, value in train_case(llama, tmp_path / "b").items():
        assert found[name] == pytest.approx(value, rel=1e-5), name


@pytest.mark.parametrize("kind", ["quantized", "adapter"])
def test_the_teachers_term_is_the_kl_that_ppl_gives(kind, llama, teacher, tmp_path, command):
    file, used = toys.write_rows(tmp_path / "rows.jsonl", ROWS), tmp_path / kind
    if kind == "quantized":
        quantize(model_name_or_path=teacher, dataset_name_or_path=file, output_dir=used)
    else:
        train_case(teacher, used, lora=True, new_special_tokens=["w7"])
    found = command("eval", model_name_or_path=llama, eval_dataset=file, teacher_model_name_or_path=used)
    scored = command("ppl", model_name_or_path=used, compare_with=llama, dataset_name_or_path=file)["results"][1]
    assert (found["eval_kd_loss"], found["eval_ppl"]) == pytest.approx((scored["kl"], scored["ppl"]), rel=1e-4)


def swap_two_words(folder):
    definition = json.loads((folder / "tokenizer.json").read_text())
    definition["model"]["vocab"] |= {"w7": 8, "w8": 7}
    (folder / "tokenizer.json").write_text(json.dumps(definition))


@pytest.mark.parametrize(
    ("change", "settings", "problem"),
    [
        (swap_two_words, {}, "teacher_model_name_or_path: {} has another vocabulary"),
        (lambda _: None, {"new_special_tokens": "<new>"}, "teacher_model_name_or_path: {} has another vocabulary"),
        (lambda at: toys.edit_json(at / "config.json", max_position_embeddings=64), {}, "64 positions of {}"),
        (lambda at: (at / "config.json").unlink(), {}, "teacher_model_name_or_path: "),
        (lambda _: None, {"objective": "simplex_diffusion"}, "teacher_model_name_or_path: needs a model that predicts"),
    ],
)
def test_a_teacher_that_cannot_work_is_refused_before_any_weights(change, settings, problem, tmp_path, refusal):
    student, teacher = (toys.write_model(tmp_path / name) for name in ("student", "teacher"))
    (student / "model.safetensors").unlink()
    change(teacher)
    given = {"dataset_name_or_path": toys.write_rows(tmp_path / "rows.jsonl", ROWS), "output_dir": tmp_path / "out"}
    line = refusal("train", model_name_or_path=student, teacher_model_name_or_path=teacher, **given, **settings)
    assert problem.format(teacher) in line


def test_the_estimate_counts_a_teacher_and_the_copy_of_a_start(llama, teacher, tmp_path, command):
    file = toys.write_rows(tmp_path / "rows.jsonl", ROWS)

    def weights(model=llama, **settings):
        return command("inspect", model_name_or_path=model, dataset_name_or_path=file, **settings)["memory"]["parts"][
            "weights"
        ]

    assert weights(teacher_model_name_or_path=teacher) == weights() + weights(teacher)
    assert weights(retain_dataset=file) == 2 * weights()
    assert weights(retain_dataset=file, lora=True) == weights(lora=True)


def test_keys_of_a_feature_that_is_off_are_named_in_the_log(llama, teacher, tmp_path, capfd):
    given = {"model_name_or_path": llama, "dataset_name_or_path": toys.write_rows(tmp_path / "rows.jsonl", ROWS)}
    assert main(["train", *flags(**given, kd_ratio=0.3, beta=0.2, retain_kl_weight=1, output_dir=tmp_path / "o")]) == 0
    assert main(["ppl", *flags(**given, teacher_model_name_or_path=teacher)]) == 0
    printed = capfd.readouterr().err
    for name in ("kd_ratio", "beta", "retain_kl_weight", "teacher_model_name_or_path"):
        assert f"no effect: {name} (" in printed
