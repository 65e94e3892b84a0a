"""Which methods a run uses, and how many calibration batches each one sees."""

from dataclasses import dataclass

from paddle_sft.config.quantization_keys import METHOD_KEYS, QuantizationKeys
from paddle_sft.config.settings import SettingError

_DEFAULT_STEPS = 16


@dataclass(frozen=True)
class PiecewiseSearch:
    piece_counts: range
    exponents: tuple[float, float]
    constants: tuple[float, float]


@dataclass(frozen=True)
class Tuning:
    steps: int
    epochs: int
    learning_rate: float


@dataclass(frozen=True)
class Recipe:
    """A method's number is its batches, and 0 if it is off."""

    smooth: int
    awq: int
    clip: int
    gptq: int
    # The batches behind the activations' ranges and the layers' errors.
    observe: int
    refines: bool
    scales_all_linears: bool
    piecewise: PiecewiseSearch | None
    act_quant_method: str
    tuning: Tuning | None = None

    @property
    def step_counts(self) -> list[int]:
        return sorted({self.smooth, self.awq, self.clip, self.gptq, self.observe} - {0})

    @property
    def most_steps(self) -> int:
        return max(self.step_counts[-1], self.tuning.steps if self.tuning else 0)

    @property
    def methods(self) -> list[str]:
        used = {
            "smooth": self.smooth,
            "smooth_piecewise_search": self.piecewise,
            "do_awq": self.awq,
            "auto_clip": self.clip,
            "do_gptq": self.gptq,
            "gptq_refine": self.refines,
        }
        methods = [name for name, is_used in used.items() if is_used] or ["rounding"]
        return [*methods, "tune_scales"] if self.tuning else methods


def recipe_of(keys: QuantizationKeys) -> Recipe:
    has_activations = keys.chosen_quant_type == "a8w8"
    is_automatic = all(getattr(keys, name) is None for name in METHOD_KEYS)
    smooths = has_activations if is_automatic else bool(keys.smooth)
    uses_gptq = is_automatic or bool(keys.do_gptq)
    _refuse_idle_keys(keys, smooths, uses_gptq)
    given = [keys.smooth_step, keys.awq_step, keys.autoclip_step, keys.gptq_step]
    steps = keys.ptq_step or max(filter(None, given), default=_DEFAULT_STEPS)
    gptq = (keys.gptq_step or steps) * uses_gptq
    piecewise = PiecewiseSearch(
        range(1 if keys.smooth_search_piece else keys.smooth_k_piece, keys.smooth_k_piece + 1),
        (keys.search_alpha_min, keys.search_alpha_max),
        (keys.search_scale_min, keys.search_scale_max),
    )
    return Recipe(
        smooth=(keys.smooth_step or steps) * smooths,
        awq=(keys.awq_step or keys.smooth_step or steps) * bool(keys.do_awq),
        clip=(keys.autoclip_step or steps) * bool(keys.auto_clip),
        gptq=gptq,
        observe=gptq if gptq and keys.act_quant_method == "dynamic" else steps,
        refines=uses_gptq and (is_automatic if keys.gptq_refine is None else keys.gptq_refine),
        scales_all_linears=keys.smooth_all_linears is not False,
        piecewise=piecewise if keys.smooth_piecewise_search else None,
        act_quant_method=keys.act_quant_method,
        tuning=Tuning(keys.tune_step or steps, keys.tune_epochs, keys.tune_learning_rate) if keys.tune_scales else None,
    )


def _refuse_idle_keys(keys: QuantizationKeys, smooths: bool, uses_gptq: bool) -> None:
    needs = {
        "smooth_piecewise_search": ("smooth", smooths),
        "smooth_all_linears": ("smooth or do_awq", smooths or keys.do_awq),
        "smooth_search_piece": ("smooth_piecewise_search", keys.smooth_piecewise_search),
        "gptq_refine": ("do_gptq", uses_gptq),
    }
    for name, (needed, is_on) in needs.items():
        if getattr(keys, name) and not is_on:
            raise SettingError(name, f"has no effect without {needed}; set that too, or remove the key")
    # An explicit `tune_scales: false` turns off a recipe that has these.
    for name in ("tune_step", "tune_epochs", "tune_learning_rate") if keys.tune_scales is None else ():
        if getattr(keys, name) != QuantizationKeys.model_fields[name].default:
            raise SettingError(name, "has no effect without tune_scales; set that too, or remove the key")
