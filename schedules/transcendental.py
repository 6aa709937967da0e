"""Functions of float32 as polynomials, which vectorise where calls into libm do not.

exp, erf and tanh are within 4 ulp, and keep NaN and infinity. exp gives 0 below 2^-126, since
processors are slow to compute subnormal numbers.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from tvm import tirx

from fusetune.tir.vectors import Expr, Let, clamped, number

# The first part has few enough bits for its product with any exponent to be exact.
_LN2_HIGH = round(math.log(2) * 2**12) / 2**12
_LN2_LOW = math.log(2) - _LN2_HIGH
# The middles of the spans in which the exponent's bits are all zeros and all ones.
_EXP_LOWEST, _EXP_HIGHEST = -126.5 * math.log(2), 128.5 * math.log(2)
_BIAS = 2.0**23 + 127
"""Adding it rounds a float32 to a whole number, and leaves its lowest bits an exponent."""
_NORMAL_REACH = 6.0
"""Beyond this, the normal distribution's tail is below 1e-9."""


@cache
def fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """Return the polynomial through `function` at Chebyshev's points, its constant term first."""
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, [low, high])
    return [float(each) for each in series.convert(kind=np.polynomial.Polynomial).coef]


def polynomial(coefficients: Sequence[float], x: Expr) -> Expr:
    total = number(coefficients[-1], x)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + number(coefficient, x)
    return total


def _power_of_two(n: Expr) -> Expr:
    """Return 2^n for a whole number: 0 at -127, and infinity at 128."""
    return _as_exponent(n + _BIAS)


def _as_exponent(biased: Expr) -> Expr:
    floats = str(biased.ty.dtype)
    return tirx.reinterpret(floats, tirx.reinterpret(floats.replace("float", "uint"), biased) << 23)


def _exp_ratio(x: float) -> float:
    return math.expm1(x) / x


def exp(x: Expr, let: Let) -> Expr:
    """Split x into n·ln 2 + r with r in [0, ln 2), and scale exp(r) by 2^n."""
    x = let(clamped(let(x), number(_EXP_LOWEST, x), number(_EXP_HIGHEST, x), let))
    n = let(tirx.floor(x * (1 / math.log(2))))
    r = let(n * -_LN2_LOW + (n * -_LN2_HIGH + x))
    return polynomial([1, *fit(_exp_ratio, 0, math.log(2), 5)], r) * _power_of_two(n)


def _exp2_ratio(x: float) -> float:
    return _exp_ratio(x * math.log(2)) * math.log(2) if x else math.log(2)


def decay(x: Expr, let: Let) -> Expr:
    """Return exp(x) for an x that is at most 0, as a softmax has, in two thirds of the steps.

    Its relative error is 3e-7 near 0, and grows with |x| as the rounding of x itself does.
    """
    x, lowest = let(x), number(-127 * math.log(2), x)
    x = let(tirx.Select(x < lowest, lowest, x))
    biased = let(x * (1 / math.log(2)) + _BIAS)
    rest = let(x * (1 / math.log(2)) + let(_BIAS - biased))
    return polynomial([1, *fit(_exp2_ratio, -0.5, 0.5, 4)], rest) * _as_exponent(biased)


@cache
def _normal_tail() -> list[float]:
    """Return a polynomial for log2 of the tail, which is closest where the tail is large."""
    points = np.linspace(0, _NORMAL_REACH, 400)
    tails = np.array([math.erfc(each * math.sqrt(0.5)) / 2 for each in points])
    series = np.polynomial.Polynomial.fit(points, np.log2(tails), 7, w=tails + 1e-6)
    return [float(each) for each in series.convert().coef]


def normal_cdf(x: Expr, let: Let) -> Expr:
    """Return (1 + erf(x / √2)) / 2 to within 2e-7, in half of the steps that erf takes."""
    x, reach = let(x), number(_NORMAL_REACH, x)
    size = let(tirx.abs(x))
    power = let(polynomial(_normal_tail(), let(tirx.Select(reach < size, reach, size))))
    n = let(tirx.floor(power))
    tail = polynomial(fit(math.exp2, 0, 1, 5), let(power - n)) * _power_of_two(n)
    tail = let(tirx.Select(reach < size, number(0, x), tail))
    return tirx.Select(x < number(0, x), tail, 1.0 - tail)


def _odd(
    x: Expr, let: Let, small: Sequence[float], limit: float, large: Callable[[Expr], Expr]
) -> Expr:
    """Return an odd function: x·small(x²) where |x| is below `limit`, else ±large(|x|)."""
    x = let(x)
    size = let(tirx.abs(x))
    far = let(large(size))
    near = x * polynomial(small, let(x * x))
    return tirx.Select(size >= number(limit, x), tirx.Select(x < number(0, x), -far, far), near)


def _erf_ratio(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def _log_erfc_past_one(x: float) -> float:
    return math.log(math.erfc(1 + x))


def erf(x: Expr, let: Let) -> Expr:
    def large(size: Expr) -> Expr:
        # From 4 on, erf rounds to 1.
        past_one = let(tirx.Select(size < number(4, size), size, number(4, size)) - 1.0)
        return 1.0 - exp(polynomial(fit(_log_erfc_past_one, 0, 3, 9), past_one), let)

    return _odd(x, let, fit(_erf_ratio, 0, 1, 6), 1, large)


def _tanh_ratio(square: float) -> float:
    return math.tanh(math.sqrt(square)) / math.sqrt(square)


def tanh(x: Expr, let: Let) -> Expr:
    small = fit(_tanh_ratio, 0, 0.625**2, 5)
    return _odd(x, let, small, 0.625, lambda size: 1.0 - 2.0 / (exp(size * 2.0, let) + 1.0))
