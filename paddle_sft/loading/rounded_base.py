"""`load_in_4bit` and `load_in_8bit`: the layers that are rounded as they load, and how. No Paddle until one is."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from paddle_sft.config.lora_keys import GROUP_SIZE
from paddle_sft.config.settings import SettingError
from paddle_sft.errors import InputError
from paddle_sft.formats.integer_weight import IntegerWeight
from paddle_sft.formats.quantized_config import Scheme, quantization_json
from paddle_sft.models.model_files import ModelFiles
from paddle_sft.models.quantizable import input_norms, linears_and_float_layers
from paddle_sft.models.spec import ModelSpec

SCHEMES = {4: Scheme(4, GROUP_SIZE, symmetric=False), 8: Scheme(8)}


def with_rounded_layers(architecture: ModelSpec, scheme: Scheme, own_weights: Collection[str], key: str) -> ModelSpec:
    """`own_weights` are those that an adapter holds whole, which stay float. `key` is blamed for a refusal."""
    if architecture.quantization:
        raise SettingError(key, "is for a float model, and this one is already quantized; remove the key")
    if architecture.notes:
        raise SettingError(key, f"does not work with {', '.join(architecture.notes)}; remove the key")
    linears, always_float = linears_and_float_layers(architecture)
    # peft has a mixture's experts as one tensor, so they stay float together.
    whole_mixtures = {linear.unit for linear in linears if linear.is_expert and f"{linear.name}.weight" in own_weights}
    schemes = {
        linear.name: replace(scheme, group_size=None) if linear.inputs % (scheme.group_size or 1) else scheme
        for linear in linears
        if f"{linear.name}.weight" not in own_weights and linear.unit not in whole_mixtures
    }
    if not schemes:
        raise SettingError(key, "finds no layer to quantize, since the adapter holds them all whole; remove the key")
    kept = [*(linear.name for linear in linears if linear.name not in schemes), *always_float]
    return architecture.with_quantization(quantization_json(schemes, kept, architecture.layout))


class RoundedFiles:
    """Rounds a layer when it is asked for. The result depends on the base's files alone, and on no adapter."""

    def __init__(self, architecture: ModelSpec, files: ModelFiles) -> None:
        self._files, self._norms = files, input_norms(architecture)

    def integers(self, layer: str, scheme: Scheme, inputs: int) -> IntegerWeight:
        from paddle_sft.kernels.range_search import round_by_search

        weight, importance = self._files.read(f"{layer}.weight"), self._importance(layer, inputs)
        try:
            codes, scales, zeros = round_by_search(
                weight, importance, scheme.bits, scheme.groups(inputs), scheme.symmetric
            )
        except FloatingPointError as error:
            raise InputError(f"model_name_or_path: {layer} cannot be quantized, since {error}") from None
        return IntegerWeight(scheme, codes, scales, None if scheme.symmetric else zeros)

    def _importance(self, layer: str, inputs: int) -> np.ndarray:
        """With no rows to measure on, the gain of the norm before a layer is the best guess at each input's size."""
        if layer not in self._norms:
            return np.ones(inputs)
        source, norm = self._norms[layer]
        squares = np.square(self._files.read(f"{source.name}.weight").astype(np.float64) + norm.gain_offset)
        # No input is left out altogether, since a bias or later training may give it a value.
        squares += 0.01 * np.median(squares) or 1e-12
        return squares if source.channels is None else squares[source.channels]
