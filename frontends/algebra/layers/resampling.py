"""Resizing, one axis at a time. Frontends say where each result lies, by their own conventions."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import relax, te, tirx

from fusetune.core.region import are_fixed, current
from fusetune.core.size import exact_quotient
from fusetune.frontends.algebra import elementwise as el
from fusetune.frontends.algebra.converters import integer
from fusetune.frontends.algebra.indexing import look_up
from fusetune.frontends.algebra.reductions import reduce
from fusetune.frontends.algebra.shapes import repeat
from fusetune.frontends.algebra.symbols import settled
from fusetune.frontends.algebra.tensor import Tensor, emit, emit_kernel, iota
from fusetune.tir.sizes import formula, shape_expr, variable

_LONGEST_AXIS = 2**24
"""Beyond this, float32 cannot count the results."""
STRETCHES = ("align_corners", "half_pixel", "pytorch_half_pixel")


def source_coordinates(convention: str, length: int, count: int, scale: Tensor) -> Tensor:
    """Return where in an axis of `length` each of `count` results lies. `scale` is of float64.

    This is done in float32, as the frameworks do, since rounding decides the nearest neighbour.
    """
    if not 0 <= count <= _LONGEST_AXIS:
        raise ValueError(f"it resizes an axis to {count}, and the limit is {_LONGEST_AXIS:,}")
    at, factor = iota(count, "float32"), scale.astype("float32")
    if convention in ("pytorch_half_pixel", "align_corners") and count < 2:
        return at

    def off_centre() -> Tensor:
        old, new = scale.like(length), scale.like(count)
        return settled(old / 2 * (new / (old * scale) - 1)).astype("float32")

    choices: dict[str, Callable[[], Tensor]] = {
        "asymmetric": lambda: at / factor,
        "tf_half_pixel_for_nn": lambda: (at + 0.5) / factor,
        **dict.fromkeys(["half_pixel", "pytorch_half_pixel"], lambda: (at + 0.5) / factor - 0.5),
        "half_pixel_symmetric": lambda: (at + 0.5) / factor - 0.5 - off_centre(),
        "align_corners": lambda: at * (length - 1) / (count - 1),
    }
    if convention not in choices:
        raise ValueError(f"the coordinate transformation {convention!r} is not supported")
    return choices[convention]()


def nearest_indices(coordinates: Tensor, rule: str) -> Tensor:
    choices = {
        "floor": (el.floor, 0.0),
        "ceil": (el.ceil, 0.0),
        "round_prefer_floor": (el.ceil, -0.5),
        "round_prefer_ceil": (el.floor, 0.5),
    }
    if rule not in choices:
        raise ValueError(f"the rounding {rule!r} is not supported")
    function, shift = choices[rule]
    return function(coordinates.astype("float64") + shift if shift else coordinates).astype("int64")


def pick_nearest(x: Tensor, sources: Mapping[int, Tensor]) -> Tensor:
    """Along each of these axes, take the elements at these indices, or the nearest inside."""
    factors = {}
    for axis, indices in sources.items():
        if factor := _repeats(indices, x.shape[axis]):
            factors[axis] = factor
        else:
            x = look_up(x, indices, axis, "clip")
    enlarged = {axis for axis, factor in factors.items() if factor > 1}
    if x.rank == 4 and x.array is None and x.dtype == "float32" and enlarged and min(enlarged) > 1:
        size = [x.shape[axis] * factors.get(axis, 1) for axis in (2, 3)]
        convention = ("NCHW", "nearest_neighbor", "asymmetric", "floor")
        return emit(relax.op.image.resize2d(x.expr, shape_expr(size), None, *convention))
    for axis in enlarged:
        x = repeat(x, factors[axis], axis)
    return x


def _repeats(places: Tensor, length: int, *, clips: bool = True) -> int:
    """Return how often they name each index in turn, or 0 if they do something else."""
    factor = exact_quotient(places.size, length)
    if places.table is None or not isinstance(factor, int) or not factor:
        return 0
    own = places.table.clip(0, current().largest(length) - 1) if clips else places.table
    return (
        factor if np.array_equal(own, np.arange(len(own)) // factor) and len(own) >= factor else 0
    )


@dataclass(frozen=True)
class Filter:
    """Linear, or else cubic with the coefficient `cubic`. A `scale` below 1 widens it.

    Taps outside the axis repeat its edge, or are dropped.
    """

    cubic: float | None = None
    scale: Tensor | None = None
    drops_outside: bool = False

    @property
    def narrowing(self) -> Tensor:
        return Tensor(1.0) if self.scale is None else settled(el.minimum(self.scale, 1))

    def weights(self, distances: Tensor) -> Tensor:
        d, a = el.absolute(distances) * self.narrowing.astype(distances.dtype), self.cubic
        if a is None:
            return el.maximum(-d + 1, 0)
        far = el.where(el.less(d, 2), (d - 1) * a * el.square(d - 2), 0)
        return el.where(el.less_equal(d, 1), (d * (a + 2) - (a + 3)) * d * d + 1, far)


def interpolate(
    x: Tensor, axis: int, coordinates: Tensor, kind: Filter, convention: str | None = None
) -> Tensor:
    """Give the `convention` only if the coordinates follow from it and the two lengths alone."""
    length, count, narrowing = x.shape[axis], coordinates.size, kind.narrowing
    is_narrow = narrowing.array is not None and narrowing.array == 1
    if is_narrow and _repeats(coordinates, length, clips=False) == 1:
        return x
    is_linear = is_narrow and kind.cubic is None and not kind.drops_outside
    is_plain = is_linear and convention in STRETCHES and x.dtype == "float32" and count != 1
    if is_plain and x.size and not are_fixed(length, count):
        return emit_kernel("stretch", _stretched, x, axis=axis, count=count, convention=convention)
    reach = integer(el.ceil(narrowing.like(1 if kind.cubic is None else 2) / narrowing), "scale")
    # What a call has to compute stays in float32, which fuses.
    at = coordinates.reshape([-1, 1]).astype("float32" if coordinates.table is None else "float64")
    places = el.floor(at) + (iota(2 * reach, at.dtype) + (1 - reach))
    weights = kind.weights(places - at)
    if kind.drops_outside:
        weights = el.where(
            el.both(el.greater_equal(places, 0), el.less(places, length)), weights, 0
        )
    totals = reduce("sum", weights, [1], True)
    return weigh(
        x, axis, places.astype("int64"), weights / el.where(el.not_equal(totals, 0), totals, 1)
    )


def _stretched(x: Any, *, axis: int, count: int, convention: str) -> Any:
    """Interpolate linearly with no table, which would have other values at each size."""
    length, is_aligned = formula(x.shape[axis]), convention == "align_corners"
    # Result i lies at (i × step + start) / parts − 1.
    parts, step = (count - 1, length - 1) if is_aligned else (2 * count, 2 * length)
    start, parts = parts if is_aligned else length + count, variable(parts)

    def element(*i: Any) -> Any:
        at = i[axis] * step + start
        right, rest = tirx.truncdiv(at, parts), tirx.truncmod(at, parts)
        places = tirx.max(right - 1, 0), tirx.min(right, length - 1)
        a, b = (x(*i[:axis], place, *i[axis + 1 :]) for place in places)
        return (a * (parts - rest).astype("float32") + b * rest.astype("float32")) / parts.astype(
            "float32"
        )

    return te.compute([*x.shape[:axis], variable(count), *x.shape[axis + 1 :]], element)


def _weighted_sum(x: Any, places: Any, weights: Any, *, axis: int) -> Any:
    tap = te.reduce_axis((0, places.shape[1]))

    def element(*i: Any) -> Any:
        place = tirx.max(tirx.min(places[i[axis], tap], x.shape[axis] - 1), 0)
        return te.sum(x(*i[:axis], place, *i[axis + 1 :]) * weights[i[axis], tap], axis=tap)

    return te.compute([*x.shape[:axis], places.shape[0], *x.shape[axis + 1 :]], element)


def weigh(x: Tensor, axis: int, places: Tensor, weights: Tensor) -> Tensor:
    """Make result i along `axis` the sum over j of x[places[i, j]] * weights[i, j]."""
    if not x.is_float:
        raise ValueError(f"interpolating {x.dtype} is not supported; convert it to float32 first")
    if not x.size or not places.size:
        return x.like(0).broadcast((*x.shape[:axis], places.shape[0], *x.shape[axis + 1 :]))
    operands = x, places, weights.astype(x.dtype)
    return emit_kernel("resample", _weighted_sum, *operands, axis=axis)
