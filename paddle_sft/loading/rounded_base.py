"""`load_in_4bit` and `load_in_8bit`: the layers that are rounded as they load, and how. No Paddle until one is."""

from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np

from paddle_sft.config.lora_keys import GROUP_SIZE
from paddle_sft.config.settings import SettingError
from paddle_sft.errors import InputError
from paddle_sft.formats.integer_weight import IntegerWeight
from paddle_sft.formats.quantized_config import Scheme, quantization_json
from paddle_sft.models.quantizable import linears_and_float_layers
from paddle_sft.models.spec import ModelSpec

SCHEMES = {4: Scheme(4, GROUP_SIZE, symmetric=False), 8: Scheme(8)}


def with_rounded_layers(architecture: ModelSpec, scheme: Scheme, own_weights: Collection[str], key: str) -> ModelSpec:
    """`own_weights` are those that an adapter holds whole, which stay float. `key` is blamed for a refusal."""
    if architecture.quantization:
        raise SettingError(key, "is for a float model, and this one is already quantized; remove the key")
    if architecture.notes:
        raise SettingError(key, f"does not work with {', '.join(architecture.notes)}; remove the key")
    linears, always_float = linears_and_float_layers(architecture)
    schemes = {
        linear.name: replace(scheme, group_size=None) if linear.inputs % (scheme.group_size or 1) else scheme
        for linear in linears
        if f"{linear.name}.weight" not in own_weights
    }
    if not schemes:
        raise SettingError(key, "finds no layer to quantize, since the adapter holds them all whole; remove the key")
    kept = [*(linear.name for linear in linears if linear.name not in schemes), *always_float]
    return architecture.with_quantization(quantization_json(schemes, kept, architecture.layout))


def rounded(layer: str, scheme: Scheme, read: Callable[[str], np.ndarray]) -> IntegerWeight:
    from paddle_sft.kernels.range_search import round_by_search

    weight = read(f"{layer}.weight")
    inputs = weight.shape[1]
    try:
        codes, scales, zeros = round_by_search(
            weight, np.ones(inputs), scheme.bits, scheme.groups(inputs), scheme.symmetric
        )
    except FloatingPointError as error:
        raise InputError(f"model_name_or_path: {layer} cannot be quantized, since {error}") from None
    return IntegerWeight(scheme, codes, scales, None if scheme.symmetric else zeros)
