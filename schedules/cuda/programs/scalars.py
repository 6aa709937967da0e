"""Computes a stage's values at one point of a thread. Indices have 32 bits where those suffice."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce

from tvm import tirx

from fusetune.core.programs.arithmetic import TRUE
from fusetune.core.programs.bounds import bounds, fits
from fusetune.core.programs.values import INDEX, Value
from fusetune.core.size import least, magnitude
from fusetune.schedules.cuda.programs.scatters import ATOMIC
from fusetune.schedules.programs import scalars
from fusetune.tir.statements import Buffer, Expr, integer, keep, wide

_NARROW = "int32"
_WRAPPING = {"add": tirx.Add, "subtract": tirx.Sub, "multiply": tirx.Mul}
_PLAIN_DIVISIONS = {"floor_divide": tirx.Div, "floor_mod": tirx.Mod}


@lru_cache(1 << 14)
def is_narrow(value: Value) -> bool:
    """Tell whether it is an index that a thread holds in 32 bits. No partial sum may overflow."""
    if value.dtype != INDEX or not fits(bounds(value), _NARROW):
        return False
    if value.op != "linear":
        return True
    terms, constant = value.linear
    spans = (magnitude(n) * max(1, *map(magnitude, bounds(term))) for term, n in terms.items())
    return sum(spans) + magnitude(constant) < 2**31


def _as(dtype: str, x: Expr) -> Expr:
    return x if str(x.ty.dtype) == dtype else tirx.Cast(dtype, x)


def _wrapping(op: str, a: Expr, b: Expr) -> Expr:
    """C++ leaves a signed overflow undefined, and the compiler takes it to never happen."""
    own = str(a.ty.dtype)
    unsigned = "uint64" if "64" in own else "uint32"
    return _as(own, _WRAPPING[op](_as(unsigned, a), _as(unsigned, b)))


@dataclass(frozen=True)
class Scalars:
    """`known` gives the axes, and whatever else the thread holds already."""

    buffers: Mapping[int, Buffer]
    addresses: Mapping[Value, Value]
    known: Callable[[Value], Expr | None]

    def __call__(self, wanted: Sequence[Value]) -> list[Expr]:
        """Each has its value's own type."""
        done = self._computed(wanted)
        return [_as(each.dtype, done[each]) for each in wanted]

    def index(self, value: Value) -> Expr:
        return _as(_NARROW, self._computed([value])[value])

    def _computed(self, wanted: Sequence[Value]) -> dict[Value, Expr]:
        done, pending = dict[Value, Expr](), list(wanted)
        while pending:
            if (value := pending[-1]) in done:
                pending.pop()
            elif (held := self.known(value)) is not None:
                done[value] = held
            elif missing := [each for each in self._args(value) if each not in done]:
                pending += reversed(missing)
            else:
                result = self._apply(value, [done[each] for each in self._args(value)])
                is_plain = value.op == "number" and not value.is_float
                result = _as(_NARROW if is_narrow(value) else value.dtype, result)
                done[value] = result if is_plain else keep(result)
        return done

    def _args(self, value: Value) -> Sequence[Value]:
        if value.op == "load":
            return value.condition, self.addresses[value]
        return scalars.multiply_add(value) or value.args

    def _apply(self, value: Value, args: list[Expr]) -> Expr:
        if value.op == "number":
            return integer(value.detail) if is_narrow(value) else scalars.constant(value)
        if value.op == ATOMIC:
            return args[0]
        if value.op == "linear":
            return _linear(value, args)
        if value.op == "load":
            read = self.buffers[value.detail][_as(_NARROW, args[1])]
            zero = tirx.const(0, value.dtype)
            return read if value.condition is TRUE else tirx.if_then_else(args[0], read, zero)
        is_double = value.dtype == "float64"
        if scalars.multiply_add(value):
            return scalars.library("fma", *args)
        if value.op == "multiply" and value.is_float:
            # The compiler would otherwise join it to an addition, unrounded.
            return tirx.call_pure_extern(
                value.dtype, "__dmul_rn" if is_double else "__fmul_rn", *args
            )
        is_short = all(is_narrow(each) for each in value.args if each.dtype == INDEX)
        if (
            not (is_short and (value.dtype != INDEX or is_narrow(value)))
            or value.op == "reinterpret"
        ):
            args = [_as(own.dtype, x) for own, x in zip(value.args, args, strict=True)]
        elif value.dtype == INDEX and value.op in _PLAIN_DIVISIONS:
            lows = [least(bounds(each)[0]) for each in value.args]
            if lows[0] >= 0 and lows[1] > 0:
                return _PLAIN_DIVISIONS[value.op](*(_as("uint32", each) for each in args))
        if value.op in _WRAPPING and "int" in value.dtype:
            return _wrapping(value.op, *args)
        return scalars.apply(value, args, scalars.LIBRARY)


def _linear(value: Value, args: Sequence[Expr]) -> Expr:
    terms = zip(args, value.detail, strict=False)
    if is_narrow(value):
        return sum((_as(_NARROW, x) * integer(n) for x, n in terms), integer(value.detail[-1]))
    products = (_wrapping("multiply", _as(INDEX, x), wide(n)) for x, n in terms)
    return reduce(lambda a, b: _wrapping("add", a, b), products, wide(value.detail[-1]))
