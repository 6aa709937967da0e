"""Special functions. Each is one kernel that works in float64, from the C library or a series.

CUDA has the same functions as libm under the same names. Every loop has a bound, whatever its
operands hold.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from tvm import tirx

from fusetune.frontends.algebra import loops
from fusetune.frontends.algebra.loops import Variable, Vector, fixed
from fusetune.frontends.algebra.tensor import Tensor, emit_kernel
from fusetune.operators.shapes import broadcast_shapes
from fusetune.tir.sizes import formula
from fusetune.tir.statements import Expr, serial

_MOST_STEPS = 2**20
"""A result that would take more steps than this is NaN."""
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
"""B₂, B₄ and so on."""
_ASYMPTOTIC_FROM = 16


def _real(value: Any) -> Expr:
    is_number = isinstance(value, int | float)
    return tirx.const(float(value), "float64") if is_number else value.astype("float64")


def _c(name: str, *operands: Expr) -> Expr:
    return tirx.call_pure_extern("float64", name, *map(_real, operands))


def _cases(otherwise: Expr, *cases: tuple[Expr, Any]) -> Expr:
    """Return the value of the first case whose condition holds."""
    for condition, value in reversed(cases):
        otherwise = tirx.Select(condition, _real(value), _real(otherwise))
    return fixed(otherwise)


def _steps(count: Expr) -> Expr:
    """Make a float the length of a loop."""
    is_usual = tirx.And(count > _real(0), count <= _real(_MOST_STEPS))
    return fixed(_cases(_real(0), (is_usual, count)).astype("int64"))


def _series(count: int, ratio: Callable[[Expr], Expr]) -> Expr:
    """Sum terms of which the first is 1, and the kth after it is `ratio(k)` times the last."""
    term, total = Variable(1, "float64"), Variable(1, "float64")
    with serial(count) as k:
        term.value *= ratio(_real(k + 1))
        total.value += term.value
    return total.value


def _is_pole(x: Expr) -> Expr:
    return tirx.And(x <= _real(0), tirx.EQ(x, tirx.floor(x)))


def _erfcx(x: Expr) -> Expr:
    far = _series(8, lambda k: (1 - 2 * k) / (2 * x * x)) / (x * _real(math.sqrt(math.pi)))
    return _cases(tirx.exp(x * x) * _c("erfc", x), (x > 25, far))


def _inverse_erfc(logarithm: Expr) -> Expr:
    """log erfc is concave, so Newton's method descends to the root from this bound above it."""
    z = Variable(tirx.sqrt(-logarithm), "float64")
    with serial(8):
        scaled = _erfcx(z.value)
        near = _c("log1p", -_c("erf", z.value))
        reached = _cases(tirx.log(scaled) - z.value * z.value, (z.value < 0.5, near))
        z.value += (reached - logarithm) * scaled * _real(math.sqrt(math.pi) / 2)
    return _cases(z.value, (tirx.EQ(logarithm, _real(-math.inf)), math.inf))


def _erfinv(x: Expr) -> Expr:
    return _c("copysign", _inverse_erfc(fixed(_c("log1p", -tirx.abs(x)))), x)


def _ndtri(p: Expr) -> Expr:
    size = _inverse_erfc(fixed(tirx.log(2 * _cases(1 - p, (p < 0.5, p)))))
    return _c("copysign", size * _real(math.sqrt(2)), p - 0.5)


def _digamma(x: Expr) -> Expr:
    at, total = Variable(_cases(x, (x < 0, 1 - x)), "float64"), Variable(0, "float64")
    with serial(_ASYMPTOTIC_FROM):
        total.value -= 1 / at.value
        at.value += 1
    tail, inverse = _real(0), fixed(1 / (at.value * at.value))
    for k, number in reversed(list(enumerate(_BERNOULLI, 1))):
        tail = (tail + _real(number / (2 * k))) * inverse
    positive = fixed(total.value + tirx.log(at.value) - 0.5 / at.value - tail)
    reflected = positive - _real(math.pi) / _c("tan", _real(math.pi) * (x - tirx.floor(x)))
    return _cases(
        positive, (tirx.EQ(x, _real(0)), -1 / x), (_is_pole(x), math.nan), (x < 0, reflected)
    )


