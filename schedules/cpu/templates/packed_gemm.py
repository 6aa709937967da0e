"""Many rows by a packed matrix, as when a decoder reads a prompt."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tvm import tirx

from fusetune.core.device import Cpu
from fusetune.core.words import BLOCK, PANEL
from fusetune.core.workload import Workload
from fusetune.schedules.cpu import costs, loops
from fusetune.schedules.cpu.packed_nest import UNPACKING, InBfloat16, PackedNest, Strip
from fusetune.schedules.cpu.register_tile import RegisterTile
from fusetune.schedules.cpu.staged_rows import StagedRows
from fusetune.schedules.packed import PackedProduct
from fusetune.schedules.template import Estimate, Knobs, Space
from fusetune.schedules.words import bits_as, block_start
from fusetune.tir.statements import Buffer, Index, ceil_div, let, serial, unrolled


class PackedGemm(PackedNest):
    """For many rows. A chunk of up to `chunk` blocks is unpacked once into the nearest cache, for
    the `tiles` tiles of a block, which meanwhile ask for the next one.
    """

    name = "cpu.packed_gemm"
    revision = 1

    @classmethod
    def accepts(cls, workload: Workload, device: Cpu) -> bool:
        return PackedProduct(workload).rows > 1

    def define_space(self) -> Space:
        product, registers = self.product, self.device.registers
        chunks = {ceil_div(product.blocks, ceil_div(product.blocks, n)) for n in (3, 4, 6, 9, 12)}
        choices = {
            "rows": [n for n in (2, 3, 4, 5, 6, 8, 12) if n <= product.rows],
            "panels": [n for n in (1, 2, 3, 4) if n <= product.panels],
            "tiles": [n for n in (4, 8, 16, 32, 64) if n == 4 or n < product.rows],
            "chunk": sorted(chunks),
            "unroll": [1, 2, 4],
        }

        def rule(knobs: Knobs) -> bool:
            rows, vectors = knobs["rows"], self._vectors(knobs)
            fits = (rows + 1) * vectors + self._step <= registers
            is_tall = 2 * rows * vectors >= registers or rows == choices["rows"][-1]
            is_needed = knobs["tiles"] == 4 or knobs["tiles"] * rows < 2 * product.rows
            return (fits and is_tall and is_needed) or (rows, knobs["panels"]) == (2, 1)

        return Space({**choices, **self._common_choices()}, rule)

    def _chunks(self, knobs: Knobs) -> int:
        return ceil_div(self.product.blocks, knobs["chunk"])

    def _longest_block(self, knobs: Knobs) -> int:
        return knobs["tiles"]

    def estimate(self, knobs: Knobs) -> Estimate:
        product, device, height = self.product, self.device, knobs["rows"]
        steps, vectors = product.blocks * BLOCK // self._step, self._vectors(knobs)
        size = ceil_div(product.rows, height) * height, steps, product.panels * PANEL
        chunk = knobs["chunk"] * BLOCK // self._step
        # Only one chunk is in the cache, where `product_cycles` counts on two.
        cycles = costs.product_cycles(size, height, vectors, ceil_div(chunk, 2), device)
        blocks = self._blocks(knobs)
        unpacking = 1 + UNPACKING[product.form.name] / 2
        cycles += blocks * product.panels * self._across * steps * unpacking
        staged = 4 * steps * product.rows / blocks / device.l2_bytes
        cycles *= costs.unrolling(knobs["unroll"]) * (1 + 0.1 * max(0, staged - 0.5))
        # With few tiles, little of the reading hides behind them.
        cycles += product.weight_bytes * (0.7 + 0.3 * blocks) / costs.DRAM_BYTES_PER_CYCLE
        in_l1 = 4 * chunk * vectors * device.lanes / device.l1_bytes
        return self._estimate(knobs, cycles, block_in_l2=staged, chunk_in_l1=in_l1, blocks=blocks)

    def _tile_products(
        self, knobs: Knobs, strip: Strip, rows: StagedRows, chunk: Index, tiles: Index
    ) -> Iterator[tuple[Index, RegisterTile]]:
        lanes, width, steps = self.device.lanes, knobs["panels"] * PANEL, BLOCK // self._step
        (first, end), form = rows.blocks_of(chunk), self.product.form
        panels = [let(strip.panel(number)) for number in range(strip.count)]
        dtype = "int32" if self._is_integer else "float32"
        unpacked, origin = loops.stack(knobs["chunk"] * steps * width, dtype)
        with serial(first, end) as block:
            self._unpack_block(
                strip, panels, block, unpacked, origin + (block - first) * steps * width
            )
        lines = let(tirx.truncdiv(knobs["chunk"] * form.block_words, tiles) + 1)
        with serial(tiles) as tile:
            with serial(tile * lines, (tile + 1) * lines) as line:
                for panel in panels:
                    ahead = self.product.position(panel, block_start(form, end) + line)
                    loops.prefetch(strip.words, ahead)
            top, sums = let(tile * knobs["rows"]), self._new_tile(knobs)
            with serial((end - first) * (steps // knobs["unroll"])) as turn:
                with unrolled(knobs["unroll"]) as copy, unrolled(sums.rows) as row:
                    step = turn * knobs["unroll"] + copy
                    left = let(rows.read(top + row, first * BLOCK + step * self._step))
                    with unrolled(sums.vectors) as vector:
                        weights = loops.load(
                            unpacked, origin + step * width + vector * lanes, lanes
                        )
                        sums.put(row, vector, self._added(sums.get(row, vector), left, weights))
            yield tile, sums

    def _unpack_block(
        self, strip: Strip, panels: Sequence[Index], block: Index, target: Buffer, start: Index
    ) -> None:
        lanes = self.device.lanes
        with serial(BLOCK // self.product.form.per_word) as number:
            for vector in range(strip.count * self._across):
                steps = self._factors(strip, panels, block, number, vector)
                for step, weights in enumerate(steps):
                    at = start + (number * len(steps) + step) * strip.count * PANEL + vector * lanes
                    loops.store(target, at, bits_as(weights, str(target.ty.dtype)), lanes)


class Bf16PackedGemm(InBfloat16, PackedGemm):
    name = "cpu.bf16_packed_gemm"
    revision = 1
