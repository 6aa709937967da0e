"""Estimates a stage's instructions, as if all that it touches were in the nearest cache."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import product
from math import log2, prod

from fusetune.core.programs.arithmetic import TRUE
from fusetune.core.programs.stages import Stage, computed, cost
from fusetune.core.programs.tiles import itemsize
from fusetune.core.programs.values import AXIS_KINDS, REDUCTIONS, Value, in_order
from fusetune.core.scalars import LIBRARY_COST
from fusetune.schedules.cpu import costs
from fusetune.schedules.cpu.functions import FUNCTIONS, has_formula
from fusetune.schedules.cpu.programs.memory import Way, power_of_two
from fusetune.schedules.cpu.programs.plan import Plan, Step
from fusetune.schedules.cpu.programs.shapes import Shape, stride_of, way
from fusetune.schedules.programs.totals import totals_of
from fusetune.tir.statements import ceil_div

_STAGE_CYCLES, _TILE_CYCLES, _LOOP_CYCLES, _STEP_CYCLES = 15, 2, 10, 0.3
_LATENCIES = {"sum": 4, "prod": 4, "peak": 2, "max": 4, "min": 4, "argmax": 7, "argmin": 7}

Kind = tuple[bool, bool, bool]
"""Whether a value repeats in each inner step, varies along the vectors, and across the rows."""
Amounts = dict[Kind, float]


def _nothing() -> Amounts:
    return defaultdict(float)


@dataclass
class Mix:
    """The instructions of a stage's values of each kind, for one vector of one row."""

    arithmetic: Amounts = field(default_factory=_nothing)
    loads: Amounts = field(default_factory=_nothing)
    stores: Amounts = field(default_factory=_nothing)
    turned: Amounts = field(default_factory=_nothing)
    """Accesses that are transposed, and cost by how many rows share that."""
    code: Amounts = field(default_factory=_nothing)
    totals: float = 0
    latency: float = 0
    formulas: float = 0


Accesses = tuple[tuple[Value, Way, int, bool], ...]
"""Each with its way, its stride along the vectors, and whether those start at a cache line."""


def accesses_of(plan: Plan, step: Step, along: Value | None, across: Value | None) -> Accesses:
    found: list[tuple[Value, Way, int, bool]] = []
    for each in (*step.stage.loads, *step.stage.stores):
        address = plan.address(each)
        terms, offset = address.linear
        starts = (offset, *(n for term, n in terms.items() if term is not along))
        is_aligned = all(isinstance(n, int) and n % step.lanes == 0 for n in starts)
        own = way(each, address, along, across)
        stride = stride_of(address, along) if own is Way.STRIDED else 1
        assert isinstance(stride, int)
        found.append((each, own, stride, is_aligned))
    return tuple(found)


@lru_cache(4096)
def mix_of(
    stage: Stage,
    along: Value | None,
    across: Value | None,
    accesses: Accesses,
    lanes: int,
    nbytes: int,
) -> Mix:
    """`nbytes` are those of a register."""
    mix, ways, stateful = Mix(), {each[0]: each[1:] for each in accesses}, set[Value]()
    for value in stage.values:
        if value.op in ("carried", *REDUCTIONS) or not stateful.isdisjoint(value.args):
            stateful.add(value)
    for value in computed(stage):
        repeats = value in stage.repeated
        axes = (stage.axes if repeats else stage.kept) if value in stateful else value.axes
        kind = repeats, along in axes, across in axes
        widest = (
            max(map(itemsize, (value, *value.args[-1:])))
            if value.op not in ("load", "store")
            else itemsize(value)
        )
        width = ceil_div(widest * lanes, nbytes) if kind[1] else 1
        if value in ways:
            _add_access(mix, kind, value, *ways[value], lanes, width)
        elif value.op == "linear":
            mix.arithmetic[kind] += width * len(value.args)
        elif value.op in FUNCTIONS and not has_formula(value.op, value.dtype):
            mix.arithmetic[kind] += LIBRARY_COST / 16 * (lanes if kind[1] else 1)
        elif value.axes or value in stateful:
            mix.arithmetic[kind] += cost(value) * (width if kind[1] or value.is_float else 0.3)
            mix.formulas += cost(value) * has_formula(value.op, value.dtype)
        mix.code[kind] += (
            (min(cost(value), 8) or value in ways) if value.op not in AXIS_KINDS else 0
        )
        if value.op == "sum" and value.is_float and value.args[0].op == "multiply":
            mix.arithmetic[kind] -= width
    for total in totals_of(stage):
        mix.totals += sum(ceil_div(itemsize(each) * lanes, nbytes) for each in total.olds)
        chain = sum(min(cost(each), 8) for each in in_order(total.steps) if each in stateful)
        mix.latency = max(mix.latency, _LATENCIES.get(total.op, 3 * chain))
    return mix