def _zeta(s: Expr, q: Expr) -> Expr:
    """Hurwitz's, by the Euler-Maclaurin formula."""
    count = fixed(_cases(_real(0), (q < 0, tirx.ceil(-q))) + _ASYMPTOTIC_FROM)
    total, at = Variable(0, "float64"), fixed(q + count)
    with serial(_steps(count)) as k:
        total.value += _c("pow", q + _real(k), -s)
    last = fixed(_c("pow", at, -s))
    total.value += last * (at / (s - 1) + 0.5)
    term = Variable(last * s / at, "float64")
    for k, number in enumerate(_BERNOULLI, 1):
        total.value += term.value * _real(number / math.factorial(2 * k))
        term.value *= (s + (2 * k - 1)) * (s + 2 * k) / (at * at)
    return _cases(
        total.value,
        (s < 1, math.nan),
        (tirx.Or(tirx.EQ(s, _real(1)), _is_pole(q)), math.inf),
        (count > _MOST_STEPS, math.nan),
    )


def _scaled_bessel_i(order: int, x: Expr) -> Expr:
    size = fixed(tirx.abs(x))
    near = _series(60, lambda k: size * size / (4 * k * (k + order))) * tirx.exp(-size)
    far = _series(20, lambda k: ((2 * k - 1) * (2 * k - 1) - 4 * order) / (8 * k * size))
    far = far / tirx.sqrt(_real(2 * math.pi) * size)
    result = _cases(near * size / 2 if order else near, (size > 25, far))
    return _c("copysign", result, x) if order else result


def _scaled_bessel_k(order: int, x: Expr) -> Expr:
    """Integrate exp(-x (cosh t - 1)) cosh(order t), on which the trapezoidal rule is near exact."""
    points, total = 256, Variable(0.5, "float64")
    step = fixed(2 * _c("asinh", tirx.sqrt(22 / x)) / points)
    with serial(points) as k:
        half = fixed(_c("sinh", _real(k + 1) * step / 2))
        total.value += tirx.exp(-2 * x * half * half) * (1 + 2 * order * half * half)
    return _cases(total.value * step, (tirx.EQ(x, _real(0)), math.inf))


def _incomplete_gamma(is_upper: bool, a: Expr, x: Expr) -> Expr:
    """The lower part by its series up to x = a + 1, and beyond that the upper by its fraction."""
    count, is_near = fixed(tirx.sqrt(a) * 10 + 100), fixed(x < a + 1)
    series, fraction = Variable(1, "float64"), Variable(0, "float64")
    with serial(last := _steps(count)) as step:
        k = fixed(_real(last - step))
        series.value = 1 + series.value * x / (a + k)
        fraction.value = k * (a - k) / (x - a + 2 * k + 1 + fraction.value)
    factor = fixed(tirx.exp(a * tirx.log(x) - x - _c("lgamma", a)))
    part = _cases(factor / (x - a + 1 + fraction.value), (is_near, factor * series.value / a))
    zero, infinity = _real(0), _real(math.inf)
    both_ends = tirx.And(tirx.EQ(a, x), tirx.Or(tirx.EQ(a, zero), tirx.EQ(a, infinity)))
    return _cases(
        _cases(part, (is_near if is_upper else tirx.Not(is_near), 1 - part)),
        (tirx.Or(both_ends, tirx.Not(tirx.And(a >= zero, x >= zero))), math.nan),
        (tirx.Or(tirx.EQ(a, zero), tirx.EQ(x, infinity)), int(not is_upper)),
        (tirx.EQ(a, infinity), int(is_upper)),
        (count > _MOST_STEPS, math.nan),
    )


