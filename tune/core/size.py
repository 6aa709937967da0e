"""Whole numbers that only a call knows, as formulas over the ranges that `--dim` gave."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from numbers import Integral, Real
from typing import Any, Protocol, TypeVar

T = TypeVar("T")

LIVE: ContextVar[Mapping[str, Any]] = ContextVar("the sizes of the kernel that is being written")
"""While a kernel is written, its argument for each range, by the range's name."""


class Decider(Protocol):
    """Settles what a formula alone cannot, for all the sizes of a region or else by cutting it."""

    def holds(self, test: Callable[[Any, Any], Any], a: Any, b: Any) -> bool: ...
    def quotient(self, dividend: Any, divisor: Any) -> Any: ...
    def fixed(self, size: Any) -> int: ...


DECIDER: ContextVar[Decider | None] = ContextVar("the region in hand", default=None)
VARIABLE: ContextVar[Callable[[Size], Any] | None] = ContextVar("a Size as TIR", default=None)
"""These two are set while a model is imported and fused, when no kernel has arguments yet."""


@dataclass(frozen=True)
class Range:
    """Every `step`th size from `low` to `high`, both included."""

    name: str
    low: int
    high: int
    step: int = 1

    @property
    def sizes(self) -> range:
        return range(self.low, self.high + 1, self.step)

    @property
    def size(self) -> Any:
        """The formula of its own size. In formulas a range stands for its size over its step, so
        that they show what divides them.
        """
        return self.step * _sum([((self,), 1)]) + self.low % self.step

    def __str__(self) -> str:
        if self.low == self.high:
            return f"{self.name}={self.low}"
        steps = f" in steps of {self.step}" if self.step > 1 else ""
        return f"{self.name}={self.low}..{self.high}{steps}"


@dataclass(frozen=True)
class Quotient:
    """It rounds down. No coefficient of the dividend is negative, or reaches the divisor."""

    dividend: Size
    divisor: int


Factor = Range | Quotient
Term = tuple[tuple[Factor, ...], int]


