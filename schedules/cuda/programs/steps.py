"""A stage in one block: the box that it computes, and how the threads divide that."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

from fusetune.core.programs.arithmetic import linear
from fusetune.core.programs.bounds import bounds, is_at_most
from fusetune.core.programs.stages import Stage, points
from fusetune.core.programs.tiles import itemsize
from fusetune.core.programs.values import Value, Whole
from fusetune.core.size import gcd
from fusetune.schedules.cuda.instructions import WIDEST_BYTES
from fusetune.schedules.cuda.programs.scatters import is_atomic
from fusetune.schedules.cuda.team import Teams
from fusetune.tir.statements import ceil_div

_UNROLLED_TURNS = 4


class Interval(NamedTuple):
    """`start` is linear in the counters of tiles and rounds. It may end beyond its axis."""

    start: Value
    length: Whole

    def overhangs(self, axis: Value) -> bool:
        return not is_at_most(bounds(self.start)[1] + self.length, axis.extent)

    def grain(self, axis: Value) -> int:
        """Return a number that divides how many of its steps exist, wherever it starts."""
        terms, constant = self.start.linear
        rest = (axis.extent - constant, *terms.values()) if self.overhangs(axis) else ()
        return gcd(self.length, *rest)


Box = Mapping[Value, Interval]


class Strip(NamedTuple):
    """A thread's share of one axis: a `run` of neighbours, `repeats` times, evenly far apart."""

    run: int = 1
    repeats: int = 1

    @property
    def points(self) -> int:
        return self.run * self.repeats


def vector_width(access: Value, address: Value, axis: Value, start: Value, run: int) -> int:
    """Count the elements of a run along `axis` that one aligned instruction can move."""
    terms = address.linear[0]
    others = (each for each in (access.condition, *terms) if each is not axis)
    if run == 1 or terms.get(axis) != 1 or any(axis in each.axes for each in others):
        return 1
    rest, constant = linear([(address, 1), (axis, -1), (start, 1)]).linear
    return gcd(run, WIDEST_BYTES // itemsize(access), constant, *rest.values())


@dataclass(frozen=True, eq=False)
class Step:
    """The strips of its `spatial` axes make a grid, with the last axis the fastest. Each of the
    `teams` takes one cell of it in a turn. The members divide the grid of the inner axes, and each
    takes `unrolled` cells of that in a turn.

    With `rounds`, the box moves along the inner axes, and the `copies` fill shared memory for each.
    """

    stage: Stage
    box: Box
    addresses: Mapping[Value, Value]
    """The flat index of each access."""
    spatial: Sequence[Value]
    strips: Mapping[Value, Strip]
    teams: Teams
    unrolled: int = 1
    rounds: Sequence[Value] = ()
    copies: Sequence[Step] = ()

    def grid(self, axes: Sequence[Value]) -> list[Whole]:
        return [ceil_div(self.box[each].length, self.strips[each].points) for each in axes]

    def points(self, axes: Sequence[Value] | frozenset[Value]) -> int:
        """Count a thread's points along these axes."""
        return prod(self.strips[each].points for each in axes if each in self.strips)

    def is_ragged(self, axis: Value) -> bool:
        interval = self.box[axis]
        return bool(interval.length % self.strips[axis].points) or interval.overhangs(axis)

    @cached_property
    def turns(self) -> Whole:
        return ceil_div(prod(self.grid(self.spatial)), self.teams.count)

    @cached_property
    def inner_turns(self) -> Whole:
        return ceil_div(prod(self.grid(self.stage.inner)), self.teams.size * self.unrolled)

    @property
    def unrolls_turns(self) -> bool:
        """A few turns of a map then have their loads in flight together."""
        return (
            isinstance(self.turns, int) and self.turns <= _UNROLLED_TURNS and not self.stage.inner
        )

    @property
    def round_count(self) -> Whole:
        return points(self.rounds)

    def width(self, access: Value) -> int:
        return self.vectors[access][1] if access in self.vectors else 1

    @property
    def is_collective(self) -> bool:
        """Whether a thread with no cell must still take part."""
        return self.teams.size > 1 or bool(self.rounds)

    @cached_property
    def vectors(self) -> dict[Value, tuple[Value, int]]:
        """The axis and the width of each access that moves several elements at once."""
        runs = [(each, strip.run) for each, strip in self.strips.items() if strip.run > 1]
        found = {}
        for access, address in self.addresses.items():
            if access in self.stage.carrying if access.op == "load" else is_atomic(access):
                continue
            for axis, run in runs:
                if (width := vector_width(access, address, axis, self.box[axis].start, run)) > 1:
                    found[access] = axis, width
        return found
