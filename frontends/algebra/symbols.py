"""What can be proved at build time about the small tensors that compute sizes. See terms.py."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np
from tvm import tirx

from fusetune.core.region import Unproved, Whole, maximum, minimum
from fusetune.core.size import least, most
from fusetune.frontends.algebra import elementwise as el
from fusetune.frontends.algebra.shapes import select
from fusetune.frontends.algebra.tensor import Tensor
from fusetune.frontends.algebra.terms import is_followed, terms, terms_of_sizes
from fusetune.frontends.algebra.trace import CURRENT
from fusetune.operators.calls import shape_of
from fusetune.tir.search import nodes
from fusetune.tir.sizes import table


def settled(x: Tensor) -> Tensor:
    """Return `x` as a constant, if its values are the same for all inputs and sizes."""
    if x.array is not None or not is_followed(x.expr):
        return x
    own = terms().of(x.expr)
    if all(isinstance(each, tirx.IntImm) for each in own):
        return Tensor(np.array(list(map(int, own))).astype(x.dtype).reshape(x.shape))
    with suppress(Unproved):
        if x.is_float and terms_of_sizes(x.expr):
            tables = [table(each) for each in own]
            if all((each == each.flat[0]).all() for each in tables):
                result = Tensor(np.array([each.flat[0] for each in tables]).reshape(x.shape))
                result.is_weight = not terms().weights.isdisjoint(nodes(own, tirx.FloatImm))
                return result
    return x


def ratio(a: Whole, b: Whole) -> Tensor:
    """Divide two lengths, in float64."""
    return settled(Tensor(a).astype("float64") / Tensor(b).astype("float64"))


def entries(values: Any) -> list[Tensor]:
    """Split a vector of sizes, or a list, into scalars of int64: constants wherever possible."""
    x = (values if isinstance(values, Tensor) else Tensor(values)).astype("int64")
    if x.live:
        raise ValueError("the number of its sizes depends on the values of the inputs")
    return [_plainest(settled(select(x.reshape([-1]), 0, i))) for i in range(x.size)]


def _plainest(x: Tensor) -> Tensor:
    return x if x.array is not None or (number := x.formula) is None else Tensor(number)


def capacity_for(size: Tensor) -> Whole:
    """Return how much room an axis of that length needs. It may be more than any tensor has."""
    if (number := size.formula) is not None:
        return number
    high, live = bounds(size)[1], CURRENT.get().live
    own = (
        shape_of(var)[each.axis] for var, each in live.items() if each.count.expr.same_as(size.expr)
    )
    return next((each for each in own if most(each) == high), high)


def bounds(x: Tensor) -> tuple[int, int]:
    """Return the least and the greatest that a scalar of int64 can be."""
    if (number := x.formula) is not None:
        return least(number), most(number)
    found = terms().analyzer.const_int_bound(terms().of(x.expr)[0])
    return int(found.min_value), int(found.max_value)


def are_equal(a: Tensor, b: Tensor) -> bool:
    """Tell whether two scalars of int64 are equal for all inputs."""
    return a is b or bounds(a - b) == (0, 0)


def is_at_most(a: Tensor, b: Tensor) -> bool:
    """Tell whether one scalar of int64 can be proved never to exceed another."""
    (first,), (second,) = terms().of(a.expr), terms().of(b.expr)
    return bool(terms().analyzer.can_prove(first <= second))


def as_count(length: Tensor, capacity: int) -> Tensor:
    """Make a scalar the count of a live axis. An equal one is shared, which saves a check."""
    if (number := length.formula) is not None:
        return Tensor(minimum(maximum(number, 0), capacity))
    low, high = bounds(length)
    if low < 0 or (high > least(capacity) and capacity_for(length) != capacity) or low == high:
        return settled(el.clip(length, 0, capacity))
    counts: dict[Tensor, None] = dict.fromkeys(each.count for each in CURRENT.get().live.values())
    return next((each for each in counts if are_equal(each, length)), length)
