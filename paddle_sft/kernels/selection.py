"""The start-up check that decides which form of each operator runs."""

import logging
import os
from collections.abc import Iterator
from functools import cache

from paddle_sft.kernels import compiled
from paddle_sft.kernels.adamw import adamw_step
from paddle_sft.kernels.adamw_8bit import adamw_8bit_step
from paddle_sft.kernels.attention import attend
from paddle_sft.kernels.bfloat16 import bfloat16_matmul, cpu_has_bfloat16
from paddle_sft.kernels.cached_attention import attend_cached
from paddle_sft.kernels.convolution import convolve
from paddle_sft.kernels.matmul import few_rows_matmul
from paddle_sft.kernels.narrow import narrow_matmul, scale_gradient
from paddle_sft.kernels.norm import rms_norm
from paddle_sft.kernels.operator import Operator
from paddle_sft.kernels.rotation import rotate
from paddle_sft.kernels.rounding import ROUNDING_OPERATORS
from paddle_sft.kernels.softmax import exponentiate_rows, row_argmax, row_divergence
from paddle_sft.kernels.swiglu import swiglu
from paddle_sft.kernels.weight_only import weight_only_matmul

logger = logging.getLogger(__name__)

OPERATORS = (
    rms_norm,
    swiglu,
    rotate,
    attend,
    row_argmax,
    exponentiate_rows,
    row_divergence,
    adamw_step,
    adamw_8bit_step,
    few_rows_matmul,
    narrow_matmul,
    scale_gradient,
    weight_only_matmul,
    attend_cached,
    convolve,
    *ROUNDING_OPERATORS,
)


@cache
def log_chosen_operators(device: str, dtype: str) -> None:
    logger.info("operators on %s: %s", device, choose_operators(device, dtype))


@cache
def choose_operators(device: str, dtype: str) -> str:
    """Gives the outcome in words."""
    if os.environ.get("PADDLE_SFT_PORTABLE"):
        return "portable, since PADDLE_SFT_PORTABLE is set"
    if device == "cpu":
        try:
            compiled.library()
        except compiled.UnavailableError as error:
            return f"portable, since the compiled ones are not available: {error}"
    names = []
    for operator, kind, problem in try_forms(device, dtype):
        if problem:
            logger.warning("the fast %s is not used in %s: %s", operator.name, kind, problem)
        else:
            names.append(operator.name)
    return f"{'compiled' if device == 'cpu' else 'fused'} {', '.join(dict.fromkeys(names))}" if names else "portable"


def try_forms(device: str, dtype: str) -> Iterator[tuple[Operator, str, str | None]]:
    """Each operator with a fast form for the device, in each type that it will get, and why that form is dropped."""
    form = "cpu" if device == "cpu" else "accelerator"
    for operator in (operator for operator in OPERATORS if form in operator.forms):
        # Under autocast a norm still gets float32. Flash attention and the weight-only matmul never take it.
        is_16_bit = operator in (attend, weight_only_matmul) and form == "accelerator"
        for kind in sorted({dtype, "float32"} - ({"float32"} if is_16_bit else set())):
            yield operator, kind, operator.try_form(form, kind)


def why_no_bfloat16_on_cpu() -> str | None:
    if not cpu_has_bfloat16():
        return "this CPU has no bfloat16 instructions"
    if os.environ.get("PADDLE_SFT_PORTABLE"):
        return "PADDLE_SFT_PORTABLE is set"
    problem = bfloat16_matmul.try_form("cpu", "float32")
    return problem and f"oneDNN's bfloat16 matmul fails its check: {problem}"
