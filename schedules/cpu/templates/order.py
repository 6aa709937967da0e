"""Sorts and top-k, of values that have 32 bits."""

from __future__ import annotations

from collections.abc import Iterator
from math import log2

from tvm import tirx
from tvm.tirx import PrimFunc

from fusetune.core.device import Cpu
from fusetune.schedules.cpu import costs, loops
from fusetune.schedules.cpu.loops import Tensor
from fusetune.schedules.ordering import LAST, Ordering
from fusetune.schedules.template import Estimate, Knobs, Launch, Space
from fusetune.tir.orders import ordering_key
from fusetune.tir.statements import (
    Buffer,
    Expr,
    Index,
    define,
    integer,
    keep,
    let,
    parallel,
    parameter,
    power_of_two_above,
    registers,
    serial,
    when,
    while_,
)
from fusetune.tir.vectors import converted, lanes_of, splat

_FEW, _BLOCK = 256, 64
_CACHED = 4096
"""So many entries are sorted to the end before the next ones are touched."""


class Order(Ordering[Cpu]):
    """Each task has one row.

    parallel for row, with `network` 0:
        for block of the row: if a vector of it beats the last of the best so far: insert those
    or with 1:
        write the row's entries, fill them up to a power of two, and sort them by a bitonic network
    """

    name = "cpu.order"
    revision = 1

    @property
    def _lanes(self) -> int:
        return self.device.lanes // 2

    @property
    def _padded(self) -> int:
        return max(power_of_two_above(self._attributes[0]), self._lanes)

    def define_space(self) -> Space:
        return Space({"network": [0, 1] if self._attributes[1] <= _FEW else [1]})

    def estimate(self, knobs: Knobs) -> Estimate:
        length, count, _ = self._attributes
        if knobs["network"]:
            cycles = self._padded / self._lanes * (4 + log2(self._padded) ** 2)
        else:
            insertions = count * (1 + log2(length / count))
            cycles = length * 4 / self.device.lanes + min(insertions * _BLOCK, 2 * length)
            cycles += insertions * (20 + count)
        balance = costs.imbalance(self._rows, self.device.threads)
        seconds = costs.seconds(self._rows * (cycles + count) * balance, self.device)
        return Estimate(seconds, {"length": length, "count": count})

    def launches(self, knobs: Knobs) -> list[Launch]:
        return [Launch((self._rows,))]

    def emit(self, knobs: Knobs) -> PrimFunc:
        (x,), output, count = self.workload.operands, self.workload.output, self._attributes[1]

        def body() -> None:
            source = Tensor(parameter(x.size, x.dtype), self._source)
            target = Tensor(parameter(output.size, output.dtype), output.view)
            with parallel(self._rows) as (row,):
                entries = (self._sorted if knobs["network"] else self._selected)(source, row)
                with serial(count) as rank:
                    target.store(
                        [row * count + rank], loops.load(entries, rank) & integer(2**32 - 1)
                    )

        return define(body)

    def _keys(self, source: Tensor, row: Index, start: Index, lanes: int) -> Expr:
        return keep(ordering_key(keep(source.load([row, start], lanes)), self._attributes[2]))

    def _entries(self, source: Tensor, row: Index, start: Index, lanes: int) -> Expr:
        keys = converted(self._keys(source, row, start, lanes), "int64")
        places = tirx.Ramp(integer(start), integer(1), lanes) if lanes > 1 else integer(start)
        return keep((keys << splat(integer(32), lanes)) | places)

    def _selected(self, source: Tensor, row: Index) -> Buffer:
        length, count, _ = self._attributes
        best, hole = registers(count + 1, "int64"), registers(1, "int64")
        with serial(count) as rank:
            loops.store(best, rank, integer(LAST))
        for start, size in loops.tiles(length, _BLOCK):
            may_enter = tirx.const(True, "bool")
            if size == _BLOCK:
                least = loops.folded(self._keys(source, row, start, size), tirx.Min)
                may_enter = least.astype("int64") <= loops.load(best, count - 1) >> integer(32)
            with when(may_enter), serial(size) as step:
                entry = self._entries(source, row, start + step, 1)
                with when(entry < loops.load(best, count - 1)):
                    loops.store(hole, 0, integer(count - 1))
                    at = loops.load(hole, 0)
                    with while_(tirx.if_then_else(at > 0, entry < loops.load(best, at - 1), False)):
                        loops.store(best, at, loops.load(best, at - 1))
                        loops.store(hole, 0, at - 1)
                    loops.store(best, at, entry)
        return best

    def _sorted(self, source: Tensor, row: Index) -> Buffer:
        length, lanes, padded = self._attributes[0], self._lanes, self._padded
        entries = loops.workspace(padded, "int64")
        with serial(length // lanes, padded // lanes) as vector:
            loops.store(entries, vector * lanes, splat(integer(LAST), lanes), lanes)
        for start, size in loops.tiles(length, lanes):
            loops.store(entries, start, self._entries(source, row, start, size), size)
        network, block = _Network(entries, lanes), min(padded, _CACHED)
        with serial(padded // block) as number:
            network.in_vectors(
                number * block, block, [1 << n for n in range(1, lanes.bit_length())]
            )
            for run in _doublings(2 * lanes, block):
                network.mirror(number * block, block, run)
                network.finish(number * block, block, run // 2)
        for run in _doublings(2 * block, padded):
            network.mirror(0, padded, run)
            network.halve(0, padded, run // 2, block)
            with serial(padded // block) as number:
                network.finish(number * block, block, integer(block))
        return entries


def _doublings(first: int, last: int) -> Iterator[Index]:
    if first <= last:
        with serial((last // first).bit_length()) as step:
            yield let(integer(first) << step)


class _Network:
    """Two sorted halves of a run merge by one `mirror`, and then by comparing at half the distance
    again and again. Each method works on the `count` entries from `start`.
    """

    def __init__(self, entries: Buffer, lanes: int) -> None:
        self._entries, self._lanes = entries, lanes

    def _pairs(self, start: Index, count: int, run: Index) -> Iterator[tuple[Index, Index]]:
        """Give the start of each run, and of each vector of its first half within it."""
        with serial(count // 2 // self._lanes) as number:
            offset = let(number * self._lanes & (run // 2 - 1))
            yield let(start + (number * self._lanes - offset) * 2), offset

    def _exchange(self, low: Index, high: Index, *, reverses: bool) -> None:
        order = list(range(self._lanes))[:: -1 if reverses else 1]
        a, b = (keep(loops.load(self._entries, each, self._lanes)) for each in (low, high))
        b = keep(tirx.Shuffle([b], order))
        loops.store(self._entries, low, tirx.Min(a, b), self._lanes)
        loops.store(self._entries, high, tirx.Shuffle([tirx.Max(a, b)], order), self._lanes)

    def mirror(self, start: Index, count: int, run: Index) -> None:
        for first, offset in self._pairs(start, count, run):
            self._exchange(first + offset, first + run - self._lanes - offset, reverses=True)

    def halve(self, start: Index, count: int, longest: Index, shortest: int) -> None:
        """Order the halves of runs from the `longest` on, while they are longer than `shortest`."""
        cell = registers(1, "int64")
        loops.store(cell, 0, longest)
        with while_(loops.load(cell, 0) > shortest):
            run = keep(loops.load(cell, 0))
            for first, offset in self._pairs(start, count, run):
                self._exchange(first + offset, first + run // 2 + offset, reverses=False)
            loops.store(cell, 0, run // 2)

    def finish(self, start: Index, count: int, longest: Index) -> None:
        self.halve(start, count, longest, self._lanes)
        self.in_vectors(start, count, [2 * self._lanes])

    def in_vectors(self, start: Index, count: int, runs: list[int]) -> None:
        """Take those steps of merging each of these runs that stay inside a vector."""
        with serial(count // self._lanes) as number:
            at = let(start + number * self._lanes)
            vector = keep(loops.load(self._entries, at, self._lanes))
            for run in runs:
                halves = [1 << n for n in reversed(range(run.bit_length() - 2))]
                for flipped in (each for each in (run - 1, *halves) if each < self._lanes):
                    vector = _compared(vector, flipped)
            loops.store(self._entries, at, vector, self._lanes)


def _compared(vector: Expr, flipped: int) -> Expr:
    """Order each lane with the one whose number has these bits flipped."""
    lanes = lanes_of(vector)
    other = keep(tirx.Shuffle([vector], [lane ^ flipped for lane in range(lanes)]))
    order = [lane + lanes * (lane ^ flipped < lane) for lane in range(lanes)]
    return keep(tirx.Shuffle([tirx.Min(vector, other), tirx.Max(vector, other)], order))
