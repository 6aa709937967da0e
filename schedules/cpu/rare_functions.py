"""The rarer functions of float32, for vectors. Most borrow their digits from float64."""

from __future__ import annotations

import math
from collections.abc import Callable

from tvm import tirx

from fusetune.schedules.transcendental import fit, polynomial
from fusetune.tir.statements import Expr, keep
from fusetune.tir.vectors import converted, lanes_of, number, splat

Formula = Callable[..., Expr]


def _bits(x: Expr) -> Expr:
    return keep(tirx.reinterpret(str(x.ty.dtype).replace("float", "int"), x))


def _is_negative(x: Expr) -> Expr:
    """Also for −0."""
    return _bits(x) < splat(tirx.const(0, "int32"), lanes_of(x))


def _signed_like(x: Expr, size: Expr) -> Expr:
    size = keep(converted(size, "float32"))
    return tirx.Select(_is_negative(x), size * -1.0, size)


def _tangent_ratio(square: float) -> float:
    return (math.atan(math.sqrt(square)) / math.sqrt(square) - 1) / square


def atan2(y: Expr, x: Expr) -> Expr:
    """Find the angle in the first octant, and mirror it."""
    up, right = keep(tirx.abs(y)), keep(tirx.abs(x))
    is_steep = keep(right < up)
    ratio = tirx.Select(is_steep, right, up) / tirx.Select(is_steep, up, right)
    # Two zeros and two infinities have no quotient.
    tie = tirx.Select(up > 0.0, number(1, x), up)
    ratio = keep(tirx.Select(tirx.EQ(up, right), tie, ratio))
    square = keep(ratio * ratio)
    angle = keep(keep(polynomial(fit(_tangent_ratio, 0, 1, 8), square) * square) * ratio + ratio)
    angle = keep(tirx.Select(is_steep, math.pi / 2 - angle, angle))
    return _signed_like(y, tirx.Select(_is_negative(x), math.pi - angle, angle))


def _other_side(x: Expr) -> Expr:
    return keep(tirx.sqrt(keep(1.0 - x) * keep(1.0 + x)))


def formulas(exp: Formula, log: Formula) -> dict[str, Formula]:
    """`exp` and `log` are those of float64."""

    def wide(x: Expr) -> tuple[Expr, Expr]:
        """Return also a 1 of that type."""
        own = keep(converted(x, "float64"))
        return own, number(1, own)

    def unless_small(x: Expr, result: Expr) -> Expr:
        """Near 0, where the formulas cancel, each of these functions is x itself."""
        return tirx.Select(tirx.abs(x) < 2.0**-25, x, converted(result, "float32"))

    def log1p(x: Expr) -> Expr:
        own, one = wide(x)
        return unless_small(x, log(keep(own + one)))

    def halved(x: Expr, sign: int) -> Expr:
        power = keep(exp(wide(x)[0]))
        return (power + number(sign, power) / power) * number(0.5, power)

    def area(x: Expr, sign: int) -> Expr:
        own, one = wide(x)
        return log(keep(own + tirx.sqrt(own * own + number(sign, one))))

    def atanh(x: Expr) -> Expr:
        own, one = wide(x)
        return unless_small(x, log(keep((one + own) / (one - own))) * number(0.5, own))

    def acosh(x: Expr) -> Expr:
        return tirx.Select(x < 1.0, number(math.nan, x), converted(area(x, -1), "float32"))

    return {
        "atan2": atan2,
        "atan": lambda x: atan2(x, number(1, x)),
        "asin": lambda x: atan2(x, _other_side(x)),
        "acos": lambda x: atan2(_other_side(x), x),
        "log1p": log1p,
        "sinh": lambda x: unless_small(x, halved(x, -1)),
        "cosh": lambda x: converted(halved(x, 1), "float32"),
        "asinh": lambda x: unless_small(x, _signed_like(x, area(tirx.abs(x), 1))),
        "acosh": acosh,
        "atanh": atanh,
    }
