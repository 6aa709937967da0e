"""A program is a list of stages. Each is one perfect nest of loops around a DAG of scalars.

    stage 0:  for i:      t[i] = 1 + sum over j of |x[64 i + j]|
    stage 1:  for i, j:   y[64 i + j] = x[64 i + j] / t[i]

Inputs and outputs are flat buffers, with one index. A temporary, such as t, is written by one
stage and read by later ones. Its indices are that stage's axes, so a schedule can lay it out as it
likes, and keep only a tile of it. Nothing here says in which order the points are computed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from fusetune.core.programs.arithmetic import rewritten
from fusetune.core.programs.bounds import bounds, is_at_most
from fusetune.core.programs.values import (
    AXIS_KINDS,
    INDEX,
    REDUCED,
    REDUCTIONS,
    SCANNED,
    SPATIAL,
    Value,
    Whole,
    in_order,
)
from fusetune.core.scalars import PRIMITIVES
from fusetune.core.size import least, most


@dataclass(frozen=True)
class Stage:
    """Its spatial axes come first. It may have reduced ones or scanned ones, but not both.

    Scanned axes are walked in order, with the stores inside them.
    """

    axes: tuple[Value, ...]
    stores: tuple[Value, ...]

    @cached_property
    def values(self) -> list[Value]:
        return in_order(self.stores)

    @cached_property
    def loads(self) -> list[Value]:
        return [each for each in self.values if each.op == "load"]

    @cached_property
    def reductions(self) -> list[Value]:
        return [each for each in self.values if each.op in REDUCTIONS]

    @cached_property
    def read(self) -> frozenset[int]:
        return frozenset(each.detail for each in self.loads)

    @cached_property
    def written(self) -> frozenset[int]:
        return frozenset(each.detail for each in self.stores)

    def of_kind(self, *kinds: str) -> list[Value]:
        return [each for each in self.axes if each.op in kinds]

    @cached_property
    def kept(self) -> list[Value]:
        """The axes of what it stores."""
        return self.of_kind(SPATIAL, SCANNED)

    @cached_property
    def inner(self) -> list[Value]:
        return self.of_kind(REDUCED, SCANNED)

    @cached_property
    def is_ordered(self) -> bool:
        """Whether its inner axes must be walked one step after another."""
        return bool(self.of_kind(SCANNED)) or any(each.op == "fold" for each in self.reductions)

    @cached_property
    def has_order(self) -> bool:
        """Whether the order of its inner axes counts, as it also does for an argmax's positions."""
        return self.is_ordered or any(len(each.args) > 1 for each in self.reductions)

    @property
    def scatters(self) -> bool:
        """Whether several of its points may store to one place."""
        return bool(self.of_kind(SCANNED)) and not self.reductions

    @cached_property
    def repeated(self) -> frozenset[Value]:
        """The values that are computed in each step of the inner axes."""
        roots = self.stores if self.of_kind(SCANNED) else self.reductions
        steps: set[Value] = set()
        for each in in_order(roots):
            is_moving = each.op == "carried" or (each.op in AXIS_KINDS and each.op != SPATIAL)
            if is_moving or each in roots or not steps.isdisjoint(each.args):
                steps.add(each)
        return frozenset(steps)

    @cached_property
    def after(self) -> frozenset[Value]:
        """The values that are needed once its reductions have ended."""
        return frozenset(in_order(self.stores, REDUCTIONS) if self.of_kind(REDUCED) else ())

    @cached_property
    def carrying(self) -> frozenset[Value]:
        """The values that depend on a total."""
        found: set[Value] = set()
        for each in self.values:
            if each.op in ("carried", *REDUCTIONS) or not found.isdisjoint(each.args):
                found.add(each)
        return frozenset(found)

    def runs(self, value: Value) -> Whole:
        """Count how often plain loops would compute `value`."""
        return points(self.axes if value in self.repeated else self.of_kind(SPATIAL))

    def rewritten(self, change: Callable[[Value, tuple[Value, ...]], Value | None]) -> Stage:
        return replace(self, stores=rewritten(self.stores, change))

    def over(self, axes: Sequence[Value], old: Mapping[Value, Value]) -> Stage:
        """Return it with other axes, in terms of which each of the `old` ones is given."""
        return Stage(tuple(axes), rewritten(self.stores, lambda value, _: old.get(value)))

    def renumbered(self, buffers: Mapping[int, int]) -> Stage:
        def change(value: Value, args: tuple[Value, ...]) -> Value | None:
            if value.op not in ("load", "store"):
                return None
            return Value.of(value.op, value.dtype, args, buffers.get(value.detail, value.detail))

        return self.rewritten(change)


Stages = tuple[Stage, ...]


def points(axes: Sequence[Value]) -> Whole:
    return prod(each.extent for each in axes)


def most_points(axes: Sequence[Value]) -> int:
    return prod(most(each.extent) for each in axes)


def is_affine(index: Value) -> bool:
    return all(term.op in AXIS_KINDS for term in index.linear[0])


def is_wrap(value: Value) -> bool:
    """Tell whether it is the remainder of an index that is seldom a whole length off its axis."""
    if (value.op, value.dtype) != ("floor_mod", INDEX) or value.args[1].op != "number":
        return False
    (low, high), length = bounds(value.args[0]), value.args[1].detail
    is_near = is_at_most(-length, low) and is_at_most(high + 1, 2 * length)
    return least(length) > 0 and (is_near or not is_affine(value.args[0]))


def writers(stages: Sequence[Stage]) -> dict[int, Stage]:
    """Return the first stage that writes each buffer."""
    return {buffer: stage for stage in reversed(stages) for buffer in stage.written}


def is_sink(stage: Stage, temporaries: frozenset[int]) -> bool:
    return not stage.written <= temporaries


def temporaries_of(stages: Sequence[Stage]) -> frozenset[int]:
    """A scatter reads its own output. Whatever else is both written and read is a temporary."""
    scattered = {buffer for each in stages if each.scatters for buffer in each.written}
    read = frozenset().union(*(each.read for each in stages))
    return read.intersection(writers(stages)) - scattered


def cost(value: Value) -> float:
    """Count about how many instructions the arithmetic of `value` takes, without its arguments."""
    if value.op in PRIMITIVES:
        return 4 if is_wrap(value) else PRIMITIVES[value.op].cost
    return _OTHER_COSTS.get(value.op, 0)


_OTHER_COSTS = {"select": 1, "cast": 1, "sum": 1, "prod": 1, "peak": 1, "max": 2, "min": 2}
_OTHER_COSTS |= {"argmax": 3, "argmin": 3, "rescaled": 40}


def float_operations(stages: Sequence[Stage]) -> list[tuple[Value, int]]:
    """Give each with how often it runs, if registers keep whatever a loop would repeat."""
    return [
        (value, most_points(stage.axes if value in stage.reductions else list(value.axes)))
        for stage in stages
        for value in stage.values
        if cost(value) and value.is_float
    ]


def computed(stage: Stage) -> Iterator[Value]:
    """Give the values that take instructions. An affine address takes none of its own."""
    used = {arg for each in stage.values if each.op not in ("load", "store") for arg in each.args}
    used |= {each.args[1] for each in stage.stores}
    return (each for each in stage.values if each.op != "linear" or each in used)
