"""The register tile of a stage: some vectors along one axis, by some rows across another."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache

from fusetune.core.programs.arithmetic import TRUE
from fusetune.core.programs.stages import Stage, computed, cost, is_wrap
from fusetune.core.programs.tiles import itemsize
from fusetune.core.programs.values import AXIS_KINDS, REDUCED, SPATIAL, Value, Whole, in_order
from fusetune.core.size import most
from fusetune.schedules.cpu.programs.memory import Way, way_of

Address = Callable[[Value], Value]
"""From a load or a store to its position in its buffer."""
_AT_BORDERS = (
    *AXIS_KINDS,
    "number",
    "linear",
    "select",
    "minimum",
    "maximum",
    "less",
    "less_equal",
    "abs",
)
_LONG_ROW = 64


@dataclass(frozen=True)
class Shape:
    """With no axis `along`, it has scalars. Along a reduced one, each vector has its own total."""

    along: Value | None = None
    vectors: int = 1
    across: Value | None = None
    rows: int = 1

    def steps(self, lanes: int) -> dict[Value, int]:
        """Return how far it reaches on its axes."""
        own = {self.along: self.vectors * lanes, self.across: self.rows}
        return {axis: count for axis, count in own.items() if axis}


@lru_cache(1024)
def lanes_for(stage: Stage, float_lanes: int) -> int:
    """Fill a register with the type that most of the stage's work is in."""
    values = [v for v in computed(stage) if v.axes and (v in stage.repeated or not stage.inner)]
    work = [(itemsize(v), cost(v) + (v.op == "load")) for v in values if v.dtype != "bool"]
    is_wide = sum(n for size, n in work if size == 8) > sum(n for size, n in work if size < 8)
    return float_lanes // 2 if is_wide else float_lanes


def vector_axes(stage: Stage) -> list[Value]:
    return stage.of_kind(SPATIAL) if stage.is_ordered else stage.of_kind(SPATIAL, REDUCED)


def row_axes(stage: Stage) -> list[Value]:
    """Steps whose order matters are unrolled only on the innermost axis, and a scatter's never."""
    has_order = stage.is_ordered or any(len(each.args) > 1 for each in stage.reductions)
    inner = [] if stage.scatters else stage.inner[-1:] if has_order else stage.inner
    return [*stage.of_kind(SPATIAL), *inner]


def stride_of(address: Value, axis: Value | None) -> Whole | None:
    """Return None where the axis decides a gather."""
    terms = address.linear[0]
    is_gathered = any(each.op not in AXIS_KINDS and axis in each.axes for each in terms)
    return None if is_gathered else terms.get(axis, 0)  # type: ignore[arg-type]


@lru_cache(4096)
def is_mostly_plain(access: Value, address: Value, along: Value) -> bool:
    """Tell whether it loads neighbours, through a formula that changes only at some border."""
    terms = [(each, step) for each, step in address.linear[0].items() if along in each.axes]
    if access.op != "load" or access.condition is not TRUE or [n for _, n in terms] != [1]:
        return False
    parts = in_order([terms[0][0]])
    is_even = any(
        arg.linear[0].get(along) == 1 for each in parts for arg in each.args if each.op != "linear"
    )
    is_simple = all(each.op in _AT_BORDERS or is_wrap(each) for each in parts)
    return is_even and is_simple and most(along.extent) >= _LONG_ROW


def way(access: Value, address: Value, along: Value | None, across: Value | None) -> Way:
    if along and is_mostly_plain(access, address, along):
        return Way.MOSTLY_PLAIN
    is_free = access.condition is TRUE
    are_neighbours = is_free and across is not None and stride_of(address, across) == 1
    return way_of(stride_of(address, along), are_neighbours, is_load=access.op == "load")


_WAY_COSTS = {Way.SCALAR: 0, Way.PLAIN: 0, Way.REVERSED: 1, Way.STRIDED: 3, Way.TRANSPOSED: 5}
_WAY_COSTS[Way.MOSTLY_PLAIN] = 6


def plain_shape(
    stage: Stage, lengths: Mapping[Value, int], lanes: int, address: Callable[[Value, Value], Value]
) -> Shape:
    """Choose by a rule, for a stage that has too little work for knobs of its own.

    `address` takes also the axis that the vectors would run along.
    """
    accesses, work = (*stage.loads, *stage.stores), sum(map(cost, stage.values))
    options = {Shape(): float(work + len(accesses))}
    for along in vector_axes(stage):
        addresses = {each: address(each, along) for each in accesses}
        apart = [x for each, x in addresses.items() if way(each, x, along, None) is Way.LANES]
        turns = (
            a for a in row_axes(stage) for x in apart if a is not along and stride_of(x, a) == 1
        )
        across = next(turns, None)
        ways = (way(each, x, along, across) for each, x in addresses.items())
        moving = sum(1 + _WAY_COSTS.get(each, 2 * lanes) for each in ways)
        joining = 8 * lanes / lengths[along] if along.op == REDUCED else 0
        vectors = -(-lengths[along] // lanes)
        shape = Shape(along, 1, across, lanes) if across else Shape(along, min(vectors, 4))
        options[shape] = (work + moving + joining / lanes) * vectors / lengths[along]
    return min(options, key=options.__getitem__)
