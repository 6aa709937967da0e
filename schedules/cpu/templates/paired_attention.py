"""Attention whose two products round their operands to 16 bits, and take those in pairs."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import replace

from fusetune.core.device import Cpu
from fusetune.core.workload import Workload
from fusetune.schedules.cpu import loops
from fusetune.schedules.cpu.bfloat16 import may_round, narrowed
from fusetune.schedules.cpu.loops import Tensor
from fusetune.schedules.cpu.pairs import Bf16Tile
from fusetune.schedules.cpu.register_tile import RegisterTile
from fusetune.schedules.cpu.templates.attention import Attention, Block, Read
from fusetune.schedules.template import Knobs, Space
from fusetune.schedules.words import bits_as
from fusetune.tir.statements import Buffer, Expr, Index, ceil_div, integer, serial, unrolled


class PairedAttention(Attention):
    """A word of the queries and of the keys has two features. One of the values and of the
    softmax's weights has two keys, and zeros fill up the last.
    """

    rounds_operands = True
    _step = 2

    @classmethod
    def accepts(cls, workload: Workload, device: Cpu) -> bool:
        is_wide = all(each.dtype == "float32" for each in workload.operands[:3])
        return is_wide and workload.operands[1].shape[1] % 2 == 0

    def define_space(self) -> Space:
        space = super().define_space()
        return replace(space, choices={**space.choices, "pack": [1]})

    def peak_flops(self, knobs: Knobs) -> float:
        return 2 * super().peak_flops(knobs)

    @abstractmethod
    def _rounded(self, x: Expr) -> Expr:
        """Return 16 bits for each lane."""

    def _words(self, even: Expr, odd: Expr) -> Expr:
        halves = [loops.keep(self._rounded(each)) for each in (even, odd)]
        return bits_as(loops.interleaved(halves), "float32")

    def _reader(self, source: Tensor, batch: Index) -> Read:
        def read(row: Index, first: Index, count: int) -> Expr:
            values = source.load([batch, row, 2 * first], 2 * count)
            return bits_as(self._rounded(values), "float32")

        return read

    def _emit_copies(
        self, knobs: Knobs, k: Tensor, v: Tensor, batch: Index
    ) -> tuple[Tensor, Tensor]:
        batches, _, keys, depth, features = self._size

        def two_keys(pair: Index, first: Index, count: int) -> Expr:
            even, odd = (v.load([batch, 2 * pair + half, first], count) for half in range(2))
            return self._words(even, loops.either(2 * pair + 1 < integer(keys), odd, 0, count))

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
            odd = loops.either(2 * pair + 1 < integer(count), odd, 0, lanes)
            words = self._weights(block, vector, even, odd)
            loops.store(block.scores, pair * width + vector * lanes, words, lanes)
        super()._emit_mixing(knobs, block, v, factors, start // 2, pairs)

    def _weights(self, block: Block, vector: Index, even: Expr, odd: Expr) -> Expr:
        """Like `_words`, for the weights of two keys in one `vector` of the block."""
        return self._words(even, odd)


class Bf16Attention(PairedAttention):
    name = "cpu.bf16_attention"
    revision = 1

    @classmethod
    def accepts(cls, workload: Workload, device: Cpu) -> bool:
        return may_round(workload, device) and super().accepts(workload, device)

    def _new_tile(self, rows: int, vectors: int) -> RegisterTile:
        return Bf16Tile(rows, vectors, self.device.lanes)

    def _rounded(self, x: Expr) -> Expr:
        return narrowed(x)
