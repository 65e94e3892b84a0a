"""The compiled operators against the portable ones, on seeded shapes, and what happens without them."""

import logging

import numpy as np
import paddle
import pytest

from paddle_sft import generate, load_model
from paddle_sft.inference.compiled_decoding import CompiledDecoding, can_decode_compiled
from paddle_sft.inference.kv_cache import KVCache
from paddle_sft.kernels import attention, selection
from paddle_sft.kernels.convolution import Neighbours, convolve
from paddle_sft.kernels.matmul import linear
from paddle_sft.kernels.operator import Operator
from paddle_sft.kernels.rotation import Angles, rotate
from paddle_sft.kernels.softmax import exponentiate_rows, row_argmax
from paddle_sft.kernels.swiglu import swiglu
from paddle_sft.models.layouts import SharedPrefixes
from tests.support import toys
from tests.support.running import flags, logged, make_trainer, needs_compiled_operators, run_python

pytestmark = needs_compiled_operators


def assert_forms_agree(operator, example):
    assert Operator(operator.name, operator.portable, example, **operator.forms).try_form("cpu", "float32") is None


def test_every_operator_passes_the_start_up_check():
    line = selection.choose_operators("cpu", "float32")
    names = [operator.name for operator in selection.OPERATORS if operator is not selection.weight_only_matmul]
    assert line.endswith("compiled " + ", ".join(names))


@pytest.mark.parametrize("seed", range(12))
def test_attention_on_random_layouts(seed, monkeypatch):
    monkeypatch.setattr(attention, "QUERY_BLOCK", 100)
    random = np.random.default_rng(seed)
    lengths = random.choice([1, 2, 63, 64, 65, 130, 200], random.integers(1, 4)).tolist()
    kv_heads, group, dim = (int(random.choice(sizes)) for sizes in ([1, 2], [1, 3], [2, 16]))
    is_causal, window = seed % 3 != 0, [None, None, 5, None, 70, 64][seed % 6]
    shapes = [(sum(lengths), heads, dim) for heads in (kv_heads * group, kv_heads, kv_heads)]
    assert_forms_agree(
        attention.attend,
        lambda tensor: (*(tensor(*shape) for shape in shapes), attention.Bounds(lengths, is_causal), window, 0.0),
    )


@pytest.mark.parametrize("rows", [1, 3, 700])
def test_the_others_on_shapes_that_take_one_thread_and_several(rows):
    angles = Angles(np.random.default_rng(0).uniform(0, 900, (rows, 9)).astype(np.float32))
    assert_forms_agree(selection.rms_norm, lambda tensor: (tensor(rows, 101), tensor(101), 1e-5))
    assert_forms_agree(swiglu, lambda tensor: (tensor(rows, 101), tensor(rows, 101, trained=False)))
    assert_forms_agree(rotate, lambda tensor: (tensor(rows, 7, 18), angles, 0.3))
    assert_forms_agree(convolve, lambda tensor: (tensor(rows + 2, 601), tensor(3, 601), Neighbours([rows, 2])))
    assert_forms_agree(row_argmax, lambda tensor: [tensor(rows, 1001, trained=False).round()])


@pytest.mark.parametrize("seed", range(12))
def test_products_of_few_rows_on_random_shapes(seed):
    random = np.random.default_rng(seed)
    rows, (inputs, outputs) = [1, 4, 5][seed % 3], random.choice([1, 3, 8, 203, 410], 2)
    weight = (outputs, inputs) if seed % 2 else (inputs, outputs)
    assert_forms_agree(
        selection.few_rows_matmul,
        lambda tensor: (tensor(rows, inputs, trained=False), tensor(*weight, trained=False), bool(seed % 2)),
    )


