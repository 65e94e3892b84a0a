"""8-bit moments follow AdamW's, in a quarter of the room."""

import numpy as np
import paddle
import pytest

from paddle_sft import InputError, SFTConfig
from paddle_sft.kernels import adamw_8bit
from paddle_sft.kernels.adamw import AdamWNumbers, adamw_step
from paddle_sft.kernels.adamw_8bit import BLOCK, CodedMoments, adamw_8bit_step, block_count, rounding_shifts
from tests.support import toys
from tests.support.running import make_trainer, needs_compiled_operators
from tests.support.toys import assert_same_tensors, read_weights

BETAS, RATE = (0.9, 0.999), 1e-3
FORMS = [
    pytest.param(adamw_8bit_step.portable, id="portable"),
    pytest.param(adamw_8bit_step.forms["cpu"], id="compiled", marks=needs_compiled_operators),
]


def numbers(number):
    return AdamWNumbers.of(BETAS, [beta**number for beta in BETAS], RATE, 1e-30, 0.1)


def in_8_bits(form, gradients):
    weight, blocks = paddle.zeros([gradients.shape[1]]), block_count(gradients.shape[1])
    moments = CodedMoments(*(paddle.zeros([blocks, n], kind) for n, kind in [(BLOCK, "uint8"), (1, "float32")] * 2))
    for number, gradient in enumerate(gradients.astype(np.float32), 1):
        form(weight, paddle.to_tensor(gradient), *moments, numbers(number), rounding_shifts(number))
    return weight.numpy(), moments.decoded()[1].numpy().ravel()[: gradients.shape[1]]


def in_float32(gradients):
    weight, mean, square = (paddle.zeros([gradients.shape[1]]) for _ in range(3))
    for number, gradient in enumerate(gradients.astype(np.float32), 1):
        adamw_step(weight, paddle.to_tensor(gradient), mean, square, numbers(number))
    return weight.numpy(), square.sqrt().numpy()


@pytest.mark.parametrize("form", FORMS)
def test_gradients_a_million_times_smaller_than_their_neighbours_move_as_far_as_under_adamw(form):
    random = np.random.default_rng(0)
    gradients = random.normal(0.5, 1, (40, 700)) * 10.0 ** random.uniform(-6, 0, 700)
    found, expected = in_8_bits(form, gradients)[0], in_float32(gradients)[0]
    assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)


@pytest.mark.parametrize("form", FORMS)
def test_no_step_blows_up_beside_an_outlier_and_no_gradient_moves_nothing(form):
    gradients = np.zeros((20, 300))
    gradients[::4, :100], gradients[:, 0], gradients[:, 100:200] = 1e-12, 1e3, 0
    found = in_8_bits(form, gradients)[0]
    assert np.abs(found).max() <= 20 * RATE * 1.01
    assert not found[100:].any()


@pytest.mark.parametrize("form", FORMS)
def test_a_second_moment_decays_by_less_than_a_code_a_step(form):
    gradients = np.zeros((300, BLOCK))
    gradients[0], gradients[:, 0] = 1, 0.001**0.5
    gradients[0, 0] = 1
    found, expected = in_8_bits(form, gradients)[1], in_float32(gradients)[1]
    assert expected[1] < 0.87 * expected[0]
    np.testing.assert_allclose(found, expected, rtol=0.05)


@needs_compiled_operators
@pytest.mark.parametrize("size", [1, BLOCK, 5 * BLOCK + 3, 2**15 + 9])
def test_the_compiled_form_is_the_portable_one_in_pieces(size, monkeypatch):
    monkeypatch.setattr(adamw_8bit, "_BLOCKS_AT_ONCE", 2 if size < 2**15 else 50)
    random, blocks = np.random.default_rng(size), block_count(size)
    state = [random.normal(size=size).astype(np.float32) for _ in range(2)]
    for _ in range(2):
        state += [random.integers(0, 255, (blocks, BLOCK), np.uint8), random.random((blocks, 1), np.float32)]
    results = [list(map(paddle.to_tensor, state)) for _ in FORMS]
    for form, tensors in zip(FORMS, results, strict=True):
        form.values[0](*tensors, numbers(3), rounding_shifts(3))
    for ours, expected in zip(*([tensor.numpy() for tensor in tensors] for tensors in results), strict=True):
        if ours.dtype == np.uint8:
            # A value on the edge between two codes may fall to either side.
            apart = np.abs(ours.astype(int) - expected)
            assert apart.max() <= 1
            assert apart.mean() < 1e-3
        else:
            np.testing.assert_allclose(ours, expected, rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize("name", ["adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit"])
def test_other_tools_names(name):
    assert SFTConfig(optim=name) == SFTConfig(optim="adamw_8bit")


def test_a_run_is_near_adamws_has_small_checkpoints_and_resumes_bit_for_bit(tmp_path):
    base = toys.write_model(tmp_path / "base", hidden_size=64, intermediate_size=256)

    def train(name, optim="adamw_8bit", **settings):
        settings |= {"per_device_train_batch_size": 2, "save_steps": 2, "weight_decay": 0.1, "optim": optim}
        make_trainer(base, toys.random_rows(8), output_dir=tmp_path / name, **settings).train()
        return read_weights(tmp_path / name)

    start, ours, exact = read_weights(base), train("ours"), train("exact", "adamw")
    for name, weight in exact.items():
        assert np.linalg.norm(ours[name] - weight) < 0.03 * np.linalg.norm(weight - start[name]), name
    small, large = ((tmp_path / run / "checkpoint-2/optimizer.safetensors").stat().st_size for run in ("ours", "exact"))
    assert small < 0.29 * large
    assert_same_tensors(train("resumed", resume_from_checkpoint=tmp_path / "ours/checkpoint-2"), ours, 0)
    with pytest.raises(InputError, match="optim adamw, not adamw_8bit"):
        train("other", resume_from_checkpoint=tmp_path / "exact/checkpoint-2")
