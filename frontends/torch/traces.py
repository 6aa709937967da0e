"""Exports with symbolic sizes, until each point of a region has a trace whose guards hold there.

Most guards only choose a way to the same result, such as whether a tensor is contiguous. So the
region is split only where two traces compute different things.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from itertools import product
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch.export import Dim

from fusetune.core.arrays import Array
from fusetune.core.errors import FusetuneError
from fusetune.core.region import MOST_REGIONS, Box, Region, Unproved, period_of
from fusetune.core.size import Range, spelled_sizes
from fusetune.frontends.sizes import Sizing
from fusetune.frontends.torch.alike import Outlined, first_difference
from fusetune.frontends.torch.size_expressions import Expressions, expression

_MOST_TRACES = 100
_RARELY = 0.4
"""Less often than an even size."""

P = TypeVar("P")
Sizes = Mapping[str, int]


def symbolic_axes(sizing: Sizing) -> Any:
    """Return `dynamic_shapes` for a `forward(*tensors)`. A size of 0 or 1 cannot be a symbol."""
    ranged = {each.name for each in sizing.box if sizing.sizes[each.name] > 1}
    shapes = (enumerate(each.shape or ()) for each in sizing.declared)
    return (tuple({axis: Dim.AUTO for axis, n in shape if n in ranged} for shape in shapes),)


class Trace(Generic[P]):
    """A `program`, and what its symbols stand for among the inputs of `sizing`.

    `lower` gives the program that is translated, if that is another. It may add guards.
    """

    def __init__(
        self,
        program: P,
        outline: Callable[[P], Outlined],
        sizing: Sizing,
        lower: Callable[[P], P] = lambda program: program,
    ) -> None:
        self.program, self._outline, self._lower = program, outline, lower
        ranged, self._lowered = {each.name for each in sizing.box}, list[P]()
        traced = [length for node in outline(program).inputs for length in node.meta["val"].shape]
        named = (n for each in sizing.declared for n in each.shape or ())
        given = (n if n in ranged else sizing.sizes.get(str(n), n) for n in named)
        self._axes: list[tuple[Any, Any]] = list(zip(traced, given, strict=True))
        self._read_guards()
        self._first_guards, self._first_lengths = self._guards, self._traced_lengths()

    def _read_guards(self) -> None:
        symbolic = [(each.node, n) for each, n in self._axes if isinstance(each, torch.SymInt)]
        # Tracing may find a symbol equal to a formula. The guards still have its own name.
        spellings = ((each, n) for node, n in symbolic for each in (node.expr, node._expr))
        self._lengths = {each: n for each, n in spellings if each.is_Symbol}
        self._guards = {each.expr for node, _ in symbolic[:1] for each in node.shape_env.guards}

    def _traced_lengths(self) -> list[Any]:
        return [expression(each) for each, _ in self._axes]

    def lowered(self) -> P:
        if not self._lowered:
            self._lowered.append(self._lower(self.program))
            self._read_guards()
        return self._lowered[0]

    def outline(self, *, lowered: bool) -> Outlined:
        return self._outline(self.lowered() if lowered else self.program)

    def is_lowered_alike(self, region: Region) -> bool:
        """Tell whether what lowering has assumed of the sizes holds throughout."""
        own, added = self.expressions(region), self._guards - self._first_guards
        is_kept = self._traced_lengths() == self._first_lengths
        return is_kept and all(own.table(each).all() for each in added if own.knows(each))

    @property
    def fixed(self) -> set[str]:
        """The ranges whose size has become a plain integer, other than 1, which always does."""
        lengths = ((expression(each), name) for each, name in self._axes if isinstance(name, str))
        return {name for each, name in lengths if not getattr(each, "free_symbols", 0) and each > 1}

    def pins_a_number(self, region: Region) -> bool:
        """Tell whether it took as a constant something that varies over the region."""
        own, ranged = self.expressions(region), {e.name for e in region.box if e.low < e.high}
        pins = (each for each in self._guards if each.is_Equality and own.knows(each))
        return bool(self.fixed & ranged) or any(own.table(each).mean() < _RARELY for each in pins)

    def expressions(self, region: Region) -> Expressions:
        return Expressions(region, {s: region.sizes.get(n, n) for s, n in self._lengths.items()})

    def input_truths(self, region: Region) -> list[Array]:
        """Tell for each ranged axis where the traced input has the true length."""
        own, ranged = (
            self.expressions(region),
            (each for each in self._axes if isinstance(each[1], str)),
        )
        return [own.table(expression(length)) == region.points[name] for length, name in ranged]

    def truths(self, region: Region) -> Array:
        """Tell at each point whether it holds. A symbol was taken to be at least 2."""
        own, found = self.expressions(region), [np.array(True, ndmin=len(region.box))]
        symbolic = (name for length, name in self._axes if isinstance(length, torch.SymInt))
        found += [region.points[name] > 1 for name in symbolic if isinstance(name, str)]
        found += self.input_truths(region)
        found += map(own.table, filter(own.knows, self._guards))
        return _both(region, [each for each in found if not each.all()] or found[:1])

    def holds(self, sizes: Sizes) -> bool:
        point = Region(tuple(Range(name, size, size) for name, size in sizes.items()))
        return bool(self.truths(point).all())


class Traces(Generic[P]):
    """A source's traces over the ranges of `sizing`. `trace` takes a sizing, and whether to be
    strict.
    """

    def __init__(self, sizing: Sizing, trace: Callable[[Sizing, bool], Trace[P]]) -> None:
        self._sizing, self._trace = sizing, trace
        self._is_strict = self._has_tried_strict = False
        self._known: list[Trace[P]] = []

    def serving(self, box: Box) -> P:
        """Return a lowered program that computes what the source does, at every point."""
        region = Region(box)
        usual = self._symbolic(region)
        for part in _corners(box):
            region.cause = part.cause = "a condition on the sizes"
            covered, lowered = usual.truths(part), not usual.is_lowered_alike(part)
            while not covered.all():
                other = self._at(_largest(part, ~covered), lowered=lowered)
                own = _both(part, [other.truths(part), ~covered])
                ours, theirs = (
                    (t.outline(lowered=lowered), t.expressions(part)) for t in (usual, other)
                )
                if difference := first_difference(ours, theirs, own):
                    region.cause = f"the branch at {difference}"
                    _split(region, part, own)
                covered = covered | own
        # Other traces may be alike, but this one cannot even take their inputs.
        for truths in usual.input_truths(region):
            region.decided(truths)
        return usual.lowered()

    def _symbolic(self, region: Region) -> Trace[P]:
        """Return the trace in the middle. `len(x)` and `int(n)` fix a size, except under Dynamo."""
        middle = {each.name: each.sizes[len(each.sizes) // 2] for each in region.box}
        if not self._has_tried_strict and self._at(middle).pins_a_number(region):
            self._has_tried_strict = True
            with suppress(FusetuneError):
                self._known, self._is_strict = [self._trace(self._sizing.at(middle), True)], True
        trace = self._at(middle, lowered=True)
        for each in (each for each in region.box if len(each.sizes) > MOST_REGIONS):
            neighbour = {**middle, each.name: middle[each.name] + each.step}
            if each.name in trace.fixed and each.name in self._at(neighbour, lowered=True).fixed:
                raise Unproved(
                    f"it uses {each.name} as a plain integer, as `range` and NumPy do, so that its "
                    "trace holds at only one size"
                )
        return trace

    def _at(self, sizes: Sizes, *, lowered: bool = False) -> Trace[P]:
        def serves(trace: Trace[P]) -> bool:
            if lowered and trace.holds(sizes):
                trace.lowered()
            return trace.holds(sizes)

        try:
            if trace := next(filter(serves, self._known), None):
                return trace
            if len(self._known) == _MOST_TRACES:
                raise Unproved(f"it would have to be traced more than {_MOST_TRACES} times")
            if not serves(trace := self._trace(self._sizing.at(sizes), self._is_strict)):
                raise Unproved(f"the guards of its trace at {spelled_sizes(sizes)} fail even there")
        except FusetuneError as error:
            raise FusetuneError(f"at {spelled_sizes(sizes)}, {error}") from error
        self._known.append(trace)
        return trace


def _both(region: Region, truths: list[Array]) -> Array:
    axes = {n for each in truths for n, length in enumerate(each.shape) if length > 1}
    region.require_few_points({region.box[n].name for n in axes})
    return np.asarray(reduce(np.logical_and, truths))


def _corners(box: Box) -> Iterator[Region]:
    """Share it out by which sizes are 0 or 1, from none to all. Those are traced on their own."""

    def parts(whole: Range) -> list[Range]:
        small = [replace(whole, low=n, high=n) for n in whole.sizes[:2] if n < 2]
        rest = whole.sizes[len(small) :]
        return [replace(whole, low=rest[0]), *small] if rest else small

    return map(Region, product(*map(parts, box)))


def _largest(region: Region, truths: Array) -> Sizes:
    """Return the last point that is true. On an axis that plays no part, that is the end."""
    place = np.unravel_index(np.flip(truths).argmax(), truths.shape)
    return {each.name: each.sizes[-1 - int(n)] for each, n in zip(region.box, place, strict=True)}


def _split(region: Region, part: Region, truths: Array) -> None:
    """Cut the region towards those points of its `part`."""
    for own in part.box:
        if own.high < 2:
            region.decided(region.points[own.name] == own.high)
    for own, whole in zip(part.box, region.box, strict=True):
        if truths.shape[axis := region.box.index(whole)] > 1:
            period = period_of(np.moveaxis(truths, axis, 0)) or 1
            before = np.arange(len(own.sizes) - len(whole.sizes), 0) % period
            truths = np.concatenate([truths.take(before, axis), truths], axis)
    region.decided(truths)
    raise Unproved(f"{region.cause} is taken at sizes that cannot be told apart")
