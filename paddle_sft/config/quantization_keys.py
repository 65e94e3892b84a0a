"""The keys of post-training quantization."""

from typing import Literal

from pydantic import field_validator, model_validator

from paddle_sft.config.keys import Clash, Keys, comma_list, key
from paddle_sft.config.names import NO_CACHE, NO_FP8

_TYPE_ALIASES = {
    "w8a8": "a8w8",
    "block_wise_fp8": "fp8",
    **dict.fromkeys(["wint8", "w8a16"], "weight_only_int8"),
    **dict.fromkeys(["wint4", "w4a16"], "weight_only_int4"),
}
METHOD_KEYS = ("smooth", "do_awq", "auto_clip", "do_gptq")
_STEPS = "calibration batches for {}; unset: ptq_step"


class QuantizationKeys(Keys):
    """Quantization (with none of smooth, do_awq, auto_clip and do_gptq set, the best recipe for quant_type runs)"""

    quant_type: Literal["a8w8", "weight_only_int8", "weight_only_int4", "fp8"] | None = key(
        None, "unset: a8w8, or weight_only_int4 if do_gptq or do_awq is given"
    )
    group_size: int | None = key(
        None, "inputs that share a scale, or -1 for all; unset: at 4 bits, the largest of 128, 64, 32 that divides"
    )
    weight_quant_method: Literal["abs_max_channel_wise", "groupwise"] | None = key(
        None, "one scale per output, as group_size -1, or groups; unset: groups only at 4 bits"
    )
    symmetric: bool = key(True, "false gives each group of weights a zero point")
    act_quant_method: Literal["dynamic", "avg", "abs_max"] = key(
        "dynamic", "the range of a8w8's activations: per token, or fixed at the mean or the largest of the rows' maxima"
    )
    skip_list_names: list[str] = key([], "layers whose name contains one of these stay float")
    max_ppl_increase: float | None = key(
        None, "raise the most sensitive layers to 8 bits or float until perplexity rises by at most this fraction", ge=0
    )
    do_ptq: bool | None = key(None, "makes `train` quantize, and train first only if do_train is given")
    ptq_step: int | None = key(None, "calibration batches; unset: the largest other *_step, or 16", gt=0)
    smooth: bool | None = key(None, "SmoothQuant: move the activations' outliers into the weights")
    smooth_step: int | None = key(None, _STEPS.format("smooth"), gt=0)
    smooth_all_linears: bool | None = key(None, "also scale the inputs of o_proj and down_proj; unset: true")
    smooth_piecewise_search: bool = key(False, "search the smoothing strength for each cluster of channels")
    smooth_k_piece: int = key(3, "clusters of that search", gt=0)
    smooth_search_piece: bool = key(False, "try every number of clusters up to smooth_k_piece")
    search_alpha_min: float = key(0.2, "lowest exponent of that search", ge=0, le=1)
    search_alpha_max: float = key(0.8, "highest exponent of that search", ge=0, le=1)
    search_scale_min: float = key(1.0, "lowest constant scale of that search", gt=0)
    search_scale_max: float = key(5.0, "highest constant scale of that search", gt=0)
    do_awq: bool | None = key(None, "AWQ: search for the channel scales with the least output error")
    awq_step: int | None = key(None, "calibration batches for do_awq; unset: smooth_step", gt=0)
    auto_clip: bool | None = key(None, "narrow each group's range where that lowers its output error")
    autoclip_step: int | None = key(None, _STEPS.format("auto_clip"), gt=0)
    do_gptq: bool | None = key(None, "GPTQ: let the weights not yet rounded make up for each rounding")
    gptq_step: int | None = key(None, _STEPS.format("do_gptq"), gt=0)
    gptq_refine: bool | None = key(
        None, "aim GPTQ at the float model's outputs, then refit the scales; unset: only in the automatic recipes"
    )
    tune_scales: bool | None = key(
        None, "train the scales on the KL to the float model; it needs more rows than the other methods saw"
    )
    tune_step: int | None = key(None, _STEPS.format("tune_scales"), gt=0)
    tune_epochs: int = key(1, "passes of tune_scales over its batches", gt=0)
    tune_learning_rate: float = key(4e-4, "the share by which an update of tune_scales may change a scale", gt=0, le=1)
    save_scales_json: bool = key(True, "also list all scales as JSON, for PaddleNLP's tools; slow for a large model")

    @field_validator("quant_type", mode="before")
    @classmethod
    def _own_name_of_type(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        name = _TYPE_ALIASES.get(value.lower(), value.lower())
        if name != "fp8" and ("fp8" in name or name in ("a8w8c8", "w8a8c8")):
            raise ValueError(NO_FP8 if "fp8" in name else NO_CACHE)
        return name

    @field_validator("skip_list_names", mode="before")
    @classmethod
    def _list_of_names(cls, value: object) -> object:
        return comma_list(value) or []

    @property
    def asks_to_quantize(self) -> bool:
        return bool(self.do_ptq or self.do_gptq)

    @property
    def chosen_quant_type(self) -> str:
        return self.quant_type or ("weight_only_int4" if self.do_gptq or self.do_awq else "a8w8")

    @model_validator(mode="after")
    def _quantization_keys_agree(self) -> "QuantizationKeys":
        if self.group_size is not None and self.group_size < 1 and self.group_size != -1:
            raise Clash("group_size", f"should be positive, or -1 for one scale per output, got {self.group_size}")
        has_groups = self.weight_quant_method == "groupwise"
        if self.weight_quant_method and self.group_size and has_groups != (self.group_size > 0):
            raise Clash("weight_quant_method", f"disagrees with group_size {self.group_size}; keep one")
        for name in ("alpha", "scale"):
            if getattr(self, f"search_{name}_min") > getattr(self, f"search_{name}_max"):
                raise Clash(f"search_{name}_min", f"is above search_{name}_max; lower it")
        return self
