"""A few rows by a packed matrix, as when a decoder makes one token."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from fusetune.core.device import Cpu
from fusetune.core.words import BLOCK, GROUP
from fusetune.core.workload import Workload
from fusetune.schedules.cpu import costs, loops
from fusetune.schedules.cpu.packed_nest import LONGEST_CHUNK, UNPACKING, PackedNest, Strip
from fusetune.schedules.cpu.register_tile import RegisterTile
from fusetune.schedules.cpu.staged_rows import StagedRows
from fusetune.schedules.long_sums import PRODUCT_CHAIN
from fusetune.schedules.packed import PackedProduct
from fusetune.schedules.template import Estimate, Knobs, Space
from fusetune.schedules.words import block_start, multiplier
from fusetune.tir.statements import Expr, Index, ceil_div, let, serial

_FEW_ROWS = 4
_VECTOR_UNITS = 3.5


class PackedGemv(PackedNest):
    """For a few rows, whose time is that of reading the weights. Those are unpacked in registers,
    and asked for `ahead` cache lines before they are needed, perhaps as read only `once`.
    """

    name = "cpu.packed_gemv"
    revision = 1
    needs_offsets = True

    @classmethod
    def accepts(cls, workload: Workload, device: Cpu) -> bool:
        return PackedProduct(workload).rows <= _FEW_ROWS

    def define_space(self) -> Space:
        choices = {
            "rows": range(1, self.product.rows + 1),
            "panels": [n for n in (1, 2, 3, 4, 6) if n <= self.product.panels],
            "ahead": [0, 8, 16, 32],
            "once": [0, 1],
        }

        def rule(knobs: Knobs) -> bool:
            sums = knobs["rows"] * self._vectors(knobs)
            is_few = sums <= self.device.registers or knobs["rows"] == knobs["panels"] == 1
            return is_few and knobs["once"] <= knobs["ahead"]

        return Space({**choices, **self._common_choices()}, rule)

    def _chunks(self, knobs: Knobs) -> int:
        longest = LONGEST_CHUNK if self._is_integer else PRODUCT_CHAIN * GROUP // BLOCK
        return ceil_div(self.product.blocks, longest)

    def _longest_block(self, knobs: Knobs) -> int:
        return ceil_div(_FEW_ROWS, knobs["rows"])

    def estimate(self, knobs: Knobs) -> Estimate:
        product, rows = self.product, knobs["rows"]
        vectors = product.panels * self._across * product.blocks * BLOCK / self._step
        steps = (UNPACKING[product.form.name] + rows * self._step) * ceil_div(product.rows, rows)
        arithmetic = vectors * steps / _VECTOR_UNITS
        streaming = product.weight_bytes * self._blocks(knobs) / costs.DRAM_BYTES_PER_CYCLE
        # A core fetches most from about four streams, each asked for a kibibyte ahead.
        streaming *= 1 + 1 / knobs["panels"] ** 2 + 0.03 * knobs["panels"] - 0.05 * knobs["once"]
        streaming *= 1 + 0.005 * abs(knobs["ahead"] - 16)
        cycles = max(arithmetic, streaming) + 0.3 * min(arithmetic, streaming)
        # Each further row has two sets of sums, which crowd the registers.
        cycles *= 1 + 0.2 * (product.rows - 1)
        return self._estimate(knobs, cycles, streaming_share=streaming / arithmetic)

    def _tile_products(
        self, knobs: Knobs, strip: Strip, rows: StagedRows, chunk: Index, tiles: Index
    ) -> Iterator[tuple[Index, RegisterTile]]:
        """Each group has sums of its own, so that no chain of additions is long."""
        form, panels = self.product.form, [let(strip.panel(n)) for n in range(strip.count)]

        def load(word: Index, vector: int) -> Expr:
            if knobs["ahead"] and vector % self._across == 0:
                ahead = self.product.position(panels[vector // self._across], word + knobs["ahead"])
                loops.prefetch(strip.words, ahead, once=bool(knobs["once"]))
            return loops.keep(self._load(strip, panels, word, vector))

        def add_group(vector: int, multipliers: Expr) -> None:
            if form.has_groups:
                for row in range(sums.rows):
                    own.put(row, vector, rows.offset(top + row, block * groups + group))
            for first in range(0, GROUP, form.per_word):
                steps = self._unpacked(partial(load, vector=vector), block, group * GROUP + first)
                for number, weights in enumerate(map(loops.keep, steps)):
                    depth = block * BLOCK + group * GROUP + (first + number * self._step)
                    for row in range(sums.rows):
                        left = rows.read(top + row, depth)
                        own.put(row, vector, self._added(own.get(row, vector), left, weights))
            for row in range(sums.rows):
                new = own.get(row, vector)
                new = new * multiplier(multipliers, group) if form.has_groups else new
                sums.put(row, vector, sums.get(row, vector) + new)

        groups = BLOCK // GROUP
        with serial(tiles) as tile:
            top, sums = let(tile * knobs["rows"]), self._new_tile(knobs)
            with serial(*rows.blocks_of(chunk)) as block:
                first_words = [
                    load(block_start(form, block), vector) if form.has_groups else None
                    for vector in range(sums.vectors)
                ]
                with serial(groups) as group:
                    own = self._new_tile(knobs)
                    for vector, multipliers in enumerate(first_words):
                        add_group(vector, multipliers)
            yield tile, sums
