"""Writes the loops of one stage over its box.

for register tiles of the spatial axes:
    start the totals
    for register tiles of the inner axes: take the next steps; a scan or a scatter stores here
    join the totals' lanes, if the vectors run along a reduced axis
    compute the rest, and store
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from math import prod

from tvm import tirx

from fusetune.core.programs.combiners import COMBINERS, carried
from fusetune.core.programs.stages import Stage
from fusetune.core.programs.values import REDUCED, SCANNED, SPATIAL, Value
from fusetune.schedules.cpu import loops
from fusetune.schedules.cpu.long_sums import VectorSums
from fusetune.schedules.cpu.programs.memory import Piece, power_of_two
from fusetune.schedules.cpu.programs.shapes import Shape
from fusetune.schedules.cpu.programs.tile import Memory, Point, Tile
from fusetune.schedules.long_sums import PRODUCT_CHAIN, ROW_CHAIN, Cell
from fusetune.schedules.programs.totals import Total, totals_of
from fusetune.tir.statements import (
    Buffer,
    Expr,
    Index,
    Loop,
    ceil_div,
    integer,
    keep,
    let,
    registers,
    serial,
    when,
)
from fusetune.tir.vectors import lanes_of

Places = Mapping[Value, tuple[Index, Index]]
"""Where a register tile starts on each axis, and how many steps it has there."""


@dataclass(frozen=True)
class Run:
    """The steps of an axis in a box. `options` has each number of them, if those are known."""

    start: Index
    length: Index
    options: tuple[int, ...]
    longest: int


def _chunks(run: Run, step: int, unit: int, loop: Loop) -> Iterator[tuple[Index, Index]]:
    """Give whole steps in a loop. A rest that only a call knows is taken a `unit` at a time."""
    whole = let(run.length // step)
    if run.longest >= step:
        with loop(whole) as number:
            yield let(integer(run.start) + number * step), step
    start, rests = integer(run.start) + integer(whole * step), {n % step for n in run.options}
    for rest in sorted(rests - {0}):
        with when(tirx.EQ(run.length % step, integer(rest))) if len(rests) > 1 else nullcontext():
            yield let(start), rest
    if not run.options and step > 1:
        rest = let(integer(run.length % step))
        with serial(ceil_div(rest, unit)) as number:
            count = let(loops.smaller(rest - number * unit, unit)) if unit > 1 else 1
            yield let(start + number * unit), count


@dataclass(frozen=True)
class Nest:
    """`order` has the spatial axes, from the outermost loop to the innermost.

    Each access in `ahead` is prefetched that many elements further on.
    """

    stage: Stage
    shape: Shape
    lanes: int
    order: Sequence[Value]
    box: Mapping[Value, Run]
    memory: Memory
    ahead: Mapping[Value, Index]

    def write(self) -> None:
        for places in self._tiles(self.order, {}):
            if self.stage.inner:
                self._with_inner_loops(places)
            else:
                self._innermost(places).store(self.stage.stores)

    @property
    def _steps(self) -> dict[Value, int]:
        return self.shape.steps(self.lanes)

    def _trips(self, axis: Value) -> int:
        return ceil_div(self.box[axis].longest, self._steps.get(axis, 1))

    def _additions(self, axes: Sequence[Value]) -> int:
        """Count the steps that one total takes in these loops."""
        is_unrolled = self.shape.across in self.stage.inner
        return prod(map(self._trips, axes)) * (self.shape.rows if is_unrolled else 1)

    def _tiles(
        self, axes: Sequence[Value], outer: Places, sums: VectorSums | None = None
    ) -> Iterator[Places]:
        if not axes:
            yield outer
            return
        axis, *inner = axes
        loop: Loop = serial
        if sums:
            loop = partial(sums.loop, each=self._additions(inner), longest=self._trips(axis))
        unit = self.lanes if axis is self.shape.along else 1
        for place in _chunks(self.box[axis], self._steps.get(axis, 1), unit, loop):
            yield from self._tiles(inner, {**outer, axis: place}, sums)

    def _pieces(self, count: Index) -> list[Piece]:
        """A spatial axis's last vector is no wider than it must be. Totals keep their width."""
        along, lanes = self.shape.along, self.lanes
        assert along
        if along.op == REDUCED:
            lanes = min(lanes, power_of_two(self.box[along].longest))
        if not isinstance(count, int):
            return [Piece(0, lanes, count)]
        counts = {start: min(lanes, count - start) for start in range(0, count, lanes)}
        is_spatial = along.op == SPATIAL
        return [Piece(s, power_of_two(n) if is_spatial else lanes, n) for s, n in counts.items()]

    def _tile(self, places: Places) -> Tile:
        """An axis that has no place yet, or none any more, is not one of the tile's."""
        along, across = (a if a in places else None for a in (self.shape.along, self.shape.across))
        pieces = self._pieces(places[along][1]) if along else []
        starts = {axis: start for axis, (start, _) in places.items()}
        return Tile(self.memory, starts, along, pieces, across, places[across][1] if across else 1)

    def _innermost(self, places: Places) -> Tile:
        tile = self._tile(places)
        for access, distance in self.ahead.items():
            tile.prefetch(access, distance)
        return tile

    def _with_inner_loops(self, places: Places) -> None:
        stage, along, outer = self.stage, self.shape.along, self._tile(places)
        is_split = along is not None and along.op == REDUCED
        totals = _Totals(
            totals_of(stage), outer, self._pieces(self._first_count) if is_split else []
        )
        has_reuse = any(
            each.axes != set(stage.axes) for each in stage.loads if each in stage.repeated
        )
        is_product = has_reuse and any(len(each.axes) > 1 for each in stage.reductions)
        with totals.long_sums(self._additions(stage.inner), is_product) as sums:
            for inner in self._tiles(stage.inner, places, sums):
                tile = self._innermost(inner)
                pieces = self._pieces(inner[along][1]) if along and is_split else []
                for point in tile.points:
                    slot = point[0], 0 if self.shape.across in stage.inner else point[1]
                    totals.step(tile, point, slot, pieces[point[0]].mask() if pieces else None)
                if stage.of_kind(SCANNED):
                    tile.store(stage.stores)
        if not stage.of_kind(SCANNED):
            totals.finish(self.memory)
            outer.store(stage.stores)

    @property
    def _first_count(self) -> int:
        assert self.shape.along
        return min(self._steps[self.shape.along], self.box[self.shape.along].longest)


