"""Numbers and untrusted text, as a reader should see them."""

import json
import math
import re
from numbers import Integral, Real
from typing import TypeGuard

MISSING = "\N{EN DASH}"
# Controls drive terminals, overrides reorder the text around them, and half a surrogate pair cannot be saved as UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def is_finite(value: object) -> TypeGuard[float]:
    return isinstance(value, float | int | Real) and not isinstance(value, bool) and math.isfinite(value)


def printable(text: str) -> str:
    """Characters that would act, and not show, are written as their escapes."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def shortened(text: str, limit: int) -> str:
    """Both ends stay, since a prompt's question and an answer's result come last."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters left out …]\n{text[-half:]}"


def shown(value: object, digits: int = 4) -> str:
    """Any value of a result or a setting. Fractions get `digits` significant digits."""
    if value is None:
        return MISSING
    if isinstance(value, bool | list | tuple | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, Integral):
        return f"{int(value):,}"
    if not is_finite(value):
        return str(value)
    if 10 ** (digits - 1) <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:#.{digits}g}".removesuffix(".") if value else "0"


def signed(value: float) -> str:
    return ("+" if value > 0 else "") + shown(value, 3)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
