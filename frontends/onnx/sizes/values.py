"""What is known of a tensor at every point of a region, and arithmetic on its lengths."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce as fold
from itertools import zip_longest
from typing import Any

import numpy as np
from onnx import GraphProto

from fusetune.core.arrays import Array
from fusetune.core.region import Region, Unproved, Whole
from fusetune.core.size import Size, spelled_sizes
from fusetune.frontends.algebra.unfolded import MOST_LISTED
from fusetune.frontends.onnx.varying import Key

Length = Any
"""An int, a Size or an Open."""
Rule = Callable[..., Any]
"""It takes a `Step`, and then the operands and attributes as the operator's converter does."""


@dataclass(frozen=True)
class Open:
    """A number that depends on the inputs' values, and is at most `capacity` if that is known."""

    capacity: Whole = None


@dataclass(frozen=True, eq=False)
class Pointwise:
    """A float or a truth that follows the sizes: its `table`, and the formulas that it is from."""

    table: Array
    sources: tuple[Size, ...]


@dataclass(frozen=True, eq=False)
class Sized:
    """A tensor. `values` that are not all fixed are objects: numbers, Size, Pointwise and Open.

    One that `is_constant` does not depend on the inputs' values, even if its own are not followed.
    Element i of a `line` is its first number plus i times its second.
    """

    shape: tuple[Length, ...]
    dtype: str
    values: Array | None = None
    is_constant: bool = False
    line: tuple[Any, Any] | None = None
    origin: tuple[Key, Mapping[int, Sized]] | None = None
    """The node that computed its values, and the operands that it computed them from."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Length:
        return product(self.shape)

    @property
    def is_fixed(self) -> bool:
        return self.values is not None and self.values.dtype != object

    def shaped(self, shape: Sequence[Length], dtype: str | None = None) -> Sized:
        return Sized(tuple(shape), dtype or self.dtype)

    def with_length(self, axis: int, length: Length) -> Sized:
        shape = list(self.shape)
        shape[axis] = length
        return self.shaped(shape)

    def moved(self, shape: Sequence[Length], move: Callable[[Array], Any]) -> Sized:
        """Give it another shape, with the values that `move` makes if they are still followed."""
        if self.values is None or not is_small(shape):
            return self.shaped(shape)
        return holding(move(self.values), self.dtype)


def is_small(shape: Sequence[Length]) -> bool:
    return are_fixed(*shape) and math.prod(shape) <= MOST_LISTED


def are_fixed(*numbers: Any) -> bool:
    return not any(isinstance(each, Size | Pointwise | Open) for each in numbers)


def holding(values: Any, dtype: str) -> Sized:
    array = np.asarray(values, object)
    is_constant = not any(isinstance(each, Open) for each in array.flat)
    return Sized(
        array.shape, dtype, array.astype(dtype) if are_fixed(*array.flat) else array, is_constant
    )


def applied(function: Callable[..., Whole], *lengths: Length) -> Length:
    """Apply a function that never falls. Of open lengths, it gives the capacity."""
    if not any(isinstance(each, Open) for each in lengths):
        return function(*lengths)
    limits = [each.capacity if isinstance(each, Open) else each for each in lengths]
    return Open(None if None in limits else function(*limits))


def product(lengths: Sequence[Length]) -> Length:
    return applied(lambda *own: math.prod(own), *lengths)


def total(*lengths: Length) -> Length:
    return applied(lambda *own: sum(own), *lengths)


class Survey(Region):
    """Ranges whose steps are not known yet. The source may be invalid at some of their sizes."""


@dataclass(frozen=True)
class Step:
    """One node in a region. `outputs` counts its results, and `run` follows a subgraph.

    A rule leaves in `extents` the operands that decide shapes, and in `moving` its axes for
    `Varying.moving`.
    """

    region: Region
    opset: int
    outputs: int
    run: Callable[[GraphProto, Sequence[Any]], list[Any]]
    extents: set[Sized] = field(default_factory=set)
    moving: set[int] = field(default_factory=set)

    def refusal(self, what: str) -> Unproved:
        return Unproved(f"{self.region.cause} {what}")

    def entries(self, given: Any) -> list[Any]:
        """Return the numbers of an operand or an attribute that decides a shape."""
        if not isinstance(given, Sized):
            return [] if given is None else list(np.ravel(given).tolist())
        self.extents.add(given)
        if given.values is not None:
            return list(given.values.ravel().tolist())
        if given.size and (given.is_constant or not are_fixed(given.size)):
            raise self.refusal("takes its sizes from a table, whose values are not followed")
        return [Open()] * int(given.size)

    def fixed(self, given: Any) -> list[Any]:
        """Like `entries`, for those that have to be one number, as an axis does."""
        return list(map(self.pinned, self.entries(given)))

    def pinned(self, number: Any) -> Any:
        """Cut the region until a number is the same throughout."""
        if isinstance(number, Open):
            raise self.refusal("needs a constant, and has a number that depends on the inputs")
        if are_fixed(number):
            return number
        table = self.table(number)
        self.region.decided(table == table.flat[0])
        return table.flat[0].item()

    def table(self, number: Any) -> Array:
        if isinstance(number, Pointwise):
            return number.table
        return self.region.table(np.asarray, number)

    def require(self, test: Callable[[Any, Any], Any], a: Length, b: Length, fault: str) -> None:
        """Refuse a region at some of whose sizes the source itself is not valid."""
        is_open = isinstance(a, Open) or isinstance(b, Open)
        if is_open or isinstance(self.region, Survey) or self.region.is_always(test, a, b):
            return
        truths = self.region.table(test, a - b, 0)
        places = zip(self.region.box, np.unravel_index(truths.argmin(), truths.shape), strict=True)
        sizes = {each.name: each.sizes[place] for each, place in places}
        raise self.refusal(f"{fault} at {spelled_sizes(sizes)}")

    def same(self, a: Length, b: Length) -> Length:
        """Return the length of two axes that must agree."""
        self.require(operator.eq, a, b, "has operands whose lengths differ")
        return b if isinstance(a, Open) or are_fixed(b) else a

    def broadcast(self, *shapes: Sequence[Length]) -> tuple[Length, ...]:
        columns = zip_longest(*map(reversed, shapes), fillvalue=1)
        return tuple(fold(self._stretched, each) for each in columns)[::-1]

    def _stretched(self, a: Length, b: Length) -> Length:
        if a == b or 1 in (a, b):
            return b if a == 1 else a
        if isinstance(a, Open) or isinstance(b, Open):
            return a if isinstance(a, Open) else b
        if not self.region.is_always(operator.eq, a, b):
            for one, other in ((a, b), (b, a)):
                if self.region.is_always(operator.eq, one, 1):
                    return other
            if self.region.table(lambda m, n: (m == n) | (m == 1) | (n == 1), a, b).all():
                self.region.holds(operator.eq, a, b)
                return b if self.region.holds(operator.eq, a, 1) else a
        return self.same(a, b)

    def checked(self, x: Any) -> Any:
        """Give the region each length of a result, or of a sequence of them."""
        if not isinstance(x, Sized):
            return list(map(self.checked, x)) if isinstance(x, list) else x
        if are_fixed(*x.shape):
            return x
        return replace(x, shape=tuple(applied(self._length, each) for each in x.shape))

    def _length(self, length: Whole) -> Whole:
        self.require(operator.ge, length, 0, "has a negative length")
        self.region.length(length)
        return length if self.region.is_always(operator.gt, length, 0) else 0
