"""What a delta net needs beyond attention: its rows stay apart in packs, shared prefixes, caches and every update."""

import numpy as np
import paddle
import pytest

from paddle_sft import InputError, load_model
from paddle_sft.inference.kv_cache import KVCache
from paddle_sft.models.families import parse_architecture
from paddle_sft.models.layouts import Segments, SharedPrefixes
from tests.support import toys
from tests.support.families import config_of, write_family
from tests.support.running import make_trainer

_random = np.random.default_rng(0)
START = _random.integers(5, toys.VOCAB, 9)
ROWS = [
    np.concatenate([START[:shared], _random.integers(5, toys.VOCAB, own)])
    for shared, own in [(9, 4), (0, 5), (9, 70), (2, 6)]
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_family(
        tmp_path_factory.mktemp("delta"),
        "qwen3_5_text",
        num_hidden_layers=3,
        layer_types=None,
        full_attention_interval=2,
    )


def logits_and_gradients(model, logits):
    model.clear_gradients(False)
    (logits**2).mean().backward()
    return {"logits": logits.numpy(), **{name: weight.grad.numpy() for name, weight in model.named_parameters()}}


def assert_close(found, expected, name=""):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * np.abs(expected).max(), err_msg=name)


def alone(model):
    return [model(paddle.to_tensor(row), Segments([len(row)])) for row in ROWS]


@pytest.mark.parametrize("way", ["packed", "recomputed", "shared"])
def test_rows_together_equal_each_alone(folder, way):
    model, _ = load_model(folder)
    model.train()
    expected = logits_and_gradients(model, paddle.concat(alone(model)))
    model.enable_recompute = way == "recomputed"
    if way == "shared":
        layout = SharedPrefixes(ROWS)
        assert len(layout.ids) == len(layout.slots) - 11
        logits = model(paddle.to_tensor(layout.ids), layout, paddle.to_tensor(layout.slots))
    else:
        logits = model(paddle.to_tensor(np.concatenate(ROWS)), Segments([len(row) for row in ROWS]))
    for name, found in logits_and_gradients(model, logits).items():
        assert_close(found, expected[name], name)


def test_a_cache_follows_the_rows_that_stay(folder):
    model, _ = load_model(folder)
    with model.evaluating():
        expected, rows = [logits.numpy() for logits in alone(model)], [0, 1, 2, 3]
        # The second prompt is shorter than the convolution.
        cache = KVCache(prompts := SharedPrefixes([row[:-4] for row in ROWS]))
        model(paddle.to_tensor(prompts.ids), cache)
        for at, kept in zip(range(-4, 0), [[0, 1, 2, 3], [1, 2, 3], [0, 2], [1]], strict=True):
            cache.advance(kept)
            rows = [rows[slot] for slot in kept]
            logits = model(paddle.to_tensor([ROWS[row][at] for row in rows]), cache).numpy()
            assert_close(logits, [expected[row][at] for row in rows])


@pytest.mark.parametrize("optim", ["adamw", "lomo", "adalomo"])
def test_weight_decay_reaches_the_convolution_but_not_the_gates(folder, optim):
    def trained(**settings):
        trainer = make_trainer(folder, toys.random_rows(2), optim=optim, max_steps=1, learning_rate=0.1, **settings)
        trainer.train()
        return {name: weight.numpy() for name, weight in trainer.model.model.layers["0"].linear_attn.named_parameters()}

    start, plain, decayed = toys.read_weights(folder), trained(weight_decay=0.0), trained(weight_decay=0.5)
    for name in ("conv1d.weight", "A_log", "dt_bias"):
        assert not np.array_equal(plain[name], start[f"model.layers.0.linear_attn.{name}"])
        assert np.array_equal(plain[name], decayed[name]) == (name != "conv1d.weight")


def test_diffusion_is_refused(folder):
    with pytest.raises(InputError, match=r"objective: .*gated delta nets"):
        load_model(folder, objective="simplex_diffusion")


@pytest.mark.parametrize(
    "change",
    [
        {"linear_num_key_heads": 4},
        {"attn_output_gate": False},
        {"layer_types": ["linear_attention", "sliding_attention"]},
        {"norm_topk_prob": False},
        {"mlp_only_layers": [0]},
    ],
)
def test_a_field_that_is_not_computed_is_refused_by_name(change):
    with pytest.raises(InputError, match=f"^{next(iter(change))}: "):
        parse_architecture({**config_of("qwen3_5_moe_text"), **change})
