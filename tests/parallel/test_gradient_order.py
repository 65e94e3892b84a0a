"""Under sharding stage 2 and 3 a gradient is exchanged as soon as it is whole, so its turn must not depend on rows."""

from functools import partial

import paddle
import pytest

from paddle_sft import load_model
from paddle_sft.kernels import attention
from paddle_sft.models.layouts import Segments
from paddle_sft.models.modules.experts import MixtureOfExperts
from tests.support.families import write_family

# One token; short rows; a row that attention takes in blocks; and both kinds, with more than one chunk of a delta net.
LENGTHS = [[1], [5, 3, 7], [20], [4, 70]]


@pytest.mark.parametrize(
    ("family", "changes", "settings"),
    [
        ("gemma2", {}, {}),
        ("gemma2", {}, {"lora": True}),
        ("gpt_oss", {}, {}),
        ("deepseek_v3", {"attention_dropout": 0.1}, {}),
        ("qwen3_next", {"attention_dropout": 0.1}, {}),
    ],
    ids=str,
)
def test_weights_get_their_gradients_in_one_order_whatever_the_rows(tmp_path, monkeypatch, family, changes, settings):
    monkeypatch.setattr(attention, "QUERY_BLOCK", 16)
    model, _ = load_model(write_family(tmp_path, family, **changes), **settings)
    model.train()
    for mixture in (layer for layer in model.sublayers() if isinstance(layer, MixtureOfExperts)):
        mixture.sharding_stage = 2
    trained, orders = [name for name, weight in model.named_parameters() if not weight.stop_gradient], []
    for name, weight in model.named_parameters():
        if name in trained:
            weight._register_backward_hook(partial(lambda name: orders[-1].append(name), name))
    for lengths in LENGTHS:
        orders.append([])
        ids = paddle.arange(sum(lengths)) % 50 + 5
        scores = model(ids, Segments(lengths), None, ids)
        (scores.losses.sum() + (0 if scores.routing is None else scores.routing.sum())).backward()
    assert sorted(orders[0]) == sorted(trained)
    assert orders == [orders[0]] * len(LENGTHS)
