"""The delta rule in chunks and the convolution, against the same arithmetic one token at a time."""

import numpy as np
import paddle
import pytest

from paddle_sft.kernels.convolution import Neighbours, convolve, convolve_step
from paddle_sft.kernels.delta_rule import Chunks, DeltaInputs, delta_rule, delta_rule_with_states, delta_step

KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM = 2, 6, 5, 7


def drawn(tokens, kind="plain"):
    random = np.random.default_rng(tokens)
    query, key = random.standard_normal((2, tokens, KEY_HEADS, KEY_DIM))
    log_decay, rate = -0.1 * random.random((tokens, HEADS)), random.random((tokens, HEADS))
    if kind == "strong decay":
        log_decay[::5] *= 10.0 ** random.integers(1, 9, log_decay[::5].shape)
        log_decay[7] = -np.inf
    if kind == "one key":
        key, log_decay, rate = key[:1].repeat(tokens, 0), log_decay * 1e-3, 1 - rate * 1e-2
    key = key / np.linalg.norm(key, axis=-1, keepdims=True)
    return query, key, random.standard_normal((tokens, HEADS, VALUE_DIM)), log_decay, rate


def with_gradients(function, arrays):
    tensors = [paddle.to_tensor(array, "float32", stop_gradient=False) for array in arrays]
    output = function(*tensors)
    (output * paddle.to_tensor(np.random.default_rng(0).standard_normal(output.shape, np.float32))).sum().backward()
    return [output.numpy(), *(tensor.grad.numpy() for tensor in tensors)]


def one_at_a_time(step, start, lengths, tensors):
    """Each token's output, and each row's last state."""
    outputs, states, tokens = [], [], zip(*(tensor.split(len(tensor)) for tensor in tensors), strict=True)
    for length in lengths:
        state = start
        for _ in range(length):
            output, state = step(next(tokens), state)
            outputs.append(output)
        states.append(state)
    return paddle.concat(outputs), paddle.concat(states)


def recurrent(lengths, tensors):
    start = paddle.zeros([1, HEADS, KEY_DIM, VALUE_DIM])
    return one_at_a_time(lambda token, state: delta_step(DeltaInputs(*token), state), start, lengths, tensors)


def assert_same(found, expected, least_scale=0.0):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(
            ours, theirs, rtol=0, atol=1e-5 * max(np.abs(theirs).max(), least_scale), equal_nan=False
        )


@pytest.mark.parametrize(
    ("lengths", "kind"),
    [
        ([3, 130, 64, 65], "plain"),
        ([1, 17, 2, 1, 9], "plain"),
        ([2], "plain"),
        ([120], "strong decay"),
        ([120], "one key"),
    ],
)
def test_chunks_equal_the_recurrence_of_each_row(lengths, kind):
    arrays, chunks = drawn(sum(lengths), kind), Chunks(lengths)
    found = with_gradients(lambda *tensors: delta_rule(DeltaInputs(*tensors), chunks), arrays)
    expected = with_gradients(lambda *tensors: recurrent(lengths, tensors)[0], arrays)
    # Where each token overwrites the last, the decay's gradient is what is left of terms as large as the outputs.
    assert_same(found, expected, np.abs(expected[0]).max() if kind == "one key" else 0.0)
    inputs = DeltaInputs(*(paddle.to_tensor(array, "float32") for array in arrays))
    assert_same(
        *([t.numpy() for t in ts] for ts in (delta_rule_with_states(inputs, chunks), recurrent(lengths, inputs)))
    )


def test_short_rows_are_not_padded_to_long_chunks():
    assert [Chunks(lengths).size for lengths in ([500, 40], [500, *[20] * 100], [3] * 100)] == [64, 32, 8]


@pytest.mark.parametrize("width", [1, 4])
def test_the_convolution_starts_again_in_each_row(width):
    lengths, random = [2, 9, 1, 4], np.random.default_rng(width)
    arrays, neighbours = (random.standard_normal((16, 6)), random.standard_normal((width, 6))), Neighbours(lengths)

    def stepwise(flat, taps):
        start = paddle.zeros([1, width, 6])
        return one_at_a_time(lambda token, windows: convolve_step(*token, taps, windows), start, lengths, [flat])

    found = with_gradients(lambda flat, taps: convolve(flat, taps, neighbours), arrays)
    assert_same(found, with_gradients(lambda flat, taps: stepwise(flat, taps)[0], arrays))
    flat, taps = (paddle.to_tensor(array, "float32") for array in arrays)
    np.testing.assert_array_equal(neighbours.last_windows(flat, width).numpy(), stepwise(flat, taps)[1].numpy())
