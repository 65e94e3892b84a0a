"""Distillation, DPO and the retention term are their formulas, as written in torch on whole logits."""

import pytest

from paddle_sft import PackedDataset, SFTTrainer
from paddle_sft.models.modules import head
from tests.support import toys
from tests.support.objectives import PAIRS, RETAINED, ROWS, retained_file, train_case, trainer_for

SPLITS = {
    "accumulated": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4},
    "sliced": {"max_tokens_per_pass": 20, "recompute": True},
}
NAMES = ("kd", "kd_lora", "kd_narrow", "dpo", "dpo_lora", "dpo_continued", "dpo_reference", "retain", "retain_dpo")


@pytest.fixture(scope="module")
def runs(tmp_path_factory, tokenizer):
    """For each case: its settings, what we found, and the request for the same run in torch."""
    home = tmp_path_factory.mktemp("formulas")
    # Their tables are padded to other sizes than the student's.
    start = toys.write_model(home / "start", tie_word_embeddings=True, vocab_size=64)
    wide = toys.write_model(home / "wide", seed=1, stored_as="float16", hidden_size=48, vocab_size=70)
    narrow = toys.write_model(home / "narrow", seed=2, num_hidden_layers=3)
    trainer_for(start, lora=True).save_model(home / "new")
    train_case(start, home / "tuned", lora=True, lora_modules_to_save=["norm"])

    def tokens(rows):
        packs = PackedDataset(rows, tokenizer, packing=False, no_shuffle=True)
        return [{name: pack[name].tolist() for name in ("input_ids", "labels")} for pack in packs]

    def in_steps(items):
        return [items[first : first + 4] for first in range(0, len(items), 4)]

    sides = ([{"prompt": p["prompt"], "completion": p[side]} for p in PAIRS] for side in ("chosen", "rejected"))
    rows, pairs = {"steps": in_steps(tokens(ROWS))}, {"steps": in_steps([*zip(*map(tokens, sides), strict=True)])}
    kd = {"teacher_model_name_or_path": wide, "kd_ratio": 0.7, "kd_temperature": 2.0}
    taught, preferred = {**rows, "other": wide, "ratio": 0.7, "temperature": 2.0}, {**pairs, "beta": 0.3}
    dpo, retain = {"stage": "dpo", "beta": 0.3}, {"retain_dataset": retained_file(home), "retain_kl_weight": 2.0}
    held = {"retained": in_steps(tokens(RETAINED)) * 2, "weight": 2.0}
    cases = {
        "kd": (kd, taught),
        "kd_lora": (kd | {"lora": True}, taught | {"adapter": home / "new"}),
        "kd_narrow": (
            {"teacher_model_name_or_path": narrow},
            taught | {"other": narrow, "ratio": 0.5, "temperature": 1},
        ),
        "dpo": (dpo, preferred),
        "dpo_lora": (dpo | {"lora": True}, preferred | {"adapter": home / "new"}),
        "dpo_continued": (dpo | {"lora_path": home / "tuned"}, preferred | {"adapter": home / "tuned"}),
        "dpo_reference": (dpo | {"ref_model_name_or_path": narrow}, preferred | {"other": narrow}),
        "retain": (retain, rows | held),
        "retain_dpo": (dpo | retain | {"lora": True}, preferred | held | {"adapter": home / "new"}),
    }
    found = {name: train_case(start, home / name, **settings) for name, (settings, _) in cases.items()}
    requests = {name: {"start": start, "saved": home / name, **case} for name, (_, case) in cases.items()}
    return {name: (cases[name][0], found[name], requests[name]) for name in cases}


@pytest.fixture(scope="module")
def in_torch(runs, ask_transformers):
    return ask_transformers("objectives_by_formula", cases={name: request for name, (*_, request) in runs.items()})


@pytest.mark.parametrize("name", NAMES)
def test_three_updates_equal_the_formula(runs, in_torch, name):
    found, expected = runs[name][1], in_torch[name]
    for metric in expected["steps"][0]:
        assert found[metric] == pytest.approx([step[metric] for step in expected["steps"]], rel=1e-4, abs=1e-5), metric
    assert expected["weight_gap"] < 1e-4


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("name", ["kd", "dpo_continued", "retain_dpo"])
def test_the_split_of_a_batch_and_of_the_logits_changes_nothing(runs, name, split, tmp_path, monkeypatch):
    settings, expected, request = runs[name]
    monkeypatch.setattr(head, "LOGITS_PER_CHUNK", 64 * 9)
    found = train_case(request["start"], tmp_path / "out", **settings, **SPLITS[split])
    assert found == {metric: pytest.approx(value, rel=1e-4, abs=1e-5) for metric, value in expected.items()}
    stem = "adapter" if "adapter" in request else "model"
    toys.assert_same_tensors(toys.read_weights(tmp_path / "out", stem), toys.read_weights(request["saved"], stem), 1e-5)


@pytest.mark.parametrize("name", ["kd", "dpo", "retain"])
def test_packed_equals_unpacked(runs, name, tmp_path):
    settings, _, request = runs[name]
    one_step = {**settings, "per_device_train_batch_size": 9, "num_train_epochs": 2, "max_length": 26}
    found, expected = (train_case(request["start"], tmp_path / str(p), **one_step, packing=p) for p in (True, False))
    assert found == {metric: pytest.approx(value, rel=1e-4, abs=1e-5) for metric, value in expected.items()}


@pytest.mark.parametrize("name", ["kd", "dpo", "dpo_lora", "dpo_continued", "retain"])
def test_a_resumed_run_keeps_the_reference_of_its_start(runs, name, tmp_path):
    settings, expected, request = runs[name]
    train_case(request["start"], tmp_path / "cut", **settings, save_steps=1)
    checkpoint = tmp_path / "cut" / "checkpoint-1"
    found = train_case(request["start"], tmp_path / "rest", **settings, resume_from_checkpoint=checkpoint)
    assert found == {metric: pytest.approx(value, rel=1e-5, abs=1e-6) for metric, value in expected.items()}


@pytest.mark.parametrize("name", ["kd", "dpo"])
def test_a_hook_that_only_calls_the_default_loss_changes_no_metric(runs, name, tmp_path):
    class Passing(SFTTrainer):
        def compute_loss(self, model, inputs, return_outputs=False):
            return super().compute_loss(model, inputs, return_outputs)

    settings, expected, request = runs[name]
    found = train_case(request["start"], tmp_path / "out", **settings, kind=Passing)
    assert found == {metric: pytest.approx(value, rel=1e-4, abs=1e-5) for metric, value in expected.items()}
