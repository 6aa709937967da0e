"""Products of 16 bits, in bfloat16 or in int16. A word holds two neighbours along the depth.

Words are moved about as float32.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from tvm import tirx

from fusetune.core.device import Cpu
from fusetune.core.shorts import FAINT, ROW_LENGTH
from fusetune.schedules.cpu import bfloat16, loops
from fusetune.schedules.cpu.dots import pairs_of_int16
from fusetune.schedules.cpu.register_tile import RegisterTile
from fusetune.schedules.cpu.writer import FUNCTIONS
from fusetune.schedules.words import bits_as
from fusetune.tir.statements import Buffer, Expr, Index
from fusetune.tir.vectors import converted, number


class _PairTile(RegisterTile):
    def _read(self, left: Buffer, position: Index) -> Expr:
        count = 4 // np.dtype(str(left.ty.dtype)).itemsize
        return bits_as(loops.load(left, position, count), "float32")


class Bf16Tile(_PairTile):
    def _added(self, sums: Expr, left: Expr, weights: Expr) -> Expr:
        return bfloat16.add_pairs(sums, left, weights)


class ShortTile(_PairTile):
    """Its sums are of int32."""

    def __init__(self, rows: int, vectors: int, device: Cpu) -> None:
        super().__init__(rows, vectors, device.lanes, dtype="int32")
        self._dot = pairs_of_int16(device)

    def _added(self, sums: Expr, left: Expr, weights: Expr) -> Expr:
        return self._dot.add(sums, left, bits_as(weights, "int16"))


def paired(matrices: NDArray[Any]) -> NDArray[Any]:
    """Turn [..., depth, column] of a type with 16 bits into [..., depth / 2, column] of words."""
    bits = matrices.view(np.uint16)
    words = bits[..., 1::2, :].astype(np.uint32) << 16 | bits[..., ::2, :]
    return words.view(np.float32)


def row_scale(squares: Expr) -> Expr:
    """Return what one step of int16 stands for, in a row whose `squares` sum to this."""
    return loops.keep(tirx.sqrt(squares + number(FAINT, squares)) * number(1 / ROW_LENGTH, squares))


def nearest_shorts(x: Expr) -> Expr:
    return converted(converted(FUNCTIONS.round(x), "int32"), "int16")