@pytest.mark.parametrize(
    "model",
    [
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
        {"model_type": "mistral", "sliding_window": 7, "head_dim": 6, "num_key_value_heads": 1},
        {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
        {"model_type": "qwen3", "head_dim": 16},
    ],
    ids=["llama", "mistral", "qwen2", "qwen3"],
)
def test_compiled_and_portable_decoding_give_the_logits_of_a_pass_without_a_cache(tmp_path, monkeypatch, model):
    decoder, _ = load_model(toys.write_model(tmp_path, architectures=None, **model))
    random = np.random.default_rng(0)
    rows = [np.append([5, 6, 7], random.integers(5, 60, length)) for length in (40, 41, 60, 45, 40, 52)]
    expected = [decoder(paddle.to_tensor(row)).numpy()[-40:] for row in rows]
    assert can_decode_compiled(decoder)
    compiled = CompiledDecoding(decoder)
    monkeypatch.setattr(selection.attend_cached, "_approved", {})
    for step in (compiled, decoder):
        prompts, active = SharedPrefixes([row[:-40] for row in rows]), list(range(len(rows)))
        with decoder.evaluating():
            decoder(paddle.to_tensor(prompts.ids), cache := KVCache(prompts))
            for number in range(40):
                cache.advance(kept := list(range(number % 9 == 8, len(active))))
                active = [active[slot] for slot in kept]
                logits = step(paddle.to_tensor([rows[row][number - 40] for row in active]), cache)
                np.testing.assert_allclose(logits, [expected[row][number] for row in active], atol=1e-5)


@pytest.mark.parametrize("changed", [False, True])
def test_a_product_that_makes_its_input_again_has_the_same_gradients(changed):
    def through(gate_form, product):
        def run(gate, up, weight):
            gated = gate_form(gate, up)
            return product(gated.scale_(3) if changed else gated, weight)

        return run

    def example(tensor):
        return tensor(40, 9), tensor(40, 9), tensor(9, 7)

    whole = Operator("", through(swiglu.portable, paddle.matmul), example, cpu=through(swiglu.forms["cpu"], linear))
    assert whole.try_form("cpu", "float32") is None


def test_generation_runs_a_users_hooks(llama):
    model, tokenizer = load_model(llama)
    plain = generate(model, tokenizer, ["w5"], max_new_tokens=6)
    calls = []
    model.model.layers["1"].mlp.register_forward_post_hook(lambda *_: calls.append(1))
    assert generate(model, tokenizer, ["w5"], max_new_tokens=6) == plain
    assert len(calls) == 6


def test_the_exponential_is_exact_over_its_range_and_keeps_what_is_not_finite():
    values = np.append(np.linspace(-86, 0, 5000), [-np.inf, -200]).astype(np.float32)[None]
    tensor, broken = paddle.to_tensor(values), paddle.to_tensor([[0, np.nan]], "float32")
    exponentiate_rows.forms["cpu"](tensor, paddle.zeros([1]))
    np.testing.assert_allclose(tensor.numpy(), np.exp(values), rtol=5e-7)
    assert np.isnan(exponentiate_rows.forms["cpu"](broken, paddle.zeros([1])).item())
    gates = paddle.to_tensor([-1e4, -90, 90, 1e4, np.nan], "float32")
    np.testing.assert_allclose(swiglu.forms["cpu"](gates, paddle.ones([5])), [0, 0, 90, 1e4, np.nan], atol=1e-30)


def test_a_form_that_fails_or_differs_is_dropped_with_a_message(monkeypatch, caplog):
    def wrong_gradient(gate, up):
        return swiglu.portable(gate, up.detach()) + 0 * up

    forms = {"crashing": lambda gate, up: 1 / 0, "wrong": lambda gate, up: gate * up, "half wrong": wrong_gradient}
    operators = [Operator(name, swiglu.portable, *swiglu._examples, cpu=form) for name, form in forms.items()]
    monkeypatch.setattr(selection, "OPERATORS", operators)
    with caplog.at_level(logging.WARNING):
        assert selection.choose_operators.__wrapped__("cpu", "float32").endswith("portable")
    assert all(f"the fast {name} is not used" in caplog.text for name in forms)
    assert all(operator.form_for(paddle.ones([1])) is swiglu.portable for operator in operators)


def test_without_a_compiler_a_run_says_so_and_trains_the_same(mixtral, tmp_path):
    rows, own = toys.random_rows(9), {"per_device_train_batch_size": 3, "weight_decay": 0.1, "logging_steps": 1}
    own |= {"learning_rate": 1e-2, "adam_epsilon": 1e-3}
    given = {"model_name_or_path": mixtral, "dataset_name_or_path": toys.write_rows(tmp_path / "rows.jsonl", rows)}
    environment = {"CC": str(tmp_path / "none"), "PADDLE_SFT_CACHE": str(tmp_path / "cache")}
    run = run_python(
        "-m", "paddle_sft", "train", *flags(**given, **own, output_dir=tmp_path / "a"), environment=environment
    )
    assert "portable, since the compiled ones are not available" in run.stderr
    trainer = make_trainer(mixtral, rows, **own, output_dir=tmp_path / "b")
    trainer.train()
    losses = logged(toys.read_lines(tmp_path / "a" / "metrics.jsonl"), "loss")
    assert logged(trainer.state.log_history, "loss") == pytest.approx(losses, abs=1e-5)
    toys.assert_same_tensors(toys.read_weights(tmp_path / "a"), toys.read_weights(tmp_path / "b"), 1e-5)
