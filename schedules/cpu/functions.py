"""The functions of floats, for vectors. What has no formula calls the C library for each lane.

These are within 4 ulp, as those of `transcendental.py` are.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from tvm import tirx

from fusetune.schedules import transcendental
from fusetune.schedules.cpu import loops, rare_functions
from fusetune.schedules.programs.scalars import LIBRARY
from fusetune.schedules.transcendental import fit, polynomial
from fusetune.tir.statements import Expr, branches, keep, registers, serial
from fusetune.tir.vectors import clamped, converted, lanes_of, number, scalar_type, splat

# Each first part has few enough bits for its product with a whole number of turns to be exact.
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10
_PI_HIGH, _PI_LOW = 3.1415926534682512, 1.2154201013012384e-10
_FARTHEST_ANGLE = 2.0**21


def _by_lanes(name: str, *args: Expr) -> Expr:
    if (lanes := lanes_of(args[0])) == 1:
        return LIBRARY[name](*args)
    cells = [registers(lanes, scalar_type(each)) for each in args]
    for cell, each in zip(cells, args, strict=True):
        loops.store(cell, 0, each, lanes)
    with serial(lanes) as lane:
        loops.store(cells[0], lane, LIBRARY[name](*(loops.load(each, lane) for each in cells)))
    return loops.load(cells[0], 0, lanes)


def _as_other_kind(x: Expr) -> Expr:
    """Return the bits of floats as integers, or the other way round."""
    dtype = str(x.ty.dtype)
    kinds = ("float", "int") if "float" in dtype else ("int", "float")
    return keep(tirx.reinterpret(dtype.replace(*kinds), x))


def _whole(value: int, like: Expr) -> Expr:
    return splat(tirx.IntImm(scalar_type(like), value), lanes_of(like))


def _power_of_two(n: Expr) -> Expr:
    bits = _as_other_kind(n + number(2.0**52 + 1023, n))
    return _as_other_kind(bits << _whole(52, bits))


def _reduced_exp(x: Expr) -> tuple[Expr, Expr]:
    """Return n and exp(r) - 1, where a float64 is n ln 2 + r."""
    x = keep(clamped(x, number(-746, x), number(710, x), keep))
    n = keep(tirx.nearbyint(x * number(1 / math.log(2), x)))
    r = keep(n * number(-_LN2_LOW, x) + keep(n * number(-_LN2_HIGH, x) + x))
    return n, keep(polynomial([1 / math.factorial(k) for k in range(1, 14)], r) * r)


def _wide_exp(x: Expr) -> Expr:
    """2^n is two factors, since it may be out of range where the result is not."""
    n, rest = _reduced_exp(x)
    half = keep(tirx.floor(n * number(0.5, n)))
    return keep((rest + number(1, x)) * _power_of_two(half)) * _power_of_two(keep(n - half))


def _wide_tanh(x: Expr) -> Expr:
    twice = keep(tirx.abs(x) * number(-2, x))
    n, rest = _reduced_exp(keep(tirx.Select(twice < number(-40, x), number(-40, x), twice)))
    scale = _power_of_two(n)
    less_one = keep(rest * scale + keep(scale - number(1, x)))
    size = keep(tirx.abs(less_one) / (less_one + number(2, x)))
    return tirx.Select(
        x < number(0, x), size * number(-1, x), tirx.Select(x > number(0, x), size, x)
    )


def _log_ratio(f: float) -> float:
    return (math.log1p(f) - f) / f**2


def _log(x: Expr) -> Expr:
    """Split x into 2^n (1 + f), with 1 + f between √½ and √2."""
    limits, dtype = np.finfo(scalar_type(x)), scalar_type(x)
    is_tiny = keep(x < number(float(limits.tiny), x))
    bits = _as_other_kind(tirx.Select(is_tiny, x * number(2.0**limits.nmant, x), x))
    root = int(np.array(math.sqrt(0.5), dtype).view(f"i{limits.bits // 8}"))
    exponent = keep((bits - _whole(root, bits)) >> _whole(limits.nmant, bits))
    f = keep(_as_other_kind(bits - (exponent << _whole(limits.nmant, bits))) - number(1, x))
    n = converted(converted(exponent, "int32"), dtype)
    n = keep(n - tirx.Select(is_tiny, number(limits.nmant, x), number(0, x)))
    if dtype == "float32":
        rest = (
            polynomial(fit(_log_ratio, math.sqrt(0.5) - 1, math.sqrt(2) - 1, 8), f) * keep(f * f)
            + f
        )
    else:
        s = keep(f / (f + number(2, x)))
        rest = polynomial([2 / (2 * k + 1) for k in range(11)], keep(s * s)) * s
    result = keep(n * number(math.log(2), x) + keep(rest))
    edge = tirx.Select(tirx.EQ(x, number(0, x)), number(-math.inf, x), number(math.nan, x))
    inside = tirx.Select(x < number(math.inf, x), result, x)
    return tirx.Select(x > number(0, x), inside, edge)


def _sine_ratio(square: float) -> float:
    return (math.sin(math.sqrt(square)) / math.sqrt(square) - 1) / square


def _wave(name: str, x: Expr) -> Expr:
    """Take whole half turns away in float64. Only the library can do that for a huge angle."""
    phase, wide = 0.5 * (name == "cos"), keep(converted(x, "float64"))
    turns = keep(tirx.nearbyint(wide * number(1 / math.pi, wide) + number(phase, wide)))
    n = keep(turns - number(phase, wide))
    r = n * number(-_PI_LOW, wide) + keep(n * number(-_PI_HIGH, wide) + wide)
    r, halves = keep(converted(r, "float32")), keep(converted(turns, "float32") * 0.5)
    square = keep(r * r)
    sine = keep((polynomial(fit(_sine_ratio, 0, 2.5, 4), square) * square + 1.0) * r)
    result, lanes = registers(lanes_of(x)), lanes_of(x)
    is_far = converted(tirx.abs(x) > number(_FARTHEST_ANGLE, x), "int32")
    for needs_library in branches(loops.folded(is_far, tirx.bitwise_or) > 0):
        near = tirx.Select(tirx.floor(halves) < halves, -sine, sine)
        loops.store(result, 0, _by_lanes(name, x) if needs_library else near, lanes)
    return loops.load(result, 0, lanes)


def _power(x: Expr, y: Expr) -> Expr:
    """The logarithm and its product need the digits of float64."""
    one, size, half = number(1, x), keep(tirx.abs(x)), keep(y * 0.5)
    logarithm = keep(_log(keep(converted(size, "float64"))))
    result = keep(converted(_wide_exp(keep(logarithm * converted(y, "float64"))), "float32"))
    is_unit = tirx.And(tirx.EQ(size, one), tirx.Or(x > 0.0, tirx.Not(tirx.isnan(y))))
    result = keep(tirx.Select(tirx.Or(tirx.EQ(y, number(0, y)), is_unit), one, result))
    is_whole, bits = keep(tirx.EQ(tirx.floor(y), y)), _as_other_kind(x)
    is_odd = tirx.And(is_whole, tirx.floor(half) < half)
    signed = tirx.Select(tirx.And(is_odd, bits < _whole(0, bits)), -result, result)
    is_negative = tirx.And(x < number(0, x), x > number(-math.inf, x))
    return tirx.Select(tirx.And(is_negative, tirx.Not(is_whole)), number(math.nan, x), signed)


_FORMULAS: dict[str, dict[str, Callable[..., Expr]]] = {
    "float32": {
        **{
            name: partial(getattr(transcendental, name), let=keep)
            for name in ("exp", "decay", "erf", "tanh", "normal_cdf")
        },
        **{name: partial(_wave, name) for name in ("sin", "cos")},
        "log": partial(_log),
        "power": partial(_power),
        "tan": lambda x: keep(_wave("sin", x)) / keep(_wave("cos", x)),
        **rare_functions.formulas(_wide_exp, _log),
    },
    "float64": {"exp": _wide_exp, "decay": _wide_exp, "tanh": _wide_tanh, "log": _log},
}


def has_formula(name: str, dtype: str) -> bool:
    return name in _FORMULAS.get(dtype, ())


def _function(name: str, *args: Expr) -> Expr:
    return _FORMULAS[scalar_type(args[0])].get(name, partial(_by_lanes, name))(*args)


FUNCTIONS = {name: partial(_function, name) for name in LIBRARY}
