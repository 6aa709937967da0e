"""Any program: its stages in launches, each launch in tiles, and each tile among threads."""

from __future__ import annotations

from functools import cached_property

from tvm.tirx import PrimFunc

from fusetune.core import families
from fusetune.core.arrays import stored_dtype
from fusetune.core.device import Gpu
from fusetune.schedules.cuda.programs.block import write_launch
from fusetune.schedules.cuda.programs.costs import Tally
from fusetune.schedules.cuda.programs.cuts import Cuttable
from fusetune.schedules.cuda.programs.space import Schedules
from fusetune.schedules.template import Estimate, Knobs, Launch, Space, Template
from fusetune.tir.statements import define, parameter


class Program(Template[Gpu]):
    """`cuda/programs/space.py` lists the knobs.

    for launch:
        block for each tile, and for each share of a reduction that is split:
            for tile of that share:
                for stage: its box, from global or shared memory to one of those
        a launch that joins the shares, in their order
    """

    name = "cuda.program"
    revision = 1
    computes = (families.Program,)

    @cached_property
    def _schedules(self) -> Schedules:
        stages, typical = self.workload.family.program(), self.tuned.workload.family.program()
        program = Cuttable(stages, typical, self.workload.precision)
        floor = self.tuned.workload.touched_bytes / self.device.roofline[1]
        return Schedules(program, self.device, floor)

    def define_space(self) -> Space:
        return self._schedules.space()

    def fits_ranges(self, knobs: Knobs) -> bool:
        return self._schedules.is_valid(knobs)

    def tallies(self, knobs: Knobs) -> list[Tally]:
        """Return what a block of each launch does."""
        return self._schedules.tallies(knobs)

    def estimate(self, knobs: Knobs) -> Estimate:
        """The features are those of the longest launch."""
        tallies = self.tallies(knobs)
        own = [
            each.cost.estimate(self.device, launches=len(tallies), code=each.code)
            for each in tallies
        ]
        longest = max(own, key=lambda each: each.seconds)
        return Estimate(sum(each.seconds for each in own), longest.features)

    def launches(self, knobs: Knobs) -> list[Launch]:
        return [each.plan.launch for each in self.tallies(knobs)]

    def emit(self, knobs: Knobs) -> PrimFunc:
        plans = [each.plan for each in self.tallies(knobs)]
        tensors = (*self.workload.inputs, *self.workload.outputs)

        def body() -> None:
            buffers = dict(enumerate(parameter(x.size, stored_dtype(x.dtype)) for x in tensors))
            scratch = {n: each for plan in plans for n, each in plan.scratch.items()}
            buffers |= {n: parameter(size, dtype) for n, (dtype, size) in scratch.items()}
            for plan in plans:
                write_launch(plan, buffers)

        return define(body)
