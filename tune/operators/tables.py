"""Tables: values that are known at build time, although their shape may follow the sizes.

Positions, causal masks and their like only grow with a length. Such a table is a view of the
constant that it is at the largest sizes, and at any others it is a corner of that.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fusetune.core.arrays import Array
from fusetune.core.region import are_fixed, current
from fusetune.core.view import Axis, View
from fusetune.operators.calls import Expr, is_constant, shape_of, value_of
from fusetune.operators.views import apply_view, is_view

Producer = Callable[[Expr], Expr]
"""Gives the call that computes a value, or None."""


@dataclass(frozen=True)
class Table:
    """`values` are at the largest sizes. An axis along which they only repeat may have length 1."""

    values: Array
    constant: Expr


def constant_behind(value: Expr, producer: Producer) -> tuple[Expr, View] | None:
    """Return the constant that `value` only shows, and the map onto it."""
    chain = []
    while is_view(call := producer(value)):
        chain.append(call)
        value = call.args[0]
    if not is_constant(value):
        return None
    view: View | None = View.dense(shape_of(value))
    for call in reversed(chain):
        view = view and apply_view(call, view)
    return (value, view) if view else None


def table_of(value: Expr, producer: Producer) -> Table | None:
    """A plain constant is a table too."""
    if is_constant(value):
        return Table(value_of(value), value)
    if not current().box or (found := constant_behind(value, producer)) is None:
        return None
    constant, view = found
    axes = [_at_the_largest(axis) for axis in view.axes]
    factors = [factor for axis in axes for factor in axis]
    if not are_fixed(view.offset, *(number for factor in factors for number in factor)):
        return None
    largest, array = View(tuple(axes), view.offset), value_of(constant)
    if 0 in largest.shape:
        return Table(np.zeros(largest.shape, array.dtype), constant)
    ends = (view.offset + sum(side(0, (e - 1) * s) for e, s in factors) for side in (min, max))
    is_inside = all(0 <= end < array.size for end in ends)
    return Table(largest.gather(array), constant) if is_inside else None


def _at_the_largest(axis: Axis) -> Axis:
    """Only an axis's outermost factor can grow and leave the earlier elements in their places."""
    if not any(stride for _, stride in axis) and all(extent for extent, _ in axis):
        return ()
    (extent, stride), *inner = axis
    return (current().largest(extent), stride), *inner
