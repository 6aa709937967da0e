"""The loop nest of products with a packed matrix, which is converted as it is read.

Floats are widened to float32. Integers are widened to int16, and multiplied in pairs by rows that
were rounded to int16: that takes half the instructions of float32, and loses about 1e-4.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from tvm import tirx
from tvm.tirx import PrimFunc

from fusetune.core import families
from fusetune.core.device import Cpu
from fusetune.core.precision import BRAIN_FLOAT
from fusetune.core.words import GROUP, INT4_ZERO, PANEL
from fusetune.core.workload import Workload
from fusetune.schedules.cpu import bfloat16, costs, loops
from fusetune.schedules.cpu.dots import pairs_of_int16
from fusetune.schedules.cpu.loops import Tensor
from fusetune.schedules.cpu.register_tile import RegisterTile, divisors
from fusetune.schedules.cpu.staged_rows import StagedRows
from fusetune.schedules.cpu.writer import Writer
from fusetune.schedules.long_sums import PRODUCT_CHAIN
from fusetune.schedules.packed import PackedProduct, as_rows
from fusetune.schedules.template import Estimate, Knobs, Launch, Template
from fusetune.schedules.words import (
    bits_as,
    block_start,
    field,
    in_span,
    like,
    multiplier,
    span_word,
    word_of,
)
from fusetune.tir.statements import (
    Buffer,
    Expr,
    Index,
    ceil_div,
    define,
    integer,
    let,
    parallel,
    parameter,
    serial,
    when,
)
from fusetune.tir.vectors import converted

UNPACKING = {"float32": 0, "bf16": 1, "fp16": 3, "int8": 1.5, "int4": 2.5, "uint4": 5}
"""Instructions for each vector of weights."""
LONGEST_CHUNK = 12
"""In blocks. A longer one would need a coarser scale to keep sums of integers within 32 bits."""
_STAGING_CYCLES = 5


@dataclass(frozen=True)
class Strip:
    """The panels that a task works on at one time. They lie `gap` apart, so that each is one of
    several streams through memory. Those from `end` on are computed again as the last, in vain.
    """

    words: Buffer
    first: Index
    gap: Index
    end: Index
    count: int

    def panel(self, number: Index) -> Index:
        return loops.smaller(self.first + number * self.gap, self.end - 1)


class PackedNest(Template[Cpu]):
    """parallel for part of the panels, block of rows:
    stage the block's rows
    for strip of `panels` panels, for chunk of the depth:
        prepare the chunk
        for tile of `rows` rows:
            add the tile's products with the chunk to its sums
            after the last chunk, write those through the epilogue
    """

    computes = (families.PackedMatmul,)
    needs_offsets = False

    @cached_property
    def product(self) -> PackedProduct:
        return PackedProduct(self.workload)

    @property
    def _is_integer(self) -> bool:
        return self.product.form.peak > 0

    @property
    def _left_dtype(self) -> str:
        return "int16" if self._is_integer else "float32"

    @property
    def _step(self) -> int:
        """The depth that one instruction takes."""
        return 4 // np.dtype(self._left_dtype).itemsize

    @property
    def _across(self) -> int:
        """The vectors in a panel."""
        return PANEL // self.device.lanes

    def _vectors(self, knobs: Knobs) -> int:
        return knobs["panels"] * self._across

    def _common_choices(self) -> dict[str, Sequence[int]]:
        dots = self._is_integer and self.device.has_dot_products
        return {"parts": divisors(self.device.threads), "dots": [int(dots)]}

    @abstractmethod
    def _chunks(self, knobs: Knobs) -> int: ...

    @abstractmethod
    def _longest_block(self, knobs: Knobs) -> int:
        """Return the most tiles that it may have."""

    @abstractmethod
    def _tile_products(
        self, knobs: Knobs, strip: Strip, rows: StagedRows, chunk: Index, tiles: Index
    ) -> Iterator[tuple[Index, RegisterTile]]:
        """Loop over the tiles, giving each one's number and its products with the chunk."""

    def _blocks(self, knobs: Knobs) -> int:
        """Each thread that shares a part of the panels gets as many."""
        tiles, unit = (
            ceil_div(self.product.rows, knobs["rows"]),
            self.device.threads // knobs["parts"],
        )
        return ceil_div(tiles, self._longest_block(knobs) * unit) * unit

    def launches(self, knobs: Knobs) -> list[Launch]:
        return [Launch((knobs["parts"], self._blocks(knobs)))]

    def _estimate(self, knobs: Knobs, cycles: float, **features: float) -> Estimate:
        """`cycles` are those of the products. Add the staging, and what sharing the work wastes."""
        product, threads, parts = self.product, self.device.threads, knobs["parts"]
        cycles += parts * product.rows * product.depth / self.device.lanes * _STAGING_CYCLES
        balance = costs.imbalance(ceil_div(product.rows, knobs["rows"]), threads // parts)
        balance *= costs.imbalance(product.panels, parts * knobs["panels"])
        sizes = {"M": product.rows, "K": product.depth, "N": product.columns}
        own = {**sizes, "bits": product.form.bits, "balance": balance, **features}
        return Estimate(costs.seconds(cycles * balance, self.device), own)

    def emit(self, knobs: Knobs) -> PrimFunc:
        product, lanes, height = self.product, self.device.lanes, knobs["rows"]
        chunks, blocks, longest = (
            self._chunks(knobs),
            self._blocks(knobs),
            self._longest_block(knobs),
        )
        width = knobs["panels"] * PANEL

        def body() -> None:
            x, words, *norm = (parameter(each.size) for each in self.workload.operands)
            left, views = (
                Tensor(x, product.left, lanes),
                (o.view for o in self.workload.operands[2:]),
            )
            weights = list(map(Tensor, norm, views))
            writer = Writer.declare(self.workload, as_rows, lanes)
            with parallel(knobs["parts"], blocks) as (part, block):
                first, end = loops.share(block, blocks, ceil_div(product.rows, height))
                offsets = self.needs_offsets and product.form.has_groups
                rows = StagedRows(
                    product, (longest * height, chunks), lanes, self._left_dtype, offsets
                )
                dtype = "float64" if chunks > PRODUCT_CHAIN else "float32"
                kept = loops.workspace((longest if chunks > 1 else 1) * height * width, dtype)
                with serial((end - first) * height) as row:
                    source = let(loops.smaller(first * height + row, product.rows - 1))
                    rows.fill(row, left, source, weights)
                low, high = loops.share(part, knobs["parts"], product.panels)
                gap = let(ceil_div(high - low, knobs["panels"]))
                with when(end > first), serial(gap) as step, serial(chunks) as chunk:
                    strip = Strip(words, let(low + step), gap, high, knobs["panels"])
                    for tile, sums in self._tile_products(knobs, strip, rows, chunk, end - first):
                        start = let(tile * height * width) if chunks > 1 else 0
                        self._keep(sums, (kept, start), rows, tile * height, chunk)
                        with when(tirx.EQ(chunk, integer(chunks - 1))):
                            top = let((first + tile) * height)
                            self._write(writer, strip, (kept, start), top, height)

        return define(body)

    def _new_tile(self, knobs: Knobs) -> RegisterTile:
        dtype = "int32" if self._is_integer else "float32"
        return RegisterTile(knobs["rows"], self._vectors(knobs), self.device.lanes, dtype=dtype)

    def _added(self, sums: Expr, left: Expr, weights: Expr) -> Expr:
        if self._is_integer:
            return pairs_of_int16(self.device).add(sums, left, bits_as(weights, "int16"))
        return left * weights + sums

    def _load(self, strip: Strip, panels: Sequence[Index], word: Index, vector: int) -> Expr:
        number, part = divmod(vector, self._across)
        at = self.product.position(panels[number], word) + part * self.device.lanes
        return loops.load(strip.words, at, self.device.lanes)

    def _unpacked(self, load: Callable[[Index], Expr], block: Index, depth: Index) -> list[Expr]:
        """Return the weights of the word at some `depth` in a block: float32, or pairs of int16, in
        which an int4 is still plus 8.
        """
        form = self.product.form
        word = load(word_of(form, block, depth))
        if not self._is_integer:
            fields = [field(form, word, number) for number in range(form.per_word)]
            scale = load(span_word(form, block, depth)) if form.has_spans else None
            return fields if scale is None else [in_span(each, scale) for each in fields]
        if not form.has_groups:
            halves = bits_as(word, "int16")
            return [each >> like(8, halves) for each in (halves << like(8, halves), halves)]
        halves = bits_as(word, "uint16")
        return [halves >> like(shift, halves) & like(15, halves) for shift in range(0, 16, 4)]

    def _factors(
        self, strip: Strip, panels: Sequence[Index], block: Index, number: Index, vector: int
    ) -> list[Expr]:
        """Like `_unpacked` for a block's word of that `number`. An int4 has its multiplier."""
        form = self.product.form

        def load(word: Index) -> Expr:
            return loops.keep(self._load(strip, panels, word, vector))

        steps = self._unpacked(load, block, number * form.per_word)
        if not form.has_groups:
            return steps
        own = loops.keep(
            multiplier(load(block_start(form, block)), number * form.per_word // GROUP)
        )
        twice = loops.keep(bits_as(own << like(16, own) | own & like(0xFFFF, own), "int16"))
        return [(bits_as(each, "int16") - like(INT4_ZERO, twice)) * twice for each in steps]

    def _keep(
        self,
        sums: RegisterTile,
        kept: tuple[Buffer, Index],
        rows: StagedRows,
        top: Index,
        chunk: Index,
    ) -> None:
        """Add a chunk's sums to those of the chunks before it, in the floats that are `kept`."""
        (buffer, start), lanes = kept, self.device.lanes
        dtype = str(buffer.ty.dtype)
        for row, vector in sums.cells():
            at, value = start + (row * sums.vectors + vector) * lanes, sums.get(row, vector)
            if self._is_integer:
                value = converted(value, "float32") * rows.scale(top + row, chunk)
            zero = loops.splat(tirx.const(0, dtype), lanes)
            before = tirx.Select(chunk > 0, loops.load(buffer, at, lanes), zero)
            loops.store(buffer, at, converted(value, dtype) + before, lanes)

    def _write(
        self, writer: Writer, strip: Strip, kept: tuple[Buffer, Index], top: Index, height: int
    ) -> None:
        product, (buffer, start) = self.product, kept
        with serial(strip.count) as number:
            panel = let(strip.first + number * strip.gap)
            with (
                when(panel < strip.end),
                serial(loops.smaller(height, product.rows - top)) as row,
            ):
                for size in loops.tile_sizes(panel, product.columns, PANEL):
                    own = start + (row * strip.count + number) * PANEL
                    for column, count in loops.wide_tiles(size, self.device.lanes, self._across):
                        value = converted(loops.load(buffer, own + column, count), "float32")
                        if self._is_integer:
                            value *= loops.load(
                                strip.words, product.position(panel, 0) + column, count
                            )
                        writer.write([top + row, panel * PANEL + column], value, count)


class InBfloat16(PackedNest):
    """It rounds the rows to bfloat16, and multiplies them by the words as they are stored."""

    rounds_operands = True
    _left_dtype = "uint16"

    @classmethod
    def accepts(cls, workload: Workload, device: Cpu) -> bool:
        is_allowed = bfloat16.may_round(workload, device)
        has_pairs = PackedProduct(workload).form.name == BRAIN_FLOAT.name
        return is_allowed and has_pairs and super().accepts(workload, device)

    def peak_flops(self, knobs: Knobs) -> float:
        return 2 * super().peak_flops(knobs)

    def _unpacked(self, load: Callable[[Index], Expr], block: Index, depth: Index) -> list[Expr]:
        return [load(word_of(self.product.form, block, depth))]

    def _added(self, sums: Expr, left: Expr, weights: Expr) -> Expr:
        return bfloat16.add_pairs(sums, bits_as(left, "float32"), weights)
