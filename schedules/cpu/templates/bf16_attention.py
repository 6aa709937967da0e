"""Attention whose two products round their operands to bfloat16."""

from __future__ import annotations

from dataclasses import replace

from fusetune.core.device import Cpu
from fusetune.core.workload import Workload
from fusetune.schedules.cpu import loops
from fusetune.schedules.cpu.bfloat16 import may_round, narrowed
from fusetune.schedules.cpu.loops import Tensor
from fusetune.schedules.cpu.pairs import Bf16Tile
from fusetune.schedules.cpu.templates.attention import Attention, Block, Read
from fusetune.schedules.template import Knobs, Space
from fusetune.schedules.words import bits_as
from fusetune.tir.statements import Buffer, Expr, Index, ceil_div, integer, serial, unrolled


def _words(first: Expr, second: Expr) -> Expr:
    return bits_as(loops.interleaved([loops.keep(narrowed(x)) for x in (first, second)]), "float32")


class Bf16Attention(Attention):
    """A word of the queries and of the keys has two features. One of the values and of the
    softmax's weights has two keys, and zeros fill up the last.
    """

    name = "cpu.bf16_attention"
    revision = 1
    rounds_operands = True
    _tile = Bf16Tile
    _step = 2

    @classmethod
    def accepts(cls, workload: Workload, device: Cpu) -> bool:
        is_wide = all(each.dtype == "float32" for each in workload.operands[:3])
        return may_round(workload, device) and is_wide and workload.operands[1].shape[1] % 2 == 0

    def define_space(self) -> Space:
        space = super().define_space()
        return replace(space, choices={**space.choices, "pack": [1]})

    def peak_flops(self, knobs: Knobs) -> float:
        return 2 * super().peak_flops(knobs)

    def _reader(self, source: Tensor, batch: Index) -> Read:
        def read(row: Index, first: Index, count: int) -> Expr:
            return bits_as(narrowed(source.load([batch, row, 2 * first], 2 * count)), "float32")

        return read

    def _emit_copies(self, k: Tensor, v: Tensor, batch: Index) -> tuple[Tensor, Tensor]:
        batches, _, keys, depth, features = self._size

        def two_keys(pair: Index, first: Index, count: int) -> Expr:
            even, odd = (v.load([batch, 2 * pair + half, first], count) for half in range(2))
            return _words(even, loops.either(2 * pair + 1 < integer(keys), odd, 0, count))

        return (
            self._emit_copy((batches, keys, depth // 2), self._reader(k, batch)),
            self._emit_copy((batches, ceil_div(keys, 2), features), two_keys),
        )

    def _emit_mixing(
        self, knobs: Knobs, block: Block, v: Tensor, factors: Buffer, start: Index, count: int
    ) -> None:
        lanes, width, pairs = self.device.lanes, block.width, ceil_div(count, 2)
        with serial(pairs) as pair, unrolled(width // lanes) as vector:
            at = 2 * pair * width + vector * lanes
            even, odd = (loops.load(block.scores, at + half * width, lanes) for half in range(2))
            words = _words(even, loops.either(2 * pair + 1 < integer(count), odd, 0, lanes))
            loops.store(block.scores, pair * width + vector * lanes, words, lanes)
        super()._emit_mixing(knobs, block, v, factors, start // 2, pairs)
