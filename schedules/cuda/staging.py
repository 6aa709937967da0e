"""How a block brings one tile of a factor from global into shared memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from math import gcd
from typing import Any, Generic, TypeVar

from fusetune.schedules.cuda import threads
from fusetune.schedules.cuda.instructions import WIDEST_BYTES, move, move_async
from fusetune.schedules.cuda.product import Factor
from fusetune.schedules.cuda.tensor import item_bytes
from fusetune.schedules.cuda.threads import Place
from fusetune.tir.statements import Buffer, Index, ceil_div, let, registers, serial, unrolled

_CHUNK_INSTRUCTIONS, _PADDED_CHUNK_INSTRUCTIONS = 4, 10
"""To address, guard and load a chunk. In a padded image, each axis needs a test of its own."""
_ADDRESS_REGISTERS, _PADDED_ADDRESS_REGISTERS = 1, 3
MOST_CHUNKS = 16
"""The loads of a thread for one tile that are written out one by one."""
_LOADS_IN_A_LOOP = 4
"""The compiler unrolls a longer loop so far, and those loads overlap."""


@dataclass(frozen=True)
class SharedTile:
    """An [outer, depth] tile whose lines run along the depth, or else along the outer axis.

    Each line has `padding` bytes more, so that one place in neighbouring lines is in other banks.
    """

    outer: int
    depth: int
    dtype: str
    along_depth: bool
    padding: int = field(default=WIDEST_BYTES, kw_only=True)

    @cached_property
    def _pitch(self) -> int:
        length = self.depth if self.along_depth else self.outer
        return length + self.padding // item_bytes(self.dtype)

    @property
    def size(self) -> int:
        return self._pitch * (self.outer if self.along_depth else self.depth)

    def locate(self, outer: Index, depth: Index) -> Index:
        return outer * self._pitch + depth if self.along_depth else depth * self._pitch + outer


T = TypeVar("T", bound=SharedTile, covariant=True)


@dataclass(frozen=True)
class Staging(Generic[T]):
    """Neighbouring threads take neighbouring chunks of the factor's memory, of one load each."""

    factor: Factor
    tile: T
    block_threads: int
    has_async: bool

    @property
    def is_transposing(self) -> bool:
        return self.factor.along_depth != self.tile.along_depth

    @cached_property
    def is_async(self) -> bool:
        """Whether chunks go straight to shared memory. Otherwise they wait in registers."""
        unchanged = self.factor.dtype == self.tile.dtype and not self.is_transposing
        return self.has_async and unchanged and self.factor.width * item_bytes(self.tile.dtype) >= 4

    @cached_property
    def chunks(self) -> int:
        """How many loads each thread makes for a tile."""
        return ceil_div(self.tile.outer * self.tile.depth // self.factor.width, self.block_threads)

    @property
    def is_unrolled(self) -> bool:
        return self.chunks <= MOST_CHUNKS

    @property
    def waits(self) -> int:
        """How often `Stager.bring` stops for memory."""
        if self.is_async:
            return 0
        return 1 if self.is_unrolled else ceil_div(self.chunks, _LOADS_IN_A_LOOP)

    @property
    def registers(self) -> int:
        """About what the waiting chunks and their addresses take."""
        held = (
            0 if self.is_async else ceil_div(self.factor.width * item_bytes(self.factor.dtype), 4)
        )
        address = _PADDED_ADDRESS_REGISTERS if self.factor.padded else _ADDRESS_REGISTERS
        return self.chunks * (held + address)

    @property
    def instructions(self) -> int:
        stores = 0 if self.is_async else self.factor.width if self.is_transposing else 1
        load = _PADDED_CHUNK_INSTRUCTIONS if self.factor.padded else _CHUNK_INSTRUCTIONS
        return self.chunks * (load + stores)


class Stager:
    """One thread's part in a `Staging`, for the tiles at `first` on the outer axis of `batch`.

    `reorder` says at which outer index of the shared tile each outer index is kept.
    """

    def __init__(
        self,
        staging: Staging[SharedTile],
        source: Buffer,
        origin: tuple[Index, Index],
        thread: Index,
        reorder: Callable[[Index], Index] = lambda outer: outer,
    ) -> None:
        self._staging, self._factor, self._tile = staging, staging.factor, staging.tile
        self._source, self._thread, self._reorder = source, thread, reorder
        self._batch, self._first = origin
        self._held: Buffer = None

    @contextmanager
    def _chunks(self, loop: Callable[[int], Any]) -> Iterator[tuple[Index, Index, Index]]:
        """Loop over this thread's chunks: their number, outer index and depth."""
        width, tile, count = self._factor.width, self._tile, self._staging.block_threads
        lines, length = (tile.outer, tile.depth)[:: 1 if self._factor.along_depth else -1]
        across = gcd(length // width, count)
        down, turns = count // across, length // width // across
        with loop(self._staging.chunks) as number:
            line = let(number // turns * down + self._thread // across)
            place = let((number % turns * across + self._thread % across) * width)
            with threads.provided(threads.below(line, lines, down)):
                yield (number, line, place) if self._factor.along_depth else (number, place, line)

    def hold(self) -> None:
        """Allocate the registers in which a tile waits between `fetch` and `deposit`."""
        size = self._staging.chunks * self._factor.width
        self._held = None if self._staging.is_async else registers(size, self._factor.dtype)

    def fetch(self, start: Index, depth_tile: int, target: Place) -> None:
        """Start loading the tile from depth `start`, with zeros beyond the factor's edges.

        All the tiles together cover a multiple of `depth_tile`.
        """
        with self._chunks(unrolled) as (number, outer, depth):
            held = self._held, number * self._factor.width
            self._load(start, depth_tile, outer, depth, held, target)

    def deposit(self, target: Place) -> None:
        """Store what `fetch` left in registers."""
        if not self._staging.is_async:
            with self._chunks(unrolled) as (number, outer, depth):
                self._store(outer, depth, (self._held, number * self._factor.width), target)

    def bring(self, start: Index, target: Place) -> None:
        """Do both at once."""
        if not self._staging.is_unrolled:
            self.copy(start, target)
            return
        self.hold()
        self.fetch(start, self._tile.depth, target)
        self.deposit(target)

    def copy(self, start: Index, target: Place) -> None:
        """Do both in one short loop, for a tile that is too large to wait in registers."""
        with self._chunks(serial) as (_, outer, depth):
            held = registers(self._factor.width, self._factor.dtype), 0
            self._load(start, self._tile.depth, outer, depth, held, target)
            if not self._staging.is_async:
                self._store(outer, depth, held, target)

    def _load(
        self, start: Index, depth_tile: int, outer: Index, depth: Index, held: Place, target: Place
    ) -> None:
        factor, (_, outers, depths) = self._factor, self._factor.view.shape
        row, k = let(self._first + outer), let(start + depth)
        valid = [
            *threads.below(row, outers, self._tile.outer),
            *threads.below(k, depths, depth_tile),
            *factor.outside_padding(row, k),
        ]
        source = self._source, factor.view.locate([self._batch, row, k])
        if self._staging.is_async:
            move_async(self._place(target, outer, depth), source, factor.width, valid)
        else:
            move(held, source, factor.width, valid)

    def _store(self, outer: Index, depth: Index, held: Place, target: Place) -> None:
        width, (values, first) = self._factor.width, held
        if self._staging.is_transposing:
            with unrolled(width) as lane:
                at = (outer, depth + lane) if self._factor.along_depth else (outer + lane, depth)
                threads.store(*self._place(target, *at), values[first + lane])
        else:
            converted = registers(width, self._tile.dtype)
            with unrolled(width) as lane:
                threads.store(converted, lane, values[first + lane])
            move(self._place(target, outer, depth), (converted, 0), width)

    def _place(self, target: Place, outer: Index, depth: Index) -> Place:
        return target[0], target[1] + self._tile.locate(self._reorder(outer), depth)