def _polynomial(first: Callable[..., Expr], step: Callable[..., Expr], x: Expr, n: Expr) -> Expr:
    """`first(x)` is that of degree 1, and `step(x, k, p, q)` follows degrees k and k - 1."""
    old, new = Variable(1, "float64"), Variable(first(x), "float64")
    with serial(_steps(n)) as k:
        following = fixed(step(x, _real(k + 1), new.value, old.value))
        old.value = new.value
        new.value = following
    return _cases(old.value, (n <= -1, 0), (n > _MOST_STEPS, math.nan))


def _chebyshev(slope: int, offset: int, is_shifted: bool, x: Expr, n: Expr) -> Expr:
    at = fixed(2 * x - 1) if is_shifted else x
    return _polynomial(lambda x: slope * x + offset, lambda x, k, p, q: 2 * x * p - q, at, n)


_DEFINITIONS: dict[str, Callable[..., Expr]] = {
    **{name: partial(_c, name) for name in ("lgamma", "erfc")},
    **{f"bessel_{name}": partial(_c, name) for name in ("j0", "j1", "y0", "y1")},
    "erfcx": _erfcx,
    "erfinv": _erfinv,
    "ndtri": _ndtri,
    "digamma": _digamma,
    "zeta": _zeta,
    "igamma": partial(_incomplete_gamma, False),
    "igammac": partial(_incomplete_gamma, True),
    "i0e": partial(_scaled_bessel_i, 0),
    "i1e": partial(_scaled_bessel_i, 1),
    "i0": lambda x: _scaled_bessel_i(0, x) * tirx.exp(tirx.abs(x)),
    "i1": lambda x: _scaled_bessel_i(1, x) * tirx.exp(tirx.abs(x)),
    "scaled_modified_bessel_k0": partial(_scaled_bessel_k, 0),
    "scaled_modified_bessel_k1": partial(_scaled_bessel_k, 1),
    "modified_bessel_k0": lambda x: _scaled_bessel_k(0, x) * tirx.exp(-x),
    "modified_bessel_k1": lambda x: _scaled_bessel_k(1, x) * tirx.exp(-x),
    **{
        f"{'shifted_' * is_shifted}chebyshev_polynomial_{kind}": partial(
            _chebyshev, *first, is_shifted
        )
        for kind, first in {"t": (1, 0), "u": (2, 0), "v": (2, -1), "w": (2, 1)}.items()
        for is_shifted in (False, True)
    },
    "hermite_polynomial_h": partial(
        _polynomial, lambda x: 2 * x, lambda x, k, p, q: 2 * (x * p - k * q)
    ),
    "hermite_polynomial_he": partial(_polynomial, lambda x: x, lambda x, k, p, q: x * p - k * q),
    "laguerre_polynomial_l": partial(
        _polynomial, lambda x: 1 - x, lambda x, k, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1)
    ),
    "legendre_polynomial_p": partial(
        _polynomial, lambda x: x, lambda x, k, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1)
    ),
}
NAMES = tuple(_DEFINITIONS)
"""As in `torch.special`."""


def _kernel(*operands: Any, function: str) -> Any:
    size = formula(operands[0].shape[0])

    def write(*vectors: Vector) -> None:
        with loops.parallel(size) as i:
            vectors[-1][i] = _DEFINITIONS[function](*(fixed(_real(x[i])) for x in vectors[:-1]))

    return loops.by_statements(write, operands, [(size, str(operands[0].dtype))])


def special(name: str, *operands: Tensor) -> Tensor:
    """Apply the function of one of the NAMES to floats of one type, which broadcast."""
    if not operands[0].is_float:
        raise ValueError(f"it is not defined for {operands[0].dtype}")
    shape = broadcast_shapes(*(each.shape for each in operands))
    if 0 in shape:
        return operands[0].broadcast(shape)
    spread = [each.broadcast(shape) for each in operands]
    flat = (each.relabelled(None).reshape([-1]) for each in spread)
    result = emit_kernel("special", _kernel, *flat, function=name).reshape(shape)
    # A sum finds the live axis, and requires that the operands agree on its length.
    return result.relabelled(sum(spread[1:], spread[0]).live)
