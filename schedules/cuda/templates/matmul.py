"""Matmul and convolution: in float32 on the CUDA cores, and in 16 bits or TF32 on tensor cores."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from fusetune.core.device import Gpu
from fusetune.core.precision import TF32
from fusetune.core.workload import Workload
from fusetune.schedules.cuda.gemm import Gemm
from fusetune.schedules.cuda.threads import WARP
from fusetune.schedules.cuda.warp_product import (
    CoreProduct,
    TensorProduct,
    Tf32Product,
    WarpProduct,
)
from fusetune.schedules.template import Knobs
from fusetune.schedules.windows import is_depthwise


class CoreGemm(Gemm):
    """Gemm's nest. Each lane has `thread_rows` × `thread_columns` sums."""

    name = "cuda.gemm"
    revision = 1
    packs_along_depth = False

    @classmethod
    def accepts(cls, workload: Workload, device: Gpu) -> bool:
        return not workload.precision.is_narrow and not is_depthwise(workload)

    def warp_choices(self) -> Mapping[str, Sequence[int]]:
        sizes = [2, 4, 8]
        return {
            "thread_rows": sizes,
            "thread_columns": sizes,
            "lanes_across": [4, 8],
            "depth": [8, 16, 32],
        }

    def warp_product(self, knobs: Knobs) -> WarpProduct:
        across = knobs["lanes_across"]
        return CoreProduct(
            knobs["thread_rows"] * WARP // across, knobs["thread_columns"] * across, across
        )


class TensorGemm(Gemm):
    """Gemm's nest. Each warp has `warp_rows` × `warp_columns` sums."""

    name = "cuda.tensor_gemm"
    revision = 1
    multiplier = TensorProduct

    @classmethod
    def accepts(cls, workload: Workload, device: Gpu) -> bool:
        return workload.precision.is_narrow and not is_depthwise(workload)

    def warp_choices(self) -> Mapping[str, Sequence[int]]:
        return {"warp_rows": [16, 32, 64], "warp_columns": [16, 32, 64], "depth": [16, 32, 64]}

    def warp_product(self, knobs: Knobs) -> WarpProduct:
        columns, left, right = knobs["warp_columns"], self.product.left, self.product.right
        along_depth = left.along_depth, right.along_depth
        return self.multiplier(
            knobs["warp_rows"],
            columns,
            4,
            self.workload.precision.dtype,
            along_depth,
            min(self.product.joined_fragments, columns // 8),
        )


class Tf32Gemm(TensorGemm):
    """It competes with the templates of float32, which are more exact."""

    name = "cuda.tf32_gemm"
    multiplier = Tf32Product

    @classmethod
    def accepts(cls, workload: Workload, device: Gpu) -> bool:
        return workload.precision == TF32 and not is_depthwise(workload)

    def warp_choices(self) -> Mapping[str, Sequence[int]]:
        return {**super().warp_choices(), "depth": [8, 16, 32]}
