"""From the rope fields of a `config.json` to a `RotarySpec`."""

import math
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from paddle_sft.errors import InputError
from paddle_sft.models.spec import RotarySpec

# `rope_type`, `rope_theta` and what the type takes, as transformers 5 keeps them in `rope_parameters`.
Rope = dict[str, Any]

ORIGINAL = "original_max_position_embeddings"
# The fields that each type needs, and those that it may have.
_FIELDS = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor", ORIGINAL), ()),
    "yarn": (
        ("factor",),
        (ORIGINAL, "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    ),
    "longrope": (("short_factor", "long_factor"), (ORIGINAL, "attention_factor", "factor")),
    "proportional": ((), ("factor",)),
}
_Positive = Annotated[int | float, Field(gt=0, lt=1e30)]
_NUMBER, _NUMBERS = TypeAdapter(_Positive), TypeAdapter(list[_Positive])


def checked_rope(given: Rope, also: tuple[str, ...] = ()) -> Rope:
    """`also` are the fields that a family reads beyond the type's. One that is unset is left out."""
    given = {name: value for name, value in given.items() if value is not None}
    kind = given.pop("rope_type", given.pop("type", "default"))
    if not isinstance(kind, str) or kind not in _FIELDS:
        raise InputError(f"rope_type: {kind!r} is not one of {', '.join(_FIELDS)}")
    if given.get("partial_rotary_factor") == 1 and "partial_rotary_factor" not in also:
        del given["partial_rotary_factor"]
    needed, optional = ("rope_theta", *_FIELDS[kind][0]), (*_FIELDS[kind][1], *also)
    for name in (name for name in needed if name not in given):
        raise InputError(f"{name}: is missing, and rope_type {kind} needs it")
    for name in (name for name in given if name not in (*needed, *optional)):
        takes = ", ".join((*needed, *optional))
        raise InputError(f"{name[:60]}: is not implemented for rope_type {kind}, which takes {takes}")
    return {"rope_type": kind, **{name: _checked(name, value) for name, value in given.items()}}


def _checked(name: str, value: object) -> object:
    if name == "truncate" and isinstance(value, bool):
        return value
    # Sections for images, which give text the same angles whatever they are; and factors that 0 turns off.
    if name.startswith("mrope_") or (value == 0 and name.startswith(("mscale", "llama_4"))):
        return value
    is_list = name in ("short_factor", "long_factor")
    try:
        return (_NUMBERS if is_list else _NUMBER).validate_python(value)
    except ValidationError:
        raise InputError(f"{name}: {'each entry ' * is_list}must be a positive number below 1e30") from None


def rotary_spec(rope: Rope, head_dim: int, max_positions: int) -> RotarySpec:
    kind, share, original = rope["rope_type"], rope.get("partial_rotary_factor", 1), rope.get(ORIGINAL, max_positions)
    if share > 1:
        raise InputError("partial_rotary_factor: must be at most 1")
    size = head_dim if kind == "proportional" else int(head_dim * share)
    if not size or size % 2:
        raise InputError(f"head_dim: is {size}, but rotary positions need a positive, even size; restore the file")
    fields: Rope = {name: rope[name] for name in ("factor", "low_freq_factor", "high_freq_factor") if name in rope}
    if kind in ("llama3", "yarn", "longrope"):
        fields[ORIGINAL] = original
    if kind == "yarn":
        fields |= _of_yarn(rope, size, original)
    elif kind == "longrope":
        fields |= _of_longrope(rope, size, original, max_positions)
    elif kind == "proportional":
        fields["still_pairs"] = size // 2 - int(share * size // 2)
    return RotarySpec(size, rope["rope_theta"], kind, **fields)


def yarn_gain(factor: float, strength: float = 1) -> float:
    """What makes up for the flatter attention over a context that is `factor` times as long."""
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _of_yarn(rope: Rope, size: int, original: float) -> Rope:
    def pair_that_turns(times: float) -> float:
        """Within the original context."""
        return size * (math.log(original) - math.log(2 * math.pi * times)) / (2 * math.log(rope["rope_theta"]))

    if rope["rope_theta"] == 1:
        raise InputError("rope_theta: must not be 1 with yarn; restore the file")
    low, high = pair_that_turns(rope.get("beta_fast", 32)), pair_that_turns(rope.get("beta_slow", 1))
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    gain = yarn_gain(rope["factor"])
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        gain = yarn_gain(rope["factor"], rope["mscale"]) / yarn_gain(rope["factor"], rope["mscale_all_dim"])
    return {"ramp": (max(low, 0), min(high, size - 1)), "attention_factor": rope.get("attention_factor", gain)}


def _of_longrope(rope: Rope, size: int, original: float, max_positions: int) -> Rope:
    factors = {name: tuple(rope[name]) for name in ("short_factor", "long_factor")}
    for name in (name for name, entries in factors.items() if len(entries) != size // 2):
        raise InputError(f"{name}: expected {size // 2} entries, one for each rotated pair; restore the file")
    stretch = max(1, rope.get("factor", max_positions / original))
    gain = math.sqrt(1 + math.log(stretch) / math.log(max(original, 2)))
    return {**factors, "factor": 1, "attention_factor": rope.get("attention_factor", gain)}
