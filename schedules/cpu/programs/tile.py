"""Writes a stage's values at the points of one register tile.

A value is computed once for all the points that agree on its axes. So an operand that does not vary
across the rows is loaded once, and stays in its register.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache
from itertools import product

from tvm import tirx

from fusetune.core.programs.arithmetic import TRUE
from fusetune.core.programs.bounds import bounds, fits
from fusetune.core.programs.stages import is_affine, is_wrap
from fusetune.core.programs.tiles import itemsize
from fusetune.core.programs.values import AXIS_KINDS, INDEX, REDUCTIONS, Value, in_order
from fusetune.core.scalars import PRIMITIVES
from fusetune.schedules.cpu import loops
from fusetune.schedules.cpu.functions import FUNCTIONS, has_formula
from fusetune.schedules.cpu.programs import memory
from fusetune.schedules.cpu.programs.memory import Piece, Way
from fusetune.schedules.cpu.programs.shapes import Address, is_mostly_plain, way
from fusetune.schedules.cpu.programs.traffic import LINE
from fusetune.schedules.programs import scalars
from fusetune.tir.statements import (
    Buffer,
    Expr,
    Index,
    branches,
    integer,
    keep,
    let,
    registers,
    when,
)
from fusetune.tir.vectors import lanes_of, scalar_type, splat

Point = tuple[int, int]
"""The number of a piece, and of a row."""
_DEEPEST = 64


@dataclass(frozen=True)
class Memory:
    """Each buffer by its number, with what to add to each `address` in it."""

    buffers: Mapping[int, tuple[Buffer, Index]]
    address: Address


class Tile:
    """It starts at `starts`. Whatever it writes must stay in the scope that it was made in."""

    def __init__(
        self,
        memory: Memory,
        starts: Mapping[Value, Index],
        along: Value | None = None,
        pieces: Sequence[Piece] = (),
        across: Value | None = None,
        rows: int = 1,
    ) -> None:
        self._memory, self._starts = memory, starts
        self._along, self._pieces, self._across, self._rows = along, pieces, across, rows
        self.points = [(n, row) for row, n in product(range(rows), range(len(pieces) or 1))]
        self._known: dict[tuple[Value, Point], Expr] = {}
        self._variation: dict[Value, tuple[bool, bool]] = {}
        self._origins: dict[object, Index] = {}

    def _varies(self, value: Value) -> tuple[bool, bool]:
        """Tell whether it differs along the vectors, and across the rows."""
        if value not in self._variation:
            if value.op in ("carried", *REDUCTIONS):
                self._variation[value] = True, True
            else:
                own = [
                    (value is self._along, value is self._across),
                    *map(self._varies, value.args),
                ]
                self._variation[value] = any(a for a, _ in own), any(b for _, b in own)
        return self._variation[value]

    def _nearest(self, value: Value, point: Point) -> Point:
        along, across = self._varies(value)
        return point[0] * along, point[1] * across

    def bind(self, value: Value, point: Point, expr: Expr) -> None:
        self._known[value, point] = expr

    def value(self, value: Value, point: Point = (0, 0)) -> Expr:
        """Return a scalar if it does not vary along the vectors."""
        point = self._nearest(value, point)
        if (value, point) not in self._known:
            self._known[value, point] = self._computed(value, point)
        return self._known[value, point]

    def vector(self, value: Value, point: Point) -> Expr:
        for each in _milestones(value):
            self.value(each, point)
        own = self.value(value, point)
        return (
            splat(own, self._pieces[point[0]].lanes) if self._along and lanes_of(own) == 1 else own
        )

    def _computed(self, value: Value, point: Point) -> Expr:
        if value.op == "number":
            return scalars.constant(value)
        if value.op == "linear" or value.op in AXIS_KINDS:
            return self._index(value, point)
        if value.op == "load":
            return self._load(value, point)
        if has_formula(value.op, value.dtype):
            return self._abreast(value, point)
        if fused := self._multiply_add(value, point):
            return fused[0]
        compares = value.op in PRIMITIVES and PRIMITIVES[value.op].compares
        if (compares or value.op == "cast") and all(map(_is_short_index, value.args)):
            args = [self._index(each, point, "int32") for each in value.args]
        else:
            args = [self.value(each, point) for each in value.args]
        if is_wrap(value):
            return _wrapped(value, *args)
        result = scalars.apply(value, args, FUNCTIONS)
        if value.op == "multiply" and value.is_float:
            # LLVM would otherwise join it to an addition, unrounded.
            result = tirx.call_llvm_pure_intrin(result.ty.dtype, "llvm.arithmetic.fence", result)
        return keep(result)

    def _multiply_add(self, value: Value, point: Point) -> list[Expr]:
        if not (args := [self.vector(each, point) for each in scalars.multiply_add(value)]):
            return []
        return [keep(tirx.call_llvm_pure_intrin(args[0].ty.dtype, "llvm.fmuladd", *args))]

    def _abreast(self, value: Value, point: Point) -> Expr:
        """A long formula takes several vectors as one, so that its steps wait less."""
        lanes = max(lanes_of(self.value(each, point)) for each in value.args)
        ready = {point: None}
        if lanes > 1 and not self._is_carried(value):
            for each in (self._nearest(value, each) for each in self.points):
                if (value, each) not in self._known and self._pieces[each[0]].lanes == lanes:
                    ready[each] = None
        group = [*ready][: 1 << min(len(ready), loops.ABREAST).bit_length() - 1]
        own = self.value if lanes == 1 else self.vector
        args = [keep(loops.joined([own(arg, each) for each in group])) for arg in value.args]
        result = keep(scalars.apply(value, args, FUNCTIONS))
        for number, each in enumerate(group):
            self._known[value, each] = keep(loops.part(result, number * lanes, lanes))
        return self._known[value, point]

    def _is_carried(self, value: Value) -> bool:
        return any(each.op in ("carried", "fold") for each in in_order([value]))

    # Indices

    def _origin(self, index: Value, point: Point, base: Index = 0) -> Index:
        """Return the index in the first lane, apart from the terms that are vectors themselves."""
        terms, offset = index.linear
        axes = tuple((each, terms[each]) for each in terms if each.op in AXIS_KINDS)
        if (key := (axes, id(base))) not in self._origins:
            steps = (integer(self._starts[each]) * integer(step) for each, step in axes)
            self._origins[key] = let(sum(steps, integer(base)))
        if self._along in terms:
            offset += terms[self._along] * self._pieces[point[0]].start
        if self._across in terms:
            offset += terms[self._across] * point[1]
        origin = self._origins[key] + integer(offset)
        for each, step in terms.items():
            if each.op not in AXIS_KINDS and lanes_of(own := self.value(each, point)) == 1:
                origin = tirx.Add(origin, tirx.Mul(own, integer(step)))
        return origin

    def _index(self, index: Value, point: Point, dtype: str = INDEX, base: Index = 0) -> Expr:
        terms, result = index.linear[0], self._origin(index, point, base).astype(dtype)
        if self._along in terms:
            result = _ramp(result, terms[self._along], self._pieces[point[0]].lanes)
        for each, step in terms.items():
            if (
                each.op not in AXIS_KINDS
                and (lanes := lanes_of(own := self.value(each, point))) > 1
            ):
                result = splat(result, lanes) if lanes_of(result) == 1 else result
                result = tirx.Add(result, tirx.Mul(own, splat(integer(step), lanes)))
        return keep(result)

    # Memory

    def _way(self, access: Value, point: Point) -> tuple[Value, Way]:
        address = self._memory.address(access)
        gathers = (each for each in address.linear[0] if each.op not in AXIS_KINDS)
        if self._along and any(self._varies(each)[0] for each in gathers):
            return address, Way.MOSTLY_PLAIN if is_mostly_plain(
                access, address, self._along
            ) else Way.LANES
        is_turned = self._rows > 1 and not self._is_carried(address)
        return address, way(access, address, self._along, self._across if is_turned else None)

    def _condition(self, access: Value, point: Point) -> Expr | None:
        return None if access.condition is TRUE else self.value(access.condition, point)

    def _block(self, point: Point) -> list[Point]:
        """Return the points that are transposed together with this one."""
        lanes = self._pieces[point[0]].lanes
        first = point[1] // lanes * lanes
        return [(point[0], row) for row in range(first, min(first + lanes, self._rows))]

    def _load(self, load: Value, point: Point) -> Expr:
        (buffer, base), (address, way) = self._memory.buffers[load.detail], self._way(load, point)
        condition = self._condition(load, point)
        if way is Way.MOSTLY_PLAIN and self._pieces[point[0]].is_whole:
            return self._mostly_plain(buffer, base, address, point)
        if way in (Way.SCALAR, Way.LANES, Way.MOSTLY_PLAIN):
            is_plain = condition is None and (way is Way.SCALAR or self._pieces[point[0]].is_whole)
            if is_plain and way is Way.SCALAR:
                return keep(loops.read(buffer, self._origin(address, point, base)))
            positions = self._index(address, point, base=base)
            read = keep(
                loops.read(buffer, positions if is_plain else memory.inside(buffer, positions))
            )
            return _unless(condition, read)
        assert self._along
        piece, stride = self._pieces[point[0]], address.linear[0][self._along]
        if way is Way.TRANSPOSED:
            block = self._block(point)
            at = self._origin(address, block[0], base)
            vectors = memory.load_transposed(buffer, at, piece, stride, len(block))
            self._known |= {(load, each): x for each, x in zip(block, vectors, strict=True)}
            return self._known[load, point]
        at = self._origin(address, point, base)
        if way is Way.STRIDED:
            read = memory.load_strided(buffer, at, piece, stride, is_inside=condition is None)
            return _unless(condition, read)
        if way is Way.PLAIN:
            return memory.load(buffer, at, piece.lanes, piece.mask(condition))
        mask = memory.reverse(piece.mask(condition))
        return memory.reverse(memory.load(buffer, at - (piece.lanes - 1), piece.lanes, mask))

    def _mostly_plain(self, buffer: Buffer, base: Index, address: Value, point: Point) -> Expr:
        """Gather only a vector that lies across a border."""
        (term,) = (each for each in address.linear[0] if self._along in each.axes)
        own, origin = self.value(term, point), self._origin(address, point, base)
        lanes, first = lanes_of(own), keep(loops.part(own, 0, 1))
        result = registers(lanes, str(buffer.ty.dtype))
        for is_across in branches(memory.any_lane(tirx.NE(own, _ramp(first, 1, lanes)))):
            if is_across:
                read = loops.read(buffer, keep(tirx.Add(own, splat(origin, lanes))))
            else:
                read = loops.load(buffer, tirx.Add(origin, first), lanes)
            loops.store(result, 0, read, lanes)
        return loops.load(result, 0, lanes)

    def prefetch(self, access: Value, distance: Index) -> None:
        """Ask for the lines that lie `distance` elements after those of a plain access."""
        buffer, base = self._memory.buffers[access.detail]
        for point in dict.fromkeys(self._nearest(access, each) for each in self.points):
            address, way = self._way(access, point)
            if way is Way.PLAIN and self._pieces[point[0]].start * itemsize(access) % LINE == 0:
                loops.prefetch(buffer, self._origin(address, point, base) + integer(distance))

    def store(self, stores: Sequence[Value]) -> None:
        """All that is stored at a point is computed first, since it may read what it replaces."""
        for point in self.points:
            vectors = [self.vector(each.args[1], point) for each in stores]
            for each, vector in zip(stores, vectors, strict=True):
                self._store(each, point, vector)

    def _store(self, store: Value, point: Point, vector: Expr) -> None:
        (buffer, base), (address, way) = self._memory.buffers[store.detail], self._way(store, point)
        condition, at = self._condition(store, point), self._origin(address, point, base)
        if not self._along:
            with nullcontext() if condition is None else when(condition):
                loops.store(buffer, at, vector)
            return
        piece = self._pieces[point[0]]
        if way is Way.TRANSPOSED:
            if point == (block := self._block(point))[-1]:
                columns = [keep(self.vector(store.args[1], each)) for each in block]
                at, stride = self._origin(address, block[0], base), address.linear[0][self._along]
                memory.store_transposed(buffer, at, piece, stride, columns)
        elif way is Way.PLAIN and condition is not None and lanes_of(condition) == 1:
            mask = piece.mask()
            with when(condition):
                memory.store(buffer, at, vector, mask)
        elif way is Way.PLAIN:
            memory.store(buffer, at, vector, piece.mask(condition))
        elif way is Way.REVERSED:
            flipped = map(memory.reverse, (vector, piece.mask(condition)))
            memory.store(buffer, at - (piece.lanes - 1), *flipped)
        else:
            positions = self._index(address, point, base=base)
            positions = positions if lanes_of(positions) > 1 else splat(positions, piece.lanes)
            memory.store_lanes(buffer, positions, vector, piece.mask(condition))


@lru_cache(1024)
def _milestones(value: Value) -> list[Value]:
    """Computing these first keeps the recursion through a long chain shallow."""
    return in_order([value], ("load", "linear", *REDUCTIONS))[_DEEPEST::_DEEPEST]


def _ramp(first: Expr, step: Index, lanes: int) -> Expr:
    """TIR's own would be put together lane by lane."""
    zero, step = (integer(each).astype(scalar_type(first)) for each in (0, step))
    return tirx.Add(splat(first, lanes), keep(tirx.Ramp(zero, step, lanes)))


