"""Moves vectors of any type to and from memory: whole, masked, strided or transposed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from tvm import tirx
from tvm.tirx.script import builder as tir

from fusetune.core.programs.values import Whole
from fusetune.schedules.cpu import loops
from fusetune.tir.statements import (
    Buffer,
    Expr,
    Index,
    integer,
    keep,
    power_of_two_above,
    registers,
    serial,
    when,
)
from fusetune.tir.vectors import converted, lanes_of, scalar_type, splat

_LONGEST_STRIDE = 4
"""Up to this, whole vectors are loaded and their other lanes dropped."""


class Way(Enum):
    """How the lanes of a vector get to their places."""

    SCALAR = auto()
    PLAIN = auto()
    REVERSED = auto()
    STRIDED = auto()
    TRANSPOSED = auto()
    """Several vectors at once, whose elements of one lane are neighbours."""
    MOSTLY_PLAIN = auto()
    """Except at a border that is clamped, mirrored or periodic."""
    LANES = auto()


def way_of(stride: Whole | None, rows_are_neighbours: bool, *, is_load: bool) -> Way:
    """`stride` is None for a gather."""
    if stride in (0, 1, -1):
        return {0: Way.SCALAR, 1: Way.PLAIN, -1: Way.REVERSED}[stride]
    if is_load and isinstance(stride, int) and 0 < stride <= _LONGEST_STRIDE:
        return Way.STRIDED
    return Way.TRANSPOSED if stride is not None and rows_are_neighbours else Way.LANES


def power_of_two(count: int) -> int:
    """Return the narrowest vector that holds so many."""
    return max(2, power_of_two_above(count))


@dataclass(frozen=True)
class Piece:
    """One vector of a register tile, from the `start` on. Only its first `count` lanes are used."""

    start: int
    lanes: int
    count: Index

    @property
    def is_whole(self) -> bool:
        return isinstance(self.count, int) and self.count == self.lanes

    def mask(self, condition: Expr | None = None) -> Expr | None:
        """Return the lanes that are used and meet the condition, or None for all."""
        if condition is not None and lanes_of(condition) == 1:
            condition = splat(condition, self.lanes)
        if self.is_whole:
            return condition
        numbers = tirx.Ramp(tirx.IntImm("int32", 0), tirx.IntImm("int32", 1), self.lanes)
        used = tirx.LT(numbers, splat(integer(self.count).astype("int32"), self.lanes))
        return keep(used if condition is None else tirx.And(used, condition))


def _stored_type(buffer: Buffer) -> str:
    return str(buffer.ty.dtype).replace("bool", "int8")


def load(buffer: Buffer, at: Index, lanes: int, mask: Expr | None) -> Expr:
    """Lanes outside the mask are 0, and their memory is not touched."""
    if mask is None:
        return keep(loops.load(buffer, at, lanes))
    zeros = splat(tirx.const(0, _stored_type(buffer)), lanes)
    address = tirx.address_of(loops.load(buffer, at))
    read = tirx.call_llvm_intrin(zeros.ty.dtype, "llvm.masked.load", address, mask, zeros)
    return keep(converted(read, str(buffer.ty.dtype)))


def store(buffer: Buffer, at: Index, vector: Expr, mask: Expr | None) -> None:
    if mask is None:
        loops.store(buffer, at, vector, lanes_of(vector))
        return
    address, stored = (
        tirx.address_of(loops.load(buffer, at)),
        converted(vector, _stored_type(buffer)),
    )
    tir.evaluate(tirx.call_llvm_intrin("void", "llvm.masked.store", stored, address, mask))


def any_lane(truths: Expr) -> Expr:
    if lanes_of(truths) == 1:
        return truths
    return tirx.call_llvm_pure_intrin("bool", "llvm.vector.reduce.or", truths)


def reverse(vector: Expr | None) -> Expr | None:
    return (
        None if vector is None else keep(tirx.Shuffle([vector], [*range(lanes_of(vector))][::-1]))
    )


def inside(buffer: Buffer, positions: Expr) -> Expr:
    """Move each position into the buffer, for a load whose result may not be used."""
    ends = (splat(integer(n), lanes_of(positions)) for n in (buffer.ty.shape[0] - 1, 0))
    return keep(tirx.Max(tirx.Min(positions, next(ends)), next(ends)))


def load_strided(buffer: Buffer, at: Index, piece: Piece, stride: int, *, is_inside: bool) -> Expr:
    """Unless it `is_inside`, some of its lanes may lie beside the buffer, and are then 0."""
    span, lanes, parts = (piece.count - 1) * stride + 1, piece.lanes, []
    for start in range(0, lanes * stride, lanes):
        count = max(0, min(span - start, lanes)) if isinstance(span, int) else span - start
        within = None
        if not is_inside:
            ends = (loops.smaller(n - (at + start), lanes) for n in (0, buffer.ty.shape[0]))
            before, inside = (Piece(0, lanes, tirx.max(each, 0)).mask() for each in ends)
            within = tirx.And(tirx.Not(before), inside)
        parts.append(load(buffer, at + start, lanes, Piece(0, lanes, count).mask(within)))
    return keep(tirx.Shuffle(parts, [lane * stride for lane in range(lanes)]))


def store_lanes(buffer: Buffer, positions: Expr, vector: Expr, mask: Expr | None) -> None:
    if mask is None:
        tir.buffer_store(buffer, vector, [positions])
        return
    lanes, cells = lanes_of(vector), []
    for each in (positions, vector, mask):
        cells.append(registers(lanes, scalar_type(each)))
        loops.store(cells[-1], 0, each, lanes)
    with serial(lanes) as lane, when(loops.load(cells[2], lane)):
        loops.store(buffer, loops.load(cells[0], lane), loops.load(cells[1], lane))


def _columns(vectors: Sequence[Expr]) -> list[Expr]:
    """The vectors hold rows of as many elements as there are vectors. Return each column."""
    if len(vectors) == 1:
        return list(vectors)
    pairs, lanes = [vectors[n : n + 2] for n in range(0, len(vectors), 2)], lanes_of(vectors[0])
    even, odd = (
        _columns([keep(tirx.Shuffle(pair, [*range(side, 2 * lanes, 2)])) for pair in pairs])
        for side in (0, 1)
    )
    return [each for pair in zip(even, odd, strict=True) for each in pair]


def _rows(columns: Sequence[Expr]) -> list[Expr]:
    """Undo `_columns`."""
    if len(columns) == 1:
        return list(columns)
    lanes = lanes_of(columns[0])
    order = [lane + side for lane in range(lanes) for side in (0, lanes)]
    pairs = zip(_rows(columns[::2]), _rows(columns[1::2]), strict=True)
    return [keep(tirx.Shuffle(pair, order[n : n + lanes])) for pair in pairs for n in (0, lanes)]


def load_transposed(
    buffer: Buffer, at: Index, piece: Piece, stride: Whole, count: int
) -> list[Expr]:
    """Return `count` vectors, of the elements that follow each other in each lane."""
    width, last = power_of_two(count), piece.count - 1
    if stride == count == width and piece.is_whole:
        starts = range(0, piece.lanes * count, piece.lanes)
        return _columns([load(buffer, at + start, piece.lanes, None) for start in starts])
    mask, rows = Piece(0, width, count).mask(), list[Expr]()
    for lane in range(piece.lanes):
        if isinstance(last, int) and lane > last:
            rows.append(rows[-1])
        else:
            own = lane if isinstance(last, int) else loops.smaller(lane, last)
            rows.append(load(buffer, at + integer(own) * integer(stride), width, mask))
    each = piece.lanes // width
    return _columns([keep(loops.joined(rows[n : n + each])) for n in range(0, len(rows), each)])[
        :count
    ]


def store_transposed(
    buffer: Buffer, at: Index, piece: Piece, stride: Whole, columns: Sequence[Expr]
) -> None:
    count, width = len(columns), power_of_two(len(columns))
    vectors = _rows([*columns, *[columns[-1]] * (width - count)])
    if stride == count == width and piece.is_whole:
        for number, vector in enumerate(vectors):
            store(buffer, at + number * piece.lanes, vector, None)
        return
    mask = Piece(0, width, count).mask()
    for lane in range(piece.count if isinstance(piece.count, int) else piece.lanes):
        row = loops.part(vectors[lane * width // piece.lanes], lane * width % piece.lanes, width)
        with when(integer(lane) < integer(piece.count)):
            store(buffer, at + integer(lane * stride), row, mask)
