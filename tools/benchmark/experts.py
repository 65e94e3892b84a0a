"""CPU time of one layer of experts as their number grows, at the same width and two experts a token."""

import time
from collections.abc import Callable

import paddle

from paddle_sft.kernels.selection import choose_operators
from paddle_sft.loading.precision import set_matmuls
from paddle_sft.models.modules.experts import MixtureOfExperts
from paddle_sft.models.spec import ExpertsSpec, MLPSpec

HIDDEN, WIDTH = 256, 512


def milliseconds(run: Callable[[], object]) -> float:
    times = []
    for _ in range(4):
        start = time.process_time()
        run()
        times.append(time.process_time() - start)
    return round(1000 * min(times), 2)


def measure(count: int) -> dict[str, float]:
    layer = MixtureOfExperts(ExpertsSpec("mlp", count, 2, MLPSpec("experts", HIDDEN, WIDTH, ("w1", "w3", "w2"))))
    set_matmuls(layer)
    layer.gate.weight.set_value(paddle.randn(layer.gate.weight.shape) * HIDDEN**-0.5)

    def train(tokens: int) -> float:
        hidden = paddle.randn([tokens, HIDDEN])
        hidden.stop_gradient = False
        return milliseconds(lambda: layer(hidden)[0].sum().backward())

    found = {f"forward and backward, {tokens} tokens": train(tokens) for tokens in (4, 2048)}
    token = paddle.randn([1, HIDDEN])
    with paddle.no_grad():
        return {**found, "one generated token": milliseconds(lambda: layer(token))}


if __name__ == "__main__":
    paddle.seed(0)
    choose_operators("cpu", "float32")
    for count in (8, 128):
        print(count, "experts, ms:", measure(count))
