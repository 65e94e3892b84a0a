import math

import paddlenlp.trainer
import pytest

from paddle_sft import InputError, SFTTrainer, load_model
from paddle_sft.parallel import device
from tests.support.running import logged, make_trainer
from tests.support.toys import assert_same_tensors, edit_json, random_rows, read_lines, read_weights, write_model

ROWS = random_rows(12)


def test_training_logs_and_saves_what_it_did(llama, tmp_path, capfd):
    settings = {"per_device_train_batch_size": 4, "num_train_epochs": 5, "logging_steps": 6, "disable_tqdm": False}
    trainer = make_trainer(llama, ROWS, ROWS[:4], output_dir=tmp_path, eval_steps=5, **settings)
    assert isinstance(trainer, paddlenlp.trainer.Trainer)
    before = trainer.evaluate()["eval_loss"]
    result = trainer.train()
    lines = read_lines(tmp_path / "metrics.jsonl")
    assert [line["global_step"] for line in lines if "eval_loss" in line] == [0, 5, 10, 15]
    steps = [line for line in lines if "loss" in line]
    assert logged(steps, "global_step") == [6, 12, 15]
    assert logged(steps, "ppl") == pytest.approx([math.exp(loss) for loss in logged(steps, "loss")])
    assert min(logged(steps, "grad_norm") + logged(steps, "tokens_per_second")) > 0
    assert result.training_loss == pytest.approx(sum(n * s["loss"] for n, s in zip((6, 6, 3), steps, strict=True)) / 15)
    after = make_trainer(tmp_path).evaluate(ROWS[:4])["eval_loss"]
    assert after == pytest.approx(logged(lines, "eval_loss")[-1], abs=1e-6)
    assert after < before - 0.5
    assert " left\n" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("settings", "factors"),
    [
        ({}, [1, 0.75, 0.5, 0.25]),
        ({"lr_scheduler_type": "constant", "warmup_steps": 2}, [0, 0.5, 1, 1]),
        ({"lr_scheduler_type": "cosine", "warmup_ratio": 0.25}, [0, 1, 0.75, 0.25]),
        ({"lr_scheduler_type": "polynomial", "power": 2, "lr_end": 0, "decay_steps": 2}, [1, 0.25, 0, 0]),
    ],
)
def test_the_logged_rate_is_the_one_that_the_step_used(llama, settings, factors):
    trainer = make_trainer(llama, ROWS, per_device_train_batch_size=3, **settings)
    trainer.train()
    assert logged(trainer.state.log_history, "learning_rate") == pytest.approx([1e-2 * factor for factor in factors])


def test_float16_training_falls_back_to_float32_with_a_message(llama, tmp_path, caplog):
    # The message comes once in a process.
    device._working_dtype.cache_clear()
    trainer = make_trainer(llama, ROWS, output_dir=tmp_path / "low", device="cpu", fp16_opt_level="O2", fp16=True)
    trainer.train()
    assert "computing in float32" in caplog.text
    make_trainer(llama, ROWS, output_dir=tmp_path / "full").train()
    assert_same_tensors(read_weights(tmp_path / "low"), read_weights(tmp_path / "full"), 0)


def test_the_saved_template_is_the_one_that_was_trained_with(llama, tmp_path):
    trainer = make_trainer(llama, ROWS, output_dir=tmp_path, chat_template="plain")
    trainer.train()
    assert load_model(tmp_path)[1].template.source == trainer.tokenizer.template.source
    assert "### Assistant" in trainer.tokenizer.template.source


@pytest.mark.parametrize("step", [3, 4], ids=["between-epochs", "mid-epoch"])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, step):
    start, out = write_model(tmp_path / "start", attention_dropout=0.2), tmp_path / "out"
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 3}
    settings |= {"output_dir": out, "save_steps": 1, "weight_decay": 0.1, "warmup_steps": 2, "logging_steps": 2}
    unbroken = make_trainer(start, ROWS, **settings).train()
    weights, losses = read_weights(out), logged(read_lines(out / "metrics.jsonl"), "loss")
    resumed = make_trainer(start, ROWS, **settings).train(out / f"checkpoint-{step}")
    assert_same_tensors(read_weights(out), weights, 0)
    assert logged(read_lines(out / "metrics.jsonl"), "loss") == losses
    assert resumed.training_loss == unbroken.training_loss


def test_only_the_newest_checkpoints_stay_and_none_holds_a_pickle(llama, tmp_path):
    make_trainer(llama, ROWS, output_dir=tmp_path, max_steps=11, save_steps=1, save_total_limit=2).train()
    assert {path.name for path in tmp_path.iterdir() if path.is_dir()} == {"checkpoint-10", "checkpoint-11"}
    assert {path.suffix for path in (tmp_path / "checkpoint-11").iterdir()} == {".json", ".safetensors", ".jinja"}


def test_a_checkpoint_that_would_not_continue_the_same_run_is_refused(llama, tmp_path):
    make_trainer(llama, ROWS, output_dir=tmp_path, save_steps=1).train()
    first = tmp_path / "checkpoint-1"
    for rows, settings, expected in [
        (ROWS[1:], {}, "other rows"),
        (ROWS, {"per_device_train_batch_size": 7}, "global batch 8, not 7"),
        (ROWS, {"seed": 1}, "shuffle seed 42, not 1"),
        (ROWS, {"max_steps": 1}, "already has all 1 steps"),
    ]:
        with pytest.raises(InputError, match=expected):
            make_trainer(llama, rows, **settings).train(first)
    edit_json(first / "checkpoint.json", format_version=99)
    with pytest.raises(InputError, match="has format 99"):
        make_trainer(llama, ROWS).train(first)


def test_a_finished_run_is_replaced_only_on_request(llama, tmp_path):
    make_trainer(llama, ROWS, output_dir=tmp_path, save_steps=2).train()
    weights = read_weights(tmp_path)
    with pytest.raises(InputError, match="overwrite_output_dir"):
        make_trainer(llama, ROWS[:2], output_dir=tmp_path).train()
    assert_same_tensors(read_weights(tmp_path), weights, 0)
    make_trainer(llama, ROWS[:2], output_dir=tmp_path, overwrite_output_dir=True, save_steps=1).train()
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-1"]
    assert logged(read_lines(tmp_path / "metrics.jsonl"), "global_step") == [1, 1]


def test_without_an_output_dir_nothing_is_written(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert make_trainer(llama, ROWS, save_steps=1).train().global_step == 2
    assert not list(tmp_path.iterdir())


def test_another_kind_of_model_is_refused(tokenizer):
    with pytest.raises(InputError, match="load_model"):
        SFTTrainer(model=object(), tokenizer=tokenizer)
