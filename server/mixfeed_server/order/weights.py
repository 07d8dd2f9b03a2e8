"""Turns weights into the smallest integers in the same ratio."""

import math
from collections.abc import Mapping
from fractions import Fraction

# The exact schedule multiplies a weight by a count below the sum, in int64.
MAX_TOTAL = 2**31
_SCALED_TOTAL = 2**30


def whole_weights(weights: Mapping[str, Fraction | int]) -> dict[str, int]:
    """Return coprime integers, in name order. At least one weight must be positive.

    The ratio is exact unless the sum would pass MAX_TOTAL. Then the weights are scaled down,
    rounded half up, and a positive weight stays positive.
    """
    denominator = math.lcm(*(weight.denominator for weight in weights.values()))
    whole = _reduced({name: int(weights[name] * denominator) for name in sorted(weights)})
    total = sum(whole.values())
    if total <= MAX_TOTAL:
        return whole
    return _reduced({name: _scaled(weight, total) for name, weight in whole.items()})


def _reduced(weights: dict[str, int]) -> dict[str, int]:
    divisor = math.gcd(*weights.values())
    return {name: weight // divisor for name, weight in weights.items()}


def _scaled(weight: int, total: int) -> int:
    rounded = (2 * weight * _SCALED_TOTAL + total) // (2 * total)
    return max(rounded, 1) if weight else 0
