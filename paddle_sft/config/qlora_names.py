"""How other tools ask for a base that is quantized as it loads, and which of their options hold here."""

from typing import Literal

from paddle_sft.config.draft import Draft
from paddle_sft.config.lora_keys import GROUP_SIZE
from paddle_sft.config.names import NO_DOUBLE_QUANTIZATION
from paddle_sft.config.problems import typed

_OWN_FORM = f"weights are rounded to evenly spaced integers, at 4 bits in groups of {GROUP_SIZE}"
_ONE_FORM = f"is not supported, since {_OWN_FORM}; remove the key"
# Each has no effect while the base is float. Otherwise: the values that choose nothing in their own tool, and why
# another is refused.
_OPTIONS = {
    **dict.fromkeys(["bnb_4bit_quant_type", "quantization_type"], (("nf4",), _ONE_FORM)),
    "quantization_method": (("bnb", "bitsandbytes"), _ONE_FORM),
    "weight_blocksize": ((str(GROUP_SIZE),), _ONE_FORM),
    **dict.fromkeys(["use_bnb_nested_quant", "double_quantization"], (("false",), NO_DOUBLE_QUANTIZATION)),
}


def from_bits(value: object) -> dict[str, bool]:
    bits = typed(str(value).lower(), Literal["4", "8", "none"])
    return {"load_in_4bit": bits == "4", "load_in_8bit": bits == "8"}


def from_algorithm(value: object) -> dict[str, bool]:
    name = typed(str(value).lower(), Literal["weight_only_int4", "weight_only_int8", "nf4"])
    return from_bits(name[-1])


def check_options(draft: Draft) -> None:
    switches = (draft.values.get(name) for name in ("load_in_4bit", "load_in_8bit"))
    if not any(str(value).lower() in ("true", "1", "yes", "on") for value in switches):
        return
    if str(draft.value_given("weight_quantize_algo")).lower() == "nf4":
        draft.notes.append(f"weight_quantize_algo nf4 is taken as load_in_4bit: {_OWN_FORM}")
    if "bnb_4bit_quant_storage" in draft.idle:
        draft.idle["bnb_4bit_quant_storage"] = "packed weights are always held as bytes"
    for name, (accepted, reason) in _OPTIONS.items():
        if (value := draft.value_given(name)) is not None:
            draft.idle[name] = _OWN_FORM
            with draft.blaming(name):
                if str(value).lower() not in accepted:
                    raise ValueError(reason)
