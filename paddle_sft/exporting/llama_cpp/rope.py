"""A model's rotary positions in llama.cpp's terms: keys where it has them, and else a divisor for each frequency."""

import math

import gguf
import numpy as np

from paddle_sft.exporting.llama_cpp.traits import Traits
from paddle_sft.models.rope_fields import yarn_gain
from paddle_sft.models.spec import AttentionSpec, LatentAttentionSpec, RotarySpec

# A frequency that is divided by this does not turn.
_STILL = 1e30


def built_in_ramp(rotary: RotarySpec) -> tuple[int, int]:
    """llama.cpp's YaRN blends between whole pairs: those that turn 32 times and once in the original context."""
    turns = rotary.original_max_position_embeddings / (2 * math.pi)
    low, high = (rotary.head_dim / 2 * math.log(turns / times, rotary.theta) for times in (32, 1))
    return max(math.floor(low), 0), min(math.ceil(high), rotary.head_dim - 1)


def has_keys(rotary: RotarySpec) -> bool:
    """Whether keys alone give these frequencies."""
    return rotary.ramp == built_in_ramp(rotary) if rotary.ramp else rotary.rope_type in ("default", "linear")


def _uses_divisors(rotary: RotarySpec, traits: Traits) -> bool:
    if rotary.rope_type == "longrope":
        return False
    return traits.name == "gemma4" or (traits.takes_divisors and not has_keys(rotary))


def rope_tensors(rotary: RotarySpec, traits: Traits) -> dict[str, np.ndarray]:
    if rotary.rope_type == "longrope":
        factors = {"rope_factors_long": rotary.long_factor, "rope_factors_short": rotary.short_factor}
        return {f"{name}.weight": np.array(values, np.float32) for name, values in factors.items()}
    return {"rope_freqs.weight": _divisors(rotary)} if _uses_divisors(rotary, traits) else {}


def _divisors(rotary: RotarySpec) -> np.ndarray:
    pairs = np.arange(rotary.head_dim // 2)
    kept: np.ndarray = np.zeros(len(pairs))
    if rotary.rope_type == "llama3":
        turns = rotary.original_max_position_embeddings / (2 * np.pi * rotary.theta ** (pairs / len(pairs)))
        low, high = rotary.low_freq_factor, rotary.high_freq_factor
        kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns >= low
    elif rotary.ramp:
        low, high = rotary.ramp
        kept = 1 - np.clip((pairs - low) / (high - low or 0.001), 0, 1)
    divisors = 1 / (kept + (1 - kept) / rotary.factor)
    return np.where(pairs < len(pairs) - rotary.still_pairs, divisors, _STILL).astype(np.float32)


def describe_rope(writer: gguf.GGUFWriter, attention: AttentionSpec, rotary: RotarySpec, traits: Traits) -> None:
    writer.add_rope_dimension_count(rotary.head_dim)
    writer.add_rope_freq_base(rotary.theta)
    if rotary.original_max_position_embeddings:
        writer.add_rope_scaling_orig_ctx_len(int(rotary.original_max_position_embeddings))
    if rotary.query_growth:
        writer.add_attn_temperature_scale(rotary.query_growth)
    # What llama.cpp puts on the cosines and sines unasked.
    built_in_gain = 1.0
    if rotary.rope_type == "longrope":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LONGROPE)
    elif rotary.rope_type != "default" and not _uses_divisors(rotary, traits):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rotary.rope_type))
        writer.add_rope_scaling_factor(rotary.factor)
        built_in_gain = yarn_gain(rotary.factor) if rotary.ramp else 1.0
    if isinstance(attention, LatentAttentionSpec) and rotary.factor > 1:
        # Its scores grow by the square of: the gain on the cosines, times 1 + multiplier * ln(factor).
        growth = math.sqrt(attention.query_scale * attention.head_dim**0.5) / rotary.attention_factor
        if not math.isclose(growth, 1):
            writer.add_rope_scaling_yarn_log_mul((growth - 1) / math.log(rotary.factor))
            built_in_gain = 1.0
    if not math.isclose(rotary.attention_factor, built_in_gain):
        writer.add_rope_scaling_attn_factors(rotary.attention_factor / built_in_gain)
