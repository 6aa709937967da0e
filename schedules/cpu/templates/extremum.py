"""argmax and argmin."""

from __future__ import annotations

from functools import cached_property

from tvm import tirx
from tvm.tirx import PrimFunc

from fusetune.core import families
from fusetune.core.device import Cpu
from fusetune.core.view import View
from fusetune.core.workload import Workload
from fusetune.schedules.cpu import costs, loops
from fusetune.schedules.cpu.loops import Tensor
from fusetune.schedules.cpu.square import columns
from fusetune.schedules.template import Estimate, Knobs, Launch, Space, Template
from fusetune.tir.statements import (
    Expr,
    Index,
    ceil_div,
    define,
    integer,
    parallel,
    parameter,
    registers,
)
from fusetune.tir.vectors import converted

_STEP_CYCLES = 6
"""A vector's comparisons wait for those of the last one."""


class Extremum(Template[Cpu]):
    """Each lane has a row of its own, and keeps its best value and the place of that:

    parallel for vector of rows:
        for element of the rows: take it in the lanes where it is better
    """

    name = "cpu.extremum"
    revision = 1
    computes = (families.Generic,)

    @classmethod
    def accepts(cls, workload: Workload, device: Cpu) -> bool:
        if workload.attributes(families.Generic).op not in ("argmax", "argmin"):
            return False
        operand, results = workload.operands[0], workload.output
        is_plain = len(workload.outputs) == 1 and not workload.epilogue
        return is_plain and operand.dtype == "float32" and 0 < results.size < operand.size < 2**31

    @cached_property
    def _family(self) -> families.Generic:
        workload: Workload = self.tuned.workload
        return workload.attributes(families.Generic)

    def _arrange(self, view: View) -> View:
        """Return it as [element, row], with the rows in the order of the operand's memory."""
        axis = self._family.details["attrs"]["axis"]
        others = [each for each in self.tuned.workload.operands[0].view.order if each != axis]
        return view.permute([axis, *others]).merge(1, len(others))

    @cached_property
    def _source(self) -> View:
        return self._arrange(self.workload.operands[0].view)

    def define_space(self) -> Space:
        return Space({})

    def launches(self, knobs: Knobs) -> list[Launch]:
        return [Launch((ceil_div(self._source.shape[1], self.device.lanes),))]

    def estimate(self, knobs: Knobs) -> Estimate:
        (length, rows), tasks = self._source.shape, self.launches(knobs)[0].blocks
        cycles = tasks * length * _STEP_CYCLES * costs.imbalance(tasks, self.device.threads)
        return Estimate(costs.seconds(cycles, self.device), {"rows": rows, "length": length})

    def emit(self, knobs: Knobs) -> PrimFunc:
        operand, output, lanes = self.workload.operands[0], self.workload.output, self.device.lanes

        def body() -> None:
            source = Tensor(parameter(operand.size), self._source, lanes)
            places = Tensor(parameter(output.size, output.dtype), self._arrange(output.view), lanes)
            with parallel(*self.launches(knobs)[0].grid) as (number,):
                for size in loops.tile_sizes(number, self._source.shape[1], lanes):
                    for start, count in loops.pieces(size, lanes):
                        first = number * lanes + start
                        places.store([0, first], self._find(source, first, count), count)

        return define(body)

    def _find(self, source: Tensor, first: Index, count: int) -> Expr:
        """The first of equals wins, and the first NaN over any number."""
        bests, places = registers(count), registers(count, "int32")
        loops.store(bests, 0, source.load([0, first], count), count)
        loops.store(places, 0, loops.splat(tirx.const(0, "int32"), count), count)
        for index, loaded in columns(source, first, count, self.device.lanes):
            value, best = loops.keep(loaded), loops.keep(loops.load(bests, 0, count))
            is_beyond = best < value if self._family.op == "argmax" else value < best
            is_better = tirx.And(tirx.Or(is_beyond, tirx.isnan(value)), tirx.Not(tirx.isnan(best)))
            here = loops.splat(converted(integer(index), "int32"), count)
            loops.store(
                places, 0, tirx.Select(is_better, here, loops.load(places, 0, count)), count
            )
            loops.store(bests, 0, tirx.Select(is_better, value, best), count)
        return loops.load(places, 0, count)
