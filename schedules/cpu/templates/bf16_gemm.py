"""Matmuls and direct convolutions that round their operands to bfloat16, and sum in float32."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tvm import tirx
from tvm.tirx import PrimFunc

from fusetune.core import families
from fusetune.core.arrays import bfloat16
from fusetune.core.device import Cpu
from fusetune.core.workload import Workload
from fusetune.schedules.cpu import loops
from fusetune.schedules.cpu.bfloat16 import may_round, narrowed
from fusetune.schedules.cpu.gemm import Arithmetic
from fusetune.schedules.cpu.loops import Tensor
from fusetune.schedules.cpu.pairs import Bf16Tile, paired
from fusetune.schedules.cpu.register_tile import pack_panels
from fusetune.schedules.cpu.word_gemm import WordConv, WordGemm, WordMatmul
from fusetune.schedules.template import Knobs
from fusetune.schedules.windows import is_depthwise
from fusetune.schedules.words import bits_as
from fusetune.tir.statements import Buffer, Expr, Index, define, let


class _OddTile(Bf16Tile):
    """The last of a run's `words` reaches past its end, and is masked: 0 × NaN is no zero."""

    def __init__(self, shape: tuple[int, int, int], words: int, panel_width: int) -> None:
        super().__init__(*shape)
        self._words, self._panel_width = words, panel_width

    def _multiply_add(self, scalars: Sequence[Expr], panel: Buffer, start: Index) -> None:
        is_last = tirx.truncmod(tirx.truncdiv(start, self._panel_width) + 1, self._words) < 1
        self._mask = let(loops.splat(tirx.Select(is_last, 0xFFFF, -1), self.lanes))
        super()._multiply_add(scalars, panel, start)

    def _added(self, sums: Expr, left: Expr, weights: Expr) -> Expr:
        kept = bits_as(bits_as(left, "int32") & self._mask, "float32")
        return super()._added(sums, kept, weights)


class Bf16Gemm(WordGemm):
    """The templates in float32 compete with these, unless the left operand is stored narrow."""

    rounds_operands = True
    _left_dtype = "uint16"
    _operand_bytes = (2, 2)
    _staged_per_cycle = 8

    @classmethod
    def accepts(cls, workload: Workload, device: Cpu) -> bool:
        return may_round(workload, device) and workload.operands[1].dtype == "float32"

    @cached_property
    def arithmetic(self) -> Arithmetic:
        """An odd tile needs a register for its mask."""
        return Arithmetic(products=2, spare=int(self._source.shape[-1] % 2 != 0))

    @property
    def _is_odd(self) -> bool:
        return self._run % 2 != 0

    def _as_left(self, x: Expr) -> Expr:
        return narrowed(x)

    def peak_flops(self, knobs: Knobs) -> float:
        return 2 * super().peak_flops(knobs)

    def pack(self, knobs: Knobs, position: int, buffer: NDArray[Any]) -> NDArray[Any]:
        if position != 1:
            return buffer
        batch, _, columns = self.right.shape
        runs = self.right.gather(buffer).astype(bfloat16()).reshape(batch, -1, self._run, columns)
        if self._is_odd:
            runs = np.concatenate([runs, np.zeros_like(runs[:, :, :1])], 2)
        words = paired(runs).reshape(batch, -1, columns)
        return pack_panels(words, knobs["vectors"] * self.device.lanes)

    def _right_step(self, right: Tensor, at: Sequence[Index], count: int) -> Expr:
        batch, step, column = at
        rows = [right.load([batch, 2 * step + half, column], count) for half in range(2)]
        return bits_as(narrowed(loops.interleaved(rows)), "float32")

    def emit(self, knobs: Knobs) -> PrimFunc:
        lanes, zero = self.device.lanes, tirx.const(0, self._left_dtype)

        def new_tile(rows: int, vectors: int, first: tuple[Index, Index, Index]) -> Bf16Tile:
            shape, width = (rows, vectors, lanes), knobs["vectors"] * lanes
            tile = _OddTile(shape, self._words[0], width) if self._is_odd else Bf16Tile(*shape)
            tile.needed = self._needed(first[1], rows, zero) if knobs["chunks"] == 1 else None
            return tile

        def body() -> None:
            source = loops.declare(self.workload.operands[0], self._source)
            right, writer = self.declare_right(knobs), self._declare_writer()
            left = self._emit_staging(source, zero) if self._is_staged else source.buffer
            packed = self.emit_panels(knobs, right)
            self.emit_product(knobs, left, packed, writer, self._place, new_tile)

        return define(body)


class Bf16Matmul(Bf16Gemm, WordMatmul):
    name = "cpu.bf16_matmul"
    revision = 1
    computes = (families.Matmul,)

    @classmethod
    def accepts(cls, workload: Workload, device: Cpu) -> bool:
        right = workload.operands[1]
        has_pairs = right.constant or right.shape[-2] % 2 == 0
        return super().accepts(workload, device) and has_pairs

    def fits_ranges(self, knobs: Knobs) -> bool:
        return isinstance(self._run, int) and super().fits_ranges(knobs)


class Bf16Conv(Bf16Gemm, WordConv):
    name = "cpu.bf16_conv"
    revision = 1
    computes = (families.Conv,)

    @classmethod
    def accepts(cls, workload: Workload, device: Cpu) -> bool:
        is_layer = workload.operands[1].constant and not is_depthwise(workload)
        return super().accepts(workload, device) and is_layer
