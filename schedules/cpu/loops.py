"""Loop nests and vector accesses, written directly as TIR.

Ragged tails are peeled into code of their own, never guarded inside a loop: a guard there stops
LLVM from keeping a tile in registers. Where only a call knows a length, its tail is a loop of
steps that are known to divide it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tvm import tirx
from tvm.tirx.script import builder as tir

from fusetune.core.arrays import stored_dtype
from fusetune.core.operand import Operand
from fusetune.core.precision import BRAIN_FLOAT
from fusetune.core.size import Size, gcd, live
from fusetune.core.view import View
from fusetune.schedules.cpu.bfloat16 import narrowed, widened
from fusetune.tir.statements import (
    Buffer,
    Expr,
    Index,
    Loop,
    branches,
    integer,
    let,
    parameter,
    registers,
    serial,
)
from fusetune.tir.statements import keep as keep
from fusetune.tir.vectors import converted
from fusetune.tir.vectors import splat as splat

LINE = 16
"""float32 elements in a cache line."""
IS_FINAL = "fusetune.final"
"""On a function in which nothing is left for LLVM to vectorise or to share."""
ABREAST = 4
"""A long formula waits on each of its steps. On this many registers at once, the waits overlap."""


def part(vector: Expr, start: int, lanes: int) -> Expr:
    is_whole = lanes == vector.ty.dtype.lanes
    return vector if is_whole else tirx.Shuffle([vector], list(range(start, start + lanes)))


def joined(vectors: Sequence[Expr]) -> Expr:
    lanes = sum(each.ty.dtype.lanes for each in vectors)
    return vectors[0] if len(vectors) == 1 else tirx.Shuffle(vectors, list(range(lanes)))


def every_other(vector: Expr, start: int) -> Expr:
    return tirx.Shuffle([vector], list(range(start, vector.ty.dtype.lanes, 2)))


def interleaved(vectors: Sequence[Expr]) -> Expr:
    lanes = vectors[0].ty.dtype.lanes
    order = [number * lanes + lane for lane in range(lanes) for number in range(len(vectors))]
    return vectors[0] if len(vectors) == 1 else tirx.Shuffle(vectors, order)


def folded(vector: Expr, combine: Callable[[Expr, Expr], Expr], lanes: int = 1) -> Expr:
    """Combine its two halves until only so many lanes are left."""
    vector = keep(vector)
    while (half := vector.ty.dtype.lanes // 2) >= lanes:
        vector = keep(combine(keep(part(vector, 0, half)), keep(part(vector, half, half))))
    return vector


def lane_totals(vectors: Sequence[Expr]) -> Expr:
    """Return the sum of each vector's lanes, as one vector. Their number is a power of two.

    Each round halves the vectors, by adding lanes that lie twice as far apart as in the last.
    """
    count, lanes = len(vectors), vectors[0].ty.dtype.lanes
    if count > lanes:
        return joined([keep(lane_totals(vectors[n : n + lanes])) for n in range(0, count, lanes)])
    while len(vectors) > 1:
        gap = count // len(vectors)
        own = [lane + lanes * bool(lane & gap) for lane in range(lanes)]
        others = [each ^ gap for each in own]
        pairs = ([keep(each) for each in vectors[n : n + 2]] for n in range(0, len(vectors), 2))
        vectors = [tirx.Shuffle(pair, own) + tirx.Shuffle(pair, others) for pair in pairs]
    return vectors[0] if count == lanes else folded(vectors[0], operator.add, count)


def _positions(start: Index, lanes: int, stride: int = 1) -> Expr:
    return tirx.Ramp(integer(start), integer(stride), lanes) if lanes > 1 else integer(start)


def load(buffer: Buffer, start: Index, lanes: int = 1) -> Expr:
    return tirx.BufferLoad(buffer, [_positions(start, lanes)])


def read(buffer: Buffer, positions: Index) -> Expr:
    return tirx.BufferLoad(buffer, [positions])


def store(buffer: Buffer, start: Index, value: Expr, lanes: int = 1) -> None:
    tir.buffer_store(buffer, value, [_positions(start, lanes)])


def prefetch(buffer: Buffer, position: Index, *, once: bool = False) -> None:
    """Ask for a cache line. The position may lie past the buffer's end: a prefetch never faults.

    A line that is read only `once` pushes nothing out of the outer caches.
    """
    address = tirx.address_of(load(buffer, position))
    read, levels, data_cache = 0, 0 if once else 3, 1
    tir.evaluate(tirx.call_intrin("void", "tirx.prefetch", address, read, levels, data_cache))


def filled(value: float, size: int) -> Buffer:
    array = registers(size)
    store(array, 0, splat(value, size), size)
    return array


def stack(size: int, dtype: str = "float32") -> tuple[Buffer, Index]:
    """Allocate a small array in memory. For elements of 32 bits, say where a cache line starts.

    TVM aligns the stack to 16 bytes, so half of all wider vectors would straddle a boundary.
    """
    buffer = registers(size + LINE, dtype)
    address = tirx.reinterpret("uint64", tirx.address_of(load(buffer, 0))).astype("int64")
    return buffer, let(-(address // 4) % LINE)


def workspace(size: int, dtype: str = "float32") -> Buffer:
    """Allocate a buffer from the running thread's pool, for the rest of the enclosing loop body."""
    return tir.alloc_buffer([integer(size)], dtype, layout=None)


