"""Attention with an online softmax, which never stores more scores than one chunk."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from math import inf
from operator import add

from tvm import tirx
from tvm.tirx import PrimFunc

from fusetune.core import families
from fusetune.core.device import Cpu
from fusetune.core.size import gcd, most
from fusetune.core.view import Shape, View, axis_offset, coalesce
from fusetune.schedules import online_softmax
from fusetune.schedules.cpu import costs, loops
from fusetune.schedules.cpu import register_tile as rt
from fusetune.schedules.cpu.long_sums import VectorSums
from fusetune.schedules.cpu.loops import Tensor
from fusetune.schedules.cpu.square import Square
from fusetune.schedules.cpu.writer import FUNCTIONS, IN_SOFTMAX, Writer
from fusetune.schedules.elementwise import apply_steps
from fusetune.schedules.long_sums import CHUNK_CHAIN, Cell
from fusetune.schedules.template import Estimate, Knobs, Launch, Space, Template
from fusetune.tir.statements import (
    Buffer,
    Expr,
    Index,
    Loop,
    ceil_div,
    define,
    integer,
    let,
    parallel,
    registers,
    serial,
    unrolled,
    when,
)

_WEIGHT_CYCLES = 12
"""For a vector of scores: the peak, the polynomial of exp, and the total."""
_CHUNK_CYCLES = 40
"""For each vector of queries and chunk: raising the peak, and the exp of its factor."""
_BEYOND_L1 = 1.05
"""The loss where a block's own arrays do not fit the nearest cache."""
_WORTH_NARROWING = 0.93
_PACKING_MOVES = 2
"""A load and a store of each vector, which all the blocks of a task share."""

Read = Callable[[Index, Index, int], Expr]
"""Gives a vector of so many columns, at a row and a first column."""


@dataclass(frozen=True)
class Block:
    """One task's queries, and its arrays. Each row of these has an element for each query."""

    batch: Index
    first: Index
    width: int
    queries: Buffer
    scores: Buffer
    sums: Buffer
    peaks: Buffer
    totals: Buffer
    scales: Buffer
    """Three rows, for products in integers."""


