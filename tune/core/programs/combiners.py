"""The reductions that may be reordered, and so be split over lanes, tiles and threads."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from math import inf

import numpy as np

from fusetune.core.programs.arithmetic import apply, cast, number, select
from fusetune.core.programs.bounds import type_bounds
from fusetune.core.programs.values import Value

Tuple = Sequence[Value]


@dataclass(frozen=True)
class Combiner:
    """Its terms and its totals are tuples of the same types."""

    start: Callable[[Tuple], Tuple]
    """From some terms to the total of none."""
    merge: Callable[[Tuple, Tuple], Tuple]
    """From any two totals to that of both."""
    extend: Callable[[Tuple, Tuple], Tuple]
    """The same, where the second comes later."""


def _end(like: Value, *, lowest: bool) -> Value:
    ends = (-inf, inf) if like.is_float else type_bounds(like.dtype)
    return number(ends[not lowest], like.dtype)


def _plain(combine: Callable[..., Value], start: Callable[[Value], Value]) -> Combiner:
    def merge(a: Tuple, b: Tuple) -> Tuple:
        return [combine(a[0], b[0])]

    return Combiner(lambda terms: [start(terms[0])], merge, merge)


def _extremum(*, largest: bool) -> Combiner:
    """Of (value, position). A NaN is the most extreme, and of equals the first one wins."""

    def beats(new: Value, old: Value) -> Value:
        is_no_better = apply("less_equal", *((new, old) if largest else (old, new)))
        return apply("not", apply("or", is_no_better, apply("isnan", old)))

    def extend(a: Tuple, b: Tuple) -> Tuple:
        return [select(beats(b[0], a[0]), new, old) for old, new in zip(a, b, strict=True)]

    def merge(a: Tuple, b: Tuple) -> Tuple:
        is_earlier = apply("and", apply("less", b[1], a[1]), apply("not", beats(a[0], b[0])))
        wins = apply("or", beats(b[0], a[0]), is_earlier)
        return [select(wins, new, old) for old, new in zip(a, b, strict=True)]

    return Combiner(
        lambda terms: [_end(terms[0], lowest=largest), number(0, terms[1].dtype)], merge, extend
    )


def _rescaled(a: Tuple, b: Tuple) -> Tuple:
    """Of (level, sum), which stands for sum × exp(level). Levels are finite."""
    level = apply("maximum", a[0], b[0])
    sums = (apply("multiply", s, apply("exp", apply("subtract", own, level))) for own, s in (a, b))
    return [level, apply("add", *sums)]


def _no_sum(terms: Tuple) -> Tuple:
    return [number(np.finfo(terms[0].dtype).min, terms[0].dtype), number(0, terms[1].dtype)]


COMBINERS = {
    "sum": _plain(partial(apply, "add"), lambda x: number(0, x.dtype)),
    "prod": _plain(partial(apply, "multiply"), lambda x: number(1, x.dtype)),
    "max": _plain(partial(apply, "maximum"), partial(_end, lowest=True)),
    "min": _plain(partial(apply, "minimum"), partial(_end, lowest=False)),
    # A maximum that a NaN may pass by, for a softmax, whose sum will not miss it.
    "peak": _plain(lambda a, b: select(apply("less", a, b), b, a), partial(_end, lowest=True)),
    "argmax": _extremum(largest=True),
    "argmin": _extremum(largest=False),
    "rescaled": Combiner(_no_sum, _rescaled, _rescaled),
}


def reduction(op: str, *terms: Value) -> list[Value]:
    """Return each part of the total, over the reduced axes of whichever stage takes it."""
    if terms[0].dtype in ("float16", "bool"):
        wide = cast(terms[0], "float32" if terms[0].is_float else "int32")
        first, *rest = reduction(op, wide, *terms[1:])
        return [cast(first, terms[0].dtype), *rest]
    return [Value.of(op, term.dtype, terms, part) for part, term in enumerate(terms)]


def carried(part: Hashable, dtype: str) -> Value:
    return Value.of("carried", dtype, (), part)


def fold(starts: Tuple, steps: Tuple) -> list[Value]:
    """`steps` are the next values, in terms of each `carried`."""
    return [Value.of("fold", x.dtype, [*starts, *steps], part) for part, x in enumerate(starts)]