class _Totals:
    """The registers that a tile's reductions work in: one for each part, vector and row.

    `split` are the vectors along a reduced axis, if that is where they run.
    """

    def __init__(self, totals: Sequence[Total], outer: Tile, split: Sequence[Piece]) -> None:
        self._totals, self._outer, self._split = totals, outer, split
        self._cells: dict[tuple[Value, Point], Buffer] = {}
        for total in totals:
            for old, start in zip(total.olds, total.starts, strict=True):
                for point in outer.points:
                    first = outer.vector(start, point)
                    firsts = {
                        (n, point[1]): loops.splat(first, x.lanes) for n, x in enumerate(split)
                    }
                    for slot, each in (firsts or {point: first}).items():
                        self._cells[old, slot] = registers(lanes_of(each), old.dtype)
                        self._put(old, slot, each)

    def _get(self, old: Value, slot: Point) -> Expr:
        cell = self._cells[old, slot]
        return loops.load(cell, 0, int(cell.ty.shape[0]))

    def _put(self, old: Value, slot: Point, value: Expr) -> None:
        loops.store(self._cells[old, slot], 0, value, lanes_of(value))

    def long_sums(self, additions: int, is_product: bool) -> VectorSums:
        """Where some are of float32, those of float64 have digits to spare."""
        olds = [each.olds[0] for each in self._totals if each.op == "sum" and each.olds[0].is_float]
        dtype = min((each.dtype for each in olds), default="float32")
        buffers = [x for (old, _), x in self._cells.items() if old in olds and old.dtype == dtype]
        cells = [Cell(x, 0, n * loops.LINE, int(x.ty.shape[0])) for n, x in enumerate(buffers)]
        size, chain = len(cells) * loops.LINE, PRODUCT_CHAIN if is_product else ROW_CHAIN
        return VectorSums(cells.__iter__, size, additions * bool(cells), chain, dtype=dtype)

    def step(self, tile: Tile, point: Point, slot: Point, mask: Expr | None) -> None:
        for total in self._totals:
            for old in total.olds:
                tile.bind(old, point, keep(self._get(old, slot)))
            news = [tile.vector(each, point) for each in total.steps]
            for old, new in zip(total.olds, news, strict=True):
                self._put(
                    old,
                    slot,
                    new if mask is None else tirx.Select(mask, new, tile.value(old, point)),
                )
            for result in total.results:
                tile.bind(result, point, news[result.detail])

    def finish(self, memory: Memory) -> None:
        """Give the outer tile each total."""
        for total in self._totals:
            for point in self._outer.points:
                slots = [(n, point[1]) for n in range(len(self._split))] or [point]
                parts = [[keep(self._get(old, slot)) for old in total.olds] for slot in slots]
                while len(parts) > 1:
                    parts = [*parts[2:], _merged(total, memory, *parts[:2])]
                (whole,) = parts
                while self._split and (half := lanes_of(whole[0]) // 2):
                    halves = ([keep(loops.part(x, n, half)) for x in whole] for n in (0, half))
                    whole = _merged(total, memory, *halves)
                for result in total.results:
                    self._outer.bind(result, point, whole[result.detail])


def _merged(total: Total, memory: Memory, *sides: Sequence[Expr]) -> list[Expr]:
    tile, names = Tile(memory, {}), []
    for side, parts in enumerate(sides):
        names.append([carried((side, n), old.dtype) for n, old in enumerate(total.olds)])
        for name, part in zip(names[-1], parts, strict=True):
            tile.bind(name, (0, 0), part)
    return [tile.value(each) for each in COMBINERS[total.op].merge(*names)]
