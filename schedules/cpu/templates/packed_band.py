"""Several rows by a packed matrix, as when a decoder steps several conversations."""

from __future__ import annotations

from collections.abc import Iterator

from fusetune.core.device import Cpu
from fusetune.core.words import BLOCK
from fusetune.core.workload import Workload
from fusetune.schedules.cpu import costs, loops
from fusetune.schedules.cpu.packed_nest import (
    LONGEST_CHUNK,
    UNPACKING,
    InBfloat16,
    PackedNest,
    Strip,
)
from fusetune.schedules.cpu.register_tile import RegisterTile
from fusetune.schedules.cpu.staged_rows import StagedRows
from fusetune.schedules.packed import PackedProduct
from fusetune.schedules.template import Estimate, Knobs, Space
from fusetune.schedules.words import word_of
from fusetune.tir.statements import Index, ceil_div, let, power_of_two_above, serial

_MOST_ROWS = 128


class PackedBand(PackedNest):
    """For rows that take about as long as reading the weights. Each tile unpacks those in
    registers, and asks for the line that is `ahead` at each word, so that reading never pauses.

    A tile is tall, and its height is a power of two, since a schedule serves a range of rows.
    """

    name = "cpu.packed_band"
    revision = 1

    @classmethod
    def accepts(cls, workload: Workload, device: Cpu) -> bool:
        return 1 < PackedProduct(workload).rows <= _MOST_ROWS

    def define_space(self) -> Space:
        def fits(knobs: Knobs) -> bool:
            each = knobs["rows"] + 1 + 2 * self.product.form.header_words
            is_least = (knobs["rows"], knobs["panels"]) == (2, 1)
            return is_least or each * self._vectors(knobs) + 2 <= self.device.registers

        needed = (n for n in (2, 4, 8, 16) if n <= power_of_two_above(self.product.rows))
        choices = {
            "rows": [n for n in needed if fits({"rows": n, "panels": 1})][-2:],
            "panels": [n for n in (1, 2, 3, 4) if n <= self.product.panels],
            "ahead": [32, 64, 128, 256],
        }
        return Space({**choices, **self._common_choices()}, fits)

    def _chunks(self, knobs: Knobs) -> int:
        return ceil_div(self.product.blocks, LONGEST_CHUNK)

    def _longest_block(self, knobs: Knobs) -> int:
        return _MOST_ROWS // knobs["rows"]

    def estimate(self, knobs: Knobs) -> Estimate:
        product, height, vectors = self.product, knobs["rows"], self._vectors(knobs)
        busiest = max(height * vectors, height + vectors) / costs.FMA_UNITS
        unpacking = 0 if self.rounds_operands else UNPACKING[product.form.name]
        unpacking += 2 * product.form.has_groups
        step = max(busiest, costs.FMA_LATENCY) + vectors * unpacking / 2 + height / 20
        steps = ceil_div(product.panels, knobs["panels"]) * product.blocks * BLOCK / self._step
        arithmetic = steps * step * ceil_div(product.rows, height)
        streaming = product.weight_bytes * self._blocks(knobs) / costs.DRAM_BYTES_PER_CYCLE
        streaming *= 1 + 0.3 / knobs["panels"] + abs(knobs["ahead"] - 128) / 1000
        cycles = max(arithmetic, streaming) + 0.2 * min(arithmetic, streaming)
        return self._estimate(knobs, cycles, streaming_share=streaming / arithmetic)

    def _tile_products(
        self, knobs: Knobs, strip: Strip, rows: StagedRows, chunk: Index, tiles: Index
    ) -> Iterator[tuple[Index, RegisterTile]]:
        form, panels = self.product.form, [let(strip.panel(n)) for n in range(strip.count)]

        def add_word(block: Index, number: Index) -> None:
            later = word_of(form, block, 0) + number + knobs["ahead"]
            for panel in panels:
                loops.prefetch(strip.words, self.product.position(panel, later))
            factors = [self._factors(strip, panels, block, number, v) for v in range(sums.vectors)]
            for step, own in enumerate(zip(*factors, strict=True)):
                weights = list(map(loops.keep, own))
                depth = block * BLOCK + number * form.per_word + step * self._step
                for row in range(sums.rows):
                    left = let(rows.read(top + row, depth))
                    for vector, each in enumerate(weights):
                        sums.put(row, vector, self._added(sums.get(row, vector), left, each))

        with serial(tiles) as tile:
            top, sums = let(tile * knobs["rows"]), self._new_tile(knobs)
            with serial(*rows.blocks_of(chunk)) as block, serial(BLOCK // form.per_word) as number:
                add_word(block, number)
            yield tile, sums


class Bf16PackedBand(InBfloat16, PackedBand):
    name = "cpu.bf16_packed_band"
    revision = 1
