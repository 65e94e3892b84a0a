"""Which scheme each linear layer gets. It follows from `config.json`, so bad settings fail before the model loads."""

import logging
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from paddle_sft.config.quantization_keys import QuantizationKeys
from paddle_sft.config.settings import SettingError
from paddle_sft.formats.quantized_config import Scheme
from paddle_sft.models.quantizable import Linear, check_skip_list, linears_and_float_layers
from paddle_sft.models.spec import ModelSpec

logger = logging.getLogger(__name__)

_GROUP_SIZES = (128, 64, 32)


@dataclass(frozen=True)
class LayerPlan:
    linears: tuple[Linear, ...]
    # Routers and other gates, and the linear layers outside the blocks.
    always_float: tuple[str, ...]
    # What `quant_type` asks for.
    scheme: Scheme
    # Layers that are not here stay float.
    schemes: dict[str, Scheme]
    # Whether transformers reads the family's experts only as one stacked tensor.
    needs_stacked_experts: bool = False

    @property
    def float_layers(self) -> list[str]:
        return [*(linear.name for linear in self.linears if linear.name not in self.schemes), *self.always_float]

    @property
    def schemes_by_priority(self) -> dict[str, Scheme]:
        """The experts' come first, since transformers reads all experts by the first scheme of the config."""
        experts = (linear.name for linear in self.linears if linear.is_expert and linear.name in self.schemes)
        return {name: self.schemes[name] for name in experts} | self.schemes

    @property
    def stacks_float_experts(self) -> bool:
        """In a quantized folder, transformers takes the tensors of single experts for quantized ones."""
        has_float_experts = any(linear.is_expert and linear.name not in self.schemes for linear in self.linears)
        return has_float_experts and not self.notes()

    def notes(self) -> list[str]:
        experts = [linear for linear in self.linears if linear.is_expert]
        units = {linear.unit for linear in experts if linear.name in self.schemes}
        if units and self.needs_stacked_experts:
            return [
                "transformers 5 cannot read this family's quantized experts, and would give them random weights; "
                "for a folder that it loads, add experts to skip_list_names"
            ]
        schemes = {self.schemes.get(linear.name) for linear in experts if linear.unit in units}
        if len(schemes) > 1 or not all(scheme and scheme.in_words and scheme.symmetric for scheme in schemes):
            return ["transformers 5 reads quantized experts only in one symmetric weight-only scheme, and this is not"]
        return []

    def raised(self, unit: str) -> "LayerPlan":
        """With that unit's layers at 8 bits if they had 4, and otherwise float."""
        schemes = dict(self.schemes)
        for name in (linear.name for linear in self.linears if linear.unit == unit and linear.name in schemes):
            if schemes[name].bits == 4:
                schemes[name] = Scheme(8)
            else:
                del schemes[name]
        return replace(self, schemes=schemes)


def plan_layers(architecture: ModelSpec, keys: QuantizationKeys) -> LayerPlan:
    if architecture.quantization:
        raise SettingError("model_name_or_path", "is already quantized; give the float model")
    linears, always_float = linears_and_float_layers(architecture)
    check_skip_list(architecture, keys.skip_list_names)
    chosen = [linear for linear in linears if not any(entry in linear.name for entry in keys.skip_list_names)]
    if not (chosen or keys.smooth or keys.do_awq):
        raise SettingError("skip_list_names", "leaves no layer to quantize; shorten it")
    scheme = _scheme(keys, chosen)
    schemes = {linear.name: scheme for linear in chosen if scheme.fits(linear.inputs)}
    if unfit := [linear.name for linear in chosen if linear.name not in schemes]:
        message = (
            "%d layers stay float, since groups of %d do not divide their inputs, the first being %s; set group_size"
        )
        logger.warning(message, len(unfit), scheme.group_size, unfit[0])
    whole_units = {linear.unit for linear in linears if linear.name in schemes}
    if split := [linear.name for linear in linears if linear.unit in whole_units and linear.name not in schemes]:
        logger.warning(
            "%s stays float beside quantized layers that vLLM fuses it with, so vLLM will not load this", split[0]
        )
    return LayerPlan(linears, always_float, scheme, schemes, architecture.layout.always_stacked)


def plan_blocks(architecture: ModelSpec, types: Mapping[str, Scheme]) -> LayerPlan:
    """For the layers of a GGUF file, whose types are already chosen."""
    return LayerPlan(*linears_and_float_layers(architecture), Counter(types.values()).most_common(1)[0][0], dict(types))


def _scheme(keys: QuantizationKeys, linears: list[Linear]) -> Scheme:
    kind = keys.chosen_quant_type
    asks_for_groups = (keys.group_size or 0) > 0 or keys.weight_quant_method == "groupwise"
    if kind == "a8w8":
        if asks_for_groups or not keys.symmetric:
            name = "symmetric" if not asks_for_groups else "group_size" if keys.group_size else "weight_quant_method"
            raise SettingError(name, "a8w8 has one symmetric scale per output, as int8 kernels need; remove the key")
        return Scheme(8, activations="dynamic" if keys.act_quant_method == "dynamic" else "static", in_words=False)
    if keys.act_quant_method != "dynamic":
        raise SettingError("act_quant_method", f"{kind} leaves activations float; remove the key, or use a8w8")
    bits = 4 if kind == "weight_only_int4" else 8
    has_groups = asks_for_groups or (bits == 4 and not (keys.group_size or keys.weight_quant_method))
    return Scheme(bits, _group_size(keys, linears) if has_groups and linears else None, keys.symmetric)


def _group_size(keys: QuantizationKeys, linears: list[Linear]) -> int:
    common = math.gcd(*(linear.inputs for linear in linears))
    sizes = [keys.group_size] if keys.group_size else _GROUP_SIZES
    if fitting := [size for size in sizes if common % size == 0]:
        return fitting[0]
    unfit = [linear for linear in linears if linear.inputs % sizes[-1]]
    if not keys.group_size and len(unfit) < len(linears):
        return sizes[-1]
    raise SettingError(
        "group_size",
        f"{sizes[-1]} does not divide the {unfit[0].inputs} inputs of {unfit[0].name}; "
        f"use a divisor of {common}, or put such layers in skip_list_names",
    )
