"""What one launch does: its tiles, the steps of each block, and the arrays in shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fusetune.core.programs.values import Value, Whole
from fusetune.schedules.cuda.programs.shapes import Shape
from fusetune.schedules.cuda.programs.steps import Step
from fusetune.schedules.programs.totals import totals_of
from fusetune.schedules.template import Launch
from fusetune.tir.statements import ceil_div


class Grid(NamedTuple):
    """The knobs of a launch. `tiles` has a size for each axis of the lead, and 0 for a whole one.

    A block takes a `share` of the tiles along a swept axis, or all of them for 0. Each row in
    shared memory has `padding` elements more. Stages with no shape get the one that suits them.
    """

    threads: int
    tiles: tuple[int, ...]
    share: int = 0
    padding: int = 0
    stages: bool = False
    """Whether those shapes pass operands through shared memory."""


class Array(NamedTuple):
    """One in shared memory. It holds the box of its writer, whose first point is at `-base`."""

    dtype: str
    size: int
    strides: Sequence[int]
    base: Value


@dataclass(frozen=True, eq=False)
class Plan:
    """A block is a point of the `counters`. It runs the `first` steps, then the `each` steps for
    each of its `share` of the `sweep`'s tiles, and then the `last` ones.
    """

    threads: int
    counters: list[Value]
    sweep: Value | None = None
    share: int = 0
    first: list[Step] = field(default_factory=list)
    each: list[Step] = field(default_factory=list)
    last: list[Step] = field(default_factory=list)
    arrays: dict[int, Array] = field(default_factory=dict)
    scratch: dict[int, tuple[str, Whole]] = field(default_factory=dict)
    shapes: dict[int, Shape] = field(default_factory=dict)
    """Those that the program's stages got."""

    @property
    def steps(self) -> list[Step]:
        return [*self.first, *self.each, *self.last]

    @property
    def launch(self) -> Launch:
        return Launch(tuple(each.extent for each in self.counters) or (1,), self.threads)

    @cached_property
    def exchanges(self) -> dict[tuple[Step, Value], tuple[int, str]]:
        """The size and type of the shared memory by which a team's warps join each total."""
        return {
            (step, old): (step.points(step.spatial) * self.threads, old.dtype)
            for step in self.steps
            if step.teams.spans_warps
            for total in totals_of(step.stage)
            for old in total.olds
        }

    @cached_property
    def shared(self) -> list[tuple[int, str]]:
        return [*((x.size, x.dtype) for x in self.arrays.values()), *self.exchanges.values()]

    @property
    def shared_bytes(self) -> int:
        return sum(
            ceil_div(size * np.dtype(dtype).itemsize, 16) * 16 for size, dtype in self.shared
        )
