"""The ways in which a step's tile of a product's factor reaches swizzled shared memory."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tvm import tirx

from fusetune.core.view import View, axis_offset
from fusetune.schedules.cuda import hopper, threads
from fusetune.schedules.cuda.instructions import move_async
from fusetune.schedules.cuda.product import Product
from fusetune.schedules.cuda.staging import Staging
from fusetune.schedules.cuda.swizzle import CHUNK, ELEMENT_BYTES, LINE, SwizzledTile
from fusetune.schedules.cuda.threads import Place
from fusetune.schedules.cuda.warp_product import WarpProduct
from fusetune.tir.statements import Buffer, Index, ceil_div, let, registers, unrolled

_CHUNKS = LINE // CHUNK
_MOST_TAPS = 32
_COLUMN_UNIT = 32
"""`WarpProduct.reorder` moves a column only among so many."""


class PackedWeights:
    """Constant weights as [batch][step][column][64], in the order of the warps' sums and swizzled.

    Any tile is then one plain copy. A ragged one runs on into lines whose sums are never written,
    and zeros at the very end make room for that.
    """

    def __init__(self, product: Product, tile_columns: int) -> None:
        self._product, self._tile_size = product, tile_columns * LINE
        lines = ceil_div(product.columns, _COLUMN_UNIT) * _COLUMN_UNIT
        self._view = View.dense([product.batch, ceil_div(product.depth, LINE), lines, LINE])
        overrun = ceil_div(product.columns, tile_columns) * tile_columns - lines
        self.size = prod(self._view.shape) + overrun * LINE
        self.tile_bytes = self._tile_size * ELEMENT_BYTES

    def pack(self, buffer: NDArray[Any], warps: WarpProduct) -> NDArray[Any]:
        batch, steps, lines, _ = self._view.shape
        plain = self._product.pack(1, buffer)
        ordered = np.zeros((batch, lines, steps * LINE), plain.dtype)
        ordered[:, warps.reorder(np.arange(plain.shape[1])), : plain.shape[2]] = plain
        chunks = ordered.reshape(batch, lines, steps, _CHUNKS, CHUNK).swapaxes(1, 2)
        packed = np.zeros(self.size, plain.dtype)
        swizzled = packed[: ordered.size].reshape(chunks.shape)
        for line in range(8):
            swizzled[:, :, line::8] = chunks[:, :, line::8, np.arange(_CHUNKS) ^ line]
        return packed

    def tile(self, source: Buffer, batch: Index, first: Index, step: Index) -> Place:
        return source, self._view.locate([batch, step, first, 0])

    def copy_async(self, target: Place, tile: Place, thread: Index, count: int) -> None:
        """Do one thread's part, of `count`, by cp.async."""
        with unrolled(self._tile_size // CHUNK // count) as i:
            at = (i * count + thread) * CHUNK
            move_async((target[0], target[1] + at), (tile[0], tile[1] + at), CHUNK, [])

    def copy_bulk(self, target: Place, tile: Place, barrier: Place) -> None:
        hopper.copy_bulk(target, tile, self.tile_bytes, barrier)


class Gather:
    """A `Stager` for the usual left factor, whose chunks of 16 bytes go by cp.async.

    What depends only on a row is computed once for a tile: where it starts, and a bit for each tap
    of a convolution's window that lies inside the image.
    """

    @staticmethod
    def takes(staging: Staging[SwizzledTile]) -> bool:
        factor = staging.factor
        is_plain = staging.is_async and factor.along_depth and factor.width == CHUNK
        return is_plain and factor.view.shape[2] // factor.tap_depth <= _MOST_TAPS

    def __init__(
        self,
        staging: Staging[SwizzledTile],
        source: Buffer,
        origin: tuple[Index, Index],
        thread: Index,
    ) -> None:
        self._staging, self._source, self._thread = staging, source, thread
        factor, (batch, top) = staging.factor, origin
        _, rows, depth = factor.view.shape
        self._starts = registers(staging.chunks, "int32")
        self._taps = registers(staging.chunks, "uint32")
        with unrolled(staging.chunks) as i:
            row = let(top + self._line(i))
            threads.store(self._starts, i, factor.view.locate([batch, row, 0]))
            threads.store(self._taps, i, 0)
            with unrolled(depth // factor.tap_depth) as tap:
                inside = threads.below(row, rows, staging.tile.outer)
                inside += factor.outside_padding(row, tap * factor.tap_depth)
                bit = threads.all_of(inside).astype("uint32") << _unsigned(tap)
                threads.store(self._taps, i, self._taps[i] | bit)

    def _line(self, number: Index) -> Index:
        return number * (self._staging.block_threads // _CHUNKS) + self._thread // _CHUNKS

    def bring(self, start: Index, target: Place) -> None:
        factor, tile, own = self._staging.factor, self._staging.tile, self._thread % _CHUNKS * CHUNK
        axis, depth = factor.view.axes[2], factor.view.shape[2]
        # Where no step straddles two runs of the depth, all threads share the divisions.
        is_shared = len(axis) == 1 or axis[-1][0] % LINE == 0
        offset = let(
            axis_offset(axis, start) + own if is_shared else axis_offset(axis, start + own)
        )
        tap = (start + own * bool(factor.tap_depth % LINE)) // factor.tap_depth
        bit = let(_unsigned(1) << _unsigned(tap % _MOST_TAPS if factor.padded else 0))
        first = let(target[1] + tile.locate(self._line(0), own))
        with unrolled(self._staging.chunks) as i:
            valid = [self._taps[i] & bit != 0, *threads.below(start + own, depth, LINE)]
            place = target[0], first + i * self._staging.block_threads * CHUNK
            move_async(place, (self._source, self._starts[i] + offset), CHUNK, valid)


def _unsigned(number: Index) -> Index:
    return tirx.convert(number).astype("uint32")
