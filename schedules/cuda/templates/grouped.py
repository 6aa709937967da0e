"""Independent matmuls, row operators or elementwise regions, in one launch."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.tirx.script import builder as tir

from fusetune.core.device import Gpu
from fusetune.schedules.cuda import threads
from fusetune.schedules.cuda.occupancy import LAUNCH_SECONDS
from fusetune.schedules.cuda.templates.elementwise import Elementwise
from fusetune.schedules.cuda.templates.gemv import Gemv
from fusetune.schedules.cuda.templates.matmul import CoreGemm, TensorGemm, Tf32Gemm
from fusetune.schedules.cuda.templates.rows import Rows
from fusetune.schedules.grouped import Grouped
from fusetune.schedules.template import Launch
from fusetune.tir.statements import define, when


class _CudaGrouped(Grouped[Gpu]):
    """The parts' blocks lie end to end in one grid, and each block branches to its part's program.

    All have the same threads, and the shared memory of the part that needs most.
    """

    revision = 1
    launch_seconds = LAUNCH_SECONDS

    def joined_launch(self, parts: Sequence[Launch]) -> Launch:
        return Launch((sum(part.blocks for part in parts),), parts[0].threads)

    def join(self, parts: Sequence[Launch], bodies: Sequence[Any], seconds: Sequence[float]) -> Any:
        """Each body is a launch of blocks, around a launch of threads, around the program."""
        own: list[Any] = []
        tvm_ffi.structural_walk(
            list(bodies), (tirx.AllocBuffer, lambda each: own.append(each.buffer))
        )
        own = [buffer for buffer in own if buffer.scope() == "shared.dyn"]
        starts = accumulate((part.blocks for part in parts[:-1]), initial=0)

        def body() -> None:
            with threads.launch(self.joined_launch(parts)) as ((block,), thread):
                size = max((int(buffer.ty.shape[0]) for buffer in own), default=0)
                memory = threads.shared(size, str(own[0].ty.dtype)) if own else None
                for start, part, blocks in zip(starts, parts, bodies, strict=True):
                    with when(threads.inside(block - start, part.blocks)):
                        number = tirx.Bind(blocks.node.var, block - start)
                        program = _without(blocks.body.body, own, memory)
                        statements = [number, tirx.Bind(blocks.body.node.var, thread), program]
                        tir.add_to_parent(tirx.SeqStmt(statements))

        return define(body).body


def _without(program: Any, own: Sequence[Any], memory: Any) -> Any:
    """Return `program` with `memory` in place of the shared memory that it allocates itself."""
    if not (dropped := set(own)):
        return program
    program = tvm_ffi.structural_map(
        program,
        (tirx.AllocBuffer, lambda each: tirx.Evaluate(0) if each.buffer in dropped else each),
    )
    return tvm_ffi.structural_map(program, (tvm.ir.Var, lambda v: memory if v in dropped else v))


class GroupedGemm(_CudaGrouped):
    name, member = "cuda.grouped_gemm", CoreGemm


class GroupedTensorGemm(_CudaGrouped):
    name, member = "cuda.grouped_tensor_gemm", TensorGemm


class GroupedTf32Gemm(_CudaGrouped):
    name, member = "cuda.grouped_tf32_gemm", Tf32Gemm


class GroupedGemv(_CudaGrouped):
    name, member = "cuda.grouped_gemv", Gemv


class GroupedRows(_CudaGrouped):
    name, member = "cuda.grouped_rows", Rows


class GroupedElementwise(_CudaGrouped):
    name, member = "cuda.grouped_elementwise", Elementwise
