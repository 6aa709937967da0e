"""Matmuls and direct convolutions of 8-bit integers."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property
from typing import Any

from numpy.typing import NDArray
from tvm.tirx import PrimFunc

from fusetune.core import families
from fusetune.core.device import Cpu
from fusetune.core.workload import Workload
from fusetune.schedules.cpu import loops
from fusetune.schedules.cpu.dots import Dot, dot_for
from fusetune.schedules.cpu.gemm import Arithmetic
from fusetune.schedules.cpu.integer_tile import WORD, IntegerTile, pack_runs
from fusetune.schedules.cpu.loops import Tensor
from fusetune.schedules.cpu.word_gemm import WordConv, WordGemm, WordMatmul
from fusetune.schedules.template import Knobs, Space
from fusetune.schedules.windows import is_depthwise
from fusetune.tir.statements import (
    Expr,
    Index,
    ceil_div,
    define,
    parameter,
)


class IntegerGemm(WordGemm):
    """Sums in int32, with the dot product that suits the device and the weights."""

    @cached_property
    def _dot(self) -> Dot:
        return dot_for(self.workload, self.device)

    @cached_property
    def arithmetic(self) -> Arithmetic:
        dot = self._dot
        return Arithmetic("int32", dot.depth, dot.slowdown, dot.spare, dot.depth)

    @property
    def _left_dtype(self) -> str:
        return self._dot.left

    def _as_left(self, x: Expr) -> Expr:
        return self._dot.as_left(x)

    def define_space(self) -> Space:
        """Gemm's knobs, and the one `dot` that suits the device."""
        space = super().define_space()
        return replace(space, choices={**space.choices, "dot": [self._dot.number]})

    def pack(self, knobs: Knobs, position: int, buffer: NDArray[Any]) -> NDArray[Any]:
        if position != 1:
            return buffer
        weights = self.right.gather(buffer)
        runs = weights.reshape(len(weights), -1, self._run, weights.shape[2])
        return pack_runs(runs, self._dot.depth, knobs["vectors"] * self.device.lanes)

    def packing(self, knobs: Knobs) -> Hashable:
        return self.name, knobs["vectors"], knobs["dot"]

    def emit(self, knobs: Knobs) -> PrimFunc:
        (x, _, point), (batches, _, _, columns) = self.workload.operands, self.size
        lanes, totals = self.device.lanes, self.packed_size(knobs)
        width = knobs["vectors"] * lanes
        padded_columns = ceil_div(columns, width) * width

        def body() -> None:
            left = parameter(x.size, x.dtype)
            packed = parameter(totals + WORD * batches * padded_columns, "int8")
            zero = self._dot.as_left(loops.load(parameter(point.size, x.dtype), point.view.offset))
            writer = self._declare_writer()
            if self._is_staged:
                left = self._emit_staging(Tensor(left, self._source), zero)

            def new_tile(rows: int, vectors: int, first: tuple[Index, Index, Index]) -> IntegerTile:
                own = totals + WORD * (first[0] * padded_columns + first[2])
                tile = IntegerTile((rows, vectors, lanes), self._dot, packed, own, zero)
                tile.needed = self._needed(first[1], rows, zero) if knobs["chunks"] == 1 else None
                return tile

            self.emit_product(knobs, left, packed, writer, self._place, new_tile)

        return define(body)


class IntegerMatmul(IntegerGemm, WordMatmul):
    name = "cpu.integer_matmul"
    revision = 1
    computes = (families.IntegerMatmul,)


class IntegerConv(IntegerGemm, WordConv):
    name = "cpu.integer_conv"
    revision = 1
    computes = (families.IntegerConv,)

    @classmethod
    def accepts(cls, workload: Workload, device: Cpu) -> bool:
        return not is_depthwise(workload)
