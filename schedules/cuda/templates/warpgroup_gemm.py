"""Matmul and convolution on Hopper's tensor cores, by wgmma."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cached_property
from math import prod
from typing import Any

from numpy.typing import NDArray
from tvm import tirx
from tvm.tirx import PrimFunc

from fusetune.core.device import WGMMA_CAPABILITY, Gpu
from fusetune.core.size import live
from fusetune.core.workload import Workload
from fusetune.schedules.cuda import occupancy, threads
from fusetune.schedules.cuda.feeds import PackedWeights
from fusetune.schedules.cuda.product import ProductTemplate
from fusetune.schedules.cuda.staging import Staging
from fusetune.schedules.cuda.swizzle import LINE
from fusetune.schedules.cuda.tensor_maps import TensorMap
from fusetune.schedules.cuda.warpgroup_block import Arguments, Block
from fusetune.schedules.cuda.warpgroup_plan import Loads, Plan
from fusetune.schedules.cuda.warpgroup_product import SLAB, WARPGROUP, WarpgroupProduct
from fusetune.schedules.template import Estimate, Knobs, Launch, Space
from fusetune.schedules.windows import is_depthwise
from fusetune.tir.statements import ceil_div, define

_MOST_SUMS = 128


class WarpgroupGemm(ProductTemplate):
    """One or two warpgroups compute a tile of `rows` × `columns`, in steps of 64 of the depth.

    cluster for tile, or with `persistent` for several in turn:
        block for part of the depth (`split`):
            for step: `loads` says who fills the `stages`; the warpgroups multiply from them
        add the parts through the cluster's shared memory, and write through the epilogue

    Its launch overlaps the one before it, and lets the next one overlap.
    """

    name = "cuda.warpgroup_gemm"
    revision = 2

    @classmethod
    def accepts(cls, workload: Workload, device: Gpu) -> bool:
        is_hopper = device.capability == WGMMA_CAPABILITY
        return is_hopper and workload.precision.is_narrow and not is_depthwise(workload)

    @cached_property
    def _packs(self) -> bool:
        """Weights in int8 stay so, and are converted on their way to shared memory."""
        is_narrow = self.product.right.dtype == self.workload.precision.dtype
        return self.workload.operands[1].constant and is_narrow

    @cached_property
    def _left_map(self) -> TensorMap | None:
        return TensorMap.of(self.workload, self.product) if self._packs else None

    def _plan(self, knobs: Knobs) -> Plan:
        product, rows, columns = self.product, knobs["rows"], knobs["columns"]
        groups, loads = min(rows // SLAB, 2), Loads(knobs["loads"])
        left, right = product.left, product.right
        joined = product.joined_fragments
        dtype, along_depth = self.workload.precision.dtype, (left.along_depth, right.along_depth)
        warps = WarpgroupProduct(rows // groups // 4, columns, 4, dtype, along_depth, joined)
        loaders = WARPGROUP if loads else WARPGROUP * groups
        return Plan(
            product,
            warps,
            groups,
            Staging(left, warps.shared_tile(0, rows, LINE), loaders, has_async=True),
            Staging(right, warps.shared_tile(1, columns, LINE), loaders, has_async=True),
            PackedWeights(product, columns) if self._packs else None,
            loads,
            knobs["stages"],
            knobs["split"],
            knobs["persistent"],
            self.device.multiprocessors,
        )

    def define_space(self) -> Space:
        """No tile is over twice the matrix, and no stage or block is ever idle."""
        product, gpu = self.product, self.device
        steps = ceil_div(product.depth, LINE)
        widths = [32, 64, 96, 128, 192, 256] if product.right.along_depth else [64, 128, 192, 256]

        def rule(knobs: Knobs) -> bool:
            plan = self._plan(knobs)
            tiles, resident = prod(plan.tiles), max(plan.persistent, 1)
            if plan.persistent:
                is_useful = bool(plan.loads) and plan.split == 1 and tiles > plan.blocks
            else:
                is_useful = plan.ahead <= plan.steps
            return (
                is_useful
                and plan.ahead >= 1
                and plan.warps.sums <= _MOST_SUMS
                and (plan.split == 1 or (plan.steps > 1 and plan.blocks <= 2 * gpu.multiprocessors))
                and occupancy.fits(gpu, plan.threads, plan.registers, plan.shared_bytes, resident)
            )

        choices = {
            "rows": [n for n in (64, 128, 256) if n < 2 * max(product.rows, SLAB)],
            "columns": [n for n in widths if n < 2 * max(product.columns, widths[0])],
            "loads": [int(each) for each in Loads if each != Loads.THREAD or self._left_map],
            "stages": [2, 3, 4, 5, 6, 8],
            "split": [n for n in (1, 2, 4, 8) if steps % n == 0],
            "persistent": [0, 1, 2],
        }
        return Space(choices, rule)

    def estimate(self, knobs: Knobs) -> Estimate:
        return self._plan(knobs).estimate(self.workload, self.device)

    def launches(self, knobs: Knobs) -> list[Launch]:
        plan = self._plan(knobs)
        blocks, tiles = plan.blocks, prod(plan.tiles)
        if plan.persistent and not isinstance(tiles, int):
            blocks = tirx.min(blocks, live(tiles))
        return [Launch((blocks,), plan.threads)]

    def packing(self, knobs: Knobs) -> Hashable:
        weights = self._plan(knobs).weights
        return (self.name, weights.size) if weights else super().packing(knobs)

    def fits_ranges(self, knobs: Knobs) -> bool:
        """A range's small sizes are too small for a tensor map."""
        has_loader = knobs["loads"] != Loads.THREAD or self.workload == self.tuned.workload
        return has_loader and isinstance(self.product.depth, int)

    def pack(self, knobs: Knobs, position: int, buffer: NDArray[Any]) -> NDArray[Any]:
        plan = self._plan(knobs)
        if position == 1 and plan.weights:
            return plan.weights.pack(buffer, plan.warps)
        return self.product.pack(position, buffer)

    def emit(self, knobs: Knobs) -> PrimFunc:
        plan = self._plan(knobs)

        def body() -> None:
            left, right, writer = self.product.declare(plan.weights.size if plan.weights else None)
            left_map = None
            if plan.loads == Loads.THREAD and self._left_map:
                left_map = self._left_map, self._left_map.encode(left, knobs["rows"])
            with threads.in_clusters(plan.split):
                with threads.launch(*self.launches(knobs)) as ((number,), thread):
                    with threads.leave_room_for(plan.persistent):
                        Block(plan, Arguments(left, right, writer, left_map), number, thread).emit()

        return define(body)