def _add_access(
    mix: Mix,
    kind: Kind,
    access: Value,
    own: Way,
    stride: int,
    is_aligned: bool,
    lanes: int,
    width: int,
) -> None:
    moves = mix.loads if access.op == "load" else mix.stores
    mix.arithmetic[kind] += access.condition is not TRUE
    if own is Way.TRANSPOSED:
        mix.turned[kind] += 1
        mix.code[kind] += 4
    elif own is Way.MOSTLY_PLAIN:
        moves[kind] += 2 * width
        mix.arithmetic[kind] += 6
        mix.code[kind] += lanes / 2
    elif own is Way.LANES:
        moves[kind] += lanes
        mix.arithmetic[kind] += 2 * lanes
        mix.code[kind] += lanes / 2
    else:
        moves[kind] += width * stride * (1 if is_aligned or own is Way.SCALAR else 1 + lanes / 20)
        mix.arithmetic[kind] += width * (stride + 1) * (own in (Way.STRIDED, Way.REVERSED))


def _count(amounts: Amounts, repeats: bool, vectors: int, rows: int) -> float:
    return sum(
        amount * (vectors if along else 1) * (rows if across else 1)
        for (own, along, across), amount in amounts.items()
        if own == repeats
    )


def step_counts(mix: Mix, repeats: bool, vectors: int, rows: int) -> list[float]:
    """Return a register tile's arithmetic, loads, stores and transposed accesses."""
    kinds = mix.arithmetic, mix.loads, mix.stores, mix.turned
    return [_count(each, repeats, vectors, rows) for each in kinds]


def _body_cycles(mix: Mix, repeats: bool, vectors: int, rows: int, lanes: int) -> float:
    arithmetic, loads, stores, turned = step_counts(mix, repeats, vectors, rows)
    if turned:
        width = min(power_of_two(rows), lanes)
        block = turned / min(rows, lanes) if rows > 1 else turned
        loads += block * lanes * 1.5
        arithmetic += block * (width * log2(width) + 2 * (lanes - width))
    busiest = max(arithmetic / costs.FMA_UNITS, loads / costs.LOAD_UNITS + stores / 2, stores)
    return busiest + 0.04 * arithmetic + 0.15 * (loads + stores)


def _tiles(length: int, step: int) -> list[tuple[int, int]]:
    """Return the length of each kind of tile, and how many there are."""
    return [(n, count) for n, count in ((step, length // step), (length % step, 1)) if n and count]


def compute_cycles(step: Step, shape: Shape, mix: Mix, registers: int) -> tuple[float, float]:
    """Return the cycles of one run of a stage, and the size of its code."""
    inner, lengths, lanes = step.stage.inner, step.lengths, step.lanes
    widths = _tiles(lengths[shape.along], shape.vectors * lanes) if shape.along else [(1, 1)]
    heights = _tiles(lengths[shape.across], shape.rows) if shape.across else [(1, 1)]
    others = [each for each in step.stage.axes if each not in (shape.along, shape.across)]
    steps = prod(lengths[each] for each in others if each in inner)
    is_split, is_unrolled = shape.along in inner, shape.across in inner
    cycles = code = 0.0
    for (width, columns), (rows, downs) in product(widths, heights):
        tile = _Tile(mix, lanes, ceil_div(width, lanes), rows, is_unrolled)
        code += sum(_count(mix.code, repeats, tile.vectors, rows) for repeats in (False, True))
        cycles += columns * downs * steps * tile.step_cycles(registers) if inner else 0
        is_tail = (is_split and width != widths[0][0]) or (is_unrolled and rows != heights[0][0])
        ends = 0 if is_tail else (1 if is_split else columns) * (1 if is_unrolled else downs)
        cycles += ends * tile.end_cycles(is_split)
    outer = prod(lengths[each] for each in others if each not in inner)
    return _STAGE_CYCLES + outer * (cycles + _TILE_CYCLES), code


@dataclass(frozen=True)
class _Tile:
    """If it `is_unrolled`, its rows are steps of the same totals."""

    mix: Mix
    lanes: int
    vectors: int
    rows: int
    is_unrolled: bool

    @property
    def _totals(self) -> float:
        return self.mix.totals * self.vectors * (1 if self.is_unrolled else self.rows)

    def _body(self, repeats: bool) -> float:
        """A long formula's steps wait for each other, unless several vectors go abreast."""
        waiting = 0.6 / min(self.vectors * self.rows, 4) if self.mix.formulas else 0
        return _body_cycles(self.mix, repeats, self.vectors, self.rows, self.lanes) * (1 + waiting)

    def step_cycles(self, registers: int) -> float:
        mix = self.mix
        shared = (
            mix.loads[True, True, False] * self.vectors,
            mix.loads[True, False, True] * self.rows,
        )
        held = self._totals + min(shared) * (self.rows > 1) + 2 + 8 * bool(mix.formulas)
        busy = self._body(True) + max(held - registers, 0) + _STEP_CYCLES
        return max(busy, mix.latency * (self.rows if self.is_unrolled else 1))

    def end_cycles(self, is_split: bool) -> float:
        """Of all that is outside its inner loops."""
        own, latency = self._body(False) + _STEP_CYCLES, self.mix.latency
        if is_split:
            joins = self._totals / self.vectors * (self.vectors - 1 + 2 * log2(self.lanes))
            own += joins * latency / 6 + 2 * latency
        return own + (_LOOP_CYCLES + self._totals / 2 if self._totals else 0)
