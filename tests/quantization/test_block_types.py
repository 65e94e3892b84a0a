"""GGUF's grids: what the quantizer chooses is what llama.cpp's own library decodes."""

from dataclasses import replace

import gguf
import numpy as np
import paddle
import pytest

from paddle_sft.formats.gguf_blocks import IQ4_NL, Q4_0, Q4_K, Q5_0, Q6_K, Q8_0
from paddle_sft.kernels.selection import choose_operators
from paddle_sft.models.packed_linear import BlockLinear
from paddle_sft.quantization.block_grid import rounded_rows, searched_grid
from paddle_sft.quantization.gptq import damped, gptq_levels, output_errors, refined, shrunk

KINDS = pytest.mark.parametrize("kind", [Q4_0, Q5_0, Q8_0, IQ4_NL, Q4_K, Q6_K], ids=lambda kind: kind.name)
# Of normal weights, a little above what each type can reach.
MOST_ERROR = {Q4_0: 0.085, Q5_0: 0.043, Q8_0: 0.006, IQ4_NL: 0.078, Q4_K: 0.074, Q6_K: 0.019}


@pytest.fixture(autouse=True)
def compiled():
    choose_operators("cpu", "float32")


def decoded(encoded, kind):
    return gguf.dequantize(encoded, gguf.GGMLQuantizationType[kind.name])


def layer_case(seed):
    random = np.random.default_rng(seed)
    weight = random.standard_normal((512, 37), np.float32) * 0.05
    inputs = random.standard_normal((700, 512)) + random.standard_normal((700, 8)) @ random.standard_normal((8, 512))
    return weight, inputs.astype(np.float32)


@KINDS
def test_the_file_decodes_to_the_calibrated_weight_and_each_step_lowers_the_error(kind):
    weight, inputs = map(paddle.to_tensor, layer_case(0))
    hessian = damped(inputs.t() @ inputs)
    grid = searched_grid(weight, hessian.diagonal().contiguous(), kind, "float32")
    levels = gptq_levels(weight, hessian, grid)
    errors = []
    for own, chosen in [(grid, grid.nearest_levels(weight)), (grid, levels), refined(weight, hessian, grid, levels)]:
        integers = own.integers(chosen)
        values = decoded(integers.encoded(), kind).T
        np.testing.assert_allclose(values, integers.floats(), rtol=0, atol=1e-7)
        errors.append(float(output_errors(paddle.to_tensor(values) - weight, hessian).sum()))
    assert errors[0] / 2 > errors[1] > errors[2]


@KINDS
def test_a_shrunk_hessian_of_few_tokens_leaves_less_error_on_other_tokens(kind):
    weight, inputs = map(paddle.to_tensor, layer_case(2))
    seen, other = (rows.t() @ rows for rows in (inputs[:400], inputs[400:]))
    grid = searched_grid(weight, seen.diagonal().contiguous(), kind, "float32")
    levels = [gptq_levels(weight, hessian, grid) for hessian in (shrunk(damped(seen), 400), damped(seen))]
    ours, unshrunk, rounded = (
        float(output_errors(grid.values(own) - grid.centred(weight), other).sum())
        for own in (*levels, grid.nearest_levels(weight))
    )
    assert ours < unshrunk < rounded


@KINDS
def test_a_layer_multiplies_by_its_weight_and_tuned_scales_become_storable(kind):
    weight, inputs = layer_case(1)
    grid = searched_grid(tensor := paddle.to_tensor(weight), paddle.ones([512]), kind, "float32")
    (layer := BlockLinear(kind, 512, 37, None)).set_integers(grid.integers(grid.nearest_levels(tensor)))
    integers = layer.integers()
    np.testing.assert_allclose(layer(paddle.to_tensor(inputs)).numpy(), inputs @ integers.floats(), atol=2e-4)
    tuned = replace(integers, scales=integers.scales * np.float32(1.013)).storable()
    np.testing.assert_allclose(tuned.scales, integers.scales * 1.013, rtol=2e-3)
    np.testing.assert_allclose(decoded(tuned.encoded(), kind).T, tuned.floats(), rtol=0, atol=1e-7)


@KINDS
@pytest.mark.parametrize("seed", range(2))
def test_plain_rounding_is_near_and_takes_odd_rows(kind, seed):
    rows = layer_case(seed)[0].T.copy()
    rows[0], rows[1], rows[2], rows[3, :32], rows[4] = 0, 0.25, np.abs(rows[2]), 0, rows[4] * 1e-9
    values = decoded(rounded_rows(rows, kind), kind)
    assert np.linalg.norm(values[5:] - rows[5:]) < MOST_ERROR[kind] * np.linalg.norm(rows[5:])
    np.testing.assert_allclose(values[:5], rows[:5], atol=0.025)
    assert np.abs(values[[0, 4]]).max() < 1e-5