def share(part: Index, parts: int, length: int) -> tuple[Index, Index]:
    """Return the start and stop of one of `parts` nearly equal runs of `length`."""
    return let(part * length // parts), let((part + 1) * length // parts)


def smaller(a: Index, b: Index) -> Expr:
    return tirx.min(integer(a), integer(b))


def within(indices: Sequence[Index], shape: Sequence[int]) -> Expr:
    pairs = zip(map(integer, indices), shape, strict=True)
    return tirx.all(*(tirx.And(index >= 0, index < live(length)) for index, length in pairs))


def either(condition: Expr, value: Expr, fallback: Expr | float, lanes: int) -> Expr:
    """Choose by a branch, so that `value` may be a load that is valid only under `condition`."""
    return tirx.if_then_else(condition, value, splat(fallback, lanes))


def tiles(length: int, tile: int, loop: Loop = serial) -> Iterator[tuple[Index, int]]:
    """Give (start, size) for `length` in tiles: the whole ones in a `loop`, and then the rest."""
    if not isinstance(length, int) or length >= tile:
        with loop(length // tile) as index:
            yield index * tile, tile
    for start, size in pieces(length % tile, tile):
        yield length // tile * tile + start, size


def pieces(length: Index, tile: int) -> Iterator[tuple[Index, int]]:
    """Give the (start, size) of what is at most one `tile` long, in as few pieces as can be."""
    if isinstance(length, int):
        yield from [(0, length)] if length else []
        return
    step = gcd(length, tile) if isinstance(length, Size) else 1
    with serial(length // step) as index:
        yield index * step, step


def even_tiles(length: int, tile: int) -> Iterator[tuple[Index, int]]:
    """Like `tiles`, in as many tiles of nearly one size, so that none is too small to be fast."""
    count = -(-length // tile)
    size, larger = divmod(length, count)
    yield from tiles(larger * (size + 1), size + 1)
    for start, _ in tiles((count - larger) * size, size):
        yield larger * (size + 1) + start, size


def wide_tiles(
    length: int, lanes: int, abreast: int, loop: Loop = serial
) -> Iterator[tuple[Index, int]]:
    """Like `tiles` of `lanes`, taking `abreast` of them as one while that many are left."""
    rest = length % (abreast * lanes)
    yield from tiles(length - rest, abreast * lanes, loop)
    for start, size in tiles(rest, lanes):
        yield length - rest + start, size


def tile_sizes(index: Index, length: int, tile: int) -> Iterator[int]:
    """Branch on whether tile number `index` is whole or the ragged last one, giving its size.

    The last one's is a formula if `length` is.
    """
    whole, rest = divmod(length, tile)
    if not (whole and rest):
        yield rest or tile
        return
    for is_whole in branches(integer(index) < whole):
        yield tile if is_whole else rest


@dataclass(frozen=True)
class Tensor:
    """A buffer seen through a view. Vectors run along the view's last axis.

    No vector crosses a multiple of `grain` on that axis, unless it is made of whole grains. This
    lets an axis with several factors, such as one that is split into heads, keep plain accesses.
    """

    buffer: Buffer
    view: View
    grain: int = 1

    @property
    def _stride(self) -> int | None:
        """The distance between a vector's elements, where it is constant."""
        *outer, (extent, stride) = self.view.axes[-1] or ((1, 0),)
        return stride if not outer or (self.grain > 1 and extent % self.grain == 0) else None

    @property
    def has_plain_vectors(self) -> bool:
        """Whether a vector takes one instruction to move, and not one for each element."""
        return self._stride in (0, 1)

    def _positions(self, indices: Sequence[Index], lanes: int) -> Expr:
        if lanes == 1 or self._stride is not None:
            return _positions(self.view.locate(indices), lanes, self._stride or 0)
        return self.view.locate([*indices[:-1], _positions(indices[-1], lanes)])

    def _grains(self, indices: Sequence[Index], lanes: int) -> list[tuple[int, list[Index]]]:
        """Return the first lane and the indices of each grain, of a vector that has several."""
        starts = range(0, lanes, self.grain) if lanes > self.grain > 1 else ()
        return [(start, [*indices[:-1], indices[-1] + start]) for start in starts]

    def load(self, indices: Sequence[Index], lanes: int = 1) -> Expr:
        if lanes > 1 and self._stride == 0:
            return splat(self.load(indices), lanes)
        if grains := self._grains(indices, lanes):
            return joined([self.load(at, self.grain) for _, at in grains])
        return self._loaded(read(self.buffer, self._positions(indices, lanes)))

    def store(self, indices: Sequence[Index], value: Expr, lanes: int = 1) -> None:
        if grains := self._grains(indices, lanes):
            value = keep(value)
            for start, at in grains:
                self.store(at, part(value, start, self.grain), self.grain)
            return
        tir.buffer_store(self.buffer, self._stored(value), [self._positions(indices, lanes)])

    def _loaded(self, stored: Expr) -> Expr:
        return stored

    def _stored(self, value: Expr) -> Expr:
        return converted(value, str(self.buffer.ty.dtype))


class _Narrow(Tensor):
    """It holds bfloat16, and gives and takes float32."""

    def _loaded(self, stored: Expr) -> Expr:
        return widened(stored)

    def _stored(self, value: Expr) -> Expr:
        return narrowed(converted(value, "float32"))


def tensor(buffer: Buffer, operand: Operand, view: View, grain: int = 1) -> Tensor:
    return (_Narrow if operand.dtype == BRAIN_FLOAT.dtype else Tensor)(buffer, view, grain)


def declare(operand: Operand, view: View, grain: int = 1) -> Tensor:
    """Declare the function's next argument."""
    return tensor(parameter(operand.size, stored_dtype(operand.dtype)), operand, view, grain)