def _wrapped(value: Value, index: Expr, length: Expr) -> Expr:
    """Divide only if some lane lies more than the `length` outside."""
    lanes = lanes_of(index)
    result, (zero, length) = (
        registers(lanes, INDEX),
        (splat(x, lanes) for x in (integer(0), length)),
    )
    near = keep(tirx.Select(index < length, index, tirx.Sub(index, length)))
    near = keep(tirx.Select(index < zero, tirx.Add(index, length), near))
    for divides in branches(memory.any_lane(tirx.Or(near < zero, near >= length))):
        own = scalars.apply(value, [index, length], {}) if divides else near
        loops.store(result, 0, own, lanes)
    return loops.load(result, 0, lanes)


def _unless(condition: Expr | None, read: Expr) -> Expr:
    """Give 0 where a load's condition fails."""
    if condition is None:
        return read
    zero = tirx.const(0, scalar_type(read))
    return keep(scalars.apply(Value.of("select", scalar_type(read)), [condition, read, zero], {}))


def _is_short_index(value: Value) -> bool:
    """Twice as many lanes of 32 bits fit a register. The margin is for a tile's idle lanes."""
    is_index = value.dtype == INDEX and is_affine(value)
    return is_index and fits(tuple(2 * each for each in bounds(value)), "int32")
