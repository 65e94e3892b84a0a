import numpy as np
import paddle
import pytest

from paddle_sft.kernels.rounding import round_in_turn
from tests.support.running import needs_compiled_operators

FORMS = [round_in_turn.portable, pytest.param(round_in_turn.forms["cpu"], marks=needs_compiled_operators)]


@pytest.mark.parametrize("form", FORMS, ids=["portable", "compiled"])
@pytest.mark.parametrize(("rows", "width"), [(1, 3), (129, 1100), (260, 5)])
def test_each_row_is_rounded_after_the_errors_of_those_before_it(form, rows, width):
    random = np.random.default_rng(rows)
    values, pull = random.standard_normal((2, rows, width), np.float32)
    coupling = random.standard_normal((rows, rows), np.float32) + 20 * np.eye(rows, dtype=np.float32)
    groups, scales = random.integers(0, 3, rows), random.uniform(0.2, 0.5, (3, width)).astype(np.float32)
    ends = np.full_like(scales, -8), np.full_like(scales, 7)
    levels = form(*map(paddle.to_tensor, (values, pull, coupling, groups, scales, *ends))).numpy()
    pull = pull + np.triu(coupling, 1).T @ (values - levels * scales[groups])
    wanted = (values + pull / coupling.diagonal()[:, None]) / scales[groups]
    assert (levels == np.rint(levels)).all()
    assert np.abs(levels - wanted.clip(-8, 7)).max() < 0.5001
