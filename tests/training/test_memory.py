import json
import logging
from types import SimpleNamespace

import numpy as np
import paddle
import pytest

from paddle_sft.commands.main import main
from paddle_sft.errors import RunError
from paddle_sft.training import activations, fitting
from tests.support import toys
from tests.support.running import flags, logged, make_trainer, needs_compiled_operators

LLAMA_7B = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "vocab_size": 32000}
LLAMA_7B |= {"num_attention_heads": 32, "num_key_value_heads": 32}
WEIGHTS = 6_738_415_616


@pytest.fixture
def estimate(command, tmp_path):
    """Of a model whose folder has no weights."""
    (toys.write_tokenizer(tmp_path) / "config.json").write_text(json.dumps({**toys.LLAMA, **LLAMA_7B}))
    job = {
        "model_name_or_path": tmp_path,
        "dataset_name_or_path": toys.write_rows(tmp_path / "r.jsonl", toys.random_rows(40)),
    }
    return lambda **settings: command("inspect", **job, **settings)["memory"]["parts"]


@pytest.mark.parametrize(
    ("settings", "bytes_per_weight"),
    [
        ({}, (4, 4, 8)),
        ({"optim": "lomo", "bf16": True, "fp16_opt_level": "O2", "device": "gpu"}, (2, 0, 0)),
        ({"bf16": True, "fp16_opt_level": "O2", "device": "gpu", "tensor_parallel_degree": 2}, (1, 2, 6)),
        ({"sharding": "stage2", "ranks": 8}, (4, 0.5, 1)),
        ({"sharding": "stage3", "ranks": 8}, (0.5, 0.5, 1)),
    ],
)
def test_the_estimate_follows_the_rule_the_precision_and_the_topology(estimate, settings, bytes_per_weight):
    parts = estimate(**settings)
    assert tuple(parts[name] / WEIGHTS for name in ("weights", "gradients", "optimizer")) == bytes_per_weight


def test_an_adapter_and_recompute_lower_it(estimate):
    assert estimate(lora=True, lora_target_modules="q_proj")["optimizer"] == 8 * 32 * 2 * 8 * 4096
    assert estimate(lora=True, recompute=True)["activations"] < estimate(lora=True)["activations"] / 4


def test_frozen_and_packed_weights_count_as_they_are_held(estimate, tmp_path):
    assert estimate(lora=True, bf16=True)["weights"] / WEIGHTS == pytest.approx(4, rel=0.01)
    (tmp_path / "config.json").write_text(json.dumps({**toys.LLAMA, **LLAMA_7B, "torch_dtype": "bfloat16"}))
    assert estimate(lora=True, bf16=True)["weights"] / WEIGHTS == pytest.approx(2, rel=0.01)
    assert 0.5 < estimate(lora=True, load_in_4bit=True)["weights"] / WEIGHTS < 0.8
    half, whole = estimate(freeze_trainable_layers=16), estimate()
    assert half["optimizer"] / whole["optimizer"] == pytest.approx(0.48, abs=0.01)


def test_a_run_that_will_not_fit_is_told_keys_that_do(estimate, monkeypatch):
    warnings = []
    monkeypatch.setattr(logging.getLogger("paddle_sft.workflows.inspect"), "warning", warnings.append)
    monkeypatch.setattr(fitting, "free_host_memory", lambda: 10**10)
    estimate()
    assert "10.0 GB free for it; it would fit with lora: true, load_in_4bit: true (" in warnings.pop()
    assert sum(estimate(lora=True, load_in_4bit=True).values()) < 10**10
    assert not warnings
    monkeypatch.setattr(fitting, "free_host_memory", lambda: 2 * 10**10)
    estimate(lora=True, tensor_parallel_degree=2)
    assert "load_in_4bit" not in warnings.pop()


def test_train_warns_of_a_run_that_will_not_fit_and_goes_on(llama, command, tmp_path, monkeypatch):
    warnings, rows = [], toys.write_rows(tmp_path / "r.jsonl", toys.random_rows(4))
    monkeypatch.setattr(logging.getLogger("paddle_sft.workflows.train"), "warning", warnings.append)
    monkeypatch.setattr(fitting, "free_host_memory", lambda: 10**8)
    result = command(
        "train", model_name_or_path=llama, dataset_name_or_path=rows, output_dir=tmp_path / "o", max_steps=1
    )
    assert result["global_step"] == 1
    assert any("this machine has 0.1 GB free for it; lower max_length" in warning for warning in warnings)


def test_a_containers_limit_bounds_the_free_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "_CGROUP", tmp_path)
    for name, text in {"max": "9000", "current": "5000", "stat": "anon 4000\nfile 1000\n"}.items():
        (tmp_path / f"memory.{name}").write_text(text)
    monkeypatch.setattr(fitting.psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=300))
    assert fitting.free_host_memory() == 5300


@needs_compiled_operators
@pytest.mark.parametrize("is_hooked", [False, True])
def test_lean_activations_keep_the_loss_and_nearly_the_gradient(llama, monkeypatch, is_hooked):
    def trained():
        """With this epsilon, an update is proportional to the gradient."""
        steps = {"max_steps": 1, "adam_epsilon": 1e4, "learning_rate": 1e4, "max_grad_norm": 0}
        trainer = make_trainer(llama, toys.random_rows(4), lora=True, bf16=True, **steps)
        adapter = {name: weight for name, weight in trainer.model.named_parameters() if ".lora_" in name}
        for weight in adapter.values():
            weight.set_value(np.random.default_rng(0).normal(0, 0.1, weight.shape).astype("float32"))
        if is_hooked:
            trainer.model.model.layers["1"].input_layernorm.register_forward_pre_hook(lambda _, given: given[0] + 1)
        before = {name: weight.numpy() for name, weight in adapter.items()}
        trainer.train()
        return logged(trainer.state.log_history, "loss"), {
            name: adapter[name].numpy() - before[name] for name in before
        }

    losses, updates = trained()
    monkeypatch.setattr(activations, "LEAN_FROM_WIDTH", 1)
    lean_losses, lean_updates = trained()
    assert lean_losses == losses
    for name, update in updates.items():
        np.testing.assert_allclose(lean_updates[name], update, rtol=0, atol=2e-2 * np.abs(update).max(), err_msg=name)
    assert any((lean_updates[name] != update).any() for name, update in updates.items())


def test_running_out_of_memory_names_the_keys_that_help(llama, tmp_path, capfd, monkeypatch):
    trainer = make_trainer(llama, toys.random_rows(3), recompute=True)
    trainer.model.model.norm.weight.register_hook(lambda grad: paddle.ones([2**30, 2**30]))
    with pytest.raises(RunError, match="out of memory; lower max_tokens_per_pass, or launch"):
        trainer.train()
    monkeypatch.setattr(paddle, "matmul", lambda *given, **options: paddle.ones([2**30, 2**30]))
    rows = toys.write_rows(tmp_path / "rows.jsonl", toys.random_rows(3))
    assert (
        main(["train", *flags(model_name_or_path=llama, dataset_name_or_path=rows, output_dir=tmp_path / "out")]) == 1
    )
    assert "error: out of memory; lower max_tokens_per_pass, or set recompute" in capfd.readouterr().err


@pytest.mark.parametrize(("script", "free"), [("echo 100; echo 2048", 2**31), ("exit 9", None), ("echo N/A", None)])
def test_a_cards_free_memory_is_what_its_driver_reports(tmp_path, monkeypatch, script, free):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert fitting.free_card_memory() == free