class Attention(Template[Cpu]):
    """Vectors run along the queries, so keys and values are read as they lie, one scalar at a time,
    and a softmax needs no step across lanes.

    parallel for head, part of its queries:
      with `pack`, copy the head's keys and values out of the tokens that they lie among
      for block of `vectors` vectors of queries:
        transpose the queries
        for chunk of `keys`, up to the diagonal if causal:
            for tile of `rows` keys: scores = K Qᵀ
            apply the prologue, raise the peaks, and turn the scores into weights
            for tile of `rows` features: sums = sums × the peaks' factor + Vᵀ weights
        write sums / total through the epilogue
    """

    name = "cpu.attention"
    revision = 2
    computes = (families.Attention,)
    _step = 1
    """The terms that one instruction adds to each sum."""
    _rounding_cycles = 0, 0
    """For a vector of scores, and for one of queries, keys or values."""

    @property
    def _slowdown(self) -> float:
        """That instruction's time, over that of a multiply-add of floats."""
        return 1

    @cached_property
    def _size(self) -> tuple[int, int, int, int, int]:
        """The batch, the queries, the keys, the depth of a score, and the features of a value."""
        batch, queries, features = self.workload.output.shape
        _, depth, keys = self.workload.operands[1].shape
        return batch, queries, keys, depth, features

    def define_space(self) -> Space:
        _, queries, keys, _, _ = self._size
        choices = {
            "rows": [2, 3, 4, 5, 6, 8, 12],
            "vectors": [n for n in (1, 2, 4) if n <= ceil_div(queries, self.device.lanes)],
            "keys": [n for n in (24, 48, 64, 128, 256) if n == 24 or n < 2 * keys],
            "pack": [0, 1] if self.workload.operands[1].dtype == "float32" else [1],
        }
        return Space(
            choices, lambda k: rt.fills_registers(k["rows"], k["vectors"], 8, queries, self.device)
        )

    def estimate(self, knobs: Knobs) -> Estimate:
        """Each block of queries takes two products and a softmax, for each chunk that it sees."""
        (batch, queries, keys, depth, features), device = self._size, self.device
        rows, vectors, chunk = knobs["rows"], knobs["vectors"], min(knobs["keys"], keys)
        width = vectors * device.lanes
        tasks = batch * ceil_div(queries, width)
        products = costs.product_cycles((chunk, depth, width), rows, vectors, depth, device)
        products += costs.product_cycles((features, chunk, width), rows, vectors, chunk, device)
        products *= self._slowdown / self._step
        for_scores, for_operands = self._rounding_cycles
        softmax = vectors * (
            (_WEIGHT_CYCLES + for_scores + len(self.workload.prologue)) * chunk
            + features
            + _CHUNK_CYCLES
        )
        seen = (
            keys
            if self.workload.attributes(families.Attention).causal is None
            else min(keys, (keys + width + chunk) / 2)
        )
        working_bytes = 4 * width * (depth + chunk + features)
        cycles = (products + softmax) * seen / chunk + width * (depth + features)
        cycles *= _BEYOND_L1 if working_bytes > device.l1_bytes else 1
        # Each block reads all keys and values again, and far apart they crowd a few cache sets.
        is_scattered = axis_offset(self.workload.operands[2].view.axes[1], 1) > 2 * features
        blocks = tasks / batch / self._parts(knobs)
        cycles += (
            seen
            * (depth + features)
            / device.lanes
            * ((_PACKING_MOVES + for_operands) / blocks if knobs["pack"] else is_scattered)
        )
        cycles += vectors * depth * for_operands
        cycles *= self._padded_queries(width) / (ceil_div(queries, width) * width)
        balance = costs.imbalance(tasks, device.threads)
        return Estimate(
            costs.seconds(tasks * cycles * balance, device),
            {
                "queries": queries,
                "all_keys": keys,
                "depth": depth,
                "scattered": is_scattered,
                "in_l1": working_bytes / device.l1_bytes,
                "balance": balance,
            },
        )

    def _parts(self, knobs: Knobs) -> int:
        """Cut each head's queries into as few parts as share out evenly among the threads."""
        (batch, queries, *_), threads = self._size, self.device.threads
        blocks = ceil_div(queries, knobs["vectors"] * self.device.lanes)
        return min(most(blocks), threads // gcd(batch, threads))

    def launches(self, knobs: Knobs) -> list[Launch]:
        return [Launch((self._size[0], self._parts(knobs)))]

    def emit(self, knobs: Knobs) -> PrimFunc:
        """Write the class's nest. Each line of it inside a block is one `_emit_` method."""
        workload, lanes, parts = self.workload, self.device.lanes, self._parts(knobs)
        batches, queries, _, depth, features = self._size
        width, blocks = knobs["vectors"] * lanes, ceil_div(queries, knobs["vectors"] * lanes)

        def body() -> None:
            q, k, v, *masks = (loops.declare(each, each.view) for each in workload.operands)
            k = replace(k, view=k.view.permute([0, 2, 1]))
            writer = Writer.declare(workload, lambda view: view, lanes)
            with parallel(batches, parts) as (batch, part):
                if knobs["pack"]:
                    k, v = self._emit_copies(knobs, k, v, batch)
                spare = 0 if isinstance(features, int) else knobs["rows"]
                heights = depth, self._most_scores(knobs), features + spare, 1, 1, 3
                arrays = [loops.workspace(height * width) for height in heights]
                # If causal, early blocks have less to do, so each part takes early and late ones.
                with serial((blocks - part + parts - 1) // parts) as number:
                    own = let(number * parts + part)
                    for size in self._block_widths(own, width):
                        block = Block(batch, let(own * width), size, *arrays)
                        narrowed = {**knobs, "vectors": size // lanes}
                        self._emit_block(narrowed, block, (q, k, v, *masks))
                        self._emit_results(block, writer)

        return define(body)

    def _padded_queries(self, width: int) -> int:
        """A short last block gets narrower code of its own, where that saves enough."""
        queries, lanes = self._size[1], self.device.lanes
        whole, tight = (ceil_div(queries, unit) * unit for unit in (width, lanes))
        return tight if isinstance(queries, int) and tight <= _WORTH_NARROWING * whole else whole

    def _block_widths(self, number: Index, width: int) -> Iterator[int]:
        padded = self._padded_queries(width)
        return loops.tile_sizes(number, padded, width) if isinstance(padded, int) else iter([width])

    def _emit_block(self, knobs: Knobs, block: Block, operands: Sequence[Tensor]) -> None:
        q, k, v, *masks = operands
        self._emit_start(block, q)
        needed = let(online_softmax.keys_needed(self.workload, block.first + block.width - 1))
        (_, _, keys, _, features), width = self._size, block.width

        def cells() -> Iterator[Cell]:
            peaks = loops.load(block.peaks, 0, width)
            yield Cell(block.totals, 0, features * width, width, peaks)
            with serial(features) as feature:
                yield Cell(block.sums, feature * width, feature * width, width, peaks)

        size, chunks = (features + 1) * width, ceil_div(keys, knobs["keys"])
        with VectorSums(cells, size, chunks, CHUNK_CHAIN, IN_SOFTMAX) as summing:
            for start, count in _chunks(keys, knobs["keys"], summing.loop):
                reach = online_softmax.is_in_reach(self.workload, block.first, start + count)
                with when(tirx.all(integer(start) < needed, *reach)):
                    self._emit_scores(knobs, block, k, start, count)
                    factors = self._emit_weights(knobs, block, masks, start, count)
                    self._emit_mixing(knobs, block, v, factors, start, count)

    def _most_scores(self, knobs: Knobs) -> int:
        keys, chunk = self._size[2], knobs["keys"]
        return min(chunk, keys) if isinstance(keys, int) else chunk + knobs["rows"]

    def fits_ranges(self, knobs: Knobs) -> bool:
        return not knobs["pack"] or all(isinstance(each, int) for each in self._size[3:])

    def _emit_copies(
        self, knobs: Knobs, k: Tensor, v: Tensor, batch: Index
    ) -> tuple[Tensor, Tensor]:
        keys, values = (self._emit_copy(x.view.shape, self._reader(x, batch)) for x in (k, v))
        return keys, values

    def _emit_copy(self, shape: Shape, read: Read) -> Tensor:
        """Return one head's [key, feature] close together, under any head's number."""
        batches, keys, features = shape
        # An odd number of cache lines from key to key reaches every set of the cache.
        pitch = (ceil_div(features, loops.LINE) | 1) * loops.LINE
        axes = tuple(coalesce([pair]) for pair in ((batches, 0), (keys, pitch), (features, 1)))
        copy = Tensor(loops.workspace(keys * pitch), View(axes))
        with serial(keys) as key:
            for first, count in loops.tiles(features, self.device.lanes):
                copy.store([0, key, first], read(key, first, count), count)
        return copy

    def _emit_start(self, block: Block, q: Tensor) -> None:
        (*_, depth, features), width = self._size, block.width
        loops.store(block.peaks, 0, loops.splat(-inf, width), width)
        loops.store(block.totals, 0, loops.splat(0.0, width), width)
        with serial(features) as feature:
            loops.store(block.sums, feature * width, loops.splat(0.0, width), width)
        self._emit_turned(block, self._reader(q, block.batch), depth // self._step, block.queries)

    def _reader(self, source: Tensor, batch: Index) -> Read:
        """Return what reads the words that the products take, of queries or of keys."""
        return lambda row, first, count: source.load([batch, row, first], count)

    def _emit_turned(self, block: Block, read: Read, count: int, target: Buffer) -> None:
        """Copy `count` columns of the block's rows into `target`, as [column, query]."""
        lanes, last = self.device.lanes, self._size[1] - 1
        with serial(block.width // lanes) as vector:
            for first, size in loops.tiles(count, lanes):
                square = Square(lanes)
                with unrolled(lanes) as row:
                    # The lanes past the last query repeat it.
                    query = loops.smaller(block.first + vector * lanes + row, last)
                    square.put(row, read(query, first, size))
                square.transpose()
                with unrolled(size) as column:
                    at = (first + column) * block.width + vector * lanes
                    loops.store(target, at, square.get(column), lanes)

    def _mask_reader(
        self, block: Block, mask: Tensor, start: Index, count: int
    ) -> Callable[[Index], Expr]:
        """Return what reads a mask for all of the block's queries, at a key of this chunk."""
        if not any(stride for _, stride in mask.view.axes[1]):
            return lambda key: loops.splat(mask.load([block.batch, 0, start + key]), block.width)
        turned = loops.workspace(count * block.width)

        def read(query: Index, key: Index, lanes: int) -> Expr:
            return mask.load([block.batch, query, start + key], lanes)

        self._emit_turned(block, read, count, turned)
        return lambda key: loops.load(turned, key * block.width, block.width)

    def _emit_scores(self, knobs: Knobs, block: Block, k: Tensor, start: Index, count: int) -> None:
        """for tile of `rows` keys: for feature: scores[key, queries] += K[key, feature] × Q"""
        lanes, width = self.device.lanes, block.width
        for first, rows in _tiles(count, knobs["rows"]):
            tile = self._new_tile(len(rows), knobs["vectors"])
            base = let(k.view.locate([block.batch, start + first, 0]))
            starts = [base + axis_offset(k.view.axes[1], row) for row in rows]
            tile.accumulate(
                k.buffer, starts, k.view.axes[2], block.queries, 0, width, unroll=2, ahead=None
            )
            for row, vector in tile.cells():
                key = start + first + row
                key = key if isinstance(count, int) else loops.smaller(key, start + count - 1)
                score = self._as_score(tile.get(row, vector), block, vector, k, key)
                loops.store(block.scores, (first + row) * width + vector * lanes, score, lanes)

    def _new_tile(self, rows: int, vectors: int) -> rt.RegisterTile:
        return rt.RegisterTile(rows, vectors, self.device.lanes)

    def _as_score(self, sums: Expr, block: Block, vector: Index, k: Tensor, key: Index) -> Expr:
        """Return what one `vector` of a tile's sums stands for."""
        return sums

    def _as_mixed(self, sums: Expr, block: Block, vector: Index) -> Expr:
        """The same for the product with the values."""
        return sums

    def _emit_weights(
        self, knobs: Knobs, block: Block, masks: Sequence[Tensor], start: Index, count: int
    ) -> Buffer:
        """Turn a chunk's scores into weights. Return the factors for the sums so far."""
        workload, width = self.workload, block.width
        readers = [self._mask_reader(block, mask, start, count) for mask in masks]
        queries = tirx.Ramp(block.first.astype("int32"), 1, width)
        running = registers(width)
        loops.store(running, 0, loops.splat(-inf, width), width)
        with serial(count) as key:
            score = loops.load(block.scores, key * width, width)
            operands = [read(key) for read in readers]
            score = apply_steps(workload.prologue, score, operands, loops.keep, FUNCTIONS)
            position = integer(start + key).astype("int32")
            for is_visible in online_softmax.is_visible(workload, queries, position):
                score = loops.keep(tirx.Select(is_visible, score, loops.splat(-inf, width)))
            loops.store(block.scores, key * width, score, width)
            # A NaN may pass the peak by, since it still makes its weight NaN.
            peak = loops.load(running, 0, width)
            loops.store(running, 0, tirx.Select(peak < score, score, peak), width)
        old, new, total = (loops.load(b, 0, width) for b in (block.peaks, running, block.totals))
        peak, shift, factor = online_softmax.raise_peak(old, new, loops.keep, IN_SOFTMAX)
        factors = registers(width)
        for array, value in (
            (block.peaks, peak),
            (factors, factor),
            (running, loops.splat(0.0, width)),
        ):
            loops.store(array, 0, value, width)
        for key, size in loops.tiles(count, max(1, loops.ABREAST // knobs["vectors"])):
            scores = loops.load(block.scores, key * width, size * width)
            weights = loops.keep(IN_SOFTMAX.exp(scores - loops.joined([shift] * size)))
            loops.store(block.scores, key * width, weights, size * width)
            added = reduce(add, (loops.part(weights, i * width, width) for i in range(size)))
            loops.store(running, 0, loops.load(running, 0, width) + added, width)
        loops.store(block.totals, 0, total * factor + loops.load(running, 0, width), width)
        return factors

    def _emit_mixing(
        self, knobs: Knobs, block: Block, v: Tensor, factors: Buffer, start: Index, count: int
    ) -> None:
        """for tile of `rows` features: sums = sums × factors + Σ over keys of V × weights"""
        lanes, width = self.device.lanes, block.width
        along_keys = ((count, axis_offset(v.view.axes[1], 1)),)
        for first, rows in _tiles(self._size[4], knobs["rows"]):
            tile = self._new_tile(len(rows), knobs["vectors"])
            base = let(v.view.locate([block.batch, start, first]))
            starts = [base + axis_offset(v.view.axes[2], row) for row in rows]
            operands = v.buffer, starts, along_keys, block.scores, 0, width
            tile.accumulate(*operands, unroll=2, ahead=None, longest=knobs["keys"])
            for row, vector in tile.cells():
                at = (first + row) * width + vector * lanes
                scaled = loops.load(block.sums, at, lanes) * loops.load(
                    factors, vector * lanes, lanes
                )
                new = self._as_mixed(tile.get(row, vector), block, vector)
                loops.store(block.sums, at, scaled + new, lanes)

    def _emit_results(self, block: Block, writer: Writer) -> None:
        (_, queries, _, _, features), lanes = self._size, self.device.lanes
        left = let(loops.smaller(block.width, queries - block.first))
        with serial((left + lanes - 1) // lanes) as vector:
            total = loops.keep(loops.load(block.totals, vector * lanes, lanes))
            result = online_softmax.normaliser(self.workload, total, loops.keep)
            for first, count in loops.tiles(features, lanes):
                square = Square(lanes)
                with unrolled(count) as feature:
                    at = (first + feature) * block.width + vector * lanes
                    square.put(feature, result(loops.load(block.sums, at, lanes)))
                square.transpose()
                with unrolled(lanes) as row, when(vector * lanes + row < left):
                    place = [block.batch, block.first + vector * lanes + row, first]
                    writer.write(place, loops.part(square.get(row), 0, count), count)


def _chunks(keys: int, chunk: int, loop: Loop) -> Iterator[tuple[Index, Index]]:
    """Like `tiles`. Where only a call knows the keys, one piece of code takes any count."""
    if isinstance(keys, int):
        yield from loops.tiles(keys, chunk, loop)
        return
    with loop(ceil_div(keys, chunk)) as number:
        yield number * chunk, let(loops.smaller(chunk, keys - number * chunk))


def _tiles(length: Index, height: int) -> Iterator[tuple[Index, list[Index]]]:
    """Give the start of each tile, and its rows. Those of `rows_up_to` need room to spare."""
    if isinstance(length, int):
        for first, size in loops.even_tiles(length, height):
            yield first, list(range(size))
        return
    with serial(ceil_div(length, height)) as number:
        yield number * height, rt.rows_up_to(let(length - number * height), height)
