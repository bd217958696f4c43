"""A schema's numeric bounds, restated so that llguidance enforces them exactly.

Its own exclusive bounds can let the bound itself through, or a long decimal that reads back as the bound. And
it misses the numbers whose digits begin those of a bound, such as 99.9 under a maximum of 99.99.
"""

from __future__ import annotations

from decimal import ROUND_CEILING, ROUND_DOWN, ROUND_FLOOR, Decimal
from typing import Any

EXACT = 2**53  # llguidance holds numbers as doubles
_DIGITS = 14  # an exclusive bound moves inward by one in this significant digit
_SMALLEST = Decimal("1e-30")  # llguidance cannot compile a bound with hundreds of decimal places


def bounds(given: dict[str, Any]) -> dict[str, Any]:
    """Keywords with the same meaning as the bounds in `given`, all inclusive and within `EXACT`."""
    low, high = (
        _limit(given, "minimum", "exclusiveMinimum", 1),
        _limit(given, "maximum", "exclusiveMaximum", -1),
    )
    limits = {keyword: limit for keyword, limit in (("minimum", low), ("maximum", high)) if limit is not None}
    missed = {
        limit.quantize(Decimal(10) ** -places, ROUND_DOWN)
        for limit in limits.values()
        for places in range(min(-int(limit.normalize().as_tuple().exponent), _DIGITS))
    }
    inside = [
        value for value in sorted(missed) if (low is None or low <= value) and (high is None or value <= high)
    ]
    keywords = {keyword: float(limit) for keyword, limit in limits.items()}
    return {"anyOf": [keywords, *({"const": float(value) + 0} for value in inside)]} if inside else keywords


def _limit(given: dict[str, Any], inclusive: str, exclusive: str, inward: int) -> Decimal | None:
    whole = given.get("type") == "integer"
    limits = [Decimal(str(given[inclusive]))] if inclusive in given else []
    strict = given.get(exclusive, False)
    if strict is True:  # draft 4
        strict = given.get(inclusive, False)
    if strict is not False:
        bound = Decimal(str(strict))
        limits.append(
            bound + inward * Decimal(10) ** min((bound.adjusted() if bound else 0) + 1 - _DIGITS, 0)
        )
    if not limits:
        return None
    tightest = inward * max(Decimal(-EXACT), *(inward * limit for limit in limits))
    if abs(tightest) > EXACT:
        raise OverflowError(exclusive if exclusive in given else inclusive)
    rounding = ROUND_CEILING if inward > 0 else ROUND_FLOOR
    if whole:
        return tightest.to_integral_value(rounding)
    return tightest.quantize(_SMALLEST, rounding) if abs(tightest) < 1e-10 else tightest
