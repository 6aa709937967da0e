"""exp, erf and tanh for float32 as polynomials, which vectorise where calls into libm do not.

Each is within 4 ulp, and keeps NaN and infinity. exp gives 0 below 2^-126, since processors are
slow to compute subnormal numbers.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from tvm import tirx

from fusetune.schedules.vectors import Expr, number

Let = Callable[[Expr], Expr]
"""Names a value, so that reading it twice costs nothing."""

# The first part has few enough bits for its product with any exponent to be exact.
_LN2_HIGH = round(math.log(2) * 2**12) / 2**12
_LN2_LOW = math.log(2) - _LN2_HIGH
_EXP_LOWEST, _EXP_HIGHEST = -126 * math.log(2), 89.0


@cache
def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """Return the polynomial through `function` at Chebyshev's points, its constant term first."""
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, [low, high])
    return [float(each) for each in series.convert(kind=np.polynomial.Polynomial).coef]


def _polynomial(coefficients: Sequence[float], x: Expr) -> Expr:
    total = number(coefficients[-1], x)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + number(coefficient, x)
    return total


def exp(x: Expr, let: Let) -> Expr:
    """Split x into n·ln 2 + r, and scale the series of exp(r) by 2^n."""
    x = let(x)
    lowest, highest = number(_EXP_LOWEST, x), number(_EXP_HIGHEST, x)
    # A NaN fails the first comparison, and so never reaches the conversion to an integer.
    raised = let(tirx.Select(x > lowest, x, lowest))
    bounded = let(tirx.Select(raised < highest, raised, highest))
    n = let(tirx.floor(bounded * (1 / math.log(2)) + 0.5))
    r = let(n * -_LN2_LOW + (n * -_LN2_HIGH + bounded))
    series = _polynomial([1 / math.factorial(power) for power in range(8)], r)

    # In two factors, since 2^128 is not a float32.
    floats = str(x.ty.dtype)
    exponent = let(n.astype(floats.replace("float", "int")))
    half = let(exponent >> 1)
    first, second = (tirx.reinterpret(floats, (e + 127) << 23) for e in (half, exponent - half))
    return tirx.Select(
        x >= lowest, series * first * second, tirx.Select(x < lowest, number(0, x), x)
    )


def _odd(
    x: Expr, let: Let, small: Sequence[float], limit: float, large: Callable[[Expr], Expr]
) -> Expr:
    """Return an odd function: x·small(x²) where |x| is below `limit`, else ±large(|x|)."""
    x = let(x)
    size = let(tirx.abs(x))
    far = let(large(size))
    near = x * _polynomial(small, let(x * x))
    return tirx.Select(size >= number(limit, x), tirx.Select(x < number(0, x), -far, far), near)


def _erf_ratio(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def _log_erfc_past_one(x: float) -> float:
    return math.log(math.erfc(1 + x))


def erf(x: Expr, let: Let) -> Expr:
    def large(size: Expr) -> Expr:
        # From 4 on, erf rounds to 1.
        past_one = let(tirx.Select(size < number(4, size), size, number(4, size)) - 1.0)
        return 1.0 - exp(_polynomial(_fit(_log_erfc_past_one, 0, 3, 9), past_one), let)

    return _odd(x, let, _fit(_erf_ratio, 0, 1, 6), 1, large)


def _tanh_ratio(square: float) -> float:
    return math.tanh(math.sqrt(square)) / math.sqrt(square)


def tanh(x: Expr, let: Let) -> Expr:
    small = _fit(_tanh_ratio, 0, 0.625**2, 5)
    return _odd(x, let, small, 0.625, lambda size: 1.0 - 2.0 / (exp(size * 2.0, let) + 1.0))