@dataclass(frozen=True, repr=False)
class Size:
    """A polynomial in ranges and quotients, which stands wherever a shape or a map has an int.

    Arithmetic gives a Size, or an int where the ranges cancel. `==` asks whether two are the same
    formula, and a Size is true, so `if length % tile` asks whether there can ever be a rest. `<`
    gives a bool if that holds at all sizes. Whatever is no polynomial, and all arithmetic with
    TIR, gives a TIR expression of the `LIVE` sizes. Under a `DECIDER`, comparisons and quotients
    are left to that, and so is any use as a plain integer.
    """

    terms: tuple[Term, ...]

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> Size:
        """Undo `asdict`."""

        def factor(own: Mapping[str, Any]) -> Factor:
            if "dividend" in own:
                return Quotient(Size.from_json(own["dividend"]), own["divisor"])
            return Range(**own)

        return Size(tuple((tuple(map(factor, own)), count) for own, count in data["terms"]))

    def at(self, sizes: Mapping[str, Any]) -> Any:
        """Evaluate it on integers, on arrays or on TIR."""

        def value(factor: Factor) -> Any:
            if isinstance(factor, Quotient):
                return factor.dividend.at(sizes) // factor.divisor
            return sizes[factor.name] // factor.step if factor.step > 1 else sizes[factor.name]

        return self._with(value)

    def _with(self, value: Callable[[Factor], Any]) -> Any:
        return sum(math.prod(map(value, factors)) * count for factors, count in self.terms)

    @cached_property
    def bounds(self) -> tuple[int, int]:
        """Counted from each factor's least, a product of lengths has no negative term, and these
        are then exact. Otherwise they may be too wide.
        """
        shifted = self._with(lambda factor: _sum([((factor,), 1)]) + _bounds(factor)[0])
        low = high = 0
        for factors, count in _terms(shifted):
            widest = count * math.prod(most - least for least, most in map(_bounds, factors))
            low += min(widest, 0) if factors else count
            high += max(widest, 0) if factors else count
        return low, high

    @cached_property
    def ranges(self) -> frozenset[Range]:
        factors = (factor for factors, _ in self.terms for factor in factors)
        nested = ({f} if isinstance(f, Range) else f.dividend.ranges for f in factors)
        return frozenset().union(*nested)

    def spelled(self, name: Callable[[str], str] = str, division: str = "//") -> str:
        """Write it for people, or for C. No dividend is negative, so C rounds the same way."""

        def factor(each: Factor) -> str:
            if isinstance(each, Quotient):
                return f"(({each.dividend.spelled(name, division)}) {division} {each.divisor})"
            return (
                f"({name(each.name)} {division} {each.step})" if each.step > 1 else name(each.name)
            )

        def term(factors: tuple[Factor, ...], count: int) -> str:
            match factors:
                case (Range() as lone,) if lone.step == count and lone.low % count == 0:
                    return name(lone.name)
            return " * ".join([str(count)] * (count != 1 or not factors) + [*map(factor, factors)])

        return " + ".join(term(*each) for each in reversed(self.terms)).replace("+ -", "- ")

    def __repr__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        return self.spelled()

    def __hash__(self) -> int:
        return hash(self._text)

    def __tvm_ffi_value__(self) -> Any:
        """TVM calls this for each argument that it does not know."""
        return live(self)

    def __index__(self) -> int:
        if (decider := DECIDER.get()) is None:
            raise TypeError(f"only a call knows {self}")
        return decider.fixed(self)

    def __add__(self, other: Any) -> Any:
        return _sum([*self.terms, *_terms(other)]) if _is_whole(other) else live(self) + other

    def __mul__(self, other: Any) -> Any:
        if not _is_whole(other):
            return live(self) * other
        return _sum((f + g, m * n) for f, m in self.terms for g, n in _terms(other))

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Any) -> Any:
        return int(self) / other if isinstance(other, Real | Size) else NotImplemented

    def __rtruediv__(self, other: Any) -> Any:
        return other / int(self)

    def __pow__(self, power: Any) -> Any:
        is_product = isinstance(power, int) and power >= 0
        return math.prod([self] * power) if is_product else int(self) ** power

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other if _is_whole(other) else live(self) - other

    def __rsub__(self, other: Any) -> Any:
        return -self + other if _is_whole(other) else other - live(self)

    def __floordiv__(self, divisor: Any) -> Any:
        if isinstance(divisor, Integral):
            divisor = int(divisor)
            if all(count < 0 for factors, count in self.terms if factors):
                return -((divisor - 1 - self) // divisor)
            whole = whole_part(self, divisor)
            return whole + _quotient(self - whole * divisor, divisor)
        if isinstance(divisor, Size) and (exact := divisor.exactly_into(self)) is not None:
            return exact
        if isinstance(divisor, Size) and (decider := DECIDER.get()):
            return decider.quotient(self, divisor)
        return live(self) // live(divisor)

    def __rfloordiv__(self, dividend: Any) -> Any:
        if _is_whole(dividend) and (decider := DECIDER.get()):
            return decider.quotient(dividend, self)
        is_small = isinstance(dividend, int) and 0 <= dividend < self.bounds[0]
        return 0 if is_small else dividend // live(self)

    def __mod__(self, divisor: Any) -> Any:
        return self - self // divisor * divisor

    def __rmod__(self, dividend: Any) -> Any:
        if _is_whole(dividend) and DECIDER.get():
            return dividend - dividend // self * self
        is_small = isinstance(dividend, int) and 0 <= dividend < self.bounds[0]
        return dividend if is_small else dividend % live(self)

    def __divmod__(self, divisor: Any) -> tuple[Any, Any]:
        return self // divisor, self % divisor

    def __lt__(self, other: Any) -> Any:
        return _compared(operator.lt, self, other)

    def __le__(self, other: Any) -> Any:
        return _compared(operator.le, self, other)

    def __gt__(self, other: Any) -> Any:
        return _compared(operator.gt, self, other)

    def __ge__(self, other: Any) -> Any:
        return _compared(operator.ge, self, other)

    def whole_times_in(self, dividend: Any) -> Any:
        """Long division, as far as it goes."""
        (lead, unit), rest, result = self.terms[-1], dividend, 0
        while rest:
            factors, count = _terms(rest)[-1]
            if count % unit or Counter(lead) - Counter(factors):
                break
            part = _sum([(tuple((Counter(factors) - Counter(lead)).elements()), count // unit)])
            rest, result = rest - part * self, result + part
        return result

    def exactly_into(self, dividend: Any) -> Any:
        """Return None if the division leaves a rest."""
        result = self.whole_times_in(dividend)
        return None if dividend - result * self else result


def live(value: Any) -> Any:
    """Return a Size as TIR, and anything else as it is."""
    if not isinstance(value, Size):
        return value
    return variable(value) if (variable := VARIABLE.get()) else _without_rests(value).at(LIVE.get())


def _without_rests(size: Size) -> Any:
    """Spell an odd n as n. TVM fails to fuse a loop over 2 × (n // 2) + 1 with others."""

    def term(factors: tuple[Factor, ...], count: int) -> Any:
        result: Any = 1
        for each in factors:
            if isinstance(each, Range) and each.low % each.step and count % each.step == 0:
                count //= each.step
                result *= replace(each, step=1).size - each.low % each.step
            else:
                result *= _sum([((each,), 1)])
        return result * count

    has_rests = any(each.low % each.step for each in size.ranges)
    return sum(term(*each) for each in size.terms) if has_rests else size


def least(value: Any) -> int:
    return value.bounds[0] if isinstance(value, Size) else int(value)


def most(value: Any) -> int:
    return value.bounds[1] if isinstance(value, Size) else int(value)


def magnitude(value: Any) -> int:
    return max(most(value), -least(value))


def exact_quotient(dividend: Any, divisor: Any) -> Any:
    """Return None unless the formulas show that there is never a rest."""
    if isinstance(divisor, Size):
        return divisor.exactly_into(dividend)
    return None if dividend % divisor else dividend // divisor


def whole_part(dividend: Any, divisor: Any) -> Any:
    """Return a polynomial near the quotient. For plain integers it is the quotient."""
    if isinstance(divisor, Size):
        return divisor.whole_times_in(dividend)
    return _sum((factors, count // divisor) for factors, count in _terms(dividend))


def gcd(*values: Any) -> int:
    """Return the greatest number that is known to divide them all, at every size."""
    return math.gcd(*(count for value in values for _, count in _terms(value)))


def at(value: T, sizes: Mapping[str, int], tidy: Callable[[Any], Any] = lambda data: data) -> T:
    """Return some plain data with each formula in it, however deep, at these sizes.

    Each of its dataclasses goes through `tidy`.
    """
    result: Any = value
    if isinstance(value, Size):
        result = value.at(sizes)
    elif isinstance(value, tuple | list):
        result = type(value)(at(each, sizes, tidy) for each in value)
    elif isinstance(value, dict):
        result = {key: at(each, sizes, tidy) for key, each in value.items()}
    elif is_dataclass(value) and not isinstance(value, type):
        own = {f.name: at(getattr(value, f.name), sizes, tidy) for f in fields(value)}
        result = tidy(replace(value, **own))
    return result  # type: ignore[no-any-return]


def spelled_sizes(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def region_of(
    whole: Iterable[Range], ranges: Iterable[Range], sizes: Mapping[str, int]
) -> tuple[Range, ...]:
    """Return a part of each `whole` range: its namesake among the `ranges`, or else its size."""
    own = {each.name: each for each in ranges}
    return tuple(own.get(r.name) or Range(r.name, sizes[r.name], sizes[r.name]) for r in whole)


def is_inside(sizes: Mapping[str, int], ranges: Iterable[Range]) -> bool:
    return all(sizes[each.name] in each.sizes for each in ranges)


def spelled_ranges(ranges: Iterable[Range]) -> str:
    return " and ".join(map(str, ranges))


def formulas_in(value: Any) -> Iterator[Size]:
    if isinstance(value, Size):
        yield value
    elif isinstance(value, tuple):
        for each in value:
            yield from formulas_in(each)
    elif is_dataclass(value):
        yield from formulas_in(tuple(getattr(value, each.name) for each in fields(value)))


def _is_whole(value: Any) -> bool:
    return isinstance(value, int | Size | Integral)


def _terms(value: Any) -> tuple[Term, ...]:
    return value.terms if isinstance(value, Size) else (((), operator.index(value)),)


def _sum(terms: Iterable[Term]) -> Any:
    """Return the one spelling of a polynomial: its terms by degree, and then by their factors."""
    counts: Counter[tuple[Factor, ...]] = Counter()
    for factors, count in terms:
        counts[tuple(sorted(factors, key=repr))] += count
    kept = [(factors, count) for factors, count in counts.items() if count]
    if not any(factors for factors, _ in kept):
        return counts[()]
    return Size(tuple(sorted(kept, key=lambda term: (len(term[0]), [*map(repr, term[0])]))))


def _quotient(dividend: Any, divisor: int) -> Any:
    if least(dividend) // divisor == most(dividend) // divisor:
        return least(dividend) // divisor
    common = math.gcd(divisor, *(count for factors, count in dividend.terms if factors))
    dividend, divisor = _sum((f, n // common) for f, n in dividend.terms), divisor // common
    match dividend.terms[-1]:
        case (Quotient() as inner,), 1 if isinstance(rest := dividend - _sum([((inner,), 1)]), int):
            return (inner.dividend + rest * inner.divisor) // (inner.divisor * divisor)
    return _sum([((Quotient(dividend, divisor),), 1)])


def _bounds(factor: Factor) -> tuple[int, int]:
    if isinstance(factor, Range):
        return factor.low // factor.step, factor.high // factor.step
    low, high = factor.dividend.bounds
    return low // factor.divisor, high // factor.divisor


def _compared(test: Callable[[Any, Any], Any], size: Size, other: Any) -> Any:
    if _is_whole(other) and test(least(size - other), 0) == test(most(size - other), 0):
        return test(least(size - other), 0)
    if _is_whole(other) and (decider := DECIDER.get()):
        return decider.holds(test, size, other)
    return test(live(size), live(other))
