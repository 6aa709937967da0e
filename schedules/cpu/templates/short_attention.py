"""Attention whose two products round their operands to scaled int16."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from fusetune.core.device import Cpu
from fusetune.core.precision import SHORTS
from fusetune.core.shorts import FAINT, largest_term
from fusetune.core.workload import Workload
from fusetune.schedules.cpu import loops
from fusetune.schedules.cpu.dots import pairs_of_int16
from fusetune.schedules.cpu.loops import Tensor
from fusetune.schedules.cpu.pairs import ShortTile, nearest_shorts, row_scale
from fusetune.schedules.cpu.register_tile import RegisterTile, registers_needed
from fusetune.schedules.cpu.templates.attention import Block
from fusetune.schedules.cpu.templates.paired_attention import PairedAttention
from fusetune.schedules.elementwise import maximum
from fusetune.schedules.template import Knobs, Space
from fusetune.schedules.words import bits_as, like
from fusetune.tir.statements import Buffer, Expr, Index, let, serial
from fusetune.tir.vectors import converted

_LONGEST_CHUNK = 128
"""A weight below 1.5e-5 of its chunk's length rounds to zero, so a chunk loses at most 2e-3."""
_WHOLE = 2.0**23
"""Adding it rounds a float32 that is not negative, and leaves the integer in the lowest bits."""


@dataclass(frozen=True, kw_only=True)
class _Scaled(Tensor):
    """Its [head, row, feature] loads in steps of each row's scale, or has been copied in those."""

    scales: Buffer
    inverses: Buffer
    first: Index = 0
    """The row at which both begin."""

    def load(self, indices: Sequence[Index], lanes: int = 1) -> Expr:
        inverse = loops.load(self.inverses, indices[1] - self.first)
        return Tensor(self.buffer, self.view).load(indices, lanes) * loops.splat(inverse, lanes)


class ShortAttention(PairedAttention):
    """Each query, key and value has a scale of its own, so none that is masked changes a result.

    A value's scale goes into its weights. Each query's weights in a chunk then get one more.
    `Block.scales` has a row for the queries' scales, for the weights', and for their inverses.
    """

    name = "cpu.short_attention"
    revision = 1
    _rounding_cycles = 2, 5

    @classmethod
    def accepts(cls, workload: Workload, device: Cpu) -> bool:
        return workload.precision == SHORTS and super().accepts(workload, device)

    @property
    def _slowdown(self) -> float:
        return pairs_of_int16(self.device).slowdown

    def define_space(self) -> Space:
        space, dots = super().define_space(), [int(self.device.has_dot_products)]
        keys = [each for each in space.choices["keys"] if each <= _LONGEST_CHUNK]
        free = self.device.registers - pairs_of_int16(self.device).spare
        return Space(
            {**space.choices, "keys": keys, "dots": dots},
            lambda own: space.rule(own) and registers_needed(own["rows"], own["vectors"]) <= free,
        )

    def _new_tile(self, rows: int, vectors: int) -> RegisterTile:
        return ShortTile(rows, vectors, self.device)

    def _rounded(self, x: Expr) -> Expr:
        return nearest_shorts(x)

    def _emit_scales(
        self, source: Tensor, batch: Index, first: Index, count: Index, peak: int | None = None
    ) -> _Scaled:
        """Scale so many rows to a fixed length, or else each one's largest element to `peak`."""
        lanes, (_, rows, length) = self.device.lanes, source.view.shape
        scales, inverses = loops.workspace(count), loops.workspace(count)
        combine: Callable[[Expr, Expr], Expr] = maximum if peak else operator.add
        with serial(count) as number:
            sizes, row = loops.filled(0.0, lanes), let(loops.smaller(first + number, rows - 1))
            for feature, size in loops.tiles(length, lanes):
                x = loops.keep(source.load([batch, row, feature], size))
                own = loops.keep(tirx.abs(x) if peak else x * x)
                loops.store(sizes, 0, combine(loops.load(sizes, 0, size), own), size)
            loops.store(scales, number, loops.folded(loops.load(sizes, 0, lanes), combine))
        for at, size in loops.tiles(count, lanes):
            own = loops.load(scales, at, size)
            scale = loops.keep((own + FAINT**0.5) * (1 / peak)) if peak else row_scale(own)
            loops.store(scales, at, scale, size)
            loops.store(inverses, at, 1.0 / scale, size)
        return _Scaled(source.buffer, source.view, scales=scales, inverses=inverses, first=first)

    def _emit_copies(
        self, knobs: Knobs, k: Tensor, v: Tensor, batch: Index
    ) -> tuple[Tensor, Tensor]:
        count = self._size[2]
        keys = self._emit_scales(k, batch, 0, count)
        values = self._emit_scales(v, batch, 0, count, largest_term(knobs["keys"]))
        k, v = super()._emit_copies(knobs, keys, values, batch)
        return (
            replace(keys, buffer=k.buffer, view=k.view),
            replace(values, buffer=v.buffer, view=v.view),
        )

    def _emit_start(self, block: Block, q: Tensor) -> None:
        queries = self._emit_scales(q, block.batch, block.first, block.width)
        loops.store(block.scales, 0, loops.load(queries.scales, 0, block.width), block.width)
        super()._emit_start(block, queries)

    def _scales(self, block: Block, row: int, vector: Index) -> Expr:
        lanes = self.device.lanes
        return loops.load(block.scales, row * block.width + vector * lanes, lanes)

    def _as_score(self, sums: Expr, block: Block, vector: Index, k: Tensor, key: Index) -> Expr:
        assert isinstance(k, _Scaled)
        own = loops.splat(loops.load(k.scales, key), self.device.lanes)
        return converted(sums, "float32") * own * self._scales(block, 0, vector)

    def _emit_mixing(
        self, knobs: Knobs, block: Block, v: Tensor, factors: Buffer, start: Index, count: int
    ) -> None:
        assert isinstance(v, _Scaled)
        # Starting above zero keeps the sums from being subnormal, which is slow.
        width, squares = block.width, loops.filled(FAINT, block.width)
        with serial(count) as key:
            own = loops.splat(loops.load(v.scales, start + key), width)
            weights = loops.keep(loops.load(block.scores, key * width, width) * own)
            loops.store(block.scores, key * width, weights, width)
            loops.store(squares, 0, weights * weights + loops.load(squares, 0, width), width)
        scale = row_scale(loops.load(squares, 0, width))
        loops.store(block.scales, width, scale, width)
        loops.store(block.scales, 2 * width, 1.0 / scale, width)
        super()._emit_mixing(knobs, block, v, factors, start, count)

    def _weights(self, block: Block, vector: Index, even: Expr, odd: Expr) -> Expr:
        inverse = self._scales(block, 2, vector)
        low, high = (loops.keep(bits_as(x * inverse + _WHOLE, "uint32")) for x in (even, odd))
        return bits_as(high << like(16, high) | low & like(0xFFFF, low), "float32")

    def _as_mixed(self, sums: Expr, block: Block, vector: Index) -> Expr:
        return converted(sums, "float32") * self._scales(block, 1, vector)
