"""Elementwise regions whose first operand lies along another axis than their output."""

from __future__ import annotations

from math import prod

from tvm.tirx import PrimFunc

from fusetune.core import families
from fusetune.core.device import Gpu
from fusetune.core.view import View
from fusetune.core.workload import Workload
from fusetune.schedules.cuda import threads
from fusetune.schedules.cuda.occupancy import (
    DEPENDENT_CYCLES,
    MEMORY_CYCLES,
    SCHEDULERS,
    LaunchCost,
)
from fusetune.schedules.cuda.tensor import Tensor, Writer, item_bytes
from fusetune.schedules.cuda.threads import WARP
from fusetune.schedules.template import Estimate, Knobs, Launch, Space, Template
from fusetune.tir.statements import ceil_div, define, let, unrolled

_TILE = WARP
_PITCH = _TILE + 1
"""With this, a column of the tile lies in 32 different banks."""

_LINE_INSTRUCTIONS, _EXTRA_INSTRUCTIONS, _STEP_INSTRUCTIONS = 12, 4, 2
"""For a warp and a line: its two moves with their addresses; an extra's load; and a step."""
_WARP_INSTRUCTIONS = 20
"""Finding the tile, and the barrier."""
_OTHER_REGISTERS = 20


class Transpose(Template[Gpu]):
    """A block of `warps` warps turns one 32×32 tile round in shared memory:

    for line of the tile: a warp reads it, along the operand's memory
    for column of the tile: a warp writes it through the epilogue, along the output's memory
    """

    name = "cuda.transpose"
    revision = 1
    computes = (families.Elementwise,)

    @classmethod
    def accepts(cls, workload: Workload, device: Gpu) -> bool:
        source, output = workload.operands[0].view, workload.output.view
        return prod(output.shape) > 1 and source.order[-1] != output.order[-1]

    def _arrange(self, view: View) -> View:
        """Return [the other axes, the operand's innermost, those inside it in the output]."""
        order = self.workload.output.view.order
        position = order.index(self.workload.operands[0].view.order[-1])
        return view.permute(order).merge(position, 1, len(order) - position - 1)

    def _grid(self) -> list[int]:
        batch, rows, columns = self._arrange(self.workload.output.view).shape
        return [batch, ceil_div(rows, _TILE), ceil_div(columns, _TILE)]

    def define_space(self) -> Space:
        return Space({"warps": [2, 4, 8, 16]})

    def estimate(self, knobs: Knobs) -> Estimate:
        workload, blocks = self.workload, prod(self._grid())
        ending = _EXTRA_INSTRUCTIONS * len(workload.extras) + _STEP_INSTRUCTIONS * len(
            workload.epilogue
        )
        instructions = _TILE * (_LINE_INSTRUCTIONS + ending)
        traffic = workload.touched_bytes
        shared_bytes = _TILE * _PITCH * item_bytes(workload.operands[0].dtype)
        return LaunchCost(
            blocks=blocks,
            threads=WARP * knobs["warps"],
            registers=_OTHER_REGISTERS + _TILE // knobs["warps"],
            busy_cycles=(instructions + _WARP_INSTRUCTIONS * knobs["warps"]) / SCHEDULERS,
            serial_cycles=MEMORY_CYCLES + DEPENDENT_CYCLES * instructions / knobs["warps"],
            dram_traffic=traffic,
            l2_traffic=traffic,
            shared_traffic=2 * blocks * shared_bytes,
            shared_bytes=shared_bytes,
            useful=prod(workload.output.shape) / (blocks * _TILE**2),
        ).estimate(self.device)

    def launches(self, knobs: Knobs) -> list[Launch]:
        return [Launch(tuple(self._grid()), WARP * knobs["warps"])]

    def emit(self, knobs: Knobs) -> PrimFunc:
        """The class's two loops are one piece of code, with a lane's and a line's parts swapped."""
        warps = knobs["warps"]

        def body() -> None:
            source = Tensor.declare(self.workload.operands[0], self._arrange)
            writer = Writer.declare(self.workload, self._arrange)
            _, rows, columns = source.view.shape
            with threads.launch(*self.launches(knobs)) as ((batch, top, left), thread):
                tile = threads.shared(_TILE * _PITCH, source.dtype)
                for is_reading in (True, False):
                    with unrolled(_TILE // warps) as turn:
                        lane, line = thread % WARP, turn * warps + thread // WARP
                        i, j = (lane, line) if is_reading else (line, lane)
                        at = [batch, let(top * _TILE + i), let(left * _TILE + j)]
                        inside = threads.below(at[1], rows, _TILE)
                        with threads.provided(inside + threads.below(at[2], columns, _TILE)):
                            if is_reading:
                                threads.store(tile, i * _PITCH + j, source.load(at, 1)(0))
                            else:
                                value = threads.keep(threads.widened(tile[i * _PITCH + j]))
                                writer.write(at, 1, [value].__getitem__)
                    if is_reading:
                        threads.barrier()

        return define(body)
