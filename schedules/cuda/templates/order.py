"""Sorts and top-k, of values that have 32 bits."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from tvm import tirx
from tvm.tirx import PrimFunc

from fusetune.core.device import Gpu
from fusetune.core.size import most
from fusetune.core.workload import Workload
from fusetune.schedules.cuda import threads
from fusetune.schedules.cuda.occupancy import MEMORY_CYCLES, SCHEDULERS, LaunchCost
from fusetune.schedules.cuda.threads import WARP
from fusetune.schedules.ordering import LAST, Ordering
from fusetune.schedules.template import Estimate, Knobs, Launch, Space
from fusetune.tir.orders import ordering_key
from fusetune.tir.statements import (
    Buffer,
    Expr,
    Index,
    ceil_div,
    define,
    integer,
    keep,
    let,
    parameter,
    power_of_two_above,
    unrolled,
    when,
    wide,
)

_ENTRY_BYTES, _MOST_ELEMENTS = 8, 2**29
_SHRINKING = 4
"""Another network is worth its time if it keeps at most one entry in so many."""
_PAIR_INSTRUCTIONS, _PAIR_CYCLES, _BARRIER_CYCLES, _SEARCH_INSTRUCTIONS = 14, 50, 40, 8
_REGISTERS, _CACHED_CYCLES = 32, 150

Read = Callable[[Index, Index], Expr]
Write = Callable[[Index, Index, Expr], None]
"""Each takes a row, and a position in it."""


class _Step(NamedTuple):
    """It orders so many `pairs` in every `apart` entries. Their lesser sides come in stretches of
    `width`. The greater sides are a `distance` further on, and backwards if it `mirrors`.
    """

    apart: int
    pairs: int
    width: int
    distance: int
    mirrors: bool


@dataclass(frozen=True)
class _Pass:
    """It reads `length` entries of each row, and leaves a sorted run of the first `kept` of each
    `span` of them. Where it `merges`, each half of a span is such a run already.
    """

    length: int
    span: int
    kept: int
    merges: bool = False

    @property
    def runs(self) -> int:
        return ceil_div(self.length, self.span)

    def steps(self) -> Iterator[_Step]:
        """Give those of its network."""
        run = power_of_two_above(self.kept)

        def halvings(apart: int, live: int, size: int) -> Iterator[_Step]:
            distances = reversed(threads.powers_of_two(1, size // 2))
            return (_Step(apart, live // 2, each, each, False) for each in distances)

        for size in threads.powers_of_two(2, run):
            yield _Step(run, run // 2, size // 2, size // 2, True)
            yield from halvings(run, run, size // 2)
        for apart in threads.powers_of_two(2 * run, self.span):
            yield _Step(apart, run, run, apart // 2, True)
            yield from halvings(apart, run, run)


class Order(Ordering[Gpu]):
    """A block orders a `chunk` of entries in shared memory, of one row or of several short ones:

    sort runs of `count` entries, by a bitonic network
    until a span has one run: keep the lesser half of each two runs, and sort that

    While a row has several runs, more launches follow. Where the runs are short they are such
    networks again. Else they merge two runs, with a thread to find the rank of each entry.
    """

    name = "cuda.order"
    revision = 1

    @classmethod
    def accepts(cls, workload: Workload, device: Gpu) -> bool:
        """The passes pad their runs, and still count in 32 bits."""
        return (
            super().accepts(workload, device)
            and most(workload.operands[0].shape[0]) < _MOST_ELEMENTS
        )

    def define_space(self) -> Space:
        sizes = threads.powers_of_two
        return Space(
            {"chunk": sizes(256, 4096), "threads": sizes(128, 1024)},
            lambda knobs: 2 * knobs["threads"] <= knobs["chunk"],
        )

    def _passes(self, knobs: Knobs) -> list[_Pass]:
        (length, count, _), passes = self._attributes, list[_Pass]()
        while not passes or passes[-1].runs > 1:
            span = min(knobs["chunk"], power_of_two_above(length))
            merges = bool(passes) and _SHRINKING * power_of_two_above(count) > knobs["chunk"]
            span = 2 * passes[-1].kept if merges else span
            passes.append(_Pass(length, span, min(count, span), merges))
            length = passes[-1].runs * passes[-1].kept
        return passes

    def _launch(self, own: _Pass, knobs: Knobs) -> Launch:
        entries = self._rows * own.runs * own.span
        return Launch(
            (ceil_div(entries, knobs["threads" if own.merges else "chunk"]),), knobs["threads"]
        )

    def launches(self, knobs: Knobs) -> list[Launch]:
        return [self._launch(each, knobs) for each in self._passes(knobs)]

    def estimate(self, knobs: Knobs) -> Estimate:
        passes = self._passes(knobs)
        own = [
            self._cost(each, knobs).estimate(self.device, launches=len(passes)) for each in passes
        ]
        return Estimate(sum(each.seconds for each in own), own[0].features)

    def _cost(self, own: _Pass, knobs: Knobs) -> LaunchCost:
        blocks, chunk, count = self._launch(own, knobs).blocks, knobs["chunk"], knobs["threads"]
        traffic = self._rows * (own.length + own.runs * own.kept) * _ENTRY_BYTES
        cost = partial(LaunchCost, blocks, count, _REGISTERS, dram_traffic=traffic)
        if own.merges:
            probes = (own.span // 2).bit_length()
            busy = _SEARCH_INSTRUCTIONS * (probes + 3) * count / WARP / SCHEDULERS
            return cost(busy, MEMORY_CYCLES + probes * _CACHED_CYCLES, l2_traffic=2 * traffic)
        pairs = [chunk // each.apart * each.pairs for each in own.steps()]
        waits = sum(_BARRIER_CYCLES + _PAIR_CYCLES * ceil_div(each, count) for each in pairs)
        return cost(
            _PAIR_INSTRUCTIONS * sum(ceil_div(each, WARP) for each in (chunk, *pairs)) / SCHEDULERS,
            MEMORY_CYCLES + waits,
            l2_traffic=traffic,
            shared_traffic=blocks * 4 * _ENTRY_BYTES * sum(pairs),
            shared_bytes=chunk * _ENTRY_BYTES,
        )

    def emit(self, knobs: Knobs) -> PrimFunc:
        (x,), output, passes = self.workload.operands, self.workload.output, self._passes(knobs)
        _, count, largest = self._attributes

        def body() -> None:
            values, places = parameter(x.size, x.dtype), parameter(output.size, output.dtype)
            between = [parameter(self._rows * each.length, "int64") for each in passes[1:]]

            def entry(row: Index, at: Index) -> Expr:
                key = ordering_key(keep(values[self._source.locate([row, at])]), largest)
                return keep(key).astype("int64") * wide(2**32) + at.astype("int64")

            def give(row: Index, at: Index, entry: Expr) -> None:
                threads.store(
                    places, output.view.locate([row * count + at]), entry & wide(2**32 - 1)
                )

            own = [*zip(between, (each.length for each in passes[1:]), strict=True)]
            reads: list[Read] = [entry, *(partial(_read, *each) for each in own)]
            writes: list[Write] = [*(partial(_write, *each) for each in own), give]
            for each, read, write in zip(passes, reads, writes, strict=True):
                with threads.launch(self._launch(each, knobs)) as ((block,), thread):
                    spans = _Spans(each, self._rows, read, write)
                    if each.merges:
                        spans.merge(let(block * knobs["threads"] + thread))
                    else:
                        spans.network(block, thread, knobs["chunk"], knobs["threads"])

        return define(body)


def _read(buffer: Buffer, length: int, row: Index, at: Index) -> Expr:
    return buffer[row * length + at]


def _write(buffer: Buffer, length: int, row: Index, at: Index, entry: Expr) -> None:
    threads.store(buffer, row * length + at, entry)


@dataclass(frozen=True)
class _Spans:
    """The spans of all rows, numbered in order."""

    own: _Pass
    rows: int
    read: Read
    write: Write

    def _entry(self, span: Index, offset: Index) -> Expr:
        row, at = let(span // self.own.runs), let(span % self.own.runs * self.own.span + offset)
        found = keep(wide(LAST))
        with when(tirx.all(threads.inside(row, self.rows), at < self.own.length)):
            threads.store(found.source, 0, self.read(row, at))
        return found

    def _put(self, span: Index, rank: Index, entry: Expr) -> None:
        row, own = let(span // self.own.runs), self.own
        with when(tirx.all(threads.inside(row, self.rows), rank < own.kept)):
            self.write(row, let(span % own.runs * own.kept + rank), entry)

    def merge(self, number: Index) -> None:
        """Of two equal entries, which can only be padding, the left one comes first."""
        half = self.own.span // 2
        span, side, place = let(number // (2 * half)), let(number // half % 2), let(number % half)
        entry, before = self._entry(span, side * half + place), keep(integer(0))
        for step in threads.powers_of_two(1, half)[::-1]:
            with when(before + step <= half):
                other = self._entry(span, (1 - side) * half + before + step - 1)
                with when(tirx.Select(tirx.EQ(side, 0), other < entry, other <= entry)):
                    threads.store(before.source, 0, before + step)
        self._put(span, place + before, entry)

    def network(self, block: Index, thread: Index, chunk: int, count: int) -> None:
        entries, length = threads.shared(chunk, "int64"), self.own.span

        def each_entry() -> Iterator[tuple[Index, Index, Index]]:
            with unrolled(chunk // count) as turn:
                at = let(turn * count + thread)
                yield at, let(block * (chunk // length) + at // length), let(at % length)

        for at, span, offset in each_entry():
            threads.store(entries, at, self._entry(span, offset))
        threads.barrier()
        for apart, each, width, distance, mirrors in self.own.steps():
            pairs = chunk // apart * each
            with threads.rolled(ceil_div(pairs, count)) as turn:
                pair = let(turn * count + thread)
                with threads.provided(threads.below(pair, pairs, count)):
                    first = let(pair // each * apart + pair % each // width * 2 * width)
                    low = let(first + pair % width)
                    high = let(distance + (2 * first + width - 1 - low if mirrors else low))
                    a, b = keep(entries[low]), keep(entries[high])
                    with when(b < a):
                        threads.store(entries, low, b)
                        threads.store(entries, high, a)
            threads.barrier()
        for at, span, offset in each_entry():
            self._put(span, offset, entries[at])
