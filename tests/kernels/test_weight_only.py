"""The layout for a GPU's weight-only operators, against what Paddle's own `weight_quantize` writes on a CPU."""

import numpy as np
import paddle
import pytest
from paddle.nn.quant import weight_quantize

from paddle_sft.kernels.weight_only import WeightOnlyWeight


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("group_size", [-1, 64, 128])
def test_the_layout_is_that_of_weight_quantize(bits, group_size):
    top = 2 ** (bits - 1) - 1
    codes = np.random.default_rng(bits).integers(-top, top + 1, (256, 192), np.int8)
    # Each group then has the scale 1, and is rounded to itself.
    codes[::64] = top
    given = paddle.to_tensor(codes)
    expected, scales = weight_quantize(given.astype("float16"), f"weight_only_int{bits}", 80, group_size)
    ours = WeightOnlyWeight.of(bits, given, scales.astype("float32").reshape([-1, 192]), None, "float16")
    np.testing.assert_array_equal(ours.codes, expected, strict=True)
    assert ours.half_scales.shape == scales.shape


@pytest.mark.parametrize("bits", [4, 8])
def test_every_code_and_zero_point_comes_back(bits):
    random, bound = np.random.default_rng(0), 2 ** (bits - 1)
    codes, zeros = (random.integers(-bound, bound, (length, 64), np.int8) for length in (128, 2))
    scales = random.random((2, 64), np.float32)
    weight = WeightOnlyWeight.of(bits, *map(paddle.to_tensor, (codes, scales, zeros)), "float16")
    np.testing.assert_equal(weight.arrays(), (codes, scales, zeros))
    floats = (codes.astype(np.float32) - zeros.repeat(64, 0)) * scales.repeat(64, 0)
    np.testing.assert_array_equal(weight.astype("float32"), floats)
